"""The fast path to a client: a worker's chunk goes straight to the socket, and wakes no task.

Under any other server, `asgi_client.py` does the same job.
"""

from collections.abc import Callable

from disagg_server.common.core.errors import Headers
from disagg_server.proxy.http.client import JSON, STREAM_HEADERS, Client, header_lines
from disagg_server.proxy.http.server.exchange import CHUNKED, LAST_CHUNK, Exchange, chunk

SCOPE_KEY = "disagg_server.client"

_SMALL_CHUNK = 1024
_SIZE_LINES = [b"%x\r\n" % size for size in range(_SMALL_CHUNK)]  # quicker than formatting
_STREAM_LINES = header_lines(STREAM_HEADERS) + b"x-request-id: %b\r\n"
_WHOLE_LINES = b"content-type: %b\r\ncontent-length: %d\r\nx-request-id: %b\r\n"


class DirectClient(Client):
    """A client of our own server, which puts one in each ASGI scope under `SCOPE_KEY`."""

    __slots__ = ("_chunked", "_exchange", "_on_leave", "_transport", "_writes")

    def __init__(self, exchange: Exchange) -> None:
        super().__init__()
        self._on_leave: Callable[[], object] | None = None
        self._exchange = exchange
        self._transport = exchange.connection.transport
        self._writes = exchange.connection.writes
        self._chunked = exchange.supports_chunks

    def whole_body(self) -> bytes | None:
        """The body, if all of it has arrived. Most come with their head, and so can skip ASGI."""
        exchange = self._exchange
        return exchange.take_body() if exchange.body_complete and not self.gone else None

    def watch(self, on_leave: Callable[[], object]) -> None:
        self._on_leave = on_leave
        connection = self._exchange.connection
        self.paused = connection.write_paused
        # A large body pauses reading, and then we would not see the client close.
        connection.resume_reading()

    async def close(self) -> None:
        self._on_leave = None

    def respond(
        self, status: int, body: bytes, headers: Headers = (), content_type: bytes = JSON
    ) -> None:
        exchange, record = self._exchange, self.record
        lines = _WHOLE_LINES % (content_type, len(body), record.id)
        if record.reply_lines or record.returned:
            lines += record.lines_for_client()
        if headers:
            lines += exchange.header_lines(headers)
        exchange.end_response(exchange.start_response(status, lines) + body)

    def write(self, events: bytes) -> None:
        self.active = True
        if self.streaming and self._chunked and len(events) < _SMALL_CHUNK:
            self._writes.write(self._transport, _SIZE_LINES[len(events)] + events + b"\r\n")
        elif not self._transport.is_closing():
            self._writes.write(self._transport, self._frame(events))

    def finish(self, events: bytes) -> None:
        self._exchange.end_response(self._frame(events) + (LAST_CHUNK if self._chunked else b""))

    def lost(self) -> None:
        """The connection has closed, or has refused the rest of this request."""
        if not self._exchange.response_complete:
            self.gone = self._exchange.disconnected = True
            if self._on_leave is not None:
                self._on_leave()

    def _frame(self, events: bytes) -> bytes:
        if self._chunked and events:  # an empty chunk would end the response
            events = chunk(events)
        if self.streaming:
            return events
        self.streaming, record = True, self.record
        lines = _STREAM_LINES % record.id + (CHUNKED if self._chunked else b"")
        if record.reply_lines or record.returned:
            lines += record.lines_for_client()
        return self._exchange.start_response(200, lines) + events
