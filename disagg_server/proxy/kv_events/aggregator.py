"""Merges the events of one worker's ranks and memory tiers into those of a single cache."""

import asyncio
import logging
from collections.abc import Hashable, Iterable, Sequence

from disagg_server.common.core.kv_events import Cleared, Label, Removed, Stored
from disagg_server.proxy.kv_events.listener import GapReason, Listener

log = logging.getLogger(__name__)

# The most that the listener gets in one event, so that a long prompt does not stall the event loop.
RUN_BLOCKS = 512
RUN_TOKENS = 8192

MAX_TOKEN_ID = 2**31 - 1
MAX_TRACKED = 2**17  # blocks; one beyond these counts as gone at its first removal


class KvEventAggregator:
    """Reports a block to the listener as cached while any of the worker's caches holds it.

    A `cache` is the key of anything that can serve a block by itself: a rank, or a memory tier of
    a rank. When unsure, we report a block as not cached. We may miss a hit, but never route for a
    block that is gone.
    """

    def __init__(self, url: str, listener: Listener) -> None:
        self._url = url
        self._listener = listener
        self._live = False
        self._down = False
        self._last_logged = ""
        self._widest_window = 0.0
        self._has_blocks = False
        self._bits: dict[Hashable, int] = {}
        # For each block, a bit mask of the caches that hold it. Empty if there is only one cache.
        self._holders: dict[Label, int] = {}

    def of_rank(self, rank: int) -> "KvEventAggregator":
        """One that keeps a rank's blocks apart. This one still has the state of the reader."""
        return KvEventAggregator(f"{self._url}, rank {rank}", self._listener.of_rank(rank))

    def mark_live(self) -> None:
        """The worker's events are being read."""
        self._down = False
        if not self._live:
            self._live = True
            self._listener.connected(True)
            self._log_once(logging.INFO, "reading them")

    def mark_reachable(self) -> None:
        """The worker answered a poll, with or without events."""
        self._down = False

    def mark_stopped(self, why: str, *, level: int = logging.WARNING, down: bool = False) -> None:
        """The worker's events are not being read, for the reason `why`.

        `down` means that the worker cannot be reached, and may come back with an empty cache.
        """
        if self._live or self._has_blocks or (down and not self._down):
            self.restart()
        self._down = down
        if self._live:
            self._live = False
            self._listener.connected(False)
        self._log_once(level, why)

    def warn(self, what: str) -> None:
        self._log_once(logging.WARNING, what)

    def gap(self, reason: GapReason = "out_of_sequence") -> None:
        self._listener.gap(reason)
        self.warn("some were missed")

    def clear(self) -> None:
        self._holders = {}
        self._has_blocks = False
        self._listener.apply(Cleared())

    def restart(self) -> None:
        """Forget the blocks and the attention window, since the worker may run another model."""
        self._widest_window = 0
        self.clear()

    def tracks_window(self, window: float) -> bool:
        """Whether the events of layers with this attention window are used.

        Only the widest window seen is. Layers with a narrower one evict a prompt's early blocks
        while the prompt is still a cache hit.
        """
        if window > self._widest_window:
            self._widest_window = window
            if self._has_blocks:
                self.clear()  # from now on we ignore the removal of the blocks reported so far
        return window == self._widest_window

    async def store(
        self,
        cache: Hashable,
        parent: Label | None,
        blocks: Iterable[tuple[Label, Sequence[int]]],
        adapter: str | None,
        salt: str | None,
    ) -> None:
        labels: list[Label] = []
        run: list[Sequence[int]] = []
        size = 0
        for label, tokens in blocks:
            if not tokens or min(tokens) < 0 or max(tokens) > MAX_TOKEN_ID:
                break  # media placeholders, which can match no text prompt
            labels.append(label)
            run.append(tokens)
            size += len(tokens)
            if len(run) == RUN_BLOCKS or size >= RUN_TOKENS:
                await self._store(cache, Stored(parent, labels, run, adapter, salt))
                parent, labels, run, size = label, [], [], 0
        if run:
            await self._store(cache, Stored(parent, labels, run, adapter, salt))

    async def copy(self, cache: Hashable, labels: Sequence[Label]) -> None:
        """Record that blocks which were stored earlier are now in this cache too."""
        for start in range(0, len(labels), RUN_BLOCKS):
            self._hold(cache, labels[start : start + RUN_BLOCKS])
            await asyncio.sleep(0)

    async def remove(self, cache: Hashable, labels: Sequence[Label]) -> None:
        others = ~self.add_cache(cache)
        for start in range(0, len(labels), RUN_BLOCKS):
            gone = []
            for label in labels[start : start + RUN_BLOCKS]:
                if left := self._holders.pop(label, 0) & others:
                    self._holders[label] = left
                else:
                    gone.append(label)
            if gone:
                self._listener.apply(Removed(gone))
            await asyncio.sleep(0)

    def add_cache(self, cache: Hashable) -> int:
        """Register a cache if it is new, and return its bit in the masks of `_holders`."""
        return self._bits.setdefault(cache, 1 << len(self._bits))

    async def _store(self, cache: Hashable, event: Stored) -> None:
        self._hold(cache, event.labels)
        self._has_blocks = True
        self._listener.apply(event)
        await asyncio.sleep(0)

    def _hold(self, cache: Hashable, labels: Sequence[Label]) -> None:
        bit = self.add_cache(cache)
        if len(self._bits) > 1:
            for label in labels:
                if label in self._holders or len(self._holders) < MAX_TRACKED:
                    self._holders[label] = self._holders.get(label, 0) | bit

    def _log_once(self, level: int, what: str) -> None:
        if what != self._last_logged:
            self._last_logged = what
            log.log(level, "KV events of %s: %s", self._url, what)
