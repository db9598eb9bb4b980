"""A simulated worker's prefix cache."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from disagg_server.common.core.kv_events import KvEvent, Removed, Stored
from disagg_server.planner.trace.model import TraceRequest


class BlockCache:
    """An LRU cache of the trace's blocks. In its KV events, a block is one token: its id."""

    def __init__(
        self, tokens: int, tokens_per_block: int, publish: Callable[[KvEvent], None] | None = None
    ) -> None:
        self._tokens_per_block = tokens_per_block
        self._max_blocks = tokens // tokens_per_block
        self._publish = publish
        self._blocks: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def hit(self, request: TraceRequest) -> int:
        """In tokens. A prompt's last token is always computed."""
        return min(self._held(request.blocks) * self._tokens_per_block, request.prompt_tokens - 1)

    def store(self, request: TraceRequest) -> None:
        cache, blocks = self._blocks, request.blocks[: self._max_blocks]
        held = self._held(blocks)
        # Last block first, so that none is evicted before those that follow it.
        for block in reversed(blocks):
            cache[block] = None
            cache.move_to_end(block)
        evicted = [cache.popitem(last=False)[0] for _ in range(len(cache) - self._max_blocks)]
        if self._publish is None:
            return
        if evicted:
            self._publish(Removed(evicted))
        if new := blocks[held:]:
            self._publish(Stored(blocks[held - 1] if held else None, new, list(zip(new))))

    def _held(self, blocks: Sequence[int]) -> int:
        cache = self._blocks
        for depth, block in enumerate(blocks):
            if block not in cache:
                return depth
        return len(blocks)
