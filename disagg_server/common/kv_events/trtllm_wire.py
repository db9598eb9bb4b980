"""The JSON of TensorRT-LLM's `/kv_cache_events`, decoded a little at a time."""

from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from disagg_server.common.kv_events.polling import MALFORMED

# JSON escapes the quotes within a string, so these bytes can only be the start of an object.
EVENT_START = b'{"event_id"'
MAX_EVENT_BYTES = 2**27  # two million tokens


class Malformed(Exception):
    """The reply is not a valid list of KV events."""


class _Token(Struct, gc=False):
    token_id: int | str  # a string is the digest of an image
    token_extra_id: int | None = None


class Block(Struct, gc=False):
    """One stored block: its hash, its tokens, and whatever else its contents depend on."""

    block_hash: int | str
    tokens: list[_Token]
    mm_keys: list[Raw] | None = None
    cache_salt: str | None = None
    lora_id: int | None = None


class Data(Struct, gc=False):
    """An event's payload. It has the fields of every event type, so unknown types decode too."""

    type: str
    parent_hash: int | str | None = None
    blocks: list[Raw] = []
    block_hashes: list[int | str] = []


class Event(Struct, gc=False):
    """One numbered KV event, from one attention window and data-parallel rank."""

    event_id: int
    data: Data
    window_size: Annotated[int, Meta(ge=0)] | None = None
    attention_dp_rank: Annotated[int, Meta(ge=0, lt=1024)] | None = None

    def digest(self) -> int:
        # A block's hash covers those before it, so the last one stands for all.
        data = self.data
        last = bytes(data.blocks[-1]) if data.blocks else None
        return hash((data.type, data.parent_hash, last, *data.block_hashes))


class Splitter:
    """An incremental decoder of a reply's events, since a whole reply may take gigabytes."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def add(self, chunk: bytes) -> list[Event]:
        buffer = self._buffer
        searched = max(0, len(buffer) - len(EVENT_START) + 1)
        buffer += chunk
        start = buffer.rfind(EVENT_START, searched)
        comma = buffer.rfind(b",", 0, max(start, 0))
        if comma < 0 or buffer[comma + 1 : start].strip():
            if len(buffer) > MAX_EVENT_BYTES:
                raise Malformed("an event is too large")
            return []
        self._buffer = bytearray(b"[") + buffer[start:]
        buffer[comma:] = b"]"
        return _decode_events(buffer)

    def end(self) -> list[Event]:
        return _decode_events(self._buffer)


def decode_block(raw: Raw) -> Block:
    try:
        return msgspec.json.decode(raw, type=Block)
    except MALFORMED as error:
        raise Malformed(error) from error


def text_blocks(blocks: Sequence[Raw]) -> Iterator[tuple[int | str, list[int]]]:
    """Hashes and token ids, up to the first block that depends on more than its ids."""
    for block in map(decode_block, blocks):
        ids = [
            token.token_id
            for token in block.tokens
            if not token.token_extra_id and isinstance(token.token_id, int)
        ]
        if block.mm_keys or len(ids) < len(block.tokens):
            return
        yield block.block_hash, ids


def _decode_events(data: bytearray) -> list[Event]:
    try:
        return msgspec.json.decode(data, type=list[Event])
    except MALFORMED as error:
        raise Malformed(error) from error
