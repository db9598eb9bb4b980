"""Reading requests' bodies, within a limit for each and a limit for all together."""

from collections.abc import Iterable

from starlette.types import Receive

from disagg_server.config.proxy import ProxySettings
from disagg_server.proxy.refusals import Refusals


class Bodies:
    def __init__(self, settings: ProxySettings, refusals: Refusals) -> None:
        self.buffered = 0
        self._max_buffered = settings.max_buffered_bytes
        self._max_size = min(settings.max_body_bytes, settings.max_buffered_bytes)
        self._refusals = refusals

    async def read(self, headers: Iterable[tuple[bytes, bytes]], receive: Receive) -> bytes | None:
        """None if the client left. The caller must `release` a body when its request ends."""
        for name, value in headers:
            if name == b"content-length":
                # Only bytes that arrive are charged, or idle clients could claim all the room.
                declared = int(value.lstrip(b"0") or 0)  # `int` refuses thousands of digits
                self._check(declared, declared)
                break
        pieces, size = [], 0
        try:
            while (message := await receive())["type"] == "http.request":
                piece = message.get("body", b"")
                self._check(size + len(piece), len(piece))
                size += len(piece)
                self.buffered += len(piece)
                pieces.append(piece)
                if not message.get("more_body"):
                    body = b"".join(pieces)
                    size = 0
                    return body
            return None
        finally:
            self.buffered -= size

    def keep(self, body: bytes) -> bytes:
        """As `read`, for a body that has arrived."""
        self._check(len(body), len(body))
        self.buffered += len(body)
        return body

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
