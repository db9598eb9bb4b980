"""The proxy's routes."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from disagg_server import __version__
from disagg_server.core.errors import ApiError
from disagg_server.core.request import CHAT, COMPLETIONS
from disagg_server.proxy import openapi
from disagg_server.proxy.cluster import Cluster
from disagg_server.proxy.completions import complete
from disagg_server.proxy.side_routes import SideRoutes


def create_app(cluster: Cluster) -> ASGIApp:
    """The caller runs and closes `cluster`."""
    api = _api(cluster)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path")
        if path in (COMPLETIONS, CHAT) and scope.get("method") == "POST":
            await complete(cluster, path, scope, receive, send)
        else:
            await api(scope, receive, send)

    return app


def _api(cluster: Cluster) -> FastAPI:
    api = FastAPI(
        title="disagg-server",
        summary="An OpenAI-compatible proxy for disaggregated LLM serving",
        version=__version__,
        redoc_url=None,
        exception_handlers={ApiError: _on_error, HTTPException: _on_error, Exception: _on_error},
    )
    side_routes = SideRoutes(cluster)

    class Completion(Response):
        """Serves a completion that reached FastAPI, as under a mounted prefix."""

        def __init__(self, path: str) -> None:
            super().__init__()
            self._path = path

        async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
            await complete(cluster, self._path, scope, receive, send)

    @api.post(COMPLETIONS, openapi_extra=openapi.COMPLETION)
    async def completions() -> Response:
        return Completion(COMPLETIONS)

    @api.post(CHAT, openapi_extra=openapi.CHAT_COMPLETION)
    async def chat_completions() -> Response:
        return Completion(CHAT)

    @api.get("/v1/models")
    async def models() -> Response:
        """The models, as a worker lists them."""
        return await side_routes.relay("/v1/models")

    @api.head("/health", include_in_schema=False)
    @api.get("/health")
    async def health() -> Response:
        """200 once every worker has been healthy, and 503 until then."""
        cluster.service()
        return Response()

    @api.get("/version")
    async def version() -> dict[str, str]:
        return {"version": __version__}

    @api.get("/cluster_info")
    async def cluster_info() -> dict[str, Any]:
        """The workers, their load, and whether the proxy is ready."""
        return cluster.info()

    taken = {route.path for route in api.routes if isinstance(route, APIRoute)}
    for path in dict.fromkeys(cluster.config.proxy.relay_paths):
        if path not in taken:
            for method in ("GET", "POST"):
                api.add_api_route(
                    path, _relay(side_routes, path), methods=[method], tags=["relayed to a worker"]
                )
    return api


def _relay(side_routes: SideRoutes, path: str) -> Callable[[Request], Awaitable[Response]]:
    async def relay(request: Request) -> Response:
        body = await request.body() if request.method == "POST" else None
        return await side_routes.relay(path, body)

    return relay


async def _on_error(request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        headers.update(error.headers or {})
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The proxy failed; its log has the cause.")
    headers.update((name.decode(), value.decode("latin-1")) for name, value in error.headers)
    return Response(error.body(), error.status, headers, media_type="application/json")
