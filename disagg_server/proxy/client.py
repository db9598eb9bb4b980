"""A client's connection as the completion routes see it, under uvicorn or any other server."""

from abc import abstractmethod
from collections.abc import Callable

from disagg_server.service.downstream import Downstream

JSON_HEADERS = ((b"content-type", b"application/json"),)
STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or an nginx in front would hold the events back
)


class Client(Downstream):
    __slots__ = ("gone",)

    def __init__(self) -> None:
        super().__init__()
        self.gone = False

    @abstractmethod
    def watch(self, on_leave: Callable[[], object]) -> None:
        """Call once the body has been read. If the client leaves, `gone` is set first."""

    @abstractmethod
    async def close(self) -> None:
        """Stop watching, and wait until the server has all that was written."""
