"""The counts of all processes, in Prometheus's format: our names, and TensorRT-LLM's."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate, product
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
from disagg_server.proxy.health.failure import Kind
from disagg_server.proxy.http.cluster_view import ClusterView
from disagg_server.proxy.multiprocess.statistics import Counts, Gauges, Totals
from disagg_server.proxy.telemetry.histogram import LONG, SHORT, HistogramTotals, counts_within
from disagg_server.proxy.telemetry.metrics import BOUNDS, RELAYED, notes_by_reason
from disagg_server.proxy.telemetry.record import CANCELLED, OK

_TIMES = {
    "queue": "From a request's arrival until its first leg is sent",
    "prefill": "A context leg",
    "handoff": "From sending a hand-off until its first output, in a stream. Where both legs "
    "start at once, that includes the prefill",
    "first_token": "From a stream's arrival until its first output",
    "inter_token": "Between a stream's events: each gap counts as the mean of those around it",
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
_TENANT_TOKENS = {
    "prompt": "Tokens of a tenant's prompts, once for each request",
    "cached": "Of those, the tokens that were cached",
    "output": "Tokens of a tenant's answers",
}
_NO_TIMES: HistogramTotals = {"sum": 0}
_MAX_ZEROED_PAIRS = 2000  # of a tenant and a model. With more, a series starts at its first use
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


def snapshot(view: ClusterView, counts: Counts) -> CollectorRegistry:
    """Copy the numbers, so that `render`, which is slow with many workers, can run in a thread."""
    totals = counts["totals"]
    families = [
        *_requests(totals),
        *_faults(view, totals),
        *_workers(view, counts),
        *_models(view, totals),
        *_tenants(view, totals),
        *_state(view, counts["now"]),
        *_shared_state(view),
        *_as_tensorrt_llm(totals),
    ]
    registry = CollectorRegistry()
    registry.register(_Snapshot(families))
    return registry


render = generate_latest


def _requests(totals: Totals) -> Iterator[Metric]:
    rows: dict[tuple[str, ...], float] = {
        (route, mode, outcome, str(status)): 0
        for route in ("completions", "chat", "responses", "messages")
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
        yield _histogram(f"disagg_{name}_seconds", meaning, BOUNDS[name], totals["seconds"][name])


def _faults(view: ClusterView, totals: Totals) -> Iterator[Metric]:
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
            ["cached", "overflow", "auto", "aggregated"],
        ),
        ("unsplit_requests", "unsplit", "Requests that the engine cannot split", _UNSPLIT),
    ):
        found = dict.fromkeys(known, 0) | notes_by_reason(totals, kind)
        yield _counter(f"disagg_{name}", meaning, "reason", {(k,): n for k, n in found.items()})
    refusals = {(reason,): count for reason, count in totals["refusals"].items()}
    yield _counter("disagg_refusals", "Clients turned away by a guard", "reason", refusals)
    readers = view.kv_readers.items()
    gaps = {
        (url, reason): count for url, reader in readers for reason, count in reader.gaps.items()
    }
    yield _counter(
        "disagg_kv_event_gaps", "Times that KV events were missed", "worker reason", gaps
    )
    live = {(url,): reader.live for url, reader in readers}
    yield _gauge("disagg_kv_events_live", "Whether its KV events are being read", "worker", live)


def _workers(view: ClusterView, counts: Counts) -> Iterator[Metric]:
    totals, labels = counts["totals"], "role worker"
    workers = {(each["role"], each["url"]): each for each in view.worker_states(counts)}
    up = {key: each["state"] == "serving" for key, each in workers.items()}
    yield _gauge("disagg_worker_up", "Whether a worker gets traffic", labels, up)
    states = {(*key, each["state"]): 1 for key, each in workers.items()}
    yield _gauge("disagg_worker_state", "1 for a worker's state", labels + " state", states)
    loads = {key: each["in_flight"] for key, each in workers.items()}
    yield _gauge("disagg_worker_in_flight", "A worker's requests from this proxy", labels, loads)
    legs = {(*key, outcome): 0 for key in workers for outcome in _OUTCOMES}
    legs |= {key: count for key, count in totals["legs"].items() if key[:2] in workers}
    yield _counter("disagg_worker_legs", "Legs, by how they ended", labels + " outcome", legs)
    for kind, meaning in _TOKENS.items():
        tokens = {key: totals["tokens"].get((*key, kind), 0) for key in workers}
        yield _counter(f"disagg_worker_{kind}_tokens", meaning, labels, tokens)


def _models(view: ClusterView, totals: Totals) -> Iterator[Metric]:
    models, labels = view.model_states(), "model revision"
    ready = {(name,): state["is_ready"] for name, state in models.items()}
    yield _gauge("disagg_model_ready", "Whether a model can be served", "model", ready)
    meaning = "The workers that a model's load calls for"
    yield _gauge("disagg_wanted_workers", meaning, "model role", view.wanted_workers())
    requests = {(id.model, id.revision, each): 0 for id in view.models.pools for each in _ENDINGS}
    requests |= totals["model_requests"]
    meaning = "Requests for a model that have ended"
    yield _counter("disagg_model_requests", meaning, labels + " outcome", requests)
    name = "disagg_model_first_token_seconds"
    times = HistogramMetricFamily(name, _TIMES["first_token"], labels=labels.split())
    observed = {(id.model, id.revision): _NO_TIMES for id in view.models.pools}
    for key, found in (observed | totals["model_first_token"]).items():
        times.add_metric(key, _buckets(BOUNDS["first_token"], found), found["sum"])
    yield times
    workers = {
        (one.role, one.url, one.pool.model, one.revision, one.version or ""): 1
        for one in view.membership.workers
        if one.pool is not None
    }
    meaning = "Always 1. It joins a worker's series to its model"
    yield _gauge("disagg_worker_info", meaning, f"role worker {labels} version", workers)


def _tenants(view: ClusterView, totals: Totals) -> Iterator[Metric]:
    tenants, models = view.models.settings.tenants, view.models.models
    if not (tenants or totals["tenant_requests"]):
        return
    few = len(tenants) * len(models) <= _MAX_ZEROED_PAIRS
    pairs = list(product(tenants, models)) if few else []
    requests = {(*pair, OK): 0 for pair in pairs} | totals["tenant_requests"]
    meaning = "A tenant's requests that have ended"
    yield _counter("disagg_tenant_requests", meaning, "tenant model outcome", requests)
    for kind, meaning in _TENANT_TOKENS.items():
        rows = dict.fromkeys(pairs, 0)
        rows |= {key[:2]: n for key, n in totals["tenant_tokens"].items() if key[2] == kind}
        yield _counter(f"disagg_tenant_{kind}_tokens", meaning, "tenant model", rows)


def _state(view: ClusterView, now: Gauges) -> Iterator[Metric]:
    build = {(__version__, view.membership.dialect or ""): 1}
    yield _gauge("disagg_build_info", "Always 1", "version dialect", build)
    for name, meaning, figure in (
        (
            "ready",
            "Whether /health is 200",
            not (view.readiness.problem or view.readiness.draining),
        ),
        ("processes", "Serving processes", now["processes"]),
        ("requests_in_flight", "Requests that have been admitted", now["admitted_requests"]),
        ("queued_requests", "Requests that wait for admission", now["queued_requests"]),
        ("queued_prefills", "Prompts that wait for a context worker", now["queued_prefills"]),
        ("buffered_bytes", "Of requests' bodies", now["buffered_bytes"]),
    ):
        yield _gauge(f"disagg_{name}", meaning, "", {(): figure})
    waiting = {(model,): count for model, count in now["waiting_requests"].items()}
    yield _gauge(
        "disagg_waiting_requests", "Requests that wait for a model's workers", "model", waiting
    )
    overloaded = {(model,): count > 0 for model, count in now["overloaded"].items()}
    yield _gauge("disagg_overloaded", "Whether load is being shed", "model", overloaded)


def _shared_state(view: ClusterView) -> Iterator[Metric]:
    if (state := view.shared) is None:
        return
    for family, name, meaning, figure in (
        (_gauge, "shared_state_up", "Whether the store answers", state.problem is None),
        (_counter, "shared_state_outages", "Times that the store went away", state.outages),
        (_counter, "shared_state_skipped_records", "Unreadable or unsigned", state.skipped_records),
        (_gauge, "replicas", "This one and those that it knows of", state.count),
        (_gauge, "leader", "Whether this replica is the leader", state.leader == state.name),
    ):
        yield family(f"disagg_{name}", meaning, "", {(): figure})


def _as_tensorrt_llm(totals: Totals) -> Iterator[Metric]:
    sums: Counter[str] = Counter()
    endings = {
        OK: "total_responses",
        "invalid": "validation_exceptions",
        "internal_error": "internal_errors",
    }
    modes: dict[bool | None, str] = {True: "stream_requests", False: "nonstream_requests"}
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
        bounds = LONG if "complete" in name else SHORT
        found = totals["seconds"][ours] if ours else _NO_TIMES
        yield _histogram(name, "As in TensorRT-LLM", bounds, found)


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


def _histogram(
    name: str, meaning: str, bounds: tuple[float, ...], found: HistogramTotals
) -> Metric:
    return HistogramMetricFamily(name, meaning, _buckets(bounds, found), found["sum"])


def _buckets(bounds: tuple[float, ...], found: HistogramTotals) -> list[tuple[str, float]]:
    edges = [*map(str, bounds), "+Inf"]
    return list(zip(edges, accumulate(counts_within(bounds, found)), strict=True))
