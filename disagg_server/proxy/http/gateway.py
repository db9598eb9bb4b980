"""What a proxy needs behind a gateway's prefix, or to be called from a web page."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.proxy.http.server.direct_client import SCOPE_KEY
from disagg_server.proxy.tenants.accounts import RATE_LIMIT_HEADERS

_EXPOSED = ("x-request-id", "request-id", "retry-after", *RATE_LIMIT_HEADERS)


def with_root_path(app: ASGIApp, root: str) -> ASGIApp:
    """`app` under a prefix, which a gateway may strip or leave on."""

    async def prefixed(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if not path.startswith(root + "/"):
            scope["path"] = root + ("/" if path == root else path)
        scope["root_path"] = root
        await app(scope, receive, send)

    return prefixed


def with_cors(app: ASGIApp, settings: ProxySettings) -> ASGIApp:
    """A preflight needs no key, since a browser sends none with it."""
    cors = CORSMiddleware(
        app,
        allow_origins=settings.cors_origins,
        allow_methods=("GET", "HEAD", "POST", "DELETE"),
        allow_headers=("*",),
        expose_headers=(*_EXPOSED, *settings.return_headers),
    )

    async def for_browsers(scope: Scope, receive: Receive, send: Send) -> None:
        if any(name == b"origin" for name, _ in scope["headers"]):
            scope.pop(SCOPE_KEY, None)  # the direct path would bypass the middleware
            await cors(scope, receive, send)
        else:
            await app(scope, receive, send)

    return for_browsers
