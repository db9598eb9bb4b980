"""Server-sent events: finding where they end, and reading and writing their data."""

import re
from collections.abc import Iterator
from itertools import pairwise

from disagg_server.common.core.errors import ApiError

DONE_DATA = b"[DONE]"
DONE = b"data: [DONE]\n\n"
HEARTBEAT = b": keep-alive\n\n"

# A blank line, after any of the three line endings that the format allows.
_BOUNDARIES = (b"\n\n", b"\n\r", b"\r\r")
_boundary = re.compile(b"|".join(_BOUNDARIES))


def event_too_large() -> ApiError:
    problem = "The generation worker sent an event larger than proxy.max_event_bytes."
    return ApiError(502, problem, code="reply_too_large")


def event(data: bytes) -> bytes:
    if b"\n" in data:  # only ever white space between the tokens of JSON
        data = data.replace(b"\r", b"").replace(b"\n", b"")
    return b"data: %b\n\n" % data


def event_data(events: bytes) -> Iterator[tuple[bytes, bytes | None]]:
    """Split complete events, and give each with its data, which is None for a comment."""
    if b"\r" in events:
        events = events.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    for block in events.split(b"\n\n"):
        block = block.strip(b"\n")
        if block:
            data = [line[5:].strip() for line in block.split(b"\n") if line.startswith(b"data:")]
            yield block + b"\n\n", b"\n".join(data) if data else None


class Framer:
    """Cuts a byte stream into runs of whole events, however the network split it."""

    __slots__ = ("_max_bytes", "_partial")

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._partial = bytearray()

    def feed(self, data: bytes) -> bytes:
        """The events that `data` completes, which may be none."""
        partial = self._partial
        if not partial and data.endswith(b"\n\n") and len(data) <= self._max_bytes:
            return data
        # Search only what is new, so that one huge event costs linear time.
        start = max(len(partial) - 1, 0)
        partial += data
        end = max(partial.rfind(boundary, start) for boundary in _BOUNDARIES) + 2
        if len(partial) > self._max_bytes:
            self._check_sizes(start)
        if end < 2:
            return b""
        events = bytes(partial[:end]).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        partial[:] = partial[end:].lstrip(b"\r\n")
        return events

    def _check_sizes(self, start: int) -> None:
        """Raise if a buffered event is too large. No event ends before `start`."""
        ends = [found.end() for found in _boundary.finditer(self._partial, start)]
        edges = pairwise((0, *ends, len(self._partial)))
        if any(end - begin > self._max_bytes for begin, end in edges):
            raise event_too_large()

    def rest(self) -> bytes:
        """What the stream left unfinished."""
        return bytes(self._partial)
