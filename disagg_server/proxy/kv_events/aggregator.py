"""One worker's caches, told to a listener as if they were a single one."""

import asyncio
import logging
from collections.abc import Hashable, Iterable, Sequence

from disagg_server.common.core.kv_events import Cleared, Label, Removed, Stored
from disagg_server.proxy.kv_events.listener import GapReason, Listener

log = logging.getLogger(__name__)

# What the listener gets at once, before other tasks have a turn.
RUN_BLOCKS = 512
RUN_TOKENS = 8192

MAX_TOKEN_ID = 2**31 - 1
MAX_TRACKED = 2**17


class KvEventAggregator:
    """In doubt it claims too little, which costs a cache hit, and never too much.

    A `place` is a cache that can serve a block by itself: a rank's, or a tier of one.
    """

    def __init__(self, url: str, listener: Listener) -> None:
        self._url = url
        self._listener = listener
        self._live = False
        self._down = False
        self._said = ""
        self._widest = 0.0
        self._claimed = False
        self._bits: dict[Hashable, int] = {}
        # The places known to hold each block. Empty for a worker with only one.
        self._holders: dict[Label, int] = {}

    def reading(self) -> None:
        self._down = False
        if not self._live:
            self._live = True
            self._listener.connected(True)
            self._say(logging.INFO, "reading them")

    def answered(self) -> None:
        self._down = False

    def stopped(self, why: str, *, level: int = logging.WARNING, down: bool = False) -> None:
        """`down`: the worker cannot be reached, and may come back with an empty cache."""
        if self._live or self._claimed or (down and not self._down):
            self.restart()
        self._down = down
        if self._live:
            self._live = False
            self._listener.connected(False)
        self._say(level, why)

    def warn(self, what: str) -> None:
        self._say(logging.WARNING, what)

    def gap(self, reason: GapReason = "out_of_sequence") -> None:
        self._listener.gap(reason)
        self.warn("some were missed")

    def clear(self) -> None:
        self._holders = {}
        self._claimed = False
        self._listener.apply(Cleared())

    def restart(self) -> None:
        """The worker may now run another model."""
        self._widest = 0
        self.clear()

    def follows(self, window: float) -> bool:
        """Whether layers with this attention window speak for the worker.

        Only the widest do: narrower ones drop a prompt's early blocks without losing the hit.
        """
        if window > self._widest:
            self._widest = window
            if self._claimed:
                self.clear()  # we would not hear of those blocks' removal
        return window == self._widest

    async def store(
        self,
        place: Hashable,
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
                break  # placeholders, which no text prompt has
            labels.append(label)
            run.append(tokens)
            size += len(tokens)
            if len(run) == RUN_BLOCKS or size >= RUN_TOKENS:
                await self._store(place, Stored(parent, labels, run, adapter, salt))
                parent, labels, run, size = label, [], [], 0
        if run:
            await self._store(place, Stored(parent, labels, run, adapter, salt))

    async def copy(self, place: Hashable, labels: Sequence[Label]) -> None:
        """Blocks that were announced before are now in this place too."""
        for start in range(0, len(labels), RUN_BLOCKS):
            self._hold(place, labels[start : start + RUN_BLOCKS])
            await asyncio.sleep(0)

    async def remove(self, place: Hashable, labels: Sequence[Label]) -> None:
        others = ~self.add_place(place)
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

    def add_place(self, place: Hashable) -> int:
        """Its bit in `_holders`. Blocks are tracked from when there are two places."""
        return self._bits.setdefault(place, 1 << len(self._bits))

    async def _store(self, place: Hashable, event: Stored) -> None:
        self._hold(place, event.labels)
        self._claimed = True
        self._listener.apply(event)
        await asyncio.sleep(0)

    def _hold(self, place: Hashable, labels: Sequence[Label]) -> None:
        bit = self.add_place(place)
        if len(self._bits) > 1:
            for label in labels:
                if label in self._holders or len(self._holders) < MAX_TRACKED:
                    self._holders[label] = self._holders.get(label, 0) | bit

    def _say(self, level: int, what: str) -> None:
        if what != self._said:
            self._said = what
            log.log(level, "KV events of %s: %s", self._url, what)
