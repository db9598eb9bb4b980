"""KV cache of earlier requests, kept in whole blocks for requests that start the same way."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256

from disagg_server.worker.cache_events import BlocksRemoved, BlocksStored, CacheChange, CacheCreated
from disagg_server.worker.model import pack_tokens


class PrefixCache:
    def __init__(
        self, tokens_per_block: int, max_tokens: int, publish: Callable[[CacheChange], None]
    ) -> None:
        self._tokens_per_block = tokens_per_block
        self._max_blocks = max_tokens // tokens_per_block
        self._blocks: OrderedDict[bytes, bytes] = OrderedDict()  # least recently used first
        self._publish = publish
        publish(CacheCreated(self._max_blocks))

    @property
    def num_tokens(self) -> int:
        return len(self._blocks) * self._tokens_per_block

    def match(self, tokens: Sequence[int], salt: str | None) -> list[bytes]:
        """The blocks of the longest cached prefix."""
        blocks = []
        for key in self._keys(tokens, salt):
            if key not in self._blocks:
                break
            blocks.append(self._blocks[key])
        return blocks

    def store(self, tokens: Sequence[int], salt: str | None, blocks: Sequence[bytes]) -> None:
        """Keep, or mark as just used, the whole blocks that `tokens` starts with."""
        chain = list(zip(blocks[: self._max_blocks], self._keys(tokens, salt), strict=False))
        before = len(self._blocks)
        # Last block first, so that a block is never evicted before the ones that depend on it.
        for block, key in reversed(chain):
            self._blocks.setdefault(key, block)
            self._blocks.move_to_end(key)
        # For the same reason, the blocks that are new are the end of the chain.
        if new := len(self._blocks) - before:
            self._announce([key for _, key in chain], len(chain) - new, tokens, salt)
        excess = len(self._blocks) - self._max_blocks
        if evicted := [self._blocks.popitem(last=False)[0] for _ in range(excess)]:
            self._publish(BlocksRemoved(_hashes(evicted)))

    def _announce(
        self, keys: Sequence[bytes], start: int, tokens: Sequence[int], salt: str | None
    ) -> None:
        size = self._tokens_per_block
        parent = _hashes([keys[start - 1]])[0] if start else None
        ids = array("i", tokens[start * size : len(keys) * size])
        self._publish(BlocksStored(parent, _hashes(keys[start:]), ids, salt))

    def _keys(self, tokens: Sequence[int], salt: str | None) -> Iterator[bytes]:
        # Each key covers everything before its block. A collision would hand one client another's
        # KV cache, hence a cryptographic hash.
        key = sha256(b"" if salt is None else b"salt:" + salt.encode()).digest()
        packed = pack_tokens(tokens)
        size = 4 * self._tokens_per_block
        for end in range(size, len(packed) + 1, size):
            key = sha256(key + packed[end - size : end]).digest()
            yield key


def _hashes(keys: Sequence[bytes]) -> Sequence[int]:
    return array("Q", b"".join([key[:8] for key in keys]))
