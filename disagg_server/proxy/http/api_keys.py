"""Which clients may use the proxy."""

from collections.abc import Iterable, Set
from hashlib import sha256
from hmac import compare_digest

from pydantic import SecretStr
from starlette.types import ASGIApp, Receive, Scope, Send

from disagg_server.proxy.http.handler import RequestHandler, route_path

OPEN_PATHS = frozenset({"/health", "/live"})


class Keys:
    """A set of bearer keys, which are compared in constant time."""

    def __init__(self, keys: Iterable[SecretStr]) -> None:
        # Digests are all of one length, so the time taken does not tell a key's length either.
        self._digests = [sha256(key.get_secret_value().encode()).digest() for key in keys]

    def admit(self, scope: Scope) -> bool:
        for name, value in scope["headers"]:
            if name == b"authorization":
                scheme, _, key = value.partition(b" ")
                given, found = sha256(key.strip()).digest(), False
                for digest in self._digests:
                    found |= compare_digest(given, digest)
                return found and scheme.lower() == b"bearer"
        return False


def require_key(app: ASGIApp, keys: Keys, exempt: Set[str], handler: RequestHandler) -> ASGIApp:
    """`app`, where a request needs a key unless its path is `exempt`. A refusal reads no body."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or route_path(scope) in exempt or keys.admit(scope):
            await app(scope, receive, send)
        else:
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            error = handler.refusals.refuse("invalid_api_key", message)
            await handler.refuse(error, scope, receive, send)

    return guarded
