"""Which clients may use the proxy."""

from collections.abc import Iterable
from hashlib import sha256
from hmac import compare_digest

from pydantic import SecretStr
from starlette.types import ASGIApp, Receive, Scope, Send

from disagg_server.proxy.gate import error_response
from disagg_server.proxy.refusals import Refusals

OPEN_PATHS = frozenset({"/health", "/live"})


def require_key(app: ASGIApp, keys: Iterable[SecretStr], refusals: Refusals) -> ASGIApp:
    """`app`, closed to requests without one of `keys`. They are refused with their body unread."""
    # Digests are all of one length, so the time taken does not tell a key's length either.
    digests = [sha256(key.get_secret_value().encode()).digest() for key in keys]

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_PATHS or _has_key(scope, digests):
            await app(scope, receive, send)
        else:
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            await error_response(refusals.refuse("invalid_api_key", message))(scope, receive, send)

    return guarded


def _has_key(scope: Scope, digests: list[bytes]) -> bool:
    for name, value in scope["headers"]:
        if name == b"authorization":
            scheme, _, key = value.partition(b" ")
            given, found = sha256(key.strip()).digest(), False
            for digest in digests:
                found |= compare_digest(given, digest)
            return found and scheme.lower() == b"bearer"
    return False
