"""Which clients may use the proxy."""

from collections.abc import Iterable, Iterator, Set
from hashlib import sha256
from hmac import compare_digest

from pydantic import SecretStr
from starlette.types import ASGIApp, Receive, Scope, Send

from disagg_server.proxy.http.errors import route_path
from disagg_server.proxy.http.handler import RequestHandler

OPEN_PATHS = frozenset({"/health", "/live"})


class Keys:
    """A set of API keys, which are compared in constant time."""

    def __init__(self, keys: Iterable[SecretStr]) -> None:
        # Digests are all of one length, so the time taken does not tell a key's length either.
        self._digests = [sha256(key.get_secret_value().encode()).digest() for key in keys]

    def admit(self, scope: Scope) -> bool:
        return any(map(self._knows, _sent_digests(scope)))

    def owner(self, scope: Scope) -> str:
        """Names the client by its key, without revealing it. If none is required, any key does."""
        sent = _sent_digests(scope)
        digest = next(filter(self._knows, sent) if self._digests else sent, b"")
        return sha256(b"owner:" + digest).hexdigest()

    def _knows(self, given: bytes) -> bool:
        found = False
        for digest in self._digests:
            found |= compare_digest(given, digest)
        return found


def _sent_digests(scope: Scope) -> Iterator[bytes]:
    """Of the first bearer key, and then of the first `x-api-key`, which Anthropic's SDKs send."""
    headers = dict(reversed(scope["headers"]))
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        yield sha256(key.strip()).digest()
    if key := headers.get(b"x-api-key"):
        yield sha256(key.strip()).digest()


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
