"""One request to a worker and its reply, whichever transport carries them.

A transport pushes what it reads into the `Exchange`, and the caller awaits the result. Stream
data goes to its receiver synchronously inside that push, so a chunk wakes no task.
"""

import asyncio
from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import Headers
from disagg_server.common.net.write_batch import Pieces

# Workers close a connection after 5 s idle. We close sooner, so that no request races their close.
IDLE_SECONDS = 3.0
# After a stream's last event, how long its worker has to end the reply and so keep the connection.
_DRAIN_SECONDS = 1.0

# Takes the next bytes of a stream, and returns True once it wants no more.
Receiver = Callable[[bytes], bool]


class TransportError(Exception):
    """The connection to a worker failed. The exchange says how far the request had got."""

    sent = False  # the exchange's `sent`, for the callers of `round_trip`, who never see it

    def __init__(self, message: str, cause: BaseException | None = None) -> None:
        super().__init__(message)
        self.errno = errno_of(cause)


class ReplyTooLarge(TransportError):
    """An unstreamed reply was larger than `proxy.max_reply_bytes`."""


def errno_of(error: BaseException | None) -> int | None:
    """The errno of the OSError that caused a library's exception, if any."""
    while error is not None:
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        elif isinstance(error, OSError) and error.errno:
            return error.errno
        else:
            error = error.__cause__ or error.__context__
    return None


class Wire(Protocol):
    """The connection that carries an exchange, as far as the exchange controls it."""

    def pause_reading(self) -> None: ...

    def resume_reading(self) -> None: ...

    def hang_up(self) -> None:
        """Half-close, so that the worker sees us leave but a reply in flight can still be read."""

    def abort(self) -> None: ...


class Exchange(Struct, eq=False):
    """One request to a worker: how far it got, and its reply or error."""

    _receiver: Receiver | None
    _room: int  # the bytes left for a body that is kept whole

    status: int = 0
    retry_after: bytes | None = None
    headers: dict[str, str] | None = None  # set to {} right after `send` to collect them
    sent: bool = False  # some byte was written, so the worker may have acted on the request
    stale: bool = False  # a kept-alive connection closed without a byte of reply
    truncated: bool = False  # we gave up with some of the request still unwritten

    _chunks: list[bytes] = []
    _wire: Wire | None = None
    _paused: bool = False
    _settled: bool = False
    _error: Exception | None = None
    _waiter: asyncio.Future[None] | None = None
    _timer: asyncio.TimerHandle | None = None

    # Called by the sender of the request.

    async def result(self) -> bytes:
        """Wait for the reply's end. The body is empty if it went to the receiver."""
        if (waiter := self.waiter()) is not None:
            await waiter
        return self.body()

    def waiter(self) -> asyncio.Future[None] | None:
        """With `body`, this is `result` without a coroutine, for the request path."""
        if self._settled:
            return None
        waiter = self._waiter = asyncio.Future()
        return waiter

    def body(self) -> bytes:
        if self._error is not None:
            raise self._error
        return b"".join(self._chunks)

    def pause(self) -> None:
        self._paused = True
        if self._wire is not None:
            self._wire.pause_reading()

    def resume(self) -> None:
        self._paused = False
        if self._wire is not None:
            self._wire.resume_reading()

    def stop_at_next_data(self) -> None:
        """Discard a stream's next bytes, and end the exchange there."""
        if self._receiver is not None:
            self._receiver = lambda _: True

    def hang_up(self) -> None:
        """Abandon the request, but let `result` give a reply that was already on its way."""
        if self._wire is not None and self.sent:
            self._wire.hang_up()
        else:
            self.close()

    def close(self) -> None:
        """Abandon the request, unless it has ended. Safe to repeat."""
        if not self._settled:
            self.fail(TransportError("abandoned"))

    def fail(self, error: Exception) -> None:
        wire, self._wire = self._wire, None
        self._settle(error)
        if wire is not None:
            wire.abort()

    # Called by the transport.

    def attach(self, wire: Wire) -> None:
        self._wire = wire
        if self._paused:
            wire.pause_reading()

    def on_data(self, data: bytes, last: bool = False) -> None:
        """Take the next bytes of the body. `last` means that `on_end` follows at once."""
        receiver = self._receiver
        if receiver is not None and self.status == 200:
            try:
                satisfied = receiver(data)
            except Exception as error:
                self.fail(error)
            else:
                if satisfied and not last:
                    self._drain()
        elif not self._settled:
            self._chunks.append(data)
            self._room -= len(data)
            if self._room < 0:
                self._chunks.clear()
                self.fail(ReplyTooLarge("reply is larger than proxy.max_reply_bytes"))

    def on_end(self) -> None:
        self._wire = None
        if self._timer is not None:
            self._timer.cancel()
        self._settle(None)

    def _drain(self) -> None:
        self._settle(None)
        self.resume()
        self._timer = asyncio.get_running_loop().call_later(
            _DRAIN_SECONDS, self.fail, TransportError("the reply outlasted its last event")
        )

    def _settle(self, error: Exception | None) -> None:
        if not self._settled:
            self._settled = True
            self._error = error
            self._receiver = None
            if self._waiter is not None and not self._waiter.done():
                self._waiter.set_result(None)


class Transport(Protocol):
    """An HTTP client for the request path, with a pool of connections to each worker."""

    # A soft limit: beyond it, opening a connection closes an idle one. No request ever waits.
    max_connections: int

    def send(
        self,
        address: Address,
        path: str,
        headers: Headers,
        body: bytes | Pieces | None,
        *,
        connect_timeout: float,
        receiver: Receiver | None = None,
    ) -> Exchange:
        """Start to POST a JSON body, or to GET. A 200's body goes to any `receiver`."""

    async def close(self) -> None: ...


async def round_trip(
    transport: Transport, address: Address, path: str, body: bytes | None, *, connect_timeout: float
) -> tuple[int, bytes]:
    """The status and body of a request that is safe to repeat. Raises `TransportError`."""
    while True:
        exchange = transport.send(address, path, (), body, connect_timeout=connect_timeout)
        try:
            reply = await exchange.result()
            return exchange.status, reply
        except TransportError as error:
            if not exchange.stale:
                error.sent = exchange.sent
                raise
        finally:
            exchange.close()
