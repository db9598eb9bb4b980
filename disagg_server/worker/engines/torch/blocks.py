"""The blocks of the paged KV cache: who holds each, and which can be reused."""

from array import array
from collections import OrderedDict
from collections.abc import Callable

from disagg_server.worker.cache_events import BlocksRemoved, BlocksStored, CacheChange, CacheCreated
from disagg_server.worker.engines.torch.sequence import Sequence
from disagg_server.worker.kv.block_keys import block_keys, event_hashes, root_key


class BlockManager:
    """Counts references to blocks. A whole block that nobody holds is kept until it is needed."""

    def __init__(
        self, num_blocks: int, tokens_per_block: int, publish: Callable[[CacheChange], None]
    ) -> None:
        self.num_blocks = num_blocks
        self.tokens_per_block = tokens_per_block
        self._publish = publish
        self._references = [0] * num_blocks
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        publish(CacheCreated(num_blocks))

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def num_cached(self) -> int:
        return len(self._by_key)

    def allocate(self, sequence: Sequence, *, reuse_up_to: int, spare: int) -> bool:
        """Give a sequence blocks for all its tokens, unless fewer than `spare` would stay free.

        Cached blocks serve for as much of the first `reuse_up_to` tokens as they can.
        """
        hits = self._match(sequence, reuse_up_to // self.tokens_per_block)
        needed = -(-len(sequence.tokens) // self.tokens_per_block) - len(hits)
        if needed + spare > self.num_free - sum(block in self._evictable for block in hits):
            return False
        for block in hits:
            self._references[block] += 1
            self._evictable.pop(block, None)
        sequence.blocks = array("i", hits + self._take(needed))
        sequence.num_published = len(hits)
        sequence.num_computed = len(hits) * self.tokens_per_block
        return True

    def grow(self, sequence: Sequence) -> bool:
        """Make room for a sequence's newest token. False if that needs a block and none is free."""
        if sequence.num_tokens > len(sequence.blocks) * self.tokens_per_block:
            if not self.num_free:
                return False
            sequence.blocks.extend(self._take(1))
        return True

    def publish(self, sequence: Sequence, num_tokens: int) -> None:
        """Offer for reuse the whole blocks among a sequence's first `num_tokens` tokens."""
        size = self.tokens_per_block
        start, end = sequence.num_published, num_tokens // size
        if end <= start or not sequence.reusable:
            return
        sequence.num_published = end
        keys = self._keys(sequence, end)
        # Where another sequence has published the same tokens, this one's copy stays private.
        new = [index for index in range(start, end) if keys[index] not in self._by_key]
        for index in new:
            self._by_key[keys[index]] = sequence.blocks[index]
            self._key_of[sequence.blocks[index]] = keys[index]
        if new:
            first = new[0]
            parent = event_hashes([keys[first - 1]])[0] if first else None
            tokens = array("i", sequence.tokens[first * size : end * size])
            hashes = event_hashes(keys[first:end])
            self._publish(BlocksStored(parent, hashes, tokens, sequence.request.cache_salt))

    def free(self, blocks: "array[int]") -> None:
        """Drop a reference to each block, and empty the table."""
        # Last block first, so that a block is evicted before the ones that it depends on.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block]:
                continue
            if block in self._key_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)
        del blocks[:]

    def _match(self, sequence: Sequence, most: int) -> list[int]:
        # If the first block misses, the others need not be hashed before the first token.
        if not (most and sequence.reusable and self._keys(sequence, 1)[0] in self._by_key):
            return []
        hits = []
        for key in self._keys(sequence, most)[:most]:
            if key not in self._by_key:
                break
            hits.append(self._by_key[key])
        return hits

    def _keys(self, sequence: Sequence, count: int) -> list[bytes]:
        """The keys of at least `count` blocks."""
        keys, size = sequence.keys, self.tokens_per_block
        if len(keys) < count:
            parent = keys[-1] if keys else root_key(sequence.request.cache_salt)
            keys.extend(block_keys(parent, sequence.tokens[len(keys) * size : count * size], size))
        return keys

    def _take(self, count: int) -> list[int]:
        blocks = [self._empty.pop() for _ in range(min(count, len(self._empty)))]
        evicted = [self._evictable.popitem(last=False)[0] for _ in range(count - len(blocks))]
        if evicted:
            keys = [self._key_of.pop(block) for block in evicted]
            for key in keys:
                del self._by_key[key]
            self._publish(BlocksRemoved(event_hashes(keys)))
        blocks += evicted
        for block in blocks:
            self._references[block] = 1
        return blocks
