"""The conversations in each worker's cache, and how many of them it can keep.

The prefix index knows blocks, but not which of them will be wanted again. A prompt that extends an
earlier one is that conversation's next turn, and a conversation whose next turn is due is *live*.
"""

from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from disagg_server.proxy.routing.prompt import Prompt
from disagg_server.proxy.routing.worker import Worker

# A turn is known by its block at this depth, so the next one may have another ending.
_ANCHOR_DEPTH = 0.9
_MIN_TOKENS = 2048  # a shorter prompt is cheap to lose
_MAX_PER_WORKER = 256
# A conversation is live for the time within which this share of next turns have come.
_LIVE_SHARE, _GAPS, _FIRST_LIFE = 0.9, 256, 60.0
_MIN_LIFE = 10.0
_SMOOTHING = 0.01
# The capacity is fitted to so many recent hits and misses. One miss may be only a restart.
_SAMPLES, _SAMPLES_PER_FIT, _MIN_MISSES = 512, 8, 2
_RECOUNT_SECONDS = 2.0  # of a worker's live conversations, while no turn comes or goes


class Live(NamedTuple):
    """The live conversations on one worker."""

    conversations: int
    tokens: int
    homed_tokens: int  # of those whose home it is


_UNCOUNTED = -inf, Live(0, 0, 0)


@dataclass(eq=False, slots=True)
class Conversation:
    """Its latest turn."""

    anchor: int
    tokens: int
    seen_at: float = inf  # when its last answer ended; infinite while one runs
    home: Worker | None = None  # where its next prefill is expected to run
    latest: dict[str, Worker] = field(default_factory=dict)  # by role
    copies: int = 0


class Conversations:
    """Recognises turns, and learns how long conversations pause."""

    def __init__(self) -> None:
        self.life = _FIRST_LIFE
        self.continued = 0.5  # the share of recent turns that had an earlier one
        self._by_anchor: dict[int, Conversation] = {}
        self._gaps: deque[float] = deque(maxlen=_GAPS)
        self._turns = 0

    def find(self, prompt: Prompt) -> Conversation | None:
        known = self._by_anchor
        return next((known[key] for key in reversed(prompt.keys) if key in known), None)

    def advance(self, prompt: Prompt, now: float) -> Conversation | None:
        """Enter a turn. Returns None for one that is too short to matter."""
        if prompt.tokens < _MIN_TOKENS or not prompt.keys:
            return None
        anchor = prompt.keys[int(_ANCHOR_DEPTH * (len(prompt.keys) - 1))]
        found = self.find(prompt) or Conversation(anchor, 0)
        if found.seen_at < now:
            self._learn_gap(now - found.seen_at)
            self.continued += _SMOOTHING * (1 - self.continued)
        elif not found.tokens:
            self.continued -= _SMOOTHING * self.continued
        self._by_anchor.pop(found.anchor, None)
        found.anchor, found.tokens, found.seen_at = anchor, prompt.tokens, inf
        self._by_anchor[anchor] = found
        return found

    def drop_copy(self, conversation: Conversation) -> None:
        conversation.copies -= 1
        if not conversation.copies and self._by_anchor.get(conversation.anchor) is conversation:
            del self._by_anchor[conversation.anchor]

    def _learn_gap(self, seconds: float) -> None:
        self._gaps.append(seconds)
        self._turns += 1
        if self._turns % (_GAPS // 8) == 0:
            self.life = max(sorted(self._gaps)[int(_LIVE_SHARE * len(self._gaps))], _MIN_LIFE)


class WorkingSets:
    """For one pool: each worker's conversations, least recently used first, with their sizes."""

    def __init__(self, conversations: Conversations, capacity: float | None) -> None:
        """`capacity` is the declared size of a cache in tokens, which hits and misses correct."""
        self.capacity = capacity or inf
        self._samples: deque[tuple[int, bool]] = deque(maxlen=_SAMPLES)
        self._count = 0
        self._conversations = conversations
        self._sets: dict[Worker, OrderedDict[Conversation, int]] = {}
        self._live: dict[Worker, tuple[float, Live]] = {}  # with the time until which it holds

    def set_workers(self, workers: Sequence[Worker]) -> None:
        self._live.clear()
        for worker in self._sets.keys() - set(workers):
            for conversation in self._sets[worker]:
                self._conversations.drop_copy(conversation)
        self._sets = {worker: self._sets.get(worker) or OrderedDict() for worker in workers}

    def distance(self, worker: Worker, conversation: Conversation | None) -> int:
        """Its stack distance: the tokens used since it was, and its own. 0 if it is not there."""
        own, total = self._sets[worker], 0
        if conversation in own:
            for each in reversed(own):
                total += own[each]
                if each is conversation:
                    break
        return total

    def size(self, worker: Worker, conversation: Conversation | None) -> int:
        """Of its last turn on this worker."""
        return self._sets[worker].get(conversation, 0) if conversation else 0

    def live(self, worker: Worker, now: float, but: Conversation | None = None) -> Live:
        """Its live conversations, other than `but`."""
        until, live = self._live.get(worker, _UNCOUNTED)
        if now >= until:
            live = self._count_live(worker, now)
            self._live[worker] = now + _RECOUNT_SECONDS, live
        if but is None or but.latest.get(worker.role) is not worker:
            return live
        return self._count_live(worker, now, but)

    def _count_live(self, worker: Worker, now: float, but: Conversation | None = None) -> Live:
        since, count, total, homed = now - self._conversations.life, 0, 0, 0
        for each, tokens in reversed(self._sets[worker].items()):
            if each.latest[worker.role] is not worker or each is but:
                continue
            if each.seen_at < since:
                break
            count += 1
            total += tokens
            homed += tokens * (each.home is worker)
        return Live(count, total, homed)

    def use(self, worker: Worker, conversation: Conversation) -> None:
        for changed in (worker, conversation.latest.get(worker.role, worker)):
            self._live.pop(changed, None)
        own = self._sets[worker]
        conversation.copies += conversation not in own
        own[conversation], conversation.latest[worker.role] = conversation.tokens, worker
        own.move_to_end(conversation)
        if len(own) > _MAX_PER_WORKER:
            self._conversations.drop_copy(own.popitem(last=False)[0])

    def learn(self, distance: int, *, hit: bool) -> None:
        """The capacity is the distance that best parts the hits from the misses."""
        self._samples.append((distance, hit))
        self._count += 1
        if hit and distance <= self.capacity and self._count % _SAMPLES_PER_FIT:
            return
        gain, best, capacity = 0, _MIN_MISSES - 1, None
        for each, was_hit in sorted(self._samples, reverse=True):
            gain += -1 if was_hit else 1
            if gain > best:
                best, capacity = gain, each
        farthest_hit = max((each for each, was_hit in self._samples if was_hit), default=0)
        self.capacity = capacity or max(self.capacity, farthest_hit)
