"""uvicorn's HTTP protocol, with limits on what a client's connection may cost.

A request sets no timer here. The server calls `sweep` on every connection about once a second, and
a limit on sending or reading starts when a sweep first finds the connection waiting.

A socket that is closed with input unread is reset, and the client loses the error that we sent it.
So a connection that ends early "lingers": it drops its input until the client closes, or the time
for receiving is up.
"""

import asyncio
import socket
import struct
import sys
from collections.abc import Callable, Sized
from contextlib import suppress
from time import monotonic
from typing import Any, cast

import httptools
from msgspec import Struct
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.errors import ApiError
from disagg_server.proxy.admission.refusals import SLOW_READER, Refusals
from disagg_server.proxy.http.client import JSON, header_lines

_MAX_PIPELINED = 64
_FRAMING = (b"content-length", b"transfer-encoding")
_TLS_GOODBYE_SECONDS = 0.5
_BYTES_ACKED = slice(120, 128)  # in Linux's `struct tcp_info`


class _StopParsing(Exception):
    pass


class _LingeringTransport:
    """Stands in for a request's transport while its body is still arriving."""

    __slots__ = ("close", "is_closing", "write")

    def __init__(self, transport: asyncio.Transport, linger: Callable[[], None]) -> None:
        self.write = transport.write
        self.is_closing = transport.is_closing
        self.close = linger


class GuardedProtocol(HttpToolsProtocol):
    def __init__(
        self, settings: ProxySettings, refusals: Refusals, paused_listeners: Sized, **uvicorn: Any
    ) -> None:
        super().__init__(**uvicorn)
        self._paused_listeners = paused_listeners  # while there are any, others wait for our file
        self._settings = settings
        self._max_header_bytes = settings.max_header_bytes
        self._refusals = refusals
        self._input = _Input()
        self._output = _Output()
        self._active: RequestResponseCycle | None = None  # `cycle` may be a later, pipelined one

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # A pool may open a connection long before it needs it: that is idle, not slow.
        patience = max(self.timeout_keep_alive, self._settings.receive_timeout)
        self._input.idle_until = monotonic() + patience

    def data_received(self, data: bytes) -> None:
        state = self._input
        if state.ignored:
            return
        if state.in_body or data != b"\r\n":  # which some clients send after a body
            state.idle_until = None
        state.head_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            if not state.ignored:
                self._refuse("malformed_http", "The request is not valid HTTP/1.1.")
        else:
            if state.head_bytes > self._max_header_bytes:
                self._refuse_headers()
            elif state.in_body and self.cycle.transport is self.transport:
                self._linger_on_close()

    def on_headers_complete(self) -> None:
        state = self._input
        size = len(self.url)
        for name, value in self.headers:
            size += len(name) + len(value) + 4
        if size > self._max_header_bytes:
            self._refuse_headers()
            raise _StopParsing
        if self._active is not None and len(self.pipeline) >= _MAX_PIPELINED:
            self._take_no_more()
            raise _StopParsing
        HttpToolsProtocol.on_headers_complete(self)
        state.head_bytes, state.in_body = 0, True
        state.due = state.idle_until = None

    def on_body(self, body: bytes) -> None:
        state = self._input
        state.head_bytes = 0
        state.body_bytes += len(body)
        HttpToolsProtocol.on_body(self, body)

    def on_message_complete(self) -> None:
        state, cycle = self._input, self.cycle
        state.head_bytes, state.in_body, state.due = 0, False, None
        cycle.transport = self.transport
        if not cycle.response_complete:
            cycle.more_body = False
            cycle.message_event.set()
        else:  # it was answered early, and is idle from now
            state.idle_until = monotonic() + self.timeout_keep_alive

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._active = cycle
        # Answers would pile up here for a client that asks without reading.
        if self.flow.write_paused or self._paused_listeners:
            cycle.keep_alive = False
        HttpToolsProtocol._start_asgi_task(self, cycle, app)

    def on_response_complete(self) -> None:
        self._active = None
        if self._input.lingering or self.transport.is_closing():
            return
        self.flow.resume_reading()
        if self.pipeline:
            self._start_asgi_task(*self.pipeline.pop())
        elif self._output.last_words:
            self._linger()
        else:
            self._input.idle_until = monotonic() + self.timeout_keep_alive

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._drop_active()
        self.pipeline.clear()
        if self.cycle is not None:
            self.cycle.transport = self.transport

    def resume_writing(self) -> None:
        super().resume_writing()
        self._output.due = None

    def shutdown(self) -> None:
        if self._active is not None:
            self._active.keep_alive = False
            return
        self._close_idle()

    def sweep(self, now: float) -> None:
        if unsent := self.transport.get_write_buffer_size():
            self._check_reader(unsent, now)
        else:
            self._output.due = None
            if self._paused_listeners:
                self._give_up_file()
        if (idle_until := self._input.idle_until) is not None and now >= idle_until:
            self.transport.close()
        elif self._awaits_input():
            self._check_sender(now)
        else:
            self._input.due = None

    def reader_moved(self) -> None:
        """The client is behind, but has read something since the last sweep."""

    def _give_up_file(self) -> None:
        """Close a connection that has been idle, or lingering, since the last sweep."""
        state = self._input
        unused = state.due if state.lingering else state.idle_until
        if unused is not None and unused == state.seen_unused and not self.transport.is_closing():
            if self.cycle is None and not state.lingering:
                # A client that has sent nothing yet would not retry after a bare close.
                self.transport.write(self._response(self._refusals.out_of_files()))
            self._close_idle()
        state.seen_unused = unused

    def _close_idle(self) -> None:
        self.transport.close()
        if self.scheme == "https":  # an idle client would never answer our `close_notify`
            self.loop.call_later(_TLS_GOODBYE_SECONDS, self.transport.abort)

    def _decline_upgrade(self, rest: bytes) -> None:
        """The parser took the body for another protocol, and has called the request complete."""
        cycle = self.cycle
        if cycle.scope["method"] == "CONNECT":  # what follows really is not HTTP
            self._take_no_more()
            return
        cycle.more_body = self._input.in_body = True
        cycle.message_event.clear()
        # A new parser gets a head that says only how the body is framed.
        lines = [line for line in self.headers if line[0] in _FRAMING]
        if not cycle.keep_alive:
            lines.append((b"connection", b"close"))
        self.parser = httptools.HttpRequestParser(_AfterFirstHead(self))
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's has
        self.data_received(b"POST / HTTP/1.1\r\n%b\r\n%b" % (header_lines(tuple(lines)), rest))

    def _awaits_input(self) -> bool:
        if self._active is None:
            return self._input.in_body or self._input.idle_until is None
        return self._input.in_body and self._active is self.cycle and not self.flow.read_paused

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
            self.transport.close()  # it has had its answer
        else:
            self._refuse("slow_sender", "The request arrived too slowly.")

    def _check_reader(self, unsent: int, now: float) -> None:
        state, sock = self._output, self.transport.get_extra_info("socket")
        acked = _bytes_acked(sock)
        if state.due is None or acked != state.acked or unsent < state.unsent:
            state.due = now + self._settings.send_timeout
            self.reader_moved()
        elif now >= state.due:
            self._refusals.counts[SLOW_READER] += 1
            with suppress(OSError, AttributeError):  # a reset frees the kernel's buffer too
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.transport.abort()
        state.acked, state.unsent = acked, unsent

    def _refuse_headers(self) -> None:
        message = f"The request's headers are larger than {self._max_header_bytes} bytes."
        self._refuse("headers_too_large", message)

    def _refuse(self, reason: str, message: str) -> None:
        """Refuse the request that is arriving, once those before it have been answered."""
        self._input.ignored = True
        response = self._response(self._refusals.refuse(reason, message))
        if self._input.in_body:
            self._input.in_body = False
            if self.pipeline:
                self.pipeline.popleft()
            else:
                self._drop_active()
                if self.cycle.response_started:
                    response = b""
        self._output.last_words = response
        if self._active is None:
            self._linger()

    def _take_no_more(self) -> None:
        """Close after the requests that we have. HTTP has a client send the rest again."""
        self._input.ignored = True
        self.cycle.keep_alive = False
        self._linger_on_close()

    def _linger_on_close(self) -> None:
        stand_in = _LingeringTransport(self.transport, self._linger)
        self.cycle.transport = cast(asyncio.Transport, stand_in)

    def _drop_active(self) -> None:
        cycle, self._active = self._active, None
        if cycle is not None:
            cycle.disconnected = True
            cycle.waiting_for_100_continue = False
            cycle.message_event.set()

    def _linger(self) -> None:
        state = self._input
        if state.lingering or self.transport.is_closing():
            return
        state.ignored = state.lingering = True
        state.due = state.idle_until = None
        self.flow.resume_reading()
        self.transport.write(self._output.last_words)
        if self.transport.can_write_eof():
            self.transport.write_eof()

    def _response(self, error: ApiError) -> bytes:
        body = error.body()
        lines = header_lines(
            (*self.server_state.default_headers, (b"content-type", JSON), *error.headers)
        )
        head = b"%b%bcontent-length: %d\r\n\r\n" % (STATUS_LINE[error.status], lines, len(body))
        return head + body


class _AfterFirstHead:
    """A parser's callbacks, which hide from the protocol the head of a request that it has."""

    def __init__(self, protocol: GuardedProtocol) -> None:
        self.on_body = protocol.on_body
        self.on_message_complete = protocol.on_message_complete
        self._protocol = protocol
        self._past = False

    def on_message_begin(self) -> None:
        if self._past:
            self._protocol.on_message_begin()

    def on_url(self, url: bytes) -> None:
        if self._past:
            self._protocol.on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._past:
            self._protocol.on_header(name, value)

    def on_headers_complete(self) -> None:
        if self._past:
            self._protocol.on_headers_complete()
        else:
            self._past = True
            self._protocol._input.head_bytes = 0


class _Input(Struct, gc=False):
    head_bytes: int = 0  # read since the parser last got anywhere, so trailers count too
    body_bytes: int = 0  # since the last sweep
    in_body: bool = False
    ignored: bool = False
    lingering: bool = False
    due: float | None = None
    idle_until: float | None = None  # set between requests
    seen_unused: float | None = None  # `idle_until` or a lingering `due`, at the last sweep


class _Output(Struct, gc=False):
    acked: int = 0  # these two, at the last sweep
    unsent: int = 0
    last_words: bytes = b""
    due: float | None = None


def _bytes_acked(sock: Any) -> int:
    """The kernel's buffer holds megabytes, and hides a slow reader's progress from ours."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.stop)
            return int.from_bytes(info[_BYTES_ACKED], sys.byteorder)
    return 0
