"""A client reached through plain ASGI, as when the proxy is embedded in another application."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from starlette.types import Message, Receive, Send

from disagg_server.common.core.errors import Headers
from disagg_server.proxy.http.client import JSON, STREAM_HEADERS, Client
from disagg_server.proxy.telemetry.record import CLIENT_LEFT

log = logging.getLogger(__name__)

_HIGH_WATER = 64 * 1024


async def respond_to_nobody(send: Send) -> None:
    """For a client that has left. Starlette's middleware raises if a request gets no response."""
    with suppress(OSError):
        await send({"type": "http.response.start", "status": CLIENT_LEFT, "headers": []})
        await send({"type": "http.response.body"})


class AsgiClient(Client):
    """Queues the response for a task that sends it. A second task waits for a disconnect."""

    def __init__(self, receive: Receive, send: Send) -> None:
        super().__init__()
        self._receive = receive
        self._send = send
        self._queue: asyncio.Queue[Message] = asyncio.Queue()
        self._queued_bytes = 0
        self._head_sent = False
        self._ended = False  # the whole response has been queued
        self._on_leave: Callable[[], object] | None = None
        self._tasks: list[asyncio.Task[None]] = []

    def watch(self, on_leave: Callable[[], object]) -> None:
        self._on_leave = on_leave
        jobs = self._send_queued(), self._await_disconnect()
        self._tasks = [asyncio.create_task(job) for job in jobs]

    async def close(self) -> None:
        self._on_leave = None
        try:
            if self._ended and self._tasks:
                await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in self._tasks:
                task.cancel()
        if not self._head_sent and (self.gone or self._ended):
            await respond_to_nobody(self._send)

    def respond(
        self, status: int, body: bytes, headers: Headers = (), content_type: bytes = JSON
    ) -> None:
        length = b"%d" % len(body)
        self._start(
            status, ((b"content-type", content_type), (b"content-length", length), *headers)
        )
        self._body(body, more=False)

    def write(self, events: bytes) -> None:
        self.active = True
        self._stream(events, more=True)

    def finish(self, events: bytes) -> None:
        self._stream(events, more=False)

    def _stream(self, events: bytes, *, more: bool) -> None:
        if not self.streaming:
            self.streaming = True
            self._start(200, STREAM_HEADERS)
        self._body(events, more=more)

    def _start(self, status: int, headers: Headers) -> None:
        headers = (*headers, (b"x-request-id", self.record.id), *self.record.headers_for_client())
        message = {"type": "http.response.start", "status": status, "headers": list(headers)}
        self._queue.put_nowait(message)

    def _body(self, body: bytes, *, more: bool) -> None:
        self._ended = not more
        self._queue.put_nowait({"type": "http.response.body", "body": body, "more_body": more})
        self._queued_bytes += len(body)
        if self._queued_bytes > _HIGH_WATER and not self.paused:
            self.pause()

    async def _send_queued(self) -> None:
        try:
            while True:
                message = await self._queue.get()
                self._head_sent = True
                await self._send(message)
                if not message.get("more_body", True):
                    return
                self._queued_bytes -= len(message.get("body", b""))
                if self.paused and self._queued_bytes <= _HIGH_WATER:
                    self.resume()
        except OSError:
            pass  # how some servers say that the client left
        except Exception:
            log.exception("A response could not be sent", extra=self.record.log_fields())
        self._left()

    async def _await_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._left()

    def _left(self) -> None:
        # A server also reports a disconnect once the response is complete.
        if self._on_leave is not None and not (self.gone or self._ended):
            self.gone = True
            self._on_leave()
