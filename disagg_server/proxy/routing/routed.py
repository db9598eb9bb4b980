"""The blocks that were sent to one worker, each stamped with the time of its last use."""

from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import compress, groupby, repeat
from typing import NamedTuple

from disagg_server.proxy.routing.holders import Holders

# The log of uses may hold this many times as many keys as the cache holds blocks. Each entry counts
# as `_ENTRY_SIZE` further keys, for its own memory.
_LOG_FACTOR, _ENTRY_SIZE = 4, 16

# The last-use stamps of a prompt's blocks, run-length encoded: each run has its end position.
_Runs = list[tuple[int, int | None]]


class Claim(NamedTuple):
    """What routing one prompt changed in the index, kept so that it can be undone."""

    keys: Sequence[int]
    matched: int
    stamps: list[int | None]  # of each block before this use; None if new or announced
    stamp: int


class RoutedBlocks:
    """An LRU set of one worker's routed blocks, in which a failed use can be undone."""

    def __init__(self, holders: Holders, bit: int, max_blocks: int) -> None:
        self._holders = holders
        self._bit = bit
        self.max_blocks = max_blocks
        self._stamps: dict[int, int] = {}  # by key
        self._uses: deque[tuple[int, array[int]]] = deque()  # oldest first; a key may recur
        self._logged = 0
        # For each failed use that a later one built on: the stamps that it had replaced.
        self._withdrawn: dict[int, _Runs] = {}

    def __len__(self) -> int:
        return len(self._stamps)

    def claim(self, keys: Sequence[int], matched: int, stamp: int) -> Claim:
        """`stamp` is above 0, and later than any before it."""
        stamps = self._stamps
        before = list(map(stamps.get, keys))
        used = [*compress(keys, before), *self._holders.add(keys[matched:], self._bit)]
        if used:
            stamps.update(dict.fromkeys(used, stamp))
            self._uses.append((stamp, array("q", used)))
            self._logged += len(used) + _ENTRY_SIZE
        return Claim(keys, matched, before, stamp)

    def withdraw(self, claim: Claim) -> None:
        """Give each block back to its last use that has not failed, or drop it if there is none."""
        stamps, uses = self._stamps, self._uses
        if not uses or claim.stamp < uses[0][0]:
            return
        runs, start = self._standing(claim.stamps), 0
        if max(map(stamps.get, claim.keys, repeat(0)), default=0) > claim.stamp:
            self._withdrawn[claim.stamp] = runs
        for end, earlier in runs:
            keys = self._last_used(claim.keys[start:end], claim.stamp)
            if earlier is None or earlier < uses[0][0]:
                self._drop(keys)
            else:
                stamps.update(dict.fromkeys(keys, earlier))
            start = end

    def evict(self, limit: int, older_than: float, most: int) -> None:
        """Drop about `most` blocks at the most, and never the latest prompt's."""
        uses, max_logged = self._uses, _LOG_FACTOR * self.max_blocks
        while most > 0 and len(uses) > 1:
            stamp, keys = uses[0]
            if len(self) <= limit and self._logged <= max_logged and stamp >= older_than:
                return
            uses.popleft()
            self._withdrawn.pop(stamp, None)
            self._logged -= len(keys) + _ENTRY_SIZE
            most -= len(keys)
            self._drop(self._last_used(keys, stamp))

    def disown(self, keys: Sequence[int]) -> None:
        """Stop tracking these blocks, because KV events now say whether the worker holds them."""
        stamps = self._stamps
        for key in keys:
            stamps.pop(key, None)

    def drain(self) -> Iterator[int]:
        """Frees entries one by one, since freeing them all at once would pause the event loop."""
        while self._stamps:
            yield self._stamps.popitem()[0]

    def _standing(self, stamps: list[int | None]) -> _Runs:
        """The stamps, with each failed use replaced by the last use before it."""
        runs: _Runs = []
        at = 0
        for stamp, group in groupby(stamps):
            end = at + len(list(group))
            while at < end:
                stop, last = end, stamp
                while last is not None and last in self._withdrawn:
                    until, last = next(run for run in self._withdrawn[last] if run[0] > at)
                    stop = min(stop, until)
                if runs and runs[-1][1] == last:
                    runs.pop()
                runs.append((stop, last))
                at = stop
        return runs

    def _last_used(self, keys: Sequence[int], stamp: int) -> list[int]:
        stamps = self._stamps
        return [key for key in keys if stamps.get(key) == stamp]

    def _drop(self, keys: Sequence[int]) -> None:
        self.disown(keys)
        self._holders.remove(keys, self._bit)
