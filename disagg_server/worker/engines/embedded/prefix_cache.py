"""KV cache of earlier requests, kept in whole blocks for requests that start the same way."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence

from disagg_server.worker.cache_events import BlocksRemoved, BlocksStored, CacheChange, CacheCreated
from disagg_server.worker.kv.block_keys import block_keys, event_hashes, root_key


class PrefixCache:
    """Evicts the least recently used block, and reports each change to `publish`."""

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
            self._publish(BlocksRemoved(event_hashes(evicted)))

    def _announce(
        self, keys: Sequence[bytes], start: int, tokens: Sequence[int], salt: str | None
    ) -> None:
        size = self._tokens_per_block
        parent = event_hashes([keys[start - 1]])[0] if start else None
        ids = array("i", tokens[start * size : len(keys) * size])
        self._publish(BlocksStored(parent, event_hashes(keys[start:]), ids, salt))

    def _keys(self, tokens: Sequence[int], salt: str | None) -> Iterator[bytes]:
        return block_keys(root_key(salt), tokens, self._tokens_per_block)
