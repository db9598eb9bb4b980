"""The routes for operators: metrics, timings, and the status page with its data."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import HTMLResponse

from disagg_server.common.config.models import Config
from disagg_server.common.core.fields import encode
from disagg_server.proxy.http import openapi
from disagg_server.proxy.http.cluster_view import ClusterView
from disagg_server.proxy.http.page import PAGE_PATH, page
from disagg_server.proxy.http.status import read_status
from disagg_server.proxy.membership.messages import JoinTimings
from disagg_server.proxy.multiprocess.control_plane import ControlPlane
from disagg_server.proxy.multiprocess.statistics import Collect
from disagg_server.proxy.telemetry.history import Listing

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
        show: Annotated[Listing, Query(description="Which list of requests to give")] = "recent",
    ) -> Response:
        """What the status page shows. Its shape may change between releases."""
        return _json(await read_status(config, view, control_plane, show, request))

    return routes


def _json(content: object) -> Response:
    return Response(
        encode(content), media_type="application/json", headers={"cache-control": "no-store"}
    )
