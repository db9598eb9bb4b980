"""Context and generation workers on loopback, served from the caller's event loop."""

import asyncio
import socket
import struct
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from http import HTTPStatus
from typing import cast

import httptools
import msgspec

from benchmarks.scripted import script
from benchmarks.scripted.dialects import DIALECTS, Request, Unscripted
from benchmarks.scripted.ledger import Ledger

Handler = Callable[[Request, asyncio.Transport], None]

# Closing with a reset skips TIME_WAIT, in which thousands of streams would use up the ports.
Pages = dict[bytes, bytes | Callable[[bytes], bytes]]  # by path. A function gets the body
RESET_ON_CLOSE = (socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

_COMPLETION_PATHS = (b"/v1/completions", b"/v1/chat/completions")
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\nserver: uvicorn\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
    b"transfer-encoding: chunked\r\n\r\n"
)


class Workers:
    def __init__(self, dialect: str) -> None:
        self.ledger = Ledger()
        self.context_urls: list[str] = []
        self.generation_urls: list[str] = []
        self._dialect = DIALECTS[dialect](self.ledger)
        self._connections: set[_Connection] = set()
        self._hold_after: int | None = None
        self._held: list[Stream] = []

    @asynccontextmanager
    async def serving(self, count: int = 1, models: int = 1) -> AsyncIterator["Workers"]:
        """With `count` addresses for each role, which are split between so many `models`."""
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            for number in range(count):
                pages = self._pages(script.model_name(number % models))
                self.context_urls.append(await enter(self._listening(self._prefill, pages)))
                self.generation_urls.append(await enter(self._listening(self._generate, pages)))
            yield self

    def hold_streams(self, after_tokens: int) -> None:
        """Make new streams stop after so many tokens, until `release_streams`."""
        self._hold_after = after_tokens

    def release_streams(self, interval: float = 0) -> None:
        """Finish the held streams at a token every `interval` seconds, evenly out of step."""
        held, self._held, self._hold_after = self._held, [], None
        loop = asyncio.get_running_loop()
        for index, stream in enumerate(held):
            if interval:
                due = loop.time() + interval * index / len(held)
                loop.call_at(due, stream.pace, due, interval)
            else:
                stream.send()

    def drop_connections(self) -> None:
        """Empty the proxy's pool, as real workers do to idle connections. Probes are spared."""
        for connection in list(self._connections):
            if connection.carried_requests:
                connection.abort()

    def _pages(self, name: str) -> Pages:
        model = {"id": name, "object": "model", "owned_by": self._dialect.owned_by}
        return {
            b"/health": response(HTTPStatus.OK),
            b"/version": response(HTTPStatus.OK, {"version": self._dialect.version}),
            b"/v1/models": response(HTTPStatus.OK, {"object": "list", "data": [model]}),
        }

    @asynccontextmanager
    async def _listening(self, handler: Handler, pages: Pages) -> AsyncIterator[str]:
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(*RESET_ON_CLOSE)
        server = await asyncio.get_running_loop().create_server(
            lambda: _Connection(handler, pages, self._connections),
            sock=listener,
            backlog=4096,
        )
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.close()
            for connection in list(self._connections):
                connection.abort()

    def _prefill(self, request: Request, transport: asyncio.Transport) -> None:
        transport.write(response(HTTPStatus.OK, self._dialect.prefill(request)))

    def _generate(self, request: Request, transport: asyncio.Transport) -> None:
        self._dialect.claim(request)
        if not request.body.stream:
            reply = self._dialect.reply(request, request.num_tokens)
            transport.write(response(HTTPStatus.OK, reply))
            return
        stream = Stream(transport, list(self._dialect.events(request)))
        transport.write(STREAM_HEAD)
        stream.send(self._hold_after)
        if self._hold_after is not None:
            self._held.append(stream)


class Stream:
    """Framed in advance, so that a paced token costs the load's core only a write."""

    def __init__(self, transport: asyncio.Transport, groups: list[list[bytes]]) -> None:
        self._transport = transport
        self._tokens = deque(
            b"".join(b"%x\r\n%b\r\n" % (len(event), event) for event in group) for group in groups
        )
        self._tokens[-1] += b"0\r\n\r\n"

    def send(self, num_tokens: int | None = None) -> None:
        if self._transport.is_closing():
            self._tokens.clear()
        if count := min(num_tokens or len(self._tokens), len(self._tokens)):
            self._transport.write(b"".join([self._tokens.popleft() for _ in range(count)]))

    def pace(self, due: float, interval: float) -> None:
        self.send(1)
        if self._tokens:
            asyncio.get_running_loop().call_at(due + interval, self.pace, due + interval, interval)


class _Connection(asyncio.Protocol):
    def __init__(self, handler: Handler, pages: Pages, connections: set["_Connection"]) -> None:
        self.carried_requests = False
        self._handler = handler
        self._pages = pages
        self._connections = connections
        self._parser = httptools.HttpRequestParser(self)
        self._path = b""
        self._parts: list[bytes] = []

    def abort(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError:
            raise
        except httptools.HttpParserError:
            self.abort()  # Some routers first try whether a worker speaks gRPC.

    def on_url(self, url: bytes) -> None:
        self._path += url

    def on_body(self, body: bytes) -> None:
        self._parts.append(body)

    def on_message_complete(self) -> None:
        path, body = self._path, b"".join(self._parts)
        self._path, self._parts = b"", []
        if path not in _COMPLETION_PATHS:
            if callable(page := self._pages.get(path)):
                page = page(body)
            self._transport.write(page or response(HTTPStatus.NOT_FOUND, {"detail": "Not Found"}))
            return
        self.carried_requests = True
        try:
            self._handler(Request.parse(body), self._transport)
        except Unscripted as error:
            refusal = {"error": {"message": f"{script.REFUSAL}: {error}", "code": 400}}
            self._transport.write(response(HTTPStatus.BAD_REQUEST, refusal))


def response(status: HTTPStatus, content: object = None) -> bytes:
    body = b"" if content is None else msgspec.json.encode(content)
    return (
        b"HTTP/1.1 %d %b\r\nserver: uvicorn\r\ncontent-type: application/json\r\n"
        b"content-length: %d\r\n\r\n%b" % (status, status.phrase.encode(), len(body), body)
    )
