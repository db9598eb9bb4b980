"""Translates TensorRT-LLM's KV events into `CacheEvent`s."""

import itertools
from collections.abc import Mapping
from typing import Any

import msgspec
import xxhash

from disagg_server.common.kv_events.trtllm_wire import Data, Event, decode_block, text_blocks
from disagg_server.worker.cache_events import (
    BlocksRemoved,
    BlocksStored,
    CacheChange,
    CacheCreated,
    CacheEvent,
)
from disagg_server.worker.kv.event_buffer import EventBuffer

_LOST = BlocksRemoved(())  # a placeholder that uses up an event id, so readers see a gap


class CacheEvents:
    """Buffers the KV events of all attention DP ranks, as if they came from one prefix cache."""

    def __init__(self, max_events: int, tokens_per_block: int) -> None:
        self._buffer = EventBuffer(max_events)
        self._tokens_per_block = tokens_per_block
        self._next_ids: dict[int, int] = {}  # by attention DP rank
        self._window = 0

    def add(self, raw: Mapping[str, Any]) -> None:
        event = msgspec.json.decode(msgspec.json.encode(raw), type=Event)
        rank = event.attention_dp_rank or 0
        if event.event_id > self._next_ids.get(rank, 0):
            self._buffer.add(_LOST)
        self._next_ids[rank] = event.event_id + 1
        # Each attention window size has its own blocks. Report only the widest, which holds whole
        # prompts.
        self._window = max(self._window, window := event.window_size or 0)
        if window == self._window and (change := self._change(event.data, raw["data"])):
            self._buffer.add(change)

    def take(self) -> list[CacheEvent]:
        return [event for event in self._buffer.take() if event.change is not _LOST]

    def _change(self, data: Data, raw: Mapping[str, Any]) -> CacheChange | None:
        if data.type == "created":
            return CacheCreated(sum(raw["num_blocks_per_cache_level"]))
        if data.type == "removed":
            return BlocksRemoved([_unsigned(hash) for hash in data.block_hashes])
        if data.type != "stored" or not data.blocks:
            return None  # `updated` only moves a block between memory tiers: it stays cached
        first = decode_block(data.blocks[0])
        size = self._tokens_per_block
        whole = list(itertools.takewhile(lambda b: len(b[1]) == size, text_blocks(data.blocks)))
        if not whole or first.lora_id is not None:  # an adapter's blocks serve no other request
            return None
        return BlocksStored(
            None if data.parent_hash is None else _unsigned(data.parent_hash),
            [_unsigned(hash) for hash, _ in whole],
            [id for _, ids in whole for id in ids],
            first.cache_salt,
        )


def _unsigned(hash: int | str) -> int:
    return hash % 2**64 if isinstance(hash, int) else xxhash.xxh64_intdigest(hash.encode())
