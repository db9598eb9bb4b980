"""A client that decides every byte that it sends, and reads answers with h11."""

import asyncio
import json
from contextlib import asynccontextmanager

import h11
import httpx
import pytest

from tests.support.harness import COMPLETIONS, Result
from tests.support.waiting import TIMEOUT_SECONDS

both_fronts = pytest.mark.parametrize("stack", ["fast", "asgi"])


def head(*lines, path=COMPLETIONS):
    return "\r\n".join([f"POST {path} HTTP/1.1", "host: x", *lines, "", ""]).encode("latin-1")


def as_bytes(body):
    return body if isinstance(body, bytes) else json.dumps(body).encode()


def request(body, *lines, path=COMPLETIONS):
    data = as_bytes(body)
    return head(f"content-length: {len(data)}", *lines, path=path) + data


def chunked(body, *lines, size=1 << 16, path=COMPLETIONS):
    data = as_bytes(body)
    pieces = [data[start : start + size] for start in range(0, len(data), size)]
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in [*pieces, b""])
    return head("transfer-encoding: chunked", *lines, path=path) + chunks


class Wire:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer
        self.send = writer.write
        self._unread = b""

    async def answer(self):
        parser, body = h11.Connection(h11.CLIENT), b""
        parser.send(h11.Request(method="POST", target="/", headers=[("host", "x")]))
        if self._unread:
            parser.receive_data(self._unread)
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while not isinstance(event := parser.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    parser.receive_data(await self.reader.read(1 << 20))
                elif isinstance(event, h11.Response):
                    start = event
                elif isinstance(event, h11.Data):
                    body += event.data
        self._unread = parser.trailing_data[0]
        return Result(httpx.Response(start.status_code, headers=list(start.headers), content=body))

    async def ended(self):
        """Whether the proxy closes with nothing more to say."""
        return self._unread + await asyncio.wait_for(self.reader.read(), TIMEOUT_SECONDS) == b""


@asynccontextmanager
async def connect(port, **options):
    wire = Wire(*await asyncio.open_connection("127.0.0.1", port, **options))
    try:
        yield wire
    finally:
        wire.writer.transport.abort()


async def ask(proxy, data):
    async with connect(proxy.port) as wire:
        wire.send(data)
        return await wire.answer()


async def refusals(proxy, **options):
    info = (await proxy.http.get("/cluster_info", **options)).json()
    return {reason: count for reason, count in info["refusals"].items() if count}


def hold(worker, count=1):
    """The worker answers its next requests only once the returned event is set."""
    release = asyncio.Event()

    async def handler(call):
        await release.wait()
        await worker.serve(call)

    worker.script.extend([handler] * count)
    return release
