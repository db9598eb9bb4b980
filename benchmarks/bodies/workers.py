"""vLLM workers that pace their streams, and drop any other body unparsed.

They share an event loop with the client that times the stream, so they must never hold it up.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import msgspec

from benchmarks.scripted.dialects import Request, Vllm
from benchmarks.scripted.ledger import Ledger

TOKEN_SECONDS = 0.01

_MAX_PARSED_BYTES = 4096
_STAND_IN = (
    b'{"stream":%b,"prompt":"1","max_tokens":1,"kv_transfer_params":{"do_remote_decode":true}}'
)
_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\n%b\r\n\r\n"
_content_length = re.compile(rb"(?i)content-length: (\d+)").search


class PacedWorker:
    """Serves either role. A stream gets a token every `TOKEN_SECONDS` until `hurry` is set."""

    def __init__(self) -> None:
        self.hurry = False
        self._dialect = Vllm(Ledger())

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[str]:
        server = await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=4096)
        try:
            yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            server.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError, asyncio.CancelledError):
            while True:
                length = _content_length(await reader.readuntil(b"\r\n\r\n"))
                body = await _read(reader, int(length[1]) if length else 0)
                await self._answer(Request.parse(body), writer)
        writer.close()

    async def _answer(self, request: Request, writer: asyncio.StreamWriter) -> None:
        dialect = self._dialect
        if request.body.stream:
            writer.write(_HEAD % (b"text/event-stream", b"transfer-encoding: chunked"))
            for group in dialect.events(request):
                events = b"".join(group)
                writer.write(b"%x\r\n%b\r\n" % (len(events), events))
                await writer.drain()
                if not self.hurry:
                    await asyncio.sleep(TOKEN_SECONDS)
            writer.write(b"0\r\n\r\n")
            return
        if (request.body.kv_transfer_params or {}).get("do_remote_decode"):
            reply = msgspec.json.encode(dialect.prefill(request))
        else:
            reply = msgspec.json.encode(dialect.reply(request, request.num_tokens))
        writer.write(_HEAD % (b"application/json", b"content-length: %d" % len(reply)) + reply)


async def _read(reader: asyncio.StreamReader, size: int) -> bytes:
    """The body if it is a scripted one, which names its model. Any other gets a stand-in."""
    start = await reader.readexactly(min(size, _MAX_PARSED_BYTES))
    if b'"model"' in start:
        return start
    size -= len(start)
    while size:
        size -= len(await reader.readexactly(min(size, 1 << 18)))
    return _STAND_IN % (b"true" if b'"stream":true' in start else b"false")
