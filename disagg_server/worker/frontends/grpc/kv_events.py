"""Streams an engine's KV events to each gateway that subscribes.

There is no replay. A stream starts with a `cleared` event, and sends another whenever events were
lost. A gateway may therefore miss a cached block, but never routes for one that is gone.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from itertools import count

from smg_grpc_proto.generated import common_pb2 as pb

from disagg_server.worker.cache_events import BlocksRemoved, BlocksStored, CacheEvent, signed
from disagg_server.worker.engine import Engine
from disagg_server.worker.frontends.grpc.parse import Message

POLL_SECONDS = 0.05
MAX_UNSENT = 1024  # events for one subscriber
MAX_BATCH_TOKENS = 1 << 16  # clients refuse a message of over 4 MB


class KvEvents:
    """Fans the engine's KV events out to subscribers, each with a bounded queue."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._unsent: dict[object, deque[CacheEvent]] = {}

    async def batches(self, after: int) -> AsyncGenerator[Message, None]:
        """One subscriber's stream. Sequence numbers continue from `after`, the last one it saw."""
        numbers = count(after + 1)

        def batch(**event: object) -> Message:
            number = next(numbers) % 2**64
            return pb.KvEventBatch(sequence_number=number, timestamp=time.time(), events=[event])

        unsent = self._unsent[numbers] = deque(maxlen=MAX_UNSENT)
        try:
            yield batch(cleared={})
            expected = None
            while True:
                while not unsent:
                    await asyncio.sleep(POLL_SECONDS)
                    self._share()
                event = unsent.popleft()
                if expected not in (None, event.id):
                    yield batch(cleared={})
                expected = event.id + 1
                if isinstance(change := event.change, BlocksStored):
                    for part in self._stored(change):
                        yield batch(event_id=event.id, stored=part)
                elif isinstance(change, BlocksRemoved):
                    hashes = list(map(signed, change.hashes))
                    yield batch(event_id=event.id, removed={"block_hashes": hashes})
        finally:
            del self._unsent[numbers]

    def _share(self) -> None:
        """Copy new events to every subscriber, because `take_events` returns each only once."""
        events = self._engine.take_events()
        for unsent in self._unsent.values():
            unsent.extend(events)

    def _stored(self, change: BlocksStored) -> Iterator[Message]:
        size = self._engine.info.tokens_per_block
        step = max(1, MAX_BATCH_TOKENS // size)
        for first in range(0, len(change.hashes), step):
            parent = change.hashes[first - 1] if first else change.parent_hash
            blocks = [
                pb.KvBlock(
                    block_hash=signed(block_hash),
                    token_ids=change.tokens[index * size : (index + 1) * size],
                    block_size=size,
                )
                for index, block_hash in enumerate(change.hashes[first : first + step], first)
            ]
            yield pb.KvBlocksStored(
                blocks=blocks,
                parent_block_hash=None if parent is None else signed(parent),
                cache_salt=change.cache_salt,
            )
