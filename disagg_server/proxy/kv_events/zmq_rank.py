"""Reads one rank's KV events: its live batches, and replays of those that we missed."""

import asyncio
from contextlib import aclosing, suppress

from disagg_server.proxy.kv_events.aggregator import KvEventAggregator
from disagg_server.proxy.kv_events.cursor import Cursor, Order
from disagg_server.proxy.kv_events.intervals import Intervals
from disagg_server.proxy.kv_events.sockets import Subscription, replay
from disagg_server.proxy.kv_events.zmq_wire import BatchDecoder


class RankReader:
    """Applies a rank's batches in order. A gap that no replay fills clears the worker's blocks."""

    def __init__(
        self,
        rank: int,
        live: Subscription,
        replay_address: str | None,
        aggregator: KvEventAggregator,
        intervals: Intervals,
    ) -> None:
        self._live = live
        self._replay_address = replay_address
        self._aggregator = aggregator
        self._intervals = intervals
        self._decoder = BatchDecoder(rank, aggregator)
        self._cursor = Cursor()
        self._ahead = False  # a replay has brought batches that may yet arrive live
        self._replay_works = True

    async def run(self) -> None:
        await self._catch_up()
        while True:
            quiet = self._intervals.quiet if self._replay_works else self._intervals.rare
            if not await self._live.has_message(quiet):
                await self._check_idle()
            elif message := await self._live.receive():
                await self._on_live_batch(*message)
            await asyncio.sleep(0)

    async def _on_live_batch(self, number: int, payload: bytes) -> None:
        order = self._classify(number, payload)
        if order is Order.GAP:
            self._aggregator.gap()
        elif order is Order.RESTART:
            self._forget()
        if order not in (Order.NEXT, Order.DUPLICATE) and number > 0:
            await self._catch_up()
            order = self._classify(number, payload)
            if order in (Order.GAP, Order.RESTART):
                self._forget()
        if order is not Order.DUPLICATE:
            self._ahead = False
            await self._apply(number, payload)

    async def _check_idle(self) -> None:
        """Ask an idle publisher for a replay, since no gap reveals the loss of its last batches."""
        cursor, last = self._cursor, self._cursor.last
        await self._catch_up()
        found_more = last is not None and cursor.last != last
        # Not a gap if they were published just now.
        if found_more and not await self._live.has_message(self._intervals.idle):
            self._aggregator.gap("found_by_replay")

    async def _catch_up(self) -> None:
        if self._replay_address is None:
            return
        start = self._position()
        self._replay_works = False
        with suppress(TimeoutError):
            deadline = asyncio.get_running_loop().time() + self._intervals.replay
            while not self._replay_works:
                before = self._position()
                self._replay_works = await self._replay(self._replay_address, deadline)
                if self._position() == before:
                    break
        if not self._replay_works:
            self._aggregator.warn(f"no whole replay came from {self._replay_address}")
            if self._position() != start:
                self._forget()  # the batches that did not come may have removed these blocks

    async def _replay(self, address: str, deadline: float) -> bool:
        """Apply one replay, and return whether it was complete. A long one may lose batches."""
        # Start at the last batch that we have: if it differs now, the publisher has restarted.
        batches = replay(address, self._cursor.last or 0, self._intervals.replay_silence)
        first = True
        async with aclosing(batches):
            async for message in batches:
                # Checked here, since a timeout could strike with half a batch applied.
                if asyncio.get_running_loop().time() >= deadline:
                    raise TimeoutError
                if message is None:
                    return False
                order = self._classify(*message)
                if order is Order.GAP and not first:
                    return False
                if order in (Order.GAP, Order.RESTART):
                    self._forget()
                if order is Order.RESTART:
                    return False
                if order is not Order.DUPLICATE:
                    self._ahead = True
                    await self._apply(*message)
                first = False
        if first and self._cursor.last is not None:
            self._forget()  # the publisher lacks our last batch, so it has restarted
            return False
        return True

    def _position(self) -> tuple[Cursor, int | None]:
        return self._cursor, self._cursor.last

    def _classify(self, number: int, payload: bytes) -> Order:
        # A batch starts with a timestamp, so a restarted publisher never repeats its bytes.
        return self._cursor.classify(number, hash(payload), overlapping=self._ahead)

    async def _apply(self, number: int, payload: bytes) -> None:
        self._cursor.advance(number, hash(payload))
        await self._decoder.apply(payload)

    def _forget(self) -> None:
        self._cursor = Cursor()
        self._aggregator.clear()
