"""Messages and calls over a socket pair, between two processes of one proxy.

They are pickled, which is safe because no other process can write to a socket pair.
"""

import asyncio
import pickle
import socket
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any, NamedTuple, cast

from disagg_server.common.background import Background
from disagg_server.common.core.errors import ApiError

_LENGTH = 4
# A process that leaves this much unread has hung.
_MAX_UNSENT = 256 << 20


class _Call(NamedTuple):
    id: int
    question: object


class _Answer(NamedTuple):
    id: int
    result: object
    error: dict[str, Any] | None = None


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_LENGTH, "little") + data


class Link(asyncio.Protocol):
    """One end of the socket pair. `on_message` takes messages, and `answer` serves calls."""

    def __init__(
        self, on_message: Callable[[Any], None], answer: Callable[[Any], Awaitable[object]]
    ) -> None:
        self.closed = asyncio.Event()
        self._on_message = on_message
        self._answer = answer
        self._transport: asyncio.Transport | None = None
        self._received = bytearray()
        self._ids = count()
        self._waiting: dict[int, asyncio.Future[_Answer | None]] = {}
        self._tasks = Background()

    async def connect(self, sock: socket.socket) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=sock)

    def send(self, message: object) -> None:
        self.send_frame(frame(message))

    def send_frame(self, data: bytes) -> None:
        transport = self._transport
        if transport is not None and not transport.is_closing():
            transport.write(data)
            if transport.get_write_buffer_size() > _MAX_UNSENT:
                transport.abort()

    async def call(self, question: object) -> Any:
        """Raises the other side's `ApiError`, or a 503 if that side has gone."""
        id, answer = next(self._ids), None
        if not self.closed.is_set():
            self._waiting[id] = asyncio.get_running_loop().create_future()
            self.send(_Call(id, question))
            try:
                answer = await self._waiting[id]
            finally:
                del self._waiting[id]
        if answer is None:
            raise ApiError(503, "The server is shutting down.", code="shutting_down")
        if answer.error is not None:
            raise ApiError(**answer.error)
        return answer.result

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()
        for id in self._waiting:
            self._settle(id, None)

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= _LENGTH:
            end = _LENGTH + int.from_bytes(received[:_LENGTH], "little")
            if len(received) < end:
                return
            message = pickle.loads(received[_LENGTH:end])
            del received[:end]
            if isinstance(message, _Call):
                self._tasks.start(self._serve(message))
            elif isinstance(message, _Answer):
                self._settle(message.id, message)
            else:
                self._on_message(message)

    def _settle(self, id: int, answer: _Answer | None) -> None:
        waiter = self._waiting.get(id)
        if waiter is not None and not waiter.done():
            waiter.set_result(answer)

    async def _serve(self, call: _Call) -> None:
        answer = _Answer(
            call.id, None, {"status": 500, "message": "The proxy failed; see its log."}
        )
        try:
            answer = _Answer(call.id, await self._answer(call.question))
        except ApiError as error:
            answer = _Answer(call.id, None, vars(error))
        finally:
            self.send(answer)
