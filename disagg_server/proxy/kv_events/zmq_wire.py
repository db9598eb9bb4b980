"""Decodes the msgpack batches in which vLLM and SGLang publish KV events."""

import asyncio
import math
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from disagg_server.common.kv_events.polling import MALFORMED
from disagg_server.proxy.kv_events.aggregator import KvEventAggregator

# Other tiers are shared between workers or slow, and need not report what they evict.
MEDIUMS = ("GPU", "CPU", "CPU_PINNED")
FULL_ATTENTION = ("full_attention", "mla_attention", "sink_full_attention")


class _Batch(Struct, array_like=True, gc=False):
    timestamp: float
    events: list[Raw]


class _Event(Struct, gc=False):
    """The fields of every type of event together, so that unknown types decode too."""

    # Older releases send an array, in this order for `BlockStored`.
    type: str
    block_hashes: list[int | bytes] = []
    parent_block_hash: int | bytes | None = None
    token_ids: list[int | tuple[int, int]] = []  # with EAGLE, SGLang pairs each with the next
    block_size: int = 0
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: Annotated[int, Meta(ge=0, lt=4096)] | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: Annotated[int, Meta(ge=0)] | None = None
    locality: str | None = None
    # SGLang's.
    cache_salt: str | None = None
    request_cache_salt: str | UnsetType | None = UNSET  # set if `cache_salt` covers more than it
    ownership: str | None = None  # set if the blocks are not this rank's own


class BatchDecoder:
    """Decodes one rank's batches, and passes their events to the aggregator."""

    def __init__(self, rank: int, aggregator: KvEventAggregator) -> None:
        self._rank = rank
        self._aggregator = aggregator
        self._windows: dict[int | None, float] = {}  # by KV group, since a removal has no window
        aggregator.add_cache((rank, "GPU"))

    async def apply(self, payload: bytes) -> None:
        events = []
        try:
            for raw in msgspec.msgpack.decode(payload, type=_Batch).events:
                events.append(_decode(raw))
                if len(raw) > 4096 or len(events) % 128 == 0:
                    await asyncio.sleep(0)
        except MALFORMED:
            self._aggregator.warn("a batch is malformed")
            self._aggregator.clear()  # it may have held a removal
            return
        # Only the widest window counts, and it may come last, so note every window first.
        for event in events:
            if event.type == "BlockStored" and event.token_ids:
                self._note_window(event)
        for event in events:
            await self._apply(event)
        await asyncio.sleep(0)

    def _note_window(self, event: _Event) -> None:
        if event.kv_cache_spec_kind is None:
            self._windows.setdefault(event.group_idx, math.inf)
        elif event.kv_cache_spec_kind in FULL_ATTENTION:
            self._windows[event.group_idx] = math.inf
        else:
            self._windows[event.group_idx] = event.kv_cache_spec_sliding_window or 0
        self._aggregator.tracks_window(self._windows[event.group_idx])

    async def _apply(self, event: _Event) -> None:
        if event.type == "AllBlocksCleared":
            self._aggregator.clear()
            return
        medium, window = event.medium or "GPU", self._windows.get(event.group_idx)
        if event.group_idx is None and window is None:
            window = max(self._windows.values(), default=None)
        if medium not in MEDIUMS or event.locality == "REMOTE" or event.ownership:
            return
        if window is None or not self._aggregator.tracks_window(window):
            return
        cache = (self._rank, medium)
        if event.type == "BlockRemoved":
            await self._aggregator.remove(cache, event.block_hashes)
        elif event.type == "BlockStored" and not event.token_ids:
            await self._aggregator.copy(
                cache, event.block_hashes
            )  # offloading names only the hashes
        elif event.type == "BlockStored":
            adapter = event.lora_name or (str(event.lora_id) if event.lora_id else None)
            blocks = _text_blocks(event)
            await self._aggregator.store(
                cache, event.parent_block_hash, blocks, adapter, _salt(event)
            )


def _decode(raw: Raw) -> _Event:
    first = memoryview(raw)[0]
    if first >> 4 != 0x9 and first not in (0xDC, 0xDD):  # msgpack's three kinds of array
        return msgspec.msgpack.decode(raw, type=_Event)
    values = msgspec.msgpack.decode(raw, type=list[Any])
    names: tuple[str, ...] = ("type",)
    if values[:1] == ["BlockStored"]:
        names = _Event.__struct_fields__[: _Event.__struct_fields__.index("cache_salt")]
    elif values[:1] == ["BlockRemoved"]:
        names = ("type", "block_hashes", "medium", "group_idx")
    return msgspec.convert(dict(zip(names, values, strict=False)), _Event)


def _keys(event: _Event, index: int) -> list[Any]:
    """What a block's hash covers beside its tokens and its adapter."""
    every = event.extra_keys or []
    keys = (every[index] if index < len(every) else None) or []
    return keys[1:] if event.lora_name and keys[:1] == [event.lora_name] else keys


def _salt(event: _Event) -> str | None:
    if event.cache_salt is not None:
        return event.cache_salt if event.request_cache_salt is UNSET else event.request_cache_salt
    # vLLM's keys are untagged. Images are pairs and embeddings are bytes, so a string is the salt.
    match _keys(event, 0):
        case [str(salt)] if event.parent_block_hash is None:
            return salt
    return None


def _text_blocks(event: _Event) -> Iterator[tuple[int | bytes, list[int]]]:
    """Hashes and token ids, up to the first block that depends on more than its ids."""
    size = event.block_size
    if len(event.token_ids) != size * len(event.block_hashes):
        return  # some blocks were left out, and nothing says which
    for index, label in enumerate(event.block_hashes):
        if _keys(event, index) and (index > 0 or _salt(event) is None):
            return
        tokens: list[Any] = event.token_ids[index * size : (index + 1) * size]
        yield label, [pair[0] for pair in tokens] if tuple in map(type, tokens[:1]) else tokens
