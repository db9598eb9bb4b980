"""A record as the status page draws it: phases on a time line, and why each worker was chosen."""

import time
from collections.abc import Mapping
from typing import Any

from disagg_server.proxy.telemetry.history import MAX_LEGS
from disagg_server.proxy.telemetry.metrics import outcome_of
from disagg_server.proxy.telemetry.record import OK, LegRecord, RequestRecord

RUNNING = "running"  # the outcome of a request or a leg that has none yet
# The gap after the hand-off's token is a wait in the worker's queue if it exceeds both this many
# seconds and this many of the later gaps.
_QUEUED_SECONDS, _QUEUED_GAPS = 0.05, 3


def waterfall(record: RequestRecord, routers: Mapping[str, str]) -> dict[str, Any]:
    """`routers` has each role's type of router. Times are seconds since the request's arrival."""
    record.update_legs()
    now, is_running = time.monotonic(), not record.ended_at
    end = record.ended_at or now
    start, split = record.arrived_at, {leg.attempt for leg in record.legs if leg.role == "context"}
    legs: list[dict[str, Any]] = []
    begun: set[int] = set()
    auxiliary = _auxiliary_attempts(record)
    for leg in record.legs[:MAX_LEGS]:
        phases = []
        if leg.attempt not in begun:
            phases.append(("queue", leg.waited_at if legs else start, leg.started_at))
            begun.add(leg.attempt)
        phases += _phases(leg, leg.ended_at or end, bool(split), bool(record.stream))
        legs.append(
            {
                "role": leg.role,
                "worker": leg.worker,
                "attempt": leg.attempt,
                "errand": leg.attempt in auxiliary,  # the released name of an auxiliary request
                "outcome": RUNNING if is_running and not leg.ended_at else str(leg.outcome),
                "why": _why(leg, routers[leg.role]),
                "prompt_tokens": leg.prompt_tokens,
                "cached_tokens": leg.cached_tokens,
                "phases": [{"name": n, "start": a - start, "end": b - start} for n, a, b in phases],
            }
        )
    return {
        "id": record.id.decode(),
        "key": repr(start),  # tells apart requests with one id, and never changes
        "route": record.route,
        "stream": bool(record.stream),
        "model": record.model,
        "revision": record.revision,
        "tenant": record.tenant.name or None,
        "outcome": RUNNING if is_running else outcome_of(record),
        "status": None if is_running else record.status,
        "code": record.code,
        "arrived_at": time.time() - now + start,
        "seconds": end - start,
        "first_token": record.first_token_at - start if record.first_token_at else None,
        "output_tokens": record.output_tokens,
        "notes": [
            {"kind": note.kind, "reason": str(note.reason)} for note in record.notes[:MAX_LEGS]
        ],
        "legs": legs,
        "more_legs": len(record.legs) + record.dropped_legs - len(legs),
    }


def _auxiliary_attempts(record: RequestRecord) -> set[int]:
    """A resumption's own requests: the attempts that succeeded and yet were not the last."""
    if not any(note.kind == "resume" for note in record.notes):
        return set()
    earlier = {leg.attempt for leg in record.legs} - {record.legs[-1].attempt}
    return earlier - {leg.attempt for leg in record.legs if leg.outcome != OK}


def _phases(
    leg: LegRecord, end: float, split: bool, streams: bool
) -> list[tuple[str, float, float]]:
    start, first = leg.started_at, leg.first_output_at
    if leg.role == "context":
        return [("prefill", start, end)]
    if not streams:  # a whole reply does not show when its decoding began
        return [("generation", start, end)]
    phases = [("handoff" if split else "prefill", start, first or end)]
    if not first:
        return phases
    if split and (decoding_at := _left_queue_at(leg, end)):
        phases.append(("worker_queue", first, decoding_at))
        first = decoding_at
    return [*phases, ("decode", first, end)] if end > first else phases


def _left_queue_at(leg: LegRecord, end: float) -> float:
    """Some workers send the hand-off's token at once, and only then queue. 0 if it did not wait."""
    second = leg.decoding_at or (end if leg.outputs <= 1 else leg.first_output_at)
    gap = (end - second) / max(leg.outputs - 2, 1)
    waited = second - leg.first_output_at
    return second - gap if waited > max(_QUEUED_SECONDS, _QUEUED_GAPS * gap) else 0


def _why(leg: LegRecord, router: str) -> str:
    facts = [f"{leg.load} other request{'' if leg.load == 1 else 's'}"]
    if leg.predicted is not None:
        facts.insert(0, f"{leg.predicted / max(leg.estimate, 1):.0%} of the prompt thought cached")
    if leg.avoided:
        facts.append(f"after {leg.avoided} failed")
    if router == "round_robin":
        rule = "Its turn"
    elif leg.by_name:
        rule = (
            "The conversation's worker"
            if router == "conversation"
            else "The prompt's affinity target"
        )
    elif router == "kv_cache_aware" and leg.role == "context":
        rule = "Earliest finish"
    else:
        rule = "Holds the prefix" if leg.predicted else "Least loaded"
    return f"{rule}: {', '.join(facts)}"
