"""What one worker's KV cache is believed to hold.

A block is known in one of two ways. An *announced* block came in a KV event, and stays until
another removes it. A *routed* block was only sent there, and is taken to stay until the worker
has written `lifetime` tokens more: a figure learnt from the hits that it reports.
"""

from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from disagg_server.core.kv_events import Label, Removed, Stored
from disagg_server.routing.holders import Holders
from disagg_server.routing.prompt import Prompt, block_hashes, chain, root_key

# The most blocks dropped in one go, beyond those just added.
_EVICTION_STEP = 1024
_MIN_LIFETIME = 64_000
_RECENT_PROMPTS = 16
# A report this far from our prediction is a surprise, and not rounding or an estimate's error.
_SURPRISE_SHARE, _SURPRISE_TOKENS = 0.25, 256


class _Block(NamedTuple):
    """A worker's block that is not exactly one of ours."""

    keys: Sequence[int]  # of our blocks that end inside it
    last_key: int
    rest: tuple[int, ...]  # tokens after `last_key`


class Claim(NamedTuple):
    """What routing one prompt did to the view."""

    added: list[int]
    stamps: list[int | None]  # when each block that matched was last used; None if announced
    stamp: int


class CacheView:
    def __init__(self, holders: Holders, bit: int, max_blocks: int, block_tokens: int) -> None:
        self.bit = bit
        self._holders = holders
        self._max_blocks = max_blocks
        self._block_tokens = block_tokens
        self._written = 0  # tokens; the clock by which routed blocks age
        self._lifetime = float("inf")
        self._reports_hits = False
        self._routed: dict[int, int] = {}  # by key: the clock when it was last used
        self._uses: deque[tuple[int, array[int]]] = deque()  # oldest first; a key may recur
        self._used_blocks = 0
        self._announced: dict[Label, int | _Block] = {}
        self._recent: deque[Prompt] = deque(maxlen=_RECENT_PROMPTS)

    def __len__(self) -> int:
        return len(self._routed) + len(self._announced)

    def retire(self) -> Iterator[int]:
        """Empty the view, and give its keys. Leases that still refer to it then change nothing."""
        routed, announced = self._routed, self._announced
        self._routed, self._announced = {}, {}
        return _drain(routed, announced)

    # What we sent there.

    def expect(self, prompt: Prompt) -> None:
        """Events for this prompt may follow."""
        if prompt.hashes:
            self._recent.appendleft(prompt)

    def claim(self, prompt: Prompt, matched: int) -> Claim:
        routed, keys = self._routed, prompt.keys
        stamps = list(map(routed.get, keys[:matched]))
        added = self._holders.add(keys[matched:], self.bit)
        # The clock always moves, so that no two uses share a stamp.
        self._written += max(prompt.tokens - prompt.tokens_in(matched), 1)
        used = [*filter(routed.__contains__, keys), *added]
        routed.update(dict.fromkeys(used, self._written))
        self._uses.append((self._written, array("q", used)))
        self._used_blocks += len(used)
        self._evict_routed(len(used) + _EVICTION_STEP)
        return Claim(added, stamps, self._written)

    def withdraw(self, claim: Claim) -> None:
        """The prompt was not computed after all."""
        self._drop_routed(claim.added, claim.stamp)

    def learn(self, prompt: Prompt, claim: Claim, cached_share: float) -> None:
        """Compare the hit that the worker reported with the one that we predicted."""
        # Some workers say 0 whatever they reused.
        self._reports_hits = self._reports_hits or cached_share > 0
        if not self._reports_hits:
            return
        predicted, reported = prompt.tokens_in(len(claim.stamps)), cached_share * prompt.tokens
        margin = max(_SURPRISE_SHARE * max(predicted, reported), _SURPRISE_TOKENS)
        if reported > predicted + margin:
            self._lifetime *= 1.1
        elif claim.stamps and (stamp := claim.stamps[-1]) is not None:
            age = claim.stamp - (prompt.tokens - predicted) - stamp
            if reported < predicted - margin:
                # One miss may be a restart, so it takes several to believe in a small cache.
                floor = self._lifetime / 2 if self._lifetime < float("inf") else 0
                self._lifetime = max(min(self._lifetime, age), floor, _MIN_LIFETIME)
            elif age > self._lifetime / 2:
                self._lifetime *= 1.02

    def _evict_routed(self, budget: int) -> None:
        uses = self._uses
        while budget > 0 and len(uses) > 1:
            stamp, keys = uses[0]
            full = len(self) > self._max_blocks or self._used_blocks > 4 * self._max_blocks
            if not full and self._written - stamp <= self._lifetime:
                return
            uses.popleft()
            self._used_blocks -= len(keys)
            budget -= len(keys) + 1
            self._drop_routed(keys, stamp)

    def _drop_routed(self, keys: Sequence[int], stamp: int) -> None:
        routed = self._routed
        unused_since = [key for key in keys if routed.get(key) == stamp]
        for key in unused_since:
            del routed[key]
        self._holders.remove(unused_since, self.bit)

    # What the worker told us.

    def store(self, event: Stored) -> None:
        start = self._start_of(event)
        if start is None:
            return
        (key, rest), size, new = start, self._block_tokens, []
        for label, tokens in zip(event.labels, event.blocks, strict=True):
            if not rest and len(tokens) == size:
                self._announced[label] = key = hash((key, hash(tuple(tokens))))
                new.append(key)
                continue
            rest += tuple(tokens)
            keys = chain(key, block_hashes(rest, size))
            key, rest = keys[-1] if keys else key, rest[len(keys) * size :]
            self._announced[label] = _Block(keys, key, rest)
            new += keys
        for key in new:
            self._routed.pop(key, None)
        self._holders.add(new, self.bit)
        self._evict_routed(len(new))
        if (excess := len(self._announced) - self._max_blocks) > 0:
            step = min(_EVICTION_STEP, self._max_blocks // 8)
            self.remove(Removed(list(islice(self._announced, excess + step))))

    def remove(self, event: Removed) -> None:
        blocks = (self._announced.pop(label, None) for label in event.labels)
        keys = [key for block in blocks if block is not None for key in _keys_of(block)]
        for key in keys:
            self._routed.pop(key, None)
        self._holders.remove(keys, self.bit)

    def _start_of(self, event: Stored) -> tuple[int, tuple[int, ...]] | None:
        """The key before an event's blocks, and the tokens between that key and them."""
        if event.parent is not None and (parent := self._announced.get(event.parent)) is not None:
            return (parent, ()) if isinstance(parent, int) else (parent.last_key, parent.rest)

        tokens = (token for block in event.blocks for token in block)
        first = block_hashes(islice(tokens, 2 * self._block_tokens), self._block_tokens)
        if event.parent is None:
            # Events may leave out the salt or adapter, and never say what clients call the model.
            root = root_key(event.adapter, event.salt)
            roots = [found.root for found in self._recent if first and found.hashes[0] == first[0]]
            return (root if root in roots or not roots else roots[-1]), ()

        # Its parent was stored before we listened, as a system prompt will have been.
        for prompt in self._recent if first else ():
            if first[0] in prompt.hashes:
                at = prompt.hashes.index(first[0])
                if at and list(prompt.hashes[at : at + len(first)]) == first:
                    self._announced[event.parent] = _Block(
                        prompt.keys[at - 1 : at], prompt.keys[at - 1], ()
                    )
                    return prompt.keys[at - 1], ()
        return None


def _drain(routed: dict[int, int], announced: dict[Label, int | _Block]) -> Iterator[int]:
    """Frees as it goes, since freeing it all at the end would be one long pause."""
    while routed:
        yield routed.popitem()[0]
    while announced:
        yield from _keys_of(announced.popitem()[1])


def _keys_of(block: int | _Block) -> Sequence[int]:
    return (block,) if isinstance(block, int) else block.keys
