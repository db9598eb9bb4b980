"""An error as a response, in the shape that the client's SDK reads."""

from starlette.responses import Response
from starlette.types import Scope

from disagg_server.common.core.errors import ApiError, Headers
from disagg_server.common.core.request import MESSAGES, MODELS
from disagg_server.proxy.endpoints.messages.errors import error_body as anthropic_error_body


def route_path(scope: Scope) -> str:
    """The request's path, without the prefix that the proxy may be mounted under."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def speaks_anthropic(scope: Scope) -> bool:
    """Both APIs have /v1/models, where only a header tells their clients apart."""
    path = route_path(scope)
    if path.startswith(MODELS):
        return any(name == b"anthropic-version" for name, _ in scope["headers"])
    return path.startswith(MESSAGES)


def id_header(id: bytes, scope: Scope) -> Headers:
    """Anthropic's SDKs read a request's id from a header of their own."""
    return ((b"request-id", id),) if speaks_anthropic(scope) else ()


def error_body(error: ApiError, scope: Scope) -> bytes:
    return anthropic_error_body(error) if speaks_anthropic(scope) else error.body()


def error_response(error: ApiError, scope: Scope) -> Response:
    headers = {name.decode(): value.decode("latin-1") for name, value in error.headers}
    return Response(error_body(error, scope), error.status, headers, media_type="application/json")
