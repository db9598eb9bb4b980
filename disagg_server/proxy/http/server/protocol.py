"""uvicorn's HTTP protocol, extended so that a worker's chunk goes straight to the client's socket.

Through ASGI every chunk would wake a task. This leans on uvicorn's internals instead, which is why
its version is bound. Under any other server, `asgi_client.py` does the same job.
"""

from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, RequestResponseCycle

from disagg_server.common.core.errors import Headers
from disagg_server.proxy.http.client import JSON, STREAM_HEADERS, Client, header_lines
from disagg_server.proxy.http.server.connection import GuardedProtocol

SCOPE_KEY = "disagg_server.client"

_SMALL_CHUNK = 1024
_SIZE_LINES = [b"%x\r\n" % size for size in range(_SMALL_CHUNK)]  # quicker than formatting
_STREAM_LINES = header_lines(STREAM_HEADERS)
_LAST_LINE = b"x-request-id: %b\r\n\r\n"
_LAST_LINES_OF_ALL = b"connection: close\r\n" + _LAST_LINE


class DirectClient(Client):
    __slots__ = ("_chunked", "_cycle", "_transport", "on_leave")

    def __init__(self, cycle: RequestResponseCycle) -> None:
        super().__init__()
        self.on_leave: Callable[[], object] | None = None
        self._cycle = cycle
        self._transport = cycle.transport  # `cycle`'s may become a stand-in that closes gently
        self._chunked = cycle.scope["http_version"] != "1.0"

    def has_whole_body(self) -> bool:
        """Most bodies come with their head, and then need not go through ASGI."""
        return not (self._cycle.more_body or self._cycle.disconnected)

    def take_body(self) -> bytes:
        body = bytes(self._cycle.body)
        self._cycle.body.clear()
        return body

    def watch(self, on_leave: Callable[[], object]) -> None:
        self.on_leave = on_leave
        flow = self._cycle.flow
        self.paused = flow.write_paused
        # uvicorn stops reading after a large body, and would then miss the client's close.
        flow.resume_reading()

    async def close(self) -> None:
        self.on_leave = None

    def respond(
        self, status: int, body: bytes, headers: Headers = (), content_type: bytes = JSON
    ) -> None:
        lines = b"content-type: %b\r\ncontent-length: %d\r\n" % (content_type, len(body))
        if headers:
            lines += header_lines(headers)
        self._end(self._head(status, lines) + body)

    def write(self, events: bytes) -> None:
        self.active = True
        if self._transport.is_closing():
            return
        if self.streaming and self._chunked and len(events) < _SMALL_CHUNK:
            self._transport.write(_SIZE_LINES[len(events)] + events + b"\r\n")
        else:
            self._transport.write(self._frame(events))

    def finish(self, events: bytes) -> None:
        self._end(self._frame(events) + (b"0\r\n\r\n" if self._chunked else b""))

    def lost(self) -> None:
        if not self._cycle.response_complete:
            self.gone = self._cycle.disconnected = True
            if self.on_leave is not None:
                self.on_leave()

    def _frame(self, events: bytes) -> bytes:
        if self._chunked:
            events = b"%x\r\n%b\r\n" % (len(events), events)
        if self.streaming:
            return events
        self.streaming = True
        framing = b"transfer-encoding: chunked\r\n" if self._chunked else b""
        return self._head(200, _STREAM_LINES + framing) + events

    def _head(self, status: int, lines: bytes) -> bytes:
        cycle = self._cycle
        cycle.response_started = True
        last = (_LAST_LINE if cycle.keep_alive else _LAST_LINES_OF_ALL) % self.record.id
        for header in cycle.default_headers:
            lines += b"%b: %b\r\n" % header
        return STATUS_LINE[status] + lines + last

    def _end(self, data: bytes) -> None:
        cycle = self._cycle
        cycle.response_complete = True
        if not self._transport.is_closing():
            self._transport.write(data)
            if not cycle.keep_alive:
                cycle.transport.close()
        cycle.on_response()


class DirectProtocol(GuardedProtocol):
    _client: DirectClient | None = None

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        scope: Any = cycle.scope
        self._client = scope[SCOPE_KEY] = DirectClient(cycle)
        GuardedProtocol._start_asgi_task(self, cycle, app)

    def on_response_complete(self) -> None:
        self._client = None
        GuardedProtocol.on_response_complete(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._client is not None:
            self._client.lost()

    def reader_moved(self) -> None:
        if self._client is not None and self._client.paused:
            self._client.active = True  # a slow reader's stream is still a healthy one

    def pause_writing(self) -> None:
        super().pause_writing()
        if self._client is not None:
            self._client.pause()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._client is not None:
            self._client.resume()
