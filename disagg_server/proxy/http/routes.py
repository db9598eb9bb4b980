"""The proxy's routes."""

from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from disagg_server import __version__
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.request import CHAT, COMPLETIONS
from disagg_server.proxy.app import ProxyApp
from disagg_server.proxy.http import openapi
from disagg_server.proxy.http.admin import ADMIN_PATHS, admin_routes
from disagg_server.proxy.http.api_keys import OPEN_PATHS, Keys, require_key
from disagg_server.proxy.http.completions import Completions
from disagg_server.proxy.http.handler import Handler, RequestHandler, error_response
from disagg_server.proxy.http.info import cluster_info
from disagg_server.proxy.http.observe import observe_routes
from disagg_server.proxy.http.page import PAGE_PATH
from disagg_server.proxy.http.side_routes import SideRoutes
from disagg_server.proxy.http.store_routes import STORE_PATHS, store_routes
from disagg_server.proxy.membership.sources.choose import serves_store

_MODELS = "/v1/models"


def create_app(cluster: ProxyApp) -> ASGIApp:
    """The caller runs and closes `cluster`."""
    gate, complete = cluster.gate, Completions(cluster).complete
    api = _api(cluster, gate, complete)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path")
        if path in (COMPLETIONS, CHAT) and scope.get("method") == "POST":
            await gate.serve(complete, path, scope, receive, send)
        else:
            await api(scope, receive, send)

    settings, unlocked = cluster.config.proxy, {*OPEN_PATHS, PAGE_PATH}
    if serves_store(cluster.config):
        api.router.routes += store_routes(cluster).routes
        unlocked |= STORE_PATHS
    if settings.admin_key:
        api.router.routes += admin_routes(cluster, Keys([settings.admin_key])).routes
        unlocked |= ADMIN_PATHS  # they have a key of their own
    keys = settings.api_keys
    return require_key(app, Keys(keys), unlocked, gate) if keys else app


class _Gated(Response):
    """Hands a request that FastAPI has routed, and not read, to the gate."""

    def __init__(self, gate: RequestHandler, handler: Handler, path: str) -> None:
        super().__init__()
        self._serve = partial(gate.serve, handler, path)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(scope, receive, send)


def _api(cluster: ProxyApp, gate: RequestHandler, complete: Handler) -> FastAPI:
    api = FastAPI(
        title="disagg-server",
        summary="An OpenAI-compatible proxy for disaggregated LLM serving",
        version=__version__,
        redoc_url=None,
        redirect_slashes=False,  # a redirect would echo the client's Host header
        exception_handlers=dict.fromkeys(
            (ApiError, HTTPException, RequestValidationError, Exception), _on_error
        ),
    )
    relay = SideRoutes(cluster).relay

    def add(method: str, path: str, handler: Handler, name: str, spec: dict[str, Any]) -> None:
        async def route() -> Response:
            return _Gated(gate, handler, path)

        api.add_api_route(path, route, methods=[method], name=name, openapi_extra=spec)

    # FastAPI sees a completion only under a mounted prefix.
    add("POST", COMPLETIONS, complete, "completions", openapi.COMPLETION)
    add("POST", CHAT, complete, "chat_completions", openapi.CHAT_COMPLETION)
    add("GET", _MODELS, relay, "models", openapi.MODELS)

    @api.head("/health", include_in_schema=False)
    @api.get("/health", response_class=Response, openapi_extra=openapi.MAY_FAIL)
    async def health() -> Response:
        """200 while each role has enough healthy workers, and 503 once shutdown has begun."""
        if gate.draining:
            raise ApiError(503, "The server is shutting down.", code="shutting_down")
        cluster.service()
        return Response()

    @api.head("/live", include_in_schema=False)
    @api.get("/live", response_class=Response)
    async def live() -> Response:
        """200 for as long as the process answers."""
        return Response()

    @api.get("/version", openapi_extra=openapi.MAY_FAIL)
    async def version() -> dict[str, str]:
        return {"version": __version__}

    @api.get("/cluster_info", openapi_extra=openapi.MAY_FAIL)
    async def describe_cluster() -> dict[str, Any]:
        """The workers, their load, the refusals, and whether the proxy is ready."""
        return cluster_info(cluster, await cluster.hub.counts())

    api.router.routes += observe_routes(cluster).routes
    taken = {route.path for route in api.routes if isinstance(route, APIRoute)}
    for path in dict.fromkeys(cluster.config.proxy.relay_paths):
        if path not in taken:
            add("GET", path, relay, "relay", openapi.RELAYED_GET)
            add("POST", path, relay, "relay", openapi.RELAYED_POST)
    if cluster.config.proxy.api_keys:
        openapi.require_bearer(api.openapi(), OPEN_PATHS)  # FastAPI keeps this dict
    return api


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        headers = ((b"allow", _methods(request).encode()),) if error.status_code == 405 else ()
        error = ApiError(error.status_code, message, headers=headers)
    elif isinstance(error, RequestValidationError):
        name, problem = error.errors()[0]["loc"][-1], error.errors()[0]["msg"]
        error = ApiError(400, f"`{name}`: {problem}.", param=str(name))
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The proxy failed; its log has the cause.")
    return error_response(error)


def _methods(request: Request) -> str:
    """Starlette names only those of a path's first route."""
    routes = [r for r in request.app.routes if r.matches(request.scope)[0] is not Match.NONE]
    return ", ".join(sorted(method for route in routes for method in route.methods))
