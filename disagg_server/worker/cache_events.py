"""What an engine says of the changes to its prefix cache, whichever frontend passes them on."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CacheCreated:
    num_blocks: int


@dataclass(frozen=True, slots=True)
class BlocksStored:
    parent_hash: int | None  # None: the blocks start a prompt
    hashes: Sequence[int]  # unsigned, of 64 bits
    tokens: Sequence[int]  # `tokens_per_block` for each hash
    cache_salt: str | None


@dataclass(frozen=True, slots=True)
class BlocksRemoved:
    hashes: Sequence[int]


CacheChange = CacheCreated | BlocksStored | BlocksRemoved


@dataclass(frozen=True, slots=True)
class CacheEvent:
    id: int  # from 0; one that is skipped was dropped unread
    change: CacheChange


def signed(block_hash: int) -> int:
    """The same 64 bits, for protocols that carry a hash as an int64."""
    return block_hash - 2**64 if block_hash >= 2**63 else block_hash
