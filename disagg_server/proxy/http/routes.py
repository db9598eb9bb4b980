"""The proxy's routes."""

from collections.abc import Awaitable
from functools import partial
from typing import Any

import httpx
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from disagg_server import __version__
from disagg_server.common.config.models import Config
from disagg_server.common.core.errors import ApiError, drop_tracebacks
from disagg_server.common.core.request import CHAT, COMPLETIONS, MESSAGES, MODELS, RESPONSES
from disagg_server.common.net.docs_page import docs_routes
from disagg_server.proxy.http import openapi
from disagg_server.proxy.http.access import OPEN_PATHS, Access
from disagg_server.proxy.http.admin import ADMIN_PATHS, admin_routes
from disagg_server.proxy.http.cluster_view import ClusterView
from disagg_server.proxy.http.completions import Completions
from disagg_server.proxy.http.errors import error_response, route_path
from disagg_server.proxy.http.gateway import with_cors, with_root_path
from disagg_server.proxy.http.handler import Handler, RequestHandler
from disagg_server.proxy.http.messages import MessagesHandlers
from disagg_server.proxy.http.models import ModelsHandlers
from disagg_server.proxy.http.observe import observe_routes
from disagg_server.proxy.http.page import PAGE_PATH
from disagg_server.proxy.http.responses import ResponsesHandlers
from disagg_server.proxy.http.side_routes import SideRoutes
from disagg_server.proxy.http.store_routes import STORE_PATHS, store_routes
from disagg_server.proxy.http.translator import Translator
from disagg_server.proxy.membership.sources.choose import serves_store
from disagg_server.proxy.multiprocess.control_plane import ControlPlane
from disagg_server.proxy.tenants.keys import Keyring

_COUNT_TOKENS = MESSAGES + "/count_tokens"


def create_app(
    config: Config,
    handler: RequestHandler,
    keyring: Keyring,
    completions: Completions,
    side_routes: SideRoutes,
    view: ClusterView,
    control_plane: ControlPlane,
    workers: httpx.AsyncClient,
) -> ASGIApp:
    """All the routes. `workers` is the client with which the admin API calls workers."""
    settings, api = config.proxy, _fastapi()
    translator, relay = Translator(settings, completions), side_routes.relay
    responses = ResponsesHandlers(settings, translator, control_plane.responses, handler.bodies)
    messages = MessagesHandlers(translator, side_routes)
    models = ModelsHandlers(view, side_routes)
    generating: dict[str, Handler] = {
        COMPLETIONS: completions.complete,
        CHAT: completions.complete,
        RESPONSES: responses.create,
        MESSAGES: messages.create,
    }

    def add(method: str, path: str, serve: Handler, name: str, spec: dict[str, Any] | None) -> None:
        """A route with no `spec` is left out of the OpenAPI page."""

        async def route() -> Response:
            return _Delegated(partial(handler.serve, serve, path))

        api.add_api_route(
            path,
            route,
            methods=[method],
            name=name,
            openapi_extra=spec,
            include_in_schema=bool(spec),
        )

    # `app` takes these four first. They are here for the OpenAPI page and for a 405.
    add("POST", COMPLETIONS, completions.complete, "completions", openapi.COMPLETION)
    add("POST", CHAT, completions.complete, "chat_completions", openapi.CHAT_COMPLETION)
    add("POST", RESPONSES, responses.create, "responses", openapi.RESPONSE)
    add("POST", MESSAGES, messages.create, "messages", openapi.MESSAGE)
    add("GET", RESPONSES + "/{id}", responses.retrieve, "get_response", openapi.GET_RESPONSE)
    add("DELETE", RESPONSES + "/{id}", responses.delete, "delete_response", openapi.DELETE_RESPONSE)
    add("POST", _COUNT_TOKENS, messages.count_tokens, "count_tokens", openapi.COUNT_TOKENS)
    add("GET", MODELS, models.list_all, "models", openapi.MODELS)
    add("GET", MODELS + "/{id:path}", models.retrieve, "model", openapi.MODEL)
    routers = _state_routes(view, control_plane), observe_routes(config, view, control_plane)
    for_operators = [route for each in routers for route in each.routes if isinstance(route, Route)]
    api.router.routes += for_operators
    taken = {route.path for route in api.routes if isinstance(route, APIRoute)}
    for path in dict.fromkeys(settings.relay_paths):
        if path not in taken or path in (RESPONSES, MESSAGES, _COUNT_TOKENS):  # ours are POSTs
            add("GET", path, relay, "relay", openapi.relayed("GET", path))
        if path not in taken:
            add("POST", path, relay, "relay", openapi.relayed("POST", path))
    add("POST", RESPONSES + "/compact", responses.compact, "compact", None)
    open_spec = api.openapi

    def spec() -> dict[str, Any]:
        """On demand, since FastAPI learns a mount's prefix from the first request for it."""
        return openapi.with_bearer(open_spec, OPEN_PATHS) if keyring.needs_key else open_spec()

    api.openapi = spec  # type: ignore[method-assign]

    exempt = {*OPEN_PATHS, PAGE_PATH}
    if serves_store(config):
        api.router.routes += store_routes(settings.store_networks, control_plane).routes
        exempt |= STORE_PATHS
    if settings.admin_key:
        api.router.routes += admin_routes(view, control_plane, workers, keyring).routes
        exempt |= ADMIN_PATHS  # they have a key of their own
    access = Access(keyring, handler.refusals, exempt, for_operators)

    def app(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """Not a coroutine: each one above a wait costs CPU at every wake-up."""
        path = route_path(scope)
        serve = generating.get(path) if scope["method"] == "POST" else None
        if not keyring.is_empty:
            try:
                access.check(scope, path, is_completion=serve is not None)
            except ApiError as error:
                drop_tracebacks(error)
                return handler.refuse(error, scope, receive, send)
        # Completions bypass FastAPI, whose own work would cost more than all of ours.
        if serve is not None:
            return handler.serve(serve, path, scope, receive, send)
        return api(scope, receive, send)

    outer = with_root_path(app, settings.root_path) if settings.root_path else app
    return with_cors(outer, settings) if settings.cors_origins else outer


class _Delegated(Response):
    """Passes a request that FastAPI has routed, but not read, to an ASGI app."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


def _fastapi() -> FastAPI:
    api = FastAPI(
        title="disagg-server",
        summary="An OpenAI-compatible proxy for disaggregated LLM serving",
        version=__version__,
        docs_url=None,  # FastAPI's own loads its script from a CDN
        redoc_url=None,
        redirect_slashes=False,  # a redirect would echo the client's Host header
        exception_handlers=dict.fromkeys(
            (ApiError, HTTPException, RequestValidationError, Exception), _on_error
        ),
    )
    api.routes.extend(docs_routes(api.title))
    return api


def _state_routes(view: ClusterView, control_plane: ControlPlane) -> APIRouter:
    routes, readiness = APIRouter(), view.readiness

    @routes.head("/health", include_in_schema=False)
    @routes.get("/health", response_class=Response, openapi_extra=openapi.MAY_FAIL)
    async def health() -> Response:
        """200 while some model has enough healthy workers, and 503 once shutdown has begun."""
        if readiness.draining:
            raise ApiError(503, "The server is shutting down.", code="shutting_down")
        readiness.check()
        return Response()

    @routes.head("/live", include_in_schema=False)
    @routes.get("/live", response_class=Response)
    async def live() -> Response:
        """200 for as long as the process answers."""
        return Response()

    @routes.get("/version", openapi_extra=openapi.MAY_FAIL)
    async def version() -> dict[str, str]:
        return {"version": __version__}

    @routes.get("/cluster_info", openapi_extra=openapi.MAY_FAIL)
    async def describe_cluster() -> dict[str, Any]:
        """The workers, their load, the refusals, and whether the proxy is ready."""
        return view.info(await control_plane.counts())

    return routes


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
    return error_response(error, request.scope)


def _methods(request: Request) -> str:
    """Starlette names only those of a path's first route."""
    routes = [r for r in request.app.routes if r.matches(request.scope)[0] is not Match.NONE]
    return ", ".join(sorted(method for route in routes for method in route.methods))
