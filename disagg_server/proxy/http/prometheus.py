"""The counts of all processes, in Prometheus's format: our names, and TensorRT-LLM's."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from disagg_server import __version__
from disagg_server.common.core.roles import ROLES
from disagg_server.proxy.app import ProxyApp
from disagg_server.proxy.health.failure import Kind
from disagg_server.proxy.http.info import worker_states
from disagg_server.proxy.multiprocess.control_plane import Counts
from disagg_server.proxy.telemetry.metrics import BOUNDS, RELAYED, SHORT, Histogram, notes_by_reason
from disagg_server.proxy.telemetry.record import CANCELLED, OK

_TIMES = {
    "queue": "From a request's arrival until its first leg is sent",
    "prefill": "A context leg",
    "handoff": "From sending a hand-off until its first output, in a stream. Where both legs "
    "start at once, that includes the prefill",
    "first_token": "From a stream's arrival until its first output",
    "inter_token": "Between a stream's events: each gap counts as the mean of its leg",
    "request": "From a request's arrival until the end of its answer",
}
_THEIR_TIMES = {
    "queue_latency_seconds": "queue",
    "ctx_first_token_latency_seconds": "prefill",
    "ctx_complete_latency_seconds": "context_leg",
    "ctx_per_token_latency_seconds": None,  # a context leg is never streamed
    "gen_first_token_latency_seconds": "handoff",
    "gen_complete_latency_seconds": "generation_leg",
    "gen_per_token_latency_seconds": "inter_token",
}
_TOKENS = {
    "prompt": "Tokens of the prompts that a worker has taken",
    "cached": "Of those, the tokens that it reported as cached",
    "predicted": "Of those, the tokens that routing thought cached",
}
_MODES = {True: "stream", False: "whole", None: "unknown"}
_RETRIED = [kind.value for kind in Kind if kind is not Kind.REFUSED]
# Prometheus sees no increase in a series' first sample, so all that are expected start at 0.
_OUTCOMES = [OK, CANCELLED, *(kind.value for kind in Kind)]
_UNSPLIT = ["best_of", "beam_search", "prompt_embeds", "prompt_logprobs"]
_UNREAD_ENDINGS = {
    "invalid": (400,),
    "turned_away": (429, 503),
    "client_left": (499,),
    "internal_error": (500,),
}
_ENDINGS = _UNREAD_ENDINGS | {
    OK: (200,),
    "refused_by_worker": (400,),
    "turned_away": (503, 504),
    "failed": (429, 500, 502, 503, 504),
}


class _Snapshot(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def snapshot(cluster: ProxyApp, counts: Counts) -> CollectorRegistry:
    """Quick. `render` is not, for a large fleet, but may run in a thread."""
    totals = counts["totals"]
    families = [
        *_requests(totals),
        *_faults(cluster, totals),
        *_workers(cluster, counts),
        *_state(cluster, counts["now"]),
        *_as_tensorrt_llm(totals),
    ]
    registry = CollectorRegistry()
    registry.register(_Snapshot(families))
    return registry


render = generate_latest


def _requests(totals: Counts) -> Iterator[Metric]:
    rows: dict[tuple[str, ...], float] = {
        (route, mode, outcome, str(status)): 0
        for route in ("completions", "chat")
        for stream, mode in _MODES.items()
        for outcome, statuses in (_UNREAD_ENDINGS if stream is None else _ENDINGS).items()
        for status in statuses
    }
    for (route, stream, outcome, status), count in totals["requests"].items():
        rows[route, _MODES[stream], outcome, str(status)] = count
    labels = "route mode outcome status"
    yield _counter("disagg_requests", "Requests that have ended", labels, rows)
    yield _counter("disagg_output_tokens", "Tokens generated", "", {(): totals["output_tokens"]})
    for name, meaning in _TIMES.items():
        yield _histogram(f"disagg_{name}_seconds", meaning, totals, name)


def _faults(cluster: ProxyApp, totals: Counts) -> Iterator[Metric]:
    retries: dict[tuple[str, ...], float] = {(r, reason): 0 for r in ROLES for reason in _RETRIED}
    retries |= {key[1:]: count for key, count in totals["notes"].items() if key[0] == "retry"}
    yield _counter("disagg_retries", "Failed legs that were tried again", "role reason", retries)
    for name, kind, meaning, known in (
        (
            "denied_retries",
            "retry_denied",
            "Retries that were not made",
            ["over_budget", "poison_request"],
        ),
        ("resumed_streams", "resume", "Streams that moved to another worker", _RETRIED),
        (
            "skipped_prefills",
            "skipped_prefill",
            "Context legs that did not pay",
            ["cached", "overflow"],
        ),
        ("unsplit_requests", "unsplit", "Requests that the engine cannot split", _UNSPLIT),
    ):
        found = dict.fromkeys(known, 0) | notes_by_reason(totals, kind)
        yield _counter(f"disagg_{name}", meaning, "reason", {(k,): n for k, n in found.items()})
    refusals = {(reason,): count for reason, count in totals["refusals"].items()}
    yield _counter("disagg_refusals", "Clients turned away by a guard", "reason", refusals)
    feeds = cluster.feeds.items()
    gaps = {(url, reason): count for url, feed in feeds for reason, count in feed.gaps.items()}
    yield _counter(
        "disagg_kv_event_gaps", "Times that KV events were missed", "worker reason", gaps
    )
    live = {(url,): feed.live for url, feed in feeds}
    yield _gauge("disagg_kv_events_live", "Whether its KV events are being read", "worker", live)


def _workers(cluster: ProxyApp, counts: Counts) -> Iterator[Metric]:
    totals, labels = counts["totals"], "role worker"
    workers = {(each["role"], each["url"]): each for each in worker_states(cluster, counts)}
    up = {seat: each["state"] == "serving" for seat, each in workers.items()}
    yield _gauge("disagg_worker_up", "Whether a worker gets traffic", labels, up)
    states = {(*seat, each["state"]): 1 for seat, each in workers.items()}
    yield _gauge("disagg_worker_state", "1 for a worker's state", labels + " state", states)
    loads = {seat: each["in_flight"] for seat, each in workers.items()}
    yield _gauge("disagg_worker_in_flight", "A worker's requests from this proxy", labels, loads)
    legs = {(*seat, outcome): 0 for seat in workers for outcome in _OUTCOMES}
    legs |= {key: count for key, count in totals["legs"].items() if key[:2] in workers}
    yield _counter("disagg_worker_legs", "Legs, by how they ended", labels + " outcome", legs)
    for kind, meaning in _TOKENS.items():
        tokens = {seat: totals["tokens"].get((*seat, kind), 0) for seat in workers}
        yield _counter(f"disagg_worker_{kind}_tokens", meaning, labels, tokens)


def _state(cluster: ProxyApp, now: Counts) -> Iterator[Metric]:
    build = {(__version__, cluster.fleet.dialect or ""): 1}
    yield _gauge("disagg_build_info", "Always 1", "version dialect", build)
    for name, meaning, figure in (
        ("ready", "Whether /health is 200", not cluster.not_ready and not cluster.gate.draining),
        ("processes", "Serving processes", now["processes"]),
        ("requests_in_flight", "Requests that have been admitted", now["admitted_requests"]),
        ("queued_requests", "Requests that wait for admission", now["queued_requests"]),
        ("queued_prefills", "Prompts that wait for a context worker", now["queued_prefills"]),
        ("buffered_bytes", "Of requests' bodies", now["buffered_bytes"]),
    ):
        yield _gauge(f"disagg_{name}", meaning, "", {(): figure})


def _as_tensorrt_llm(totals: Counts) -> Iterator[Metric]:
    sums: Counter[str] = Counter()
    endings = {
        OK: "total_responses",
        "invalid": "validation_exceptions",
        "internal_error": "internal_errors",
    }
    modes = {True: "stream_requests", False: "nonstream_requests"}
    for (route, stream, outcome, _), count in totals["requests"].items():
        if route != RELAYED:
            ending = None if outcome == "client_left" else endings.get(outcome, "http_exceptions")
            sums.update(
                dict.fromkeys(filter(None, ("total_requests", modes.get(stream), ending)), count)
            )
    names = ["total_requests", *modes.values(), *endings.values(), "http_exceptions"]
    for role, prefix in zip(ROLES, ("ctx", "gen"), strict=True):
        legs: Counter[str] = Counter()
        for (each, _, outcome), count in totals["legs"].items():
            legs[outcome] += count * (each == role)
        figures = {
            "total": legs.total(),
            "completed": legs[OK],
            "error": legs.total() - legs[OK] - legs[CANCELLED],
            "retry": sum(n for key, n in totals["notes"].items() if key[:2] == ("retry", role)),
        }
        sums.update({f"{prefix}_{what}_requests": count for what, count in figures.items()})
        names += [f"{prefix}_{what}_requests" for what in figures]
    for name in names:
        yield _counter(name, "As in TensorRT-LLM", "", {(): sums[name]})
    for name, ours in _THEIR_TIMES.items():
        yield _histogram(name, "As in TensorRT-LLM", totals, ours)


def _counter(name: str, meaning: str, labels: str, rows: Mapping[Any, float]) -> Metric:
    family = CounterMetricFamily(name, meaning, labels=labels.split())
    for values, figure in rows.items():
        family.add_metric(list(map(str, values)), figure)
    return family


def _gauge(name: str, meaning: str, labels: str, rows: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=labels.split())
    for values, figure in rows.items():
        family.add_metric(values, figure)
    return family


def _histogram(name: str, meaning: str, totals: Counts, key: str | None) -> Metric:
    bounds, found = (
        (BOUNDS[key], totals["seconds"][key]) if key else (SHORT, Histogram(SHORT).totals())
    )
    edges = [*map(str, bounds), "+Inf"]
    buckets = zip(edges, accumulate(found[at] for at in range(len(edges))), strict=True)
    return HistogramMetricFamily(name, meaning, list(buckets), found["sum"])
