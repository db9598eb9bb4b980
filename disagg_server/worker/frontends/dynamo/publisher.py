"""Tells Dynamo's router what the engine has cached, and how full it is."""

import asyncio
import logging
from typing import NoReturn

from dynamo.llm import KvEventPublisher, WorkerMetricsPublisher
from dynamo.runtime import Endpoint

from disagg_server.worker.cache_events import BlocksRemoved, BlocksStored, signed
from disagg_server.worker.engine import Engine

log = logging.getLogger(__name__)

POLL_SECONDS = 0.02


class Publisher:
    """Polls an engine, and publishes its KV events and KV cache usage to Dynamo."""

    def __init__(self, engine: Engine, endpoint: Endpoint) -> None:
        self._engine = engine
        self._endpoint = endpoint
        self._block_size = engine.info.tokens_per_block
        # With a local index, a router that starts late can ask for what it has missed.
        self._events = KvEventPublisher(
            endpoint, kv_block_size=self._block_size, enable_local_indexer=True
        )
        # The router counts each store event, so a block that is published twice would stay in its
        # index after removal.
        self._stored: set[int] = set()
        self._next_id = 0

    async def run(self) -> NoReturn:
        metrics, published = WorkerMetricsPublisher(), None
        try:
            await metrics.create_endpoint(self._endpoint)
            while True:
                self._publish_events()
                if (used := self._engine.load().kv_blocks_used) != published:
                    metrics.publish(0, kv_used_blocks=used)
                    published = used
                await asyncio.sleep(POLL_SECONDS)
        finally:
            self._events.shutdown()

    def _publish_events(self) -> None:
        for event in self._engine.take_events():
            if event.id > self._next_id:
                log.warning(
                    "%d KV events were lost, so the router may misjudge this worker's cache. "
                    "Raise kv_cache_config.event_buffer_max_size.",
                    event.id - self._next_id,
                )
            self._next_id = event.id + 1
            if isinstance(event.change, BlocksStored):
                self._store(event.change)
            elif isinstance(event.change, BlocksRemoved):
                self._remove(event.change)

    def _store(self, change: BlocksStored) -> None:
        size, hashes = self._block_size, change.hashes
        start = next((at for at, hash in enumerate(hashes) if hash not in self._stored), None)
        if start is None:
            return
        parent = hashes[start - 1] if start else change.parent_hash
        self._stored.update(hashes)
        self._events.publish_stored(
            list(change.tokens[start * size :]),
            [size] * (len(hashes) - start),
            [signed(hash) for hash in hashes[start:]],
            parent_hash=None if parent is None else signed(parent),
            cache_salt=change.cache_salt,
        )

    def _remove(self, change: BlocksRemoved) -> None:
        if known := [hash for hash in change.hashes if hash in self._stored]:
            self._stored.difference_update(known)
            self._events.publish_removed([signed(hash) for hash in known])
