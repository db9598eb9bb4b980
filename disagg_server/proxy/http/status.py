"""The body of `/status`: this replica's view of the cluster, and every replica's requests."""

import asyncio
import time
from collections import defaultdict
from functools import reduce
from operator import itemgetter
from typing import Any

from msgspec.structs import asdict

from disagg_server import __version__
from disagg_server.common.config.models import Config
from disagg_server.proxy.http.cluster_view import ClusterView
from disagg_server.proxy.membership.actual import WAITS_FOR_OTHERS
from disagg_server.proxy.multiprocess.control_plane import ControlPlane
from disagg_server.proxy.multiprocess.statistics import Collect, Counts, add
from disagg_server.proxy.telemetry.histogram import counts_within
from disagg_server.proxy.telemetry.history import LISTED, Listing
from disagg_server.proxy.telemetry.metrics import BOUNDS, MetricTotals
from disagg_server.proxy.telemetry.summary import summarize

_DEPARTED_SECONDS = 600  # for which a worker that has left is still shown
_TENANT_SETTINGS = {
    "priority",
    "weight",
    "requests_per_minute",
    "tokens_per_minute",
    "max_concurrent_requests",
}


async def read_status(
    config: Config,
    view: ClusterView,
    control_plane: ControlPlane,
    listing: Listing,
    request_id: str | None,
) -> dict[str, Any]:
    """With a `request_id`, the lists are "running" and "recent", and have only that request."""

    async def lists() -> dict[str, Any]:
        found: dict[str, Any] = {}
        # The running ones first, so that a request that ends meanwhile is not missed.
        names: tuple[Listing, ...] = (listing,) if request_id is None else ("running", "recent")
        for name in names:
            requests = await control_plane.collect(Collect(name, request_id), everywhere=True)
            found[name] = sorted(requests, key=lambda each: tuple(each["rank"]))[:LISTED]
        return found

    counts, processes, requests = await asyncio.gather(
        control_plane.counts(), control_plane.collect(Collect("summary"), everywhere=True), lists()
    )
    return {**_own_status(config, view, counts), "replicas": _by_replica(processes), **requests}


def _by_replica(processes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The counters of two readings can be subtracted only if their `process_ids` are equal."""
    grouped: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
    for each in processes:
        grouped[each.get("replica") or each["proxy"]].append(each)
    return [
        {
            "name": name,
            "process_ids": sorted(map(itemgetter("process"), group)),
            "ejected": {url: why for each in group for url, why in each["ejected"].items()},
            "figures": reduce(add, map(itemgetter("figures"), group)),
        }
        for name, group in sorted(grouped.items())
    ]


def _own_status(config: Config, view: ClusterView, counts: Counts) -> dict[str, Any]:
    totals, now, readiness = counts["totals"], counts["now"], view.readiness
    workers, models = view.worker_states(counts), view.model_states()
    for worker in workers:
        worker["waits_for_others"] = worker["problem"] == WAITS_FOR_OTHERS
        for kind in ("prompt", "cached", "predicted"):
            key = worker["role"], worker["url"], kind
            worker[f"{kind}_tokens"] = totals["tokens"].get(key, 0)
    since = time.time() - _DEPARTED_SECONDS
    return {
        "version": __version__,
        "not_ready": "it is shutting down" if readiness.draining else readiness.problem,
        "warnings": view.warnings(),
        "dialect": view.membership.dialect,
        "model": next((name for name in sorted(models) if name and models[name]["is_ready"]), None),
        "models": models,
        "tenants": {
            name: settings.model_dump(include=_TENANT_SETTINGS)
            for name, settings in view.models.settings.tenants.items()
        },
        "routers": {
            "context": config.context.router.type,
            "generation": config.generation.router.type,
        },
        "shared_state": view.shared_state(),
        "processes": now["processes"],
        "in_flight": now["admitted_requests"],
        "queued": now["queued_requests"] + now["queued_prefills"],
        "workers": workers,
        "departed": [asdict(one) for one in view.membership.departed if one.left_at > since],
        **_released_totals(totals),
    }


def _released_totals(totals: MetricTotals) -> dict[str, Any]:
    """This replica's alone, for scripts. The page reads `replicas`."""
    summary = summarize(totals, ())
    names = ("prompt_tokens", "output_tokens", "retries", "resumed_streams")
    return {
        "totals": {"requests": summary.get("requests", {})}
        | {name: summary.get(name, 0) for name in names},
        "seconds": {
            name: {
                "bounds": BOUNDS[name],
                "counts": counts_within(BOUNDS[name], found),
                "sum": found["sum"],
            }
            for name, found in totals["seconds"].items()
        },
    }
