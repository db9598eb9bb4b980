"""Polls a TensorRT-LLM worker for its KV events."""

import asyncio
import logging
import math
import time
from collections import deque

from disagg_server.common.backoff import Backoff
from disagg_server.common.core.address import Address
from disagg_server.common.kv_events.trtllm_wire import (
    Event,
    Malformed,
    Splitter,
    decode_block,
    text_blocks,
)
from disagg_server.common.net.upstream.exchange import Transport, TransportError
from disagg_server.proxy.kv_events.aggregator import KvEventAggregator
from disagg_server.proxy.kv_events.cursor import Cursor, Order
from disagg_server.proxy.kv_events.intervals import Intervals, pause

log = logging.getLogger(__name__)

_PATH = "/kv_cache_events"
_MAX_REPLY_BYTES = 1 << 30  # a token takes about 70 bytes
# One slow reply may only mean that the worker, or this process, was busy. So polling stops after
# two slow, empty polls, or after eight that were slow to bring a few events.
_EMPTY_EVIDENCE, _FEW_EVIDENCE, _FEW_BYTES = 1 / 2, 1 / 8, 1 << 18


class _Refused(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


class TrtllmReader:
    """Polls one worker's /kv_cache_events, and passes the events to an aggregator."""

    def __init__(
        self, url: str, transport: Transport, aggregator: KvEventAggregator, intervals: Intervals
    ) -> None:
        self._address = Address.parse(url)
        self._transport = transport  # not httpx, through which an empty poll costs over 1 ms
        self._aggregator = aggregator
        self._intervals = intervals
        self._cursors: dict[int, Cursor] = {}  # each attention DP rank numbers its own events
        self._started: set[int] = set()  # ranks that are past their `created` events
        self._last_event = time.monotonic()
        self._backoff = Backoff(intervals.idle)
        self._evidence = 0.0  # that polls block, since the last quick and empty one. 1 is enough

    async def run(self) -> None:
        """Poll until cancelled, or until polls prove to block.

        TensorRT-LLM 1.2 waits for events on its HTTP server's event loop, so a poll stalls all of
        that worker's requests until the next event.
        """
        while True:
            wait = await self._poll()
            if self._evidence >= 1:
                break
            await pause(wait)
        self._aggregator.mark_stopped(
            "no longer read, because a poll blocks this TensorRT-LLM's HTTP server until it has "
            "events. Routing goes by the prompts sent to it. Upgrade it to have them read"
        )

    async def _poll(self) -> float:
        """Poll once, and return the seconds to wait before the next poll."""
        intervals, began = self._intervals, time.monotonic()
        # The worker sends each event only once. A failed poll may have lost a removal, so every
        # failure clears the blocks that were reported.
        try:
            size, seconds = await self._read()
        except _Refused as refused:
            status = refused.status
            self._aggregator.mark_stopped(f"/kv_cache_events answered {status}", level=logging.INFO)
            return (
                self._backoff.next_delay(intervals.rare)
                if status >= 500 or self._cursors
                else intervals.rare
            )
        except (TransportError, TimeoutError) as error:
            log.debug("%s: %r", self._address.url, error)
            self._aggregator.mark_stopped("the worker does not answer", down=True)
            return self._backoff.next_delay(intervals.quiet)
        except Malformed as error:
            log.debug("%s: %s", self._address.url, error)
            self._aggregator.mark_stopped("a reply is malformed or too large")
            return self._backoff.next_delay(intervals.rare)
        self._backoff.reset()
        if self._last_event >= began:
            if size < _FEW_BYTES and seconds >= intervals.blocking / 4:
                self._evidence += _FEW_EVIDENCE
            return intervals.busy
        self._evidence = self._evidence + _EMPTY_EVIDENCE if seconds >= intervals.blocking else 0
        return intervals.after_silence(time.monotonic() - self._last_event)

    async def _read(self) -> tuple[int, float]:
        """Returns the reply's size, and the seconds that it took to come."""
        chunks: deque[bytes] = deque()
        size, began = 0, time.monotonic()

        def receive(data: bytes) -> bool:
            nonlocal size
            size += len(data)
            if size > _MAX_REPLY_BYTES:
                raise Malformed("the reply is too large")
            chunks.append(data)
            return False

        exchange = self._transport.send(
            self._address, _PATH, (), b"", connect_timeout=self._intervals.connect, receiver=receive
        )
        try:
            async with asyncio.timeout(self._intervals.read):
                await exchange.result()
        finally:
            exchange.close()
        if exchange.status != 200:
            raise _Refused(exchange.status)

        splitter, seconds = Splitter(), time.monotonic() - began
        while chunks:
            await self._process(splitter.add(chunks.popleft()))
            await asyncio.sleep(0)
        await self._process(splitter.end())
        self._aggregator.mark_reachable()
        return size, seconds

    async def _process(self, events: list[Event]) -> None:
        for event in events:
            await asyncio.sleep(0)
            # Only an event proves that they are on: otherwise the worker always answers `[]`.
            self._aggregator.mark_live()
            if self._admit(event):
                await self._apply(event)
            self._last_event = time.monotonic()

    def _admit(self, event: Event) -> bool:
        rank, digest = event.attention_dp_rank or 0, event.digest()
        order = self._cursors.setdefault(rank, Cursor()).classify(event.event_id, digest)
        # A worker sends its `created` events first, so a later one means a restart. The cursor
        # may take it for a duplicate, since its content is the same in every run.
        created = event.data.type == "created"
        if order is Order.RESTART or (created and rank in self._started):
            self._cursors = {rank: Cursor()}  # the ranks restart together
            self._started.clear()
            self._aggregator.restart()
        elif order is Order.DUPLICATE:
            return False
        elif order is Order.GAP:
            self._aggregator.gap()
            self._aggregator.clear()
        self._cursors[rank].advance(event.event_id, digest)
        if not created:
            self._started.add(rank)
        return True

    async def _apply(self, event: Event) -> None:
        data, rank = event.data, event.attention_dp_rank or 0
        # `updated` moves a block between memory tiers, and it is a hit in any of them.
        if data.type not in ("created", "stored", "removed"):
            return
        self._aggregator.add_cache(rank)
        # Layer groups with the same window count as one cache, since a hit needs all of them.
        if not self._aggregator.tracks_window(event.window_size or math.inf):
            return
        if data.type == "removed":
            await self._aggregator.remove(rank, data.block_hashes)
        elif data.type == "stored" and data.blocks:
            first = decode_block(data.blocks[0])
            adapter = None if first.lora_id is None else str(first.lora_id)
            blocks = text_blocks(data.blocks)
            await self._aggregator.store(rank, data.parent_hash, blocks, adapter, first.cache_salt)
