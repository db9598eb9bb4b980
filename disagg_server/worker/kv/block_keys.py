"""The keys under which a prefix cache keeps blocks. Each covers everything before its block.

A collision would hand one client another's KV cache, hence a cryptographic hash.
"""

from array import array
from collections.abc import Iterator, Sequence
from hashlib import sha256

from disagg_server.worker.model import pack_tokens


def root_key(salt: str | None) -> bytes:
    """The parent of a prompt's first block."""
    return sha256(b"" if salt is None else b"salt:" + salt.encode()).digest()


def block_keys(parent: bytes, tokens: Sequence[int], tokens_per_block: int) -> Iterator[bytes]:
    """A key for each whole block of `tokens`, which follow the block `parent`."""
    packed, size = pack_tokens(tokens), 4 * tokens_per_block
    for end in range(size, len(packed) + 1, size):
        parent = sha256(parent + packed[end - size : end]).digest()
        yield parent


def event_hashes(keys: Sequence[bytes]) -> Sequence[int]:
    """The 64 bits of each key that KV events carry."""
    return array("Q", b"".join([key[:8] for key in keys]))
