"""A client's connection as the completion routes see it, under our server or any other."""

from abc import abstractmethod
from collections.abc import Callable, Iterable

from disagg_server.common.core.errors import ApiError, Headers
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

    __slots__ = ("gone",)

    def __init__(self) -> None:
        super().__init__()
        self.gone = False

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
