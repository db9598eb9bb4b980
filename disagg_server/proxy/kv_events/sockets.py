"""ZMQ sockets for a vLLM publisher's live and replayed events. Only this module needs pyzmq."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, contextmanager
from uuid import uuid4

import zmq
import zmq.asyncio

from disagg_server.proxy.kv_events.endpoints import Endpoint, UnusableEndpoint

Message = tuple[int, bytes]  # a sequence number and a batch

END_OF_REPLAY = 2**64 - 1
MAX_SOCKETS = 2**15  # the default, 1,023, is enough for only 250 ranks
HEARTBEAT_MS = 5000
PEER_SECONDS = 0.3  # a publisher that connects tries every 0.1 to 0.2 s


class Subscription:
    """A SUB socket for one publisher, with a monitor that reports connects and disconnects."""

    def __init__(self, stack: ExitStack, endpoint: Endpoint, topic: str) -> None:
        self._address = endpoint.address
        self._socket = stack.enter_context(_open(zmq.SUB, endpoint.address))
        with _errors(endpoint.address):
            # Heartbeats detect a machine that fails without closing its connections.
            self._socket.setsockopt(zmq.HEARTBEAT_IVL, HEARTBEAT_MS)
            self._socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, 3 * HEARTBEAT_MS)
            self._socket.subscribe(topic)
            self._monitor = self._socket.get_monitor_socket(
                zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED,
                # pyzmq's default name is made from the file descriptor, which gets reused.
                f"inproc://kv-events-{uuid4()}",
            )
            stack.callback(self._monitor.close, linger=0)
            stack.callback(self._socket.disable_monitor)
            self._bound = endpoint.may_bind and self._bind()
            if not self._bound:
                self._socket.connect(endpoint.address)

    async def established(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                while await self._next_change() != zmq.EVENT_HANDSHAKE_SUCCEEDED:
                    pass
        except TimeoutError:
            raise UnusableEndpoint(f"no publisher at {self._address}") from None
        if self._bound and await self._monitor.poll(int(PEER_SECONDS * 1000)):
            await self.watch()

    async def watch(self) -> None:
        """Raises once the publisher is lost: it may come back with an empty cache."""
        if await self._next_change() == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            # Messages do not name their publisher, so two workers' events would be mixed.
            raise UnusableEndpoint(f"several workers publish to {self._address}; give each its own")
        raise UnusableEndpoint(f"lost the publisher at {self._address}")

    async def has_message(self, seconds: float) -> bool:
        return bool(await self._socket.poll(int(seconds * 1000)))

    async def receive(self) -> Message | None:
        return _message(await self._socket.recv_multipart())

    def _bind(self) -> bool:
        try:
            self._socket.bind(self._address)
        except zmq.ZMQError as error:
            if error.errno != zmq.EADDRINUSE:
                raise
            return False  # given `tcp://*:0`, the publisher binds, and names its own address
        return True

    async def _next_change(self) -> int:
        frames = await self._monitor.recv_multipart()
        return int.from_bytes(frames[0][:2], sys.byteorder)


async def replay(address: str, start: int, seconds: float) -> AsyncGenerator[Message | None, None]:
    """Yield the batches from `start` on. The last item is None if none came for `seconds`."""
    # A socket for each replay, so that the rest of an abandoned one is never read.
    with _open(zmq.DEALER, address) as dealer, _errors(address):
        dealer.setsockopt(
            zmq.RCVHWM, 0
        )  # no limit: the publisher drops what we do not read in time
        dealer.connect(address)
        await dealer.send_multipart([b"", start.to_bytes(8, "big")])
        while await dealer.poll(int(seconds * 1000)):
            if message := _message(await dealer.recv_multipart()):
                if message[0] == END_OF_REPLAY:
                    return
                yield message
            await asyncio.sleep(0)
        yield None


def _message(frames: list[bytes]) -> Message | None:
    # Counted from the end, because older releases replay without the topic.
    if len(frames) < 2 or len(frames[-2]) != 8:
        return None
    return int.from_bytes(frames[-2], "big"), frames[-1]


@contextmanager
def _open(kind: int, address: str) -> Iterator[zmq.asyncio.Socket]:
    # The process's shared context, because each one runs two threads.
    context = zmq.asyncio.Context.instance()
    with _errors(address):
        context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
        opened = context.socket(kind)
    try:
        opened.setsockopt(zmq.IPV6, address.startswith("tcp://["))
        yield opened
    finally:
        opened.close(linger=0)


@contextmanager
def _errors(address: str) -> Iterator[None]:
    try:
        yield
    except zmq.ZMQError as error:
        raise UnusableEndpoint(f"cannot use {address}: {error}") from error
