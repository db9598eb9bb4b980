"""A client's connection: parses its requests, runs them in order, and limits what it may cost.

A request sets no timer here. The server calls `sweep` on every connection about once a second, and
a limit on sending or reading starts when a sweep first finds the connection waiting.

A socket that is closed with input unread is reset, and the client loses the error that we sent it.
So a connection that ends early does a lingering close: it discards its input until the client
closes, or `receive_timeout` has passed.
"""

import asyncio
import logging
import socket
import struct
import sys
from collections import deque
from collections.abc import Sized
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, cast
from urllib.parse import unquote

import httptools
from msgspec import Struct
from starlette.types import ASGIApp, Scope

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.errors import ApiError
from disagg_server.common.net.write_batch import WriteBatch
from disagg_server.proxy.admission.refusals import SLOW_READER, Refusals
from disagg_server.proxy.http.client import JSON, header_lines, internal_error
from disagg_server.proxy.http.server.direct_client import SCOPE_KEY, DirectClient
from disagg_server.proxy.http.server.exchange import STATUS_LINES, Exchange

log = logging.getLogger(__name__)

_MAX_PIPELINED = 64
# Of a body that the application has not taken; then reading pauses. No single read is larger.
_MAX_UNREAD_BYTES = 256 << 10
_FRAMING = (b"content-length", b"transfer-encoding")
_TLS_CLOSE_SECONDS = 0.5
_BYTES_ACKED = slice(120, 128)  # in Linux's `struct tcp_info`
_ASGI = {"version": "3.0", "spec_version": "2.3"}


@dataclass(slots=True)
class ServerState:
    """What the connections of one server share."""

    app: ASGIApp
    settings: ProxySettings
    refusals: Refusals
    keep_alive_seconds: float
    direct: bool  # whether requests get a `DirectClient`
    connections: set["HttpConnection"]
    paused_listeners: Sized  # not empty while new clients wait for a free file descriptor
    tasks: dict[Exchange, asyncio.Task[None]] = field(default_factory=dict)
    writes: WriteBatch = field(default_factory=WriteBatch)
    date_line: bytes = b""
    draining: bool = False  # every response then closes its connection


class _StopParsing(Exception):
    pass


class HttpConnection(asyncio.Protocol):
    """The server's side of one HTTP/1.1 connection. httptools calls the `on_` methods."""

    transport: asyncio.Transport
    _parser: httptools.HttpRequestParser

    def __init__(self, server: ServerState) -> None:
        self.write_paused = self._read_paused = False
        self.writes = server.writes
        self._server = server
        self._settings = server.settings
        self._max_header_bytes = server.settings.max_header_bytes
        self._loop = asyncio.get_running_loop()
        self._input = _Input()
        self._output = _Output()
        self._url = b""  # these two belong to the head that is being parsed
        self._headers: list[tuple[bytes, bytes]] = []
        self._last_url: bytes | None = None  # the one in `_scope`
        self._newest: Exchange | None = None  # the last request whose head has been parsed
        self._active: Exchange | None = None  # the request that is being answered
        self._client: DirectClient | None = None  # of the active request
        self._pipelined: deque[tuple[Exchange, Scope]] = deque()

    # The event loop's callbacks.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._server.connections.add(self)
        self._new_parser()
        self._is_tls = transport.get_extra_info("sslcontext") is not None
        self._scope: dict[str, Any] = {
            "type": "http",
            "asgi": _ASGI,
            "scheme": "https" if self._is_tls else "http",
            "server": _host_and_port(transport.get_extra_info("sockname")),
            "client": _host_and_port(transport.get_extra_info("peername")),
            "root_path": "",
        }
        # A client's pool may open a connection long before it needs it: that is idle, not slow.
        timeout = max(self._server.keep_alive_seconds, self._settings.receive_timeout)
        self._input.idle_until = monotonic() + timeout

    def data_received(self, data: bytes) -> None:
        state = self._input
        if state.ignored:
            return
        if state.in_body or data != b"\r\n":  # which some clients send after a body
            state.idle_until = None
        state.head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            if not state.ignored:
                self._refuse("malformed_http", "The request is not valid HTTP/1.1.")
        else:
            if state.head_bytes > self._max_header_bytes:
                self._refuse_headers()

    def eof_received(self) -> None:
        self.writes.flush()  # the transport closes next

    def pause_writing(self) -> None:
        self.write_paused = True
        if self._client is not None:
            self._client.pause()

    def resume_writing(self) -> None:
        self.write_paused = False
        self._output.due = None
        if self._active is not None:
            self._active.wake()
        if self._client is not None:
            self._client.resume()

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        self._input.ignored = True
        self._drop_active()
        # Break the reference cycles, since the garbage collector seldom runs.
        self._pipelined.clear()
        self._newest = None
        del self._parser

    # The parser's callbacks.

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        state, url, headers, parser = self._input, self._url, self._headers, self._parser
        self._url, self._headers, state.head_bytes = b"", [], 0
        if state.in_body:  # the head that `_decline_upgrade` made up
            return
        size = len(url)
        for name, value in headers:
            size += len(name) + len(value) + 4
        if size > self._max_header_bytes:
            self._refuse_headers()
            raise _StopParsing
        if self._active is not None and len(self._pipelined) >= _MAX_PIPELINED:
            self._take_no_more()
            raise _StopParsing

        if url != self._last_url:
            self._set_target(url)
        scope = self._scope.copy()
        scope["headers"] = headers
        method = scope["method"] = parser.get_method().decode()
        version = scope["http_version"] = parser.get_http_version()
        is_http_1_1 = version == "1.1"
        keep_alive = is_http_1_1 and parser.should_keep_alive() and not self._server.draining
        exchange = self._newest = Exchange(self, method, headers, is_http_1_1, keep_alive)
        state.in_body, state.due, state.idle_until = True, None, None
        if self._active is None:
            self._start(exchange, scope)
        else:
            self._pause_reading()
            self._pipelined.append((exchange, scope))

    def on_body(self, body: bytes) -> None:
        state, exchange = self._input, self._newest
        assert exchange is not None
        state.head_bytes = 0
        state.body_bytes += len(body)
        if not exchange.response_complete:
            exchange.add_body(body)
            if exchange.unread_bytes > _MAX_UNREAD_BYTES:
                self._pause_reading()

    def on_message_complete(self) -> None:
        state, exchange = self._input, self._newest
        assert exchange is not None
        state.head_bytes, state.in_body, state.due = 0, False, None
        self._headers.clear()  # trailers, which must not pass for the next request's headers
        if exchange.response_complete:  # it was answered early, so the connection is now idle
            state.idle_until = monotonic() + self._server.keep_alive_seconds
        else:
            exchange.body_complete = True
            exchange.wake()

    # For the active exchange.

    def date_line(self) -> bytes:
        return self._server.date_line

    def resume_reading(self) -> None:
        if self._read_paused:
            self._read_paused = False
            self.transport.resume_reading()

    def response_ended(self, keep_alive: bool) -> None:
        state = self._input
        self._active = self._client = None
        if state.lingering or self.transport.is_closing():
            return
        if not keep_alive:
            if state.in_body or state.ignored:
                self._linger(b"")
            else:
                self._close()
            return
        self.resume_reading()
        if self._pipelined:
            self._start(*self._pipelined.popleft())
        elif self._output.refusal:
            self._linger(self._output.refusal)
        else:
            state.idle_until = monotonic() + self._server.keep_alive_seconds

    # For the server.

    def drain(self) -> None:
        """Close after the requests that have arrived, if the client can still be told so."""
        if self._newest is not None and not self._newest.response_started:
            self._newest.keep_alive = False

    def shutdown(self) -> None:
        """Close now if idle, or else after the current response."""
        if self._active is None:
            self._close_idle()
        else:
            self._active.keep_alive = False

    def sweep(self, now: float) -> None:
        """Apply the time limits."""
        if unsent := self.transport.get_write_buffer_size():
            self._check_reader(unsent, now)
        else:
            self._output.due = None
            if self._server.paused_listeners:
                self._give_up_file()
        if (idle_until := self._input.idle_until) is not None and now >= idle_until:
            self._close()
        elif self._awaits_input():
            self._check_sender(now)
        else:
            self._input.due = None

    def _start(self, exchange: Exchange, scope: Scope) -> None:
        server, self._active = self._server, exchange
        # Responses would pile up for a client that asks without reading. And while new clients
        # wait to be accepted, closing frees a file descriptor for one.
        if self.write_paused or server.paused_listeners:
            exchange.keep_alive = False
        if server.direct:
            self._client = scope[SCOPE_KEY] = DirectClient(exchange)
        server.tasks[exchange] = self._loop.create_task(self._run(exchange, scope))

    async def _run(self, exchange: Exchange, scope: Scope) -> None:
        try:
            await self._server.app(scope, exchange.receive, exchange.send)
        except Exception:
            log.exception("A request failed inside the proxy")
        finally:
            del self._server.tasks[exchange]
            if not (exchange.response_complete or exchange.disconnected):
                exchange.keep_alive = False
                started = exchange.response_started
                exchange.end_response(b"" if started else self._response(internal_error()))

    def _set_target(self, url: bytes) -> None:
        """Most connections repeat one URL, so it is parsed only when it changes."""
        target = httptools.parse_url(url)
        path = unquote(target.path.decode("ascii"))
        self._scope.update(path=path, raw_path=target.path, query_string=target.query or b"")
        self._last_url = url

    def _new_parser(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        # A request with `connection: close` is still answered if more bytes follow it.
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _pause_reading(self) -> None:
        if not self._read_paused:
            self._read_paused = True
            self.transport.pause_reading()

    def _decline_upgrade(self, rest: bytes) -> None:
        """The parser took the body for another protocol, and has called the request complete."""
        exchange = self._newest
        assert exchange is not None
        if exchange.method == "CONNECT":  # what follows really is not HTTP
            self._take_no_more()
            return
        exchange.body_complete, self._input.in_body = False, True
        # A new parser gets a head that says only how the body is framed.
        lines = [line for line in exchange.headers if line[0] in _FRAMING]
        if not exchange.keep_alive:
            lines.append((b"connection", b"close"))
        self._new_parser()
        self.data_received(b"POST / HTTP/1.1\r\n%b\r\n%b" % (header_lines(lines), rest))

    def _awaits_input(self) -> bool:
        if self._active is None:
            return self._input.in_body or self._input.idle_until is None
        return self._input.in_body and self._active is self._newest and not self._read_paused

    def _check_sender(self, now: float) -> None:
        state, settings = self._input, self._settings
        # A body earns time as it arrives, so that a large one may take long and a trickle may not.
        earned = state.body_bytes / settings.min_receive_rate if self._active else 0
        state.body_bytes = 0
        latest = now + settings.receive_timeout
        state.due = latest if state.due is None else min(state.due + earned, latest)
        if now < state.due or self.transport.is_closing():
            return
        if state.ignored or (state.in_body and self._active is None):
            self._close()  # it has had its response
        else:
            self._refuse("slow_sender", "The request arrived too slowly.")

    def _check_reader(self, unsent: int, now: float) -> None:
        state, sock = self._output, self.transport.get_extra_info("socket")
        acked = _bytes_acked(sock)
        if state.due is None or acked != state.acked or unsent < state.unsent:
            state.due = now + self._settings.send_timeout
            if self._client is not None and self._client.paused:
                self._client.active = True  # or the watchdog would take the stream for stalled
        elif now >= state.due:
            self._server.refusals.counts[SLOW_READER] += 1
            with suppress(OSError, AttributeError):  # a reset frees the kernel's buffer too
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.transport.abort()
        state.acked, state.unsent = acked, unsent

    def _give_up_file(self) -> None:
        """Close a connection that has been idle, or lingering, since the last sweep."""
        state = self._input
        unused = state.due if state.lingering else state.idle_until
        if unused is not None and unused == state.seen_unused and not self.transport.is_closing():
            if self._newest is None and not state.lingering:
                # A client that has sent nothing yet would not retry after a bare close.
                self.transport.write(self._response(self._server.refusals.out_of_files()))
            self._close_idle()
        state.seen_unused = unused

    def _close(self) -> None:
        self.writes.flush()
        self.transport.close()

    def _close_idle(self) -> None:
        self._close()
        if self._is_tls:  # an idle client would never answer our `close_notify`
            self._loop.call_later(_TLS_CLOSE_SECONDS, self.transport.abort)

    def _refuse_headers(self) -> None:
        message = f"The request's headers are larger than {self._max_header_bytes} bytes."
        self._refuse("headers_too_large", message)

    def _refuse(self, reason: str, message: str) -> None:
        """Refuse the request that is arriving, once those before it have been answered."""
        self._input.ignored = True
        response = self._response(self._server.refusals.refuse(reason, message))
        if self._input.in_body:
            assert self._newest is not None
            self._input.in_body = False
            if self._pipelined:
                self._pipelined.pop()
            else:
                self._drop_active()
                if self._newest.response_started:
                    response = b""
        if self._active is None:
            self._linger(response)
        else:
            self._output.refusal = response

    def _take_no_more(self) -> None:
        """Close after the requests that we have. HTTP has a client send the rest again."""
        assert self._newest is not None
        self._input.ignored = True
        self._newest.keep_alive = False

    def _drop_active(self) -> None:
        exchange, client = self._active, self._client
        self._active = self._client = None
        if exchange is not None:
            exchange.disconnected = True
            exchange.wake()
        if client is not None:
            client.lost()

    def _linger(self, response: bytes) -> None:
        state = self._input
        if state.lingering or self.transport.is_closing():
            return
        state.ignored = state.lingering = True
        state.due = state.idle_until = None
        self.resume_reading()
        self.writes.flush()
        self.transport.write(response)
        if self.transport.can_write_eof():
            with suppress(OSError):  # the client has already reset the connection
                self.transport.write_eof()

    def _response(self, error: ApiError) -> bytes:
        """A whole response that closes the connection."""
        body = error.body()
        headers = {b"content-type": JSON, b"content-length": b"%d" % len(body)}
        headers |= {b"connection": b"close", **dict(error.headers)}
        head = STATUS_LINES[error.status] + self.date_line() + header_lines(headers.items())
        return head + b"\r\n" + body


class _Input(Struct, gc=False):
    head_bytes: int = 0  # read since the last complete head or piece of body, so trailers count too
    body_bytes: int = 0  # since the last sweep
    in_body: bool = False
    ignored: bool = False  # further input is discarded
    lingering: bool = False
    due: float | None = None  # when the client is a slow sender
    idle_until: float | None = None  # set between requests
    seen_unused: float | None = None  # `idle_until` or a lingering `due`, at the last sweep


class _Output(Struct, gc=False):
    acked: int = 0  # these two, at the last sweep
    unsent: int = 0
    refusal: bytes = b""  # sent after the responses to the requests before the refused one
    due: float | None = None  # when the client is a slow reader


def _host_and_port(address: Any) -> tuple[str, int] | None:
    return (address[0], address[1]) if isinstance(address, tuple) else None


def _bytes_acked(sock: Any) -> int:
    """The kernel's buffer holds megabytes, and hides a slow reader's progress from ours."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.stop)
            return int.from_bytes(info[_BYTES_ACKED], sys.byteorder)
    return 0
