"""A record as the status page draws it: phases on a time line, and why each worker was chosen."""

import time
from collections.abc import Mapping
from typing import Any

from disagg_server.proxy.telemetry.record import OK, LegRecord, RequestRecord

_MAX_LEGS = 24


def waterfall(record: RequestRecord, routers: Mapping[str, str]) -> dict[str, Any]:
    """`routers` has each role's type of router. Times are seconds since the request's arrival."""
    start, split = record.arrived_at, {leg.attempt for leg in record.legs if leg.role == "context"}
    legs: list[dict[str, Any]] = []
    begun: set[int] = set()
    auxiliary = _auxiliary_attempts(record)
    for leg in record.legs[:_MAX_LEGS]:
        phases = []
        if leg.attempt not in begun:
            phases.append(("queue", leg.waited_at if legs else start, leg.started_at))
            begun.add(leg.attempt)
        phases += _phases(leg, leg.ended_at or record.ended_at, bool(split))
        legs.append(
            {
                "role": leg.role,
                "worker": leg.worker,
                "attempt": leg.attempt,
                "errand": leg.attempt in auxiliary,  # the released name of an auxiliary request
                "outcome": str(leg.outcome),
                "why": _why(leg, routers[leg.role]),
                "prompt_tokens": leg.prompt_tokens,
                "cached_tokens": leg.cached_tokens,
                "phases": [{"name": n, "start": a - start, "end": b - start} for n, a, b in phases],
            }
        )
    return {
        "id": record.id.decode(),
        "route": record.route,
        "stream": bool(record.stream),
        "status": record.status,
        "code": record.code,
        "arrived_at": time.time() - time.monotonic() + start,
        "seconds": record.ended_at - start,
        "first_token": record.first_token_at - start if record.first_token_at else None,
        "output_tokens": record.output_tokens,
        "notes": [
            {"kind": note.kind, "reason": str(note.reason)} for note in record.notes[:_MAX_LEGS]
        ],
        "legs": legs,
        "more_legs": len(record.legs) - len(legs),
    }


def _auxiliary_attempts(record: RequestRecord) -> set[int]:
    """A resumption's own requests: the attempts that succeeded and yet were not the last."""
    if not any(note.kind == "resume" for note in record.notes):
        return set()
    earlier = {leg.attempt for leg in record.legs} - {record.legs[-1].attempt}
    return earlier - {leg.attempt for leg in record.legs if leg.outcome != OK}


def _phases(leg: LegRecord, end: float, split: bool) -> list[tuple[str, float, float]]:
    start, first = leg.started_at, leg.first_output_at
    if leg.role == "context":
        return [("prefill", start, end)]
    if not first:  # an unstreamed reply does not show when its hand-off ended
        return [("decode", start, end)]
    return [("handoff" if split else "prefill", start, first), ("decode", first, end)]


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
