"""The routes for operators: metrics, timings, and the status page with its data."""

import asyncio
from operator import itemgetter
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from fastapi.responses import HTMLResponse

from disagg_server import __version__
from disagg_server.common.config.models import Config
from disagg_server.common.core.fields import encode
from disagg_server.proxy.http import openapi
from disagg_server.proxy.http.cluster_view import ClusterView
from disagg_server.proxy.http.page import PAGE_PATH, page
from disagg_server.proxy.membership.messages import JoinTimings
from disagg_server.proxy.multiprocess.control_plane import ControlPlane
from disagg_server.proxy.multiprocess.statistics import Collect, Counts
from disagg_server.proxy.telemetry.histogram import counts_by_middle, counts_within
from disagg_server.proxy.telemetry.history import LISTED, Listing
from disagg_server.proxy.telemetry.metrics import BOUNDS, RELAYED, notes_by_reason

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


class _Text(Response):
    media_type = "text/plain"


def observe_routes(config: Config, view: ClusterView, control_plane: ControlPlane) -> APIRouter:
    routes = APIRouter(tags=["observability"])

    @routes.get("/metrics", response_class=_Text, openapi_extra=openapi.MAY_FAIL)
    @routes.get("/metrics/", include_in_schema=False)
    @routes.get("/prometheus/metrics", include_in_schema=False)
    @routes.get("/prometheus/metrics/", include_in_schema=False)
    async def metrics() -> Response:
        """For Prometheus. Also at /prometheus/metrics."""
        from disagg_server.proxy.http import prometheus  # its library would slow start-up

        snapshot = prometheus.snapshot(view, await control_plane.counts())
        text = await asyncio.to_thread(prometheus.render, snapshot)
        return Response(text, media_type=_PROMETHEUS_TEXT)

    @routes.get("/perf_metrics", openapi_extra=openapi.MAY_FAIL)
    async def perf_metrics() -> Response:
        """Each finished request once, with its workers' own timings, as in TensorRT-LLM."""
        timings = await control_plane.collect(Collect("timings"))
        return _json(await control_plane.execute(JoinTimings(timings)))

    @routes.api_route(PAGE_PATH, methods=["GET", "HEAD"], include_in_schema=False)
    async def status_page() -> Response:
        html, headers = page()
        return HTMLResponse(html, headers=headers)

    @routes.get("/status", openapi_extra=openapi.MAY_FAIL)
    async def status(
        request: Annotated[str | None, Query(description="Only this request's id")] = None,
        show: Annotated[Listing, Query(description="A list of requests to add")] = "recent",
    ) -> Response:
        """What the status page shows. Its shape may change between releases."""
        summary = _status(config, view, await control_plane.counts())
        # The running ones first, so that a request that ends meanwhile is not missed.
        listings: tuple[Listing, ...] = (show if request is None else "running", "recent")
        for listing in dict.fromkeys(listings):
            found = await control_plane.collect(Collect(listing, request))
            summary[listing] = sorted(found, key=itemgetter("rank"))[:LISTED]
        return _json(summary)

    return routes


def _status(config: Config, view: ClusterView, counts: Counts) -> dict[str, Any]:
    totals, now, readiness = counts["totals"], counts["now"], view.readiness
    requests: dict[str, int] = {}
    for (route, _, outcome, _), count in totals["requests"].items():
        if route != RELAYED:
            requests[outcome] = requests.get(outcome, 0) + count
    workers, models = view.worker_states(counts), view.model_states()
    for worker in workers:
        for kind in ("prompt", "cached", "predicted"):
            worker[f"{kind}_tokens"] = totals["tokens"].get(
                (worker["role"], worker["url"], kind), 0
            )
    return {
        "version": __version__,
        "not_ready": "it is shutting down" if readiness.draining else readiness.problem,
        "warnings": view.membership.warnings,
        "dialect": view.membership.dialect,
        "model": next((name for name in sorted(models) if name and models[name]["is_ready"]), None),
        "models": models,
        "routers": {
            "context": config.context.router.type,
            "generation": config.generation.router.type,
        },
        "processes": now["processes"],
        "in_flight": now["admitted_requests"],
        "queued": now["queued_requests"] + now["queued_prefills"],
        "workers": workers,
        "totals": {
            "requests": requests,
            "prompt_tokens": sum(n for key, n in totals["tokens"].items() if key[2] == "prompt"),
            "output_tokens": totals["output_tokens"],
            "retries": sum(notes_by_reason(totals, "retry").values()),
            "resumed_streams": sum(notes_by_reason(totals, "resume").values()),
        },
        "seconds": {
            name: {
                "bounds": BOUNDS[name],
                "counts": counts_within(BOUNDS[name], found),
                "samples": counts_by_middle(found),
                "sum": found["sum"],
            }
            for name, found in totals["seconds"].items()
        },
    }


def _json(content: object) -> Response:
    return Response(
        encode(content), media_type="application/json", headers={"cache-control": "no-store"}
    )
