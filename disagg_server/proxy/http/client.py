"""A client's connection as the completion routes see it, under our server or any other."""

from abc import abstractmethod
from collections.abc import Callable, Iterable

from starlette.types import Scope

from disagg_server.common.core import sse
from disagg_server.common.core.errors import ApiError, Headers
from disagg_server.proxy.http.errors import error_body, id_header
from disagg_server.proxy.pipeline.downstream import Downstream

JSON = b"application/json"
STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or an nginx in front would hold the events back
)


def header_lines(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"".join([b"%b: %b\r\n" % header for header in headers])


def internal_error() -> ApiError:
    return ApiError(500, "The proxy failed; its log has the cause.", code="internal_error")


class Client(Downstream):
    """A response that also knows whether its client is still connected."""

    __slots__ = ("failure_event", "gone")

    def __init__(self) -> None:
        super().__init__()
        self.gone = False
        self.failure_event: Callable[[ApiError], bytes] | None = None  # None: as in a chat

    def fail(self, error: ApiError, scope: Scope) -> None:
        if not self.streaming:
            headers = (*error.headers, *id_header(self.record.id, scope))
            self.respond(error.status, error_body(error, scope), headers)
        elif self.failure_event is not None:
            self.finish(self.failure_event(error))
        else:
            self.finish(sse.event(error.body()))  # with no [DONE], so that it cannot look finished

    @abstractmethod
    def respond(
        self, status: int, body: bytes, headers: Headers = (), content_type: bytes = JSON
    ) -> None:
        """Send a whole response."""

    @abstractmethod
    def watch(self, on_leave: Callable[[], object]) -> None:
        """Call once the body has been read. If the client leaves, `gone` is set first."""

    @abstractmethod
    async def close(self) -> None:
        """Stop watching, and wait until the server has all that was written."""
