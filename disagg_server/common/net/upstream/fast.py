"""The default transport: a small keep-alive HTTP/1.1 client with httptools as its parser.

It exists because a general client costs many times the rest of the proxy: see docs/benchmarks.md.
"""

import asyncio
import socket
import ssl
import sys
from contextlib import suppress
from time import monotonic
from typing import cast

import httptools

from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import Headers
from disagg_server.common.core.open_files import ShortageLog
from disagg_server.common.net.upstream.exchange import (
    IDLE_SECONDS,
    Exchange,
    Receiver,
    TransportError,
)
from disagg_server.common.net.write_batch import Pieces, WriteBatch

_POST = b"POST %b HTTP/1.1\r\nhost: %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n"
_GET = b"GET %b HTTP/1.1\r\nhost: %b\r\n"
# The most bytes in a row that are not body: headers, trailers or chunk extensions.
_MAX_FRAMING = 1 << 20
# The most unsent bytes in a socket's kernel buffer. Without a limit, one write copies 4 MB, and
# holds up the event loop for 5 ms.
_MAX_UNSENT = 512 << 10

# A worker's idle connections and when each was last used, oldest first.
_Idle = dict["_Connection", float]


class FastTransport:
    """A `Transport` built directly on `asyncio.Protocol`. Only connecting needs a task."""

    def __init__(self, tls: ssl.SSLContext, headers: Headers, max_reply_bytes: int) -> None:
        """`headers` go with every request."""
        self.max_connections = sys.maxsize
        self._shortage = ShortageLog()
        self._tls = tls
        self._last_lines = b"".join(b"%b: %b\r\n" % header for header in headers) + b"\r\n"
        self._max_reply_bytes = max_reply_bytes
        self._idle: dict[Address, _Idle] = {}
        self._open: set[_Connection] = set()
        self._connecting: set[asyncio.Task[None]] = set()
        self._sweep: asyncio.TimerHandle | None = None
        self._writes = WriteBatch()

    def send(
        self,
        address: Address,
        path: str,
        headers: Headers,
        body: bytes | Pieces | None,
        *,
        connect_timeout: float,
        receiver: Receiver | None = None,
    ) -> Exchange:
        target = (address.prefix + path).encode()
        lines = self._last_lines
        for name, value in reversed(headers):
            lines = b"".join((name, b": ", value, b"\r\n", lines))
        message: bytes | Pieces
        if isinstance(body, bytes):
            message = _POST % (target, address.authority, len(body)) + lines + body
        elif body is None:
            message = _GET % (target, address.authority) + lines
        else:
            message = _POST % (target, address.authority, sum(map(len, body))) + lines, *body
        exchange = Exchange(receiver, self._max_reply_bytes)

        idle = self._idle.get(address)
        while idle:
            connection, since = idle.popitem()
            if monotonic() - since < IDLE_SECONDS and connection.is_open():
                connection.send(exchange, message)
                return exchange
            connection.abort()

        if len(self._open) + len(self._connecting) >= self.max_connections and (
            fullest := max(self._idle.values(), key=len, default=None)
        ):
            next(iter(fullest)).abort()
        task = asyncio.create_task(self._connect(address, exchange, message, connect_timeout))
        self._connecting.add(task)
        task.add_done_callback(self._connecting.discard)
        exchange.attach(_Connecting(task))
        return exchange

    async def close(self) -> None:
        if self._sweep is not None:
            self._sweep.cancel()
        for task in self._connecting:
            task.cancel()
        for connection in list(self._open):
            connection.abort()
        await asyncio.gather(*self._connecting, return_exceptions=True)

    async def _connect(
        self, address: Address, exchange: Exchange, message: bytes | Pieces, limit: float
    ) -> None:
        loop = asyncio.get_running_loop()
        idle = self._idle.setdefault(address, {})
        if self._sweep is None:
            self._sweep = loop.call_later(IDLE_SECONDS, self._close_expired)
        try:
            async with asyncio.timeout(limit):
                _, connection = await loop.create_connection(
                    lambda: _Connection(idle, self._open, self._writes),
                    address.host,
                    address.port,
                    ssl=self._tls if address.tls else None,
                )
        except OSError as error:
            cause = self._shortage.cause_of(error)
            exchange.fail(TransportError(f"cannot connect: {str(cause) or 'timed out'}", cause))
            return
        if connection.is_open():
            connection.send(exchange, message)
        else:
            exchange.fail(TransportError("cannot connect: closed at once"))

    def _close_expired(self) -> None:
        oldest = monotonic() - IDLE_SECONDS
        for idle in self._idle.values():
            for connection in [found for found, since in idle.items() if since < oldest]:
                connection.abort()
        self._sweep = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._close_expired)


class _Connecting:
    """The wire of an exchange that has no connection yet."""

    def __init__(self, task: asyncio.Task[None]) -> None:
        self._task = task

    def pause_reading(self) -> None:
        """Nothing is being read. The exchange pauses the connection when it gets one."""

    resume_reading = pause_reading

    def abort(self) -> None:
        self._task.cancel()

    hang_up = abort


class _Connection(asyncio.Protocol):
    """Carries one exchange at a time, and joins `idle` between them."""

    __slots__ = (
        *("_answered", "_complete", "_exchange", "_framing", "_headers", "_idle", "_open"),
        *("_parser", "_paused", "_pieces", "_reusable", "_transport", "_used", "_writes"),
        *("on_body", "on_header"),
    )

    _transport: asyncio.Transport

    def __init__(
        self, idle: _Idle, open_connections: set["_Connection"], writes: WriteBatch
    ) -> None:
        self._writes = writes
        self._idle = idle
        self._open = open_connections
        self._exchange: Exchange | None = None
        self._pieces: list[bytes] = []
        self._headers: dict[bytes, bytes] = {}
        # httptools calls these for each header and piece of body. Built-ins spare a Python frame.
        self.on_header = self._headers.__setitem__
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        self._framing = 0
        self._used = False
        self._answered = False
        self._complete = False
        self._reusable = True
        self._paused = False

    def is_open(self) -> bool:
        return not self._transport.is_closing()

    def send(self, exchange: Exchange, message: bytes | Pieces) -> None:
        self._exchange = exchange
        self._framing = 0
        self._answered = self._complete = False
        self._headers.clear()
        exchange.sent = True
        exchange.attach(self)
        self._writes.write(self._transport, message)

    # The wire.

    def pause_reading(self) -> None:
        if not self._paused and self.is_open():
            self._paused = True
            self._transport.pause_reading()

    def resume_reading(self) -> None:
        if self._paused and self.is_open():
            self._paused = False
            self._transport.resume_reading()

    def hang_up(self) -> None:
        self._reusable = False
        self._writes.flush()
        transport = self._transport
        if self.is_open() and transport.can_write_eof() and not transport.get_write_buffer_size():
            transport.write_eof()
        else:
            transport.abort()

    def abort(self) -> None:
        self._idle.pop(self, None)
        exchange = self._exchange
        if exchange is not None and not self._answered and self.is_open():
            self._writes.flush()  # the exchange says that its request was sent
            exchange.truncated = self._transport.get_write_buffer_size() > 0
        self._transport.abort()

    # Called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._open.add(self)
        with suppress(OSError, AttributeError):  # not every system has the option
            sock = transport.get_extra_info("socket")
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT)

    def data_received(self, data: bytes) -> None:
        exchange = self._exchange
        if exchange is None:  # such as a 408 that announces the close of an idle connection
            self.abort()
            return
        self._answered = True
        broken = None
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._reusable = False
            broken = TransportError(f"the reply is not valid HTTP: {error}")
        pieces = self._pieces
        if pieces:
            body = b"".join(pieces)
            pieces.clear()
            self._framing = 0
            exchange.on_data(body, self._complete)
        else:
            self._framing += len(data)
            if self._framing > _MAX_FRAMING:
                broken = TransportError("the reply's headers do not end")
        if self._complete:
            self._release(exchange)
        elif broken:
            exchange.fail(broken)

    def connection_lost(self, error: Exception | None) -> None:
        self._idle.pop(self, None)
        self._open.discard(self)
        del self._parser  # break the reference cycle, so that memory is freed at once
        exchange, self._exchange = self._exchange, None
        if exchange is None:
            return
        if error is None and exchange.status and not self._delimited():
            exchange.on_end()  # a body with no stated length ends with its connection
            return
        if self._used and not self._answered and self._reusable:
            exchange.stale = True
            for sibling in list(self._idle):  # these idled longer, so are likely closed too
                sibling.abort()
        exchange.fail(TransportError(f"the connection closed early: {error or 'by the worker'}"))

    # Called by the parser.

    def on_message_begin(self) -> None:
        if self._complete:
            raise TransportError("two replies to one request")

    def on_headers_complete(self) -> None:
        status, exchange = self._parser.get_status_code(), self._exchange
        if status < 200 or exchange is None:  # a 1xx is followed by the real reply
            self._headers.clear()
            return
        exchange.status = status
        if exchange.headers is not None:
            for name, value in self._headers.items():
                exchange.headers[name.lower().decode("latin-1")] = value.decode("latin-1")
        if status != 200:
            exchange.retry_after = self._header(b"retry-after")

    def on_message_complete(self) -> None:
        if self._exchange is not None and self._exchange.status:
            self._complete = True
            self._reusable = self._reusable and self._parser.should_keep_alive()

    def _header(self, name: bytes) -> bytes | None:
        return next((v.strip() for key, v in self._headers.items() if key.lower() == name), None)

    def _delimited(self) -> bool:
        coding = self._header(b"transfer-encoding") or b""
        return b"chunked" in coding.lower() or self._header(b"content-length") is not None

    def _release(self, exchange: Exchange) -> None:
        self._exchange = None
        exchange.on_end()
        # A worker that refuses early may have left some of the request unread.
        if self._reusable and self.is_open() and not self._transport.get_write_buffer_size():
            self._used = True
            if self._paused:
                self.resume_reading()
            self._idle[self] = monotonic()
        else:
            self.abort()
