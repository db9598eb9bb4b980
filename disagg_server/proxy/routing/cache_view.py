"""What one worker's KV cache is believed to hold.

A block is known in one of two ways. An *announced* block came in a KV event, and stays until
another removes it. A *routed* block was only sent there, and is taken to stay until the worker
has written `lifetime` tokens more: a figure learnt from the hits that it reports.

Each kind has half of the worker's budget to itself, and may borrow what the other leaves unused.
The oldest blocks are evicted first, but the latest prompt is always kept.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain as join
from typing import NamedTuple

from disagg_server.common.core.kv_events import Label, Removed, Stored
from disagg_server.proxy.routing.holders import Holders
from disagg_server.proxy.routing.prompt import Prompt, block_hashes, chain
from disagg_server.proxy.routing.recent import RecentPrompts
from disagg_server.proxy.routing.routed import Claim, RoutedBlocks
from disagg_server.proxy.routing.text_blocks import KEY_MASK

__all__ = ["CacheView", "Claim"]

# The most blocks evicted in one call, beyond those just added. It bounds the event loop's pause.
_EVICTION_STEP = 1024
_MIN_LIFETIME = 64_000  # tokens; we never believe that a cache is smaller
# A reported hit within this margin of the prediction is put down to rounding or estimation.
_MARGIN_SHARE, _MARGIN_TOKENS = 0.25, 256


class _Block(NamedTuple):
    """A block from a KV event, whose boundaries differ from those of the index's blocks."""

    keys: Sequence[int]  # of our blocks that end inside it
    last_key: int
    rest: tuple[int, ...]  # tokens after `last_key`


class CacheView:
    """One worker's part of the prefix index: the blocks that it is believed to hold."""

    def __init__(
        self, holders: Holders, bit: int, max_blocks: int, block_tokens: int, recent: RecentPrompts
    ) -> None:
        self.bit = bit
        self._holders = holders
        self._max_blocks = max_blocks
        self._block_tokens = block_tokens
        self._recent = recent
        self._written = 0  # tokens; the clock by which routed blocks age
        self._lifetime = float("inf")
        self._reports_hits = False
        self._routed = RoutedBlocks(holders, bit, max_blocks)
        self._announced: dict[int, int | _Block] = {}
        self._announced_blocks = 0  # one of the worker's may be several of ours

    def __len__(self) -> int:
        return len(self._routed) + self._announced_blocks

    @property
    def announces(self) -> bool:
        return bool(self._announced)

    def resize(self, max_blocks: int) -> None:
        self._max_blocks = self._routed.max_blocks = self._recent.max_blocks = max_blocks

    def retire(self) -> Iterator[int]:
        """Empty the view, and give its keys. Leases that still refer to it then change nothing."""
        keys = join(self._routed.drain(), _drain(self._announced))
        self._routed = RoutedBlocks(self._holders, self.bit, self._max_blocks)
        self._announced, self._announced_blocks = {}, 0
        return keys

    # Routed blocks.

    def expect(self, prompt: Prompt) -> None:
        """Remember the prompt, so that the KV events that follow can be placed in the index."""
        self._recent.add(prompt)

    def claim(self, prompt: Prompt, matched: int) -> Claim:
        """Index a routed prompt, of which the worker already holds `matched` blocks."""
        # The clock always moves, so that no two uses share a stamp.
        self._written += max(prompt.tokens - prompt.tokens_in(matched), 1)
        claim = self._routed.claim(prompt.keys, matched, self._written)
        self._evict(len(prompt.keys))
        return claim

    def withdraw(self, claim: Claim) -> None:
        """Undo a claim, because the prompt was not computed after all."""
        self._routed.withdraw(claim)

    def learn(self, prompt: Prompt, claim: Claim, cached_share: float) -> None:
        """Compare the hit that the worker reported with the one that we predicted."""
        # Some workers always report 0 cached tokens, so believe one only after its first hit.
        self._reports_hits = self._reports_hits or cached_share > 0
        if not self._reports_hits:
            return
        predicted, reported = prompt.tokens_in(claim.matched), cached_share * prompt.tokens
        margin = max(_MARGIN_SHARE * max(predicted, reported), _MARGIN_TOKENS)
        if reported > predicted + margin:
            self._lifetime *= 1.1
        elif claim.matched and (stamp := claim.stamps[claim.matched - 1]) is not None:
            age = claim.stamp - (prompt.tokens - predicted) - stamp
            if reported < predicted - margin:
                # One miss may be a restart, so it takes several to believe in a small cache.
                floor = self._lifetime / 2 if self._lifetime < float("inf") else 0
                self._lifetime = max(min(self._lifetime, age), floor, _MIN_LIFETIME)
            elif age > self._lifetime / 2:
                self._lifetime *= 1.02

    # Announced blocks.

    def store(self, event: Stored) -> None:
        start = self._start_of(event)
        if start is None:
            return
        (key, rest), size, new = start, self._block_tokens, []
        announced = self._announced
        block: int | _Block
        for label, tokens in zip(map(_short, event.labels), event.blocks, strict=True):
            if not rest and len(tokens) == size:
                block = key = hash((key, hash(tuple(tokens)))) & KEY_MASK
                new.append(key)
            else:
                rest += tuple(tokens)
                keys = chain(key, block_hashes(rest, size))
                key, rest = keys[-1] if keys else key, rest[len(keys) * size :]
                block = _Block(keys, key, rest)
                new += keys
            if label in announced:
                if announced[label] == block:
                    continue
                self._remove([label])  # or nothing could ever remove its old keys
            announced[label] = block
            self._announced_blocks += _size(block)
        self._routed.disown(new)
        self._holders.add(new, self.bit)
        self._evict(len(new))

    def remove(self, event: Removed) -> None:
        self._remove(map(_short, event.labels))

    def _remove(self, labels: Iterable[int]) -> None:
        found = (self._announced.pop(label, None) for label in labels)
        blocks = [block for block in found if block is not None]
        self._announced_blocks -= sum(map(_size, blocks))
        keys = [key for block in blocks for key in _keys_of(block)]
        self._routed.disown(keys)
        self._holders.remove(keys, self.bit)

    def _start_of(self, event: Stored) -> tuple[int, tuple[int, ...]] | None:
        """The key before an event's blocks, and the tokens between that key and them."""
        if event.parent is None:
            key = self._recent.root_of(event)
        elif (parent := self._announced.get(_short(event.parent))) is not None:
            return (parent, ()) if isinstance(parent, int) else (parent.last_key, parent.rest)
        elif (key := self._recent.parent_of(event)) is not None:
            # The parent was stored before we subscribed, as a system prompt usually is.
            self._announced[_short(event.parent)] = key
            self._announced_blocks += 1
        return None if key is None else (key, ())

    def _evict(self, added: int) -> None:
        budget, half = self._max_blocks, self._max_blocks // 2
        limit = budget - min(self._announced_blocks, half)
        self._routed.evict(limit, self._written - self._lifetime, added + _EVICTION_STEP)
        excess = self._announced_blocks - (budget - min(len(self._routed), budget - half))
        if excess <= 0:
            return
        # Evict a batch at a time: finding the oldest key of a dict scans its deleted entries.
        excess += min(_EVICTION_STEP, budget // 8)
        oldest = []
        for label, block in self._announced.items():
            oldest.append(label)
            if (excess := excess - _size(block)) <= 0:
                break
        self._remove(oldest)


def _short(label: Label) -> int:
    """A 60-bit key for a worker's block hash, which takes a third of a SHA-256's memory."""
    return hash(label) & KEY_MASK


def _drain(announced: dict[int, int | _Block]) -> Iterator[int]:
    """Frees entries one by one, since freeing them all at once would pause the event loop."""
    while announced:
        yield from _keys_of(announced.popitem()[1])


def _size(block: int | _Block) -> int:
    return 1 if isinstance(block, int) else len(block.keys) or 1


def _keys_of(block: int | _Block) -> Sequence[int]:
    return (block,) if isinstance(block, int) else block.keys
