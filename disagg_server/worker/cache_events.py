"""KV events: the changes to an engine's prefix cache, independent of any wire format."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CacheCreated:
    """The prefix cache was created, empty, with this capacity."""

    num_blocks: int


@dataclass(frozen=True, slots=True)
class BlocksStored:
    """Consecutive blocks of one sequence were added to the prefix cache."""

    parent_hash: int | None  # None: the blocks start a prompt
    hashes: Sequence[int]  # unsigned 64-bit
    tokens: Sequence[int]  # `tokens_per_block` for each hash
    cache_salt: str | None


@dataclass(frozen=True, slots=True)
class BlocksRemoved:
    """Blocks were evicted from the prefix cache."""

    hashes: Sequence[int]


CacheChange = CacheCreated | BlocksStored | BlocksRemoved


@dataclass(frozen=True, slots=True)
class CacheEvent:
    """A change to the prefix cache, with its sequence number."""

    id: int  # counts from 0; a gap means that events were dropped before being read
    change: CacheChange


def signed(block_hash: int) -> int:
    """The same 64 bits, for protocols that carry a hash as an int64."""
    return block_hash - 2**64 if block_hash >= 2**63 else block_hash
