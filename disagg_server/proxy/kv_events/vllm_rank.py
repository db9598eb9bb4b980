"""Keeps up with one vLLM rank: its live batches, and replays of those that we missed."""

import asyncio
from contextlib import aclosing, suppress

from disagg_server.proxy.kv_events.aggregator import KvEventAggregator
from disagg_server.proxy.kv_events.cursor import Cursor, Order
from disagg_server.proxy.kv_events.intervals import Pace
from disagg_server.proxy.kv_events.sockets import Subscription, replay
from disagg_server.proxy.kv_events.vllm_wire import Translator


class Rank:
    def __init__(
        self,
        rank: int,
        live: Subscription,
        replay_address: str | None,
        feed: KvEventAggregator,
        pace: Pace,
    ) -> None:
        self._live = live
        self._replay_address = replay_address
        self._feed = feed
        self._pace = pace
        self._translator = Translator(rank, feed)
        self._cursor = Cursor()
        self._ahead = False  # a replay has brought batches that may yet arrive live
        self._replay_works = True

    async def run(self) -> None:
        await self._catch_up()
        while True:
            quiet = self._pace.quiet if self._replay_works else self._pace.rare
            if not await self._live.has_message(quiet):
                await self._check()
            elif message := await self._live.receive():
                await self._take(*message)
            await asyncio.sleep(0)

    async def _take(self, number: int, payload: bytes) -> None:
        order = self._place(number, payload)
        if order is Order.GAP:
            self._feed.gap()
        elif order is Order.RESTART:
            self._forget()
        if order not in (Order.NEXT, Order.DUPLICATE) and number > 0:
            await self._catch_up()
            order = self._place(number, payload)
            if order in (Order.GAP, Order.RESTART):
                self._forget()
        if order is not Order.DUPLICATE:
            self._ahead = False
            await self._apply(number, payload)

    async def _check(self) -> None:
        """No later batch shows that the latest ones were lost, so ask."""
        cursor, last = self._cursor, self._cursor.last
        await self._catch_up()
        found_more = last is not None and cursor.last != last
        # Not a gap if they were published just now.
        if found_more and not await self._live.has_message(self._pace.idle):
            self._feed.gap("found_by_replay")

    async def _catch_up(self) -> None:
        if self._replay_address is None:
            return
        start = self._position()
        self._replay_works = False
        with suppress(TimeoutError):
            deadline = asyncio.get_running_loop().time() + self._pace.replay
            while not self._replay_works:
                before = self._position()
                self._replay_works = await self._replay(self._replay_address, deadline)
                if self._position() == before:
                    break
        if not self._replay_works:
            self._feed.warn(f"no whole replay came from {self._replay_address}")
            if self._position() != start:
                self._forget()  # half of the past: the rest may have removed it

    async def _replay(self, address: str, deadline: float) -> bool:
        """Whether it reached the end. A publisher drops parts of a long replay."""
        # From the last batch that we have, which shows whether this is still the same publisher.
        batches = replay(address, self._cursor.last or 0, self._pace.replay_silence)
        first = True
        async with aclosing(batches):
            async for message in batches:
                # Checked here, since a timeout could strike with half a batch applied.
                if asyncio.get_running_loop().time() >= deadline:
                    raise TimeoutError
                if message is None:
                    return False
                order = self._place(*message)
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
            self._forget()  # it has not yet sent as many batches as we have seen
            return False
        return True

    def _position(self) -> tuple[Cursor, int | None]:
        return self._cursor, self._cursor.last

    def _place(self, number: int, payload: bytes) -> Order:
        # A batch starts with its time, so two runs never send the same bytes.
        return self._cursor.place(number, hash(payload), overlapping=self._ahead)

    async def _apply(self, number: int, payload: bytes) -> None:
        self._cursor.advance(number, hash(payload))
        await self._translator.apply(payload)

    def _forget(self) -> None:
        self._cursor = Cursor()
        self._feed.clear()
