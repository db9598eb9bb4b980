"""Groups the socket writes of one turn of the event loop, once the process is busy.

A write runs the kernel's TCP stack, which pushes the interpreter out of the CPU's caches. Doing
all of a turn's Python first, and then all its writes, saves a quarter of a request's CPU. But a
lone write would only be delayed, so after one the next writes go out at once.
"""

import asyncio
from collections.abc import Sequence

Pieces = Sequence[bytes | memoryview]

_UNBATCHED_WRITES = 16  # after a batch of one. Then we try again


class WriteBatch:
    """Call `flush` before closing a transport or writing to it directly, to keep the order."""

    __slots__ = ("_pending", "_unbatched")

    def __init__(self) -> None:
        self._pending: list[tuple[asyncio.WriteTransport, bytes | Pieces]] = []
        self._unbatched = 0

    def write(self, transport: asyncio.WriteTransport, data: bytes | Pieces) -> None:
        """Nothing is written to a transport that is closing."""
        if not self._unbatched:
            if not self._pending:
                asyncio.get_running_loop().call_soon(self._end_turn)
            self._pending.append((transport, data))
            return
        self._unbatched -= 1
        if type(data) is bytes and not transport.is_closing():
            transport.write(data)  # without a further call, since each chunk comes this way
        else:
            _write(((transport, data),))

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        _write(pending)

    def _end_turn(self) -> None:
        if len(self._pending) == 1:
            self._unbatched = _UNBATCHED_WRITES
        self.flush()


def _write(writes: Sequence[tuple[asyncio.WriteTransport, bytes | Pieces]]) -> None:
    for transport, data in writes:
        if transport.is_closing():
            continue
        if isinstance(data, bytes):
            transport.write(data)
        else:
            transport.writelines(data)
