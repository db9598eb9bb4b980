"""One request and its response on a client's connection, and their ASGI interface."""

import asyncio
import re
from collections.abc import Iterable
from http import HTTPStatus
from typing import Protocol

from starlette.types import Message

from disagg_server.common.net.write_batch import WriteBatch
from disagg_server.proxy.http.client import header_lines

CHUNKED = b"transfer-encoding: chunked\r\n"
LAST_CHUNK = b"0\r\n\r\n"

_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
STATUS_LINES = {n: b"HTTP/1.1 %d %b\r\n" % (n, _PHRASES.get(n, b"")) for n in range(100, 600)}

_CLOSE = (b"connection", b"close")
_has_control_character = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]").search


class Connection(Protocol):
    """What an exchange needs of the connection that carries it."""

    transport: asyncio.Transport
    writes: WriteBatch
    write_paused: bool

    def date_line(self) -> bytes: ...

    def resume_reading(self) -> None: ...

    def response_ended(self, keep_alive: bool) -> None: ...


class Exchange:
    """The connection fills in the request. The application calls `receive` and `send`."""

    __slots__ = (
        "_body_delivered",
        "_changed",
        "_chunked",
        "_head",
        "_may_continue",
        "_pieces",
        "body_complete",
        "connection",
        "disconnected",
        "headers",
        "keep_alive",
        "method",
        "response_complete",
        "response_started",
        "supports_chunks",
        "unread_bytes",
    )

    def __init__(
        self,
        connection: Connection,
        method: str,
        headers: list[tuple[bytes, bytes]],
        is_http_1_1: bool,
        keep_alive: bool,
    ) -> None:
        self.connection = connection
        self.method = method
        self.headers = headers
        self.supports_chunks = self._may_continue = is_http_1_1
        self.keep_alive = keep_alive
        self.body_complete = self._body_delivered = self.disconnected = False
        self.response_started = self.response_complete = False
        self.unread_bytes = 0
        self._pieces: list[bytes] = []
        self._changed: asyncio.Event | None = None  # made on demand: most requests never wait

    def add_body(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self.unread_bytes += len(piece)
        if self._changed is not None:
            self.wake()

    def take_body(self) -> bytes:
        """What has arrived since the last call."""
        body = b"".join(self._pieces)
        self._pieces.clear()
        self.unread_bytes = 0
        return body

    def wake(self) -> None:
        """Make a waiting `receive` or `send` look at the state again."""
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    def start_response(self, status: int, lines: bytes) -> bytes:
        """The response's head, for the caller to write."""
        self.response_started = True
        end = b"\r\n" if self.keep_alive else b"connection: close\r\n\r\n"
        return b"".join((STATUS_LINES[status], self.connection.date_line(), lines, end))

    def header_lines(self, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
        """Format the application's headers. `connection: close` among them is obeyed."""
        kept = []
        for name, value in headers:
            if _has_control_character(name + value):
                raise ValueError(f"The response header {name!r} has a control character.")
            if (name, value) == _CLOSE:
                self.keep_alive = False
            else:
                kept.append((name, value))
        return header_lines(kept)

    def end_response(self, data: bytes) -> None:
        self.response_complete = True
        if self._changed is not None:
            self.wake()
        if not self.disconnected:
            self._write(data)
            self.connection.response_ended(self.keep_alive)

    async def receive(self) -> Message:
        if self._may_continue:
            self._may_continue = False
            if self._expects_continue() and not (self.response_started or self.disconnected):
                self._write(STATUS_LINES[100] + b"\r\n")
        while not (self.disconnected or self.response_complete):
            self.connection.resume_reading()
            if self._pieces or (self.body_complete and not self._body_delivered):
                self._body_delivered = self.body_complete
                more = not self.body_complete
                return {"type": "http.request", "body": self.take_body(), "more_body": more}
            await self._wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        while self.connection.write_paused and not self.disconnected:
            await self._wait()
        if self.disconnected:
            return
        expected = "http.response.body" if self.response_started else "http.response.start"
        if message["type"] != expected or self.response_complete:
            raise RuntimeError(f"The ASGI message {message['type']} is out of order.")
        if self.response_started:
            self._send_body(message.get("body", b""), message.get("more_body", False))
        else:
            self._prepare_head(message["status"], list(message.get("headers", ())))

    def _prepare_head(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        """The head goes out with the first piece of the body, which saves a system call."""
        has_length = any(name == b"content-length" for name, _ in headers)
        has_body = self.method != "HEAD" and status not in (204, 304)
        self._chunked = self.supports_chunks and has_body and not has_length
        lines = self.header_lines(headers) + (CHUNKED if self._chunked else b"")
        self._head = self.start_response(status, lines)

    def _send_body(self, body: bytes, more: bool) -> None:
        if self.method == "HEAD":
            body = b""
        elif self._chunked:
            body = (chunk(body) if body else b"") + (b"" if more else LAST_CHUNK)
        data, self._head = self._head + body, b""
        if more:
            self._write(data)
        else:
            self.end_response(data)

    def _write(self, data: bytes) -> None:
        self.connection.writes.write(self.connection.transport, data)

    def _expects_continue(self) -> bool:
        return any(n == b"expect" and value.lower() == b"100-continue" for n, value in self.headers)

    async def _wait(self) -> None:
        if self._changed is None:
            self._changed = asyncio.Event()
        await self._changed.wait()


def chunk(data: bytes) -> bytes:
    """`data` in chunked transfer encoding."""
    return b"%x\r\n%b\r\n" % (len(data), data)
