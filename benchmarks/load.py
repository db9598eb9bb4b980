"""A load generator that is cheaper than the proxies it drives, and checks every reply."""

import asyncio
import random
import time
from collections.abc import Coroutine, Iterable, Sequence
from itertools import count
from typing import Self, cast

import httptools

from benchmarks.failures import Failed
from benchmarks.scripted.workers import RESET_ON_CLOSE
from benchmarks.workloads import Workload

MAX_REQUESTS = 200_000  # In one run of a loop, however fast the server.
_OPENING_AT_ONCE = 64


class Connection(asyncio.Protocol):
    """A keep-alive connection that carries one request at a time."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._parts: list[bytes] = []
        self._reply: asyncio.Future[tuple[int, bytes] | None] | None = None
        self._arrival: asyncio.Future[None] | None = None

    def send(self, request: bytes) -> None:
        self._parts = []
        self._reply = self._loop.create_future()
        if self._transport.is_closing():
            self._finish(None)
        else:
            self._transport.write(request)

    async def reply(self) -> tuple[int, bytes]:
        assert self._reply is not None
        reply = await self._reply
        if reply is None:
            raise Failed("the connection closed before the reply was complete")
        return reply

    async def stream_has(self, num_events: int) -> bool:
        """Wait for that many events. False if the reply ended instead."""
        assert self._reply is not None
        while not self._reply.done():
            if b"".join(self._parts).count(b"data:") >= num_events:
                return True
            self._arrival = self._loop.create_future()
            await self._arrival
        return False

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        transport.get_extra_info("socket").setsockopt(*RESET_ON_CLOSE)

    def connection_lost(self, exc: Exception | None) -> None:
        self._finish(None)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._parts.append(body)
        self._wake()

    def on_message_complete(self) -> None:
        self._finish((self._parser.get_status_code(), b"".join(self._parts)))

    def _finish(self, reply: tuple[int, bytes] | None) -> None:
        if self._reply is not None and not self._reply.done():
            self._reply.set_result(reply)
        self._wake()

    def _wake(self) -> None:
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)


class Load:
    """Sends one workload to a loopback port. The first bad reply raises `Failed`."""

    def __init__(self, port: int, workload: Workload, keys: Sequence[str] = ()) -> None:
        """The requests carry each of `keys` in turn."""
        self.num_answered = 0
        self._port = port
        self._workload = workload
        self._serials = count(100_000)
        self._connections: list[Connection] = []
        self._streams: list[tuple[Connection, int]] = []
        self._heads = [
            b"POST %b HTTP/1.1\r\nhost: 127.0.0.1:%d\r\naccept: */*\r\n%b"
            b"content-type: application/json\r\ncontent-length: " % (workload.path, port, line)
            for line in [b"authorization: Bearer %b\r\n" % key.encode() for key in keys] or [b""]
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        for connection in self._connections:
            connection.close()

    async def closed_loop(self, at_once: int, seconds: float) -> list[float]:
        """Keep `at_once` requests in flight, each lane sending at least one. Returns latencies."""
        latencies: list[float] = []
        await self._connect(at_once)
        deadline = time.perf_counter() + seconds

        async def lane(connection: Connection) -> None:
            while True:
                sent = time.perf_counter()
                answered = await self._finish(connection, self._send(connection))
                latencies.append(answered - sent)
                if answered >= deadline or len(latencies) >= MAX_REQUESTS:
                    return

        await _together(lane(connection) for connection in self._connections[:at_once])
        return latencies

    async def open_loop(self, rate: float, seconds: float, lanes: int) -> list[float]:
        """Offer Poisson arrivals, the same ones on every call. Returns latencies.

        A latency runs from when the request was due, so waiting for a free lane counts.
        """
        latencies: list[float] = []
        arrivals: asyncio.Queue[float | None] = asyncio.Queue()
        await self._connect(lanes)

        async def schedule() -> None:
            gaps = random.Random(0)
            due = time.perf_counter()
            for _ in range(min(round(rate * seconds), MAX_REQUESTS)):
                due += gaps.expovariate(rate)
                # Spin: the loop's timers round to a millisecond, which is several requests.
                while time.perf_counter() < due:  # noqa: ASYNC110
                    await asyncio.sleep(0)
                arrivals.put_nowait(due)
            for _ in range(lanes):
                arrivals.put_nowait(None)

        async def lane(connection: Connection) -> None:
            while (due := await arrivals.get()) is not None:
                latencies.append(await self._finish(connection, self._send(connection)) - due)

        await _together([*map(lane, self._connections[:lanes]), schedule()])
        return latencies

    async def open_streams(
        self, num_streams: int, num_events: int, at_once: int = _OPENING_AT_ONCE
    ) -> None:
        """Start streams that the worker holds, and wait until each has had `num_events`."""
        remaining = iter(range(num_streams))

        async def lane() -> None:
            for _ in remaining:
                connection = await self._new_connection()
                serial = self._send(connection)
                if not await connection.stream_has(num_events):
                    await self._finish(connection, serial)
                    raise Failed("a stream ended while its worker should have held it")
                self._streams.append((connection, serial))

        await _together(lane() for _ in range(at_once))

    @property
    def num_open_streams(self) -> int:
        return len(self._streams)

    async def finish_streams(self) -> None:
        # Checking a long stream takes a while, which would upset the pace of the others.
        for connection, _ in self._streams:
            await connection.reply()
        while self._streams:
            await self._finish(*self._streams.pop())

    async def _connect(self, total: int) -> None:
        while len(self._connections) < total:
            await self._new_connection()

    async def _new_connection(self) -> Connection:
        loop = asyncio.get_running_loop()
        try:
            _, connection = await loop.create_connection(Connection, "127.0.0.1", self._port)
        except OSError as error:
            raise Failed(f"could not connect: {error}") from error
        self._connections.append(connection)
        return connection

    def _send(self, connection: Connection) -> int:
        serial = next(self._serials)
        head, body = self._heads[serial % len(self._heads)], self._workload.body(serial)
        connection.send(b"%b%d\r\n\r\n%b" % (head, len(body), body))
        return serial

    async def _finish(self, connection: Connection, serial: int) -> float:
        """Check the reply, and return the time at which it came."""
        status, body = await connection.reply()
        answered = time.perf_counter()
        self._workload.check(serial, status, body)
        self.num_answered += 1
        return answered


async def _together(coroutines: Iterable[Coroutine[None, None, None]]) -> None:
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in coroutines:
                group.create_task(coroutine)
        return
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
    raise first  # out here, or it would have for its context the group that holds it
