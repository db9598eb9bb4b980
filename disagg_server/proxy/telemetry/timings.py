"""A request's times in TensorRT-LLM's three formats: headers, JSON lines and /perf_metrics."""

import re
from collections.abc import Iterator, Mapping
from time import monotonic
from typing import Any, NamedTuple

import msgspec

from disagg_server.common.core import sse
from disagg_server.common.core.errors import Headers
from disagg_server.common.core.fields import BAD_JSON
from disagg_server.proxy.telemetry.record import OK, LegRecord, RequestRecord

ASK = (b"x-trtllm-return-metrics", b"1")
FORMAT_VERSION = 1

_DURATIONS, _STAMPS = "Server-Timing", "X-TRTLLM-Start-End-Time"
_DETAILS = ("X-TRTLLM-Step-Metrics", "X-TRTLLM-Ctx-Chunk-Metrics")
_NAMES = {name.lower(): name for name in (_DURATIONS, _STAMPS, *_DETAILS)}
_EVENT = b"event: trtllm.perf_metrics"
_MAX_BYTES = 80 << 10
_PHASES = {"context": "ctx", "generation": "gen"}
_is_list = re.compile(r"[\w;=.,+ -]+", re.ASCII).fullmatch
# The name's length is bounded, because matching would otherwise take quadratic time.
_items = re.compile(r"server[_-]([\w-]{1,32});(?:dur|ts)=(\d{1,20}(?:\.\d+)?)").findall


class Entry(NamedTuple):
    """One hand-off, to be joined with its workers' own records."""

    ctx_server: str
    gen_server: str
    ctx_request_id: object
    arrived_at: float
    first_token_at: float


def from_headers(headers: Mapping[Any, Any]) -> dict[str, str]:
    """A worker's timing headers, out of all that it sent. Names are in any case."""
    found = ((_NAMES.get(str(name).lower()), text) for name, text in headers.items())
    return {
        name: text
        for name, text in found
        if name and isinstance(text, str) and len(text) <= _MAX_BYTES and _is_list(text)
    }


def from_stream_end(tail: bytes) -> dict[str, str]:
    """A worker's timing headers, from the event that follows a stream's `[DONE]`."""
    _, found, rest = tail.rpartition(_EVENT)  # the answer itself may have these words
    for _, data in sse.event_data(rest) if found else ():
        try:
            return from_headers(msgspec.json.decode(data or b"", type=dict))
        except BAD_JSON:
            break
    return {}


def as_headers(record: RequestRecord) -> Headers:
    return tuple((name.lower().encode(), text.encode()) for name, text in _lists(record).items())


def as_event(record: RequestRecord) -> bytes:
    return b"%b\n%b" % (_EVENT, sse.event(msgspec.json.encode(_lists(record))))


def entries(record: RequestRecord) -> Iterator[Entry]:
    first_token_at = record.first_token_at or record.ended_at
    by_attempt = {leg.attempt: leg.worker for leg in record.legs if leg.role == "context"}
    by_id: dict[str, str] = {}  # a hand-off that reached nobody is used by a later attempt
    for leg in record.legs:
        if (id := leg.handoff_id) is not None:
            key = str(id)
            context = by_id[key] = by_attempt.get(leg.attempt) or by_id.get(key, "")
            if leg.outcome is OK:
                yield Entry(context, leg.worker, id, record.arrived_at, first_token_at)


def line(record: RequestRecord) -> dict[str, Any]:
    legs = {phase: record.last_leg(role) for role, phase in _PHASES.items()}
    complete = record.status == 200
    return {
        "schema_version": FORMAT_VERSION,
        "request_id": record.id.decode(),
        "status": "complete" if complete else "error",
        **{f"{phase}_server": leg and leg.worker for phase, leg in legs.items()},
        "disagg_server_arrival_time": record.arrived_at,
        "disagg_ctx_dispatch_time": record.legs[0].started_at,
        "disagg_server_first_token_time": record.first_token_at
        or (record.ended_at if complete else None),
        "disagg_server_end_time": record.ended_at,
        **{
            f"{phase}_perf_metrics": _worker_record(record, leg)
            for phase, leg in legs.items()
            if leg and leg.timing
        },
    }


def _lists(record: RequestRecord) -> dict[str, str]:
    """The timing headers' values. With several attempts or samples, they show the last."""
    now, start = monotonic(), record.arrived_at
    context, generation = map(record.last_leg, _PHASES)
    spans = {"queue": (start, record.legs[0].started_at)}
    if context is not None:
        spans["prefill"] = context.started_at, context.ended_at
    if generation is not None:
        first = generation.first_output_at
        spans["handoff"] = generation.started_at, first if context else 0
        spans["decode"] = first or generation.started_at, generation.ended_at
    spans |= {"ttft": (start, record.first_token_at or now), "e2e": (start, now)}
    ours = {
        _DURATIONS: [f"disagg_{n};dur={(b - a) * 1e3:.3f}" for n, (a, b) in spans.items() if b],
        _STAMPS: [f"disagg-start;ts={start:.6f}", f"disagg-end;ts={now:.6f}"],
    }
    lists = {name: list(items) for name, items in ours.items()}
    for leg in filter(None, (context, generation)):
        for name, text in (leg.timing or {}).items():
            lists.setdefault(name, []).append(re.sub(r"\bserver(?=[_-])", _PHASES[leg.role], text))
    for kept in (lists, {name: lists[name] for name in ours}, ours):
        joined = {name: ", ".join(items) for name, items in kept.items()}
        if sum(len(name) + len(text) + 4 for name, text in joined.items()) <= _MAX_BYTES:
            break
    return joined


def _worker_record(record: RequestRecord, leg: LegRecord) -> dict[str, Any]:
    """The times that a worker's headers imply, on its own clock."""
    timing = leg.timing or {}
    said = {
        name: float(n) for key in (_DURATIONS, _STAMPS) for name, n in _items(timing.get(key, ""))
    }
    times = {}
    if "start" in said:
        times["arrival_time"] = said["start"]
        since = {
            "queue": "first_scheduled_time",
            "ttft": "first_token_time",
            "e2e": "last_token_time",
        }
        times |= {
            field: said["start"] + said[key] / 1e3 for key, field in since.items() if key in said
        }
    stamps = {
        "end": "last_token_time",
        "kv-start": "kv_cache_transfer_start",
        "kv-end": "kv_cache_transfer_end",
    }
    times |= {field: said[key] for key, field in stamps.items() if key in said}
    return {"request_id": record.id.decode(), "perf_metrics": {"timing_metrics": times}}
