"""Reading requests' bodies, within a limit for each and a limit for all together."""

import asyncio
import sys
from collections.abc import Iterable
from io import BytesIO

from starlette.types import Receive

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.proxy.admission.content_encoding import gunzip
from disagg_server.proxy.admission.refusals import Refusals

# Bodies that expand beyond this run one at a time, so many zip bombs need the memory of one.
_LARGE_BYTES = 1 << 20


class Bodies:
    """Counts the bytes of the request bodies that are in memory, and refuses any beyond a limit."""

    def __init__(self, settings: ProxySettings, refusals: Refusals) -> None:
        self.buffered = 0
        self._refusals = refusals
        self._large_body_lock = asyncio.Lock()
        self.configure(settings)

    def configure(self, settings: ProxySettings) -> None:
        self._max_buffered = settings.max_buffered_bytes
        self._max_size = min(settings.max_body_bytes, settings.max_buffered_bytes)

    async def read(self, headers: Iterable[tuple[bytes, bytes]], receive: Receive) -> bytes | None:
        """None if the client left. The caller must `release` a body when its request ends."""
        for name, value in headers:
            if name == b"content-length":
                # Only bytes that arrive are charged, or idle clients could claim all the room.
                declared = int(value.lstrip(b"0") or 0)  # `int` refuses thousands of digits
                self._check(declared, declared)
                break
        # Joining the pieces of a large body at its end would stall other requests.
        body, size = BytesIO(), 0
        try:
            while (message := await receive())["type"] == "http.request":
                piece = message.get("body", b"")
                self._check(size + len(piece), len(piece))
                size += len(piece)
                self.buffered += len(piece)
                body.write(piece)
                if not message.get("more_body"):
                    size = 0
                    return body.getvalue()
            return None
        finally:
            self.buffered -= size

    def keep(self, body: bytes) -> bytes:
        """As `read`, for a body that has arrived."""
        self._check(len(body), len(body))
        self.buffered += len(body)
        return body

    async def decompress(self, gzipped: bytes) -> bytes:
        """Exchange a body for its content. If this raises, the caller still has `gzipped`."""
        body = await self._gunzip(gzipped, _LARGE_BYTES)
        if body is None:
            async with self._large_body_lock:
                body = await self._gunzip(gzipped, sys.maxsize)
        assert body is not None
        self.buffered += len(body) - len(gzipped)
        return body

    async def _gunzip(self, gzipped: bytes, limit: int) -> bytes | None:
        """None for content beyond `limit`. Other requests get a turn after each piece."""
        body, size = BytesIO(), 0
        try:
            for piece in gunzip(gzipped):
                self._check(size + len(piece), len(piece) - len(gzipped))
                size += len(piece)
                self.buffered += len(piece)
                if size > limit:
                    return None
                body.write(piece)
                await asyncio.sleep(0)
            return body.getvalue()
        finally:
            self.buffered -= size

    def release(self, body: bytes) -> None:
        self.buffered -= len(body)

    def _check(self, size: int, more: int) -> None:
        if size > self._max_size:
            raise self._refusals.refuse(
                "body_too_large", f"The request body is larger than {self._max_size} bytes."
            )
        if self.buffered + more > self._max_buffered:
            raise self._refusals.refuse(
                "buffers_full", "The server has no memory for this request now. Try again shortly."
            )
