"""A simulated worker's KV cache: the prefix cache, and the memory of its running requests."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence

from disagg_server.common.core.kv_events import KvEvent, Removed, Stored
from disagg_server.planner.trace.model import TraceRequest


class BlockCache:
    """An LRU cache of the trace's blocks. In its KV events, a block is one token: its id.

    With `kv_tokens`, running requests share that much memory with the cache. A request pins its
    prompt's blocks, so a shared prefix is held once, and it evicts others to make room.
    """

    def __init__(
        self,
        tokens: int,
        tokens_per_block: int,
        publish: Callable[[KvEvent], None] | None = None,
        kv_tokens: int | None = None,
    ) -> None:
        self.holds_running = kv_tokens is not None
        self._kv_tokens = math.inf if kv_tokens is None else kv_tokens
        self._tokens_per_block = tokens_per_block
        self._max_blocks = tokens // tokens_per_block
        self._publish = publish
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._pinned: dict[int, int] = {}  # by how many running requests
        self._private_tokens = 0  # that running requests hold outside any block, such as answers

    def hit(self, request: TraceRequest) -> int:
        """In tokens. A prompt's last token is always computed."""
        return min(self._held(request.blocks) * self._tokens_per_block, request.prompt_tokens - 1)

    def store(self, request: TraceRequest) -> None:
        """Cache a prompt that has been computed."""
        blocks = request.blocks[: self._max_blocks]
        held = self._held(blocks)
        # Last block first, so that none is evicted before those that follow it.
        for block in reversed(blocks):
            if block not in self._pinned:
                self._evictable[block] = None
                self._evictable.move_to_end(block)
        self._evict_and_publish(blocks, held)

    def fits(self, request: TraceRequest, tokens: int) -> bool:
        """Whether `acquire` has room. A request always fits alone, or it would wait for ever."""
        pinned = self._pinned
        if not pinned and not self._private_tokens:
            return True
        blocks = request.blocks[: self._max_blocks]
        count = len(pinned) + sum(block not in pinned for block in blocks)
        private = self._private_tokens + self._private(blocks, tokens)
        return count * self._tokens_per_block + private <= self._kv_tokens

    def acquire(self, request: TraceRequest, tokens: int) -> None:
        """A request starts to run, and holds `tokens` of KV until `release`."""
        if not self.holds_running:
            return
        blocks = request.blocks[: self._max_blocks]
        held = self._held(blocks)
        self._private_tokens += self._private(blocks, tokens)
        pinned, take = self._pinned, self._evictable.pop
        for block in blocks:
            pinned[block] = pinned.get(block, 0) + 1
        for block in blocks[:held]:
            take(block, None)
        self._evict_and_publish(blocks, held)

    def release(self, request: TraceRequest, tokens: int) -> None:
        """The request has ended, and its prompt stays cached."""
        if not self.holds_running:
            self.store(request)
            return
        pinned, blocks = self._pinned, request.blocks[: self._max_blocks]
        self._private_tokens -= self._private(blocks, tokens)
        evictable = self._evictable
        for block in reversed(blocks):
            if others := pinned.pop(block) - 1:
                pinned[block] = others
            else:
                evictable[block] = None

    def _private(self, blocks: Sequence[int], tokens: int) -> int:
        return max(tokens - len(blocks) * self._tokens_per_block, 0)

    def _evict_and_publish(self, blocks: Sequence[int], held: int) -> None:
        """The cache had the first `held` of `blocks` before, and now has them all."""
        cache = self._evictable
        room = min(
            self._max_blocks, (self._kv_tokens - self._private_tokens) / self._tokens_per_block
        )
        excess = min(len(cache) + len(self._pinned) - math.floor(room), len(cache))
        evicted = [cache.popitem(last=False)[0] for _ in range(excess)]
        if self._publish is None:
            return
        if evicted:
            self._publish(Removed(evicted))
        if new := blocks[held:]:
            self._publish(Stored(blocks[held - 1] if held else None, new, list(zip(new))))

    def _held(self, blocks: Sequence[int]) -> int:
        evictable, pinned = self._evictable, self._pinned
        for depth, block in enumerate(blocks):
            if block not in evictable and block not in pinned:
                return depth
        return len(blocks)
