"""Clients in a closed loop: each turn waits for the last answer, and then for its think time."""

import itertools
import math
import statistics
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from disagg_server.planner.simulator.clock import SimClock
from disagg_server.planner.trace.model import Trace, TraceError, TraceRequest, usual_seconds
from disagg_server.proxy.routing.prompt import Prompt, block_hashes

_WARM_UP_LIVES = 1.5
_STAGGERED_SHARE = 2 / 3  # of the warm-up
_MIN_TURNS = 2000
_ENOUGH_OF_SPEED = 0.8  # the share of a speed that must show as further conversations
_MAX_OVERTIME = 600  # seconds. A policy that starves a turn would otherwise run for ever

Send = Callable[[TraceRequest, Prompt, Callable[[], None]], None]  # calls back when the turn ends


class ClosedLoop(NamedTuple):
    """How conversations start.

    With `concurrency`, that many are always under way: one that ends is replaced by the trace's
    next. Without it, each starts once, at its recorded time over `speed`.
    """

    concurrency: int | None = None
    speed: float = 1.0
    warm_up: float | None = None  # seconds that are left out of the figures
    duration: float | None = None  # seconds that are measured
    # What a turn takes in a role that the replay leaves out.
    first_token: float = 0.0
    inter_token: float = 0.0

    def at(self, load: float) -> "ClosedLoop":
        """`load` is a number of conversations if this loop has one, and otherwise a speed."""
        if self.concurrency is None:
            return self._replace(speed=load)
        return self._replace(concurrency=math.ceil(round(load, 6)))

    def periods(self, trace: Trace) -> tuple[float, float]:
        """The warm-up and the duration, by default from a conversation's mean length."""
        if self.concurrency is None:
            return 0.0, math.inf
        # The periods must not depend on the workers, or each policy would get other turns.
        per_turn = usual_turn_seconds(trace)
        life = per_turn * len(trace.requests) / len(trace.conversations())
        return (
            _WARM_UP_LIVES * life if self.warm_up is None else self.warm_up,
            self.duration or max(life, per_turn * _MIN_TURNS / self.concurrency),
        )


def usual_turn_seconds(trace: Trace) -> float:
    """The mean time from one turn of a conversation to its next, on a usual server."""
    return statistics.fmean(
        each.think_time + usual_seconds(each.output_tokens) for each in trace.requests
    )


def speed_warning(trace: Trace, speed: float, recorded_speed: float = 1.0) -> str | None:
    """Says so if `speed` adds much less load than its number suggests.

    It moves only the starts of conversations, which adds nothing once they all overlap.
    `recorded_speed` is the one that gives the trace as it was recorded.
    """
    if not trace.has_conversations or (asked := speed / recorded_speed) <= 1:
        return None
    before, after = (_others_under_way(trace, each) for each in (recorded_speed, speed))
    if after >= _ENOUGH_OF_SPEED * asked * before:
        return None
    return (
        f"A speed of {asked:.3g} is not {asked:.3g} times the load, because conversations last "
        f"for much of this trace: about {after + 1:,.0f} are then under way at once, against "
        f"{before + 1:,.0f} as recorded. Use --concurrency to set their number."
    )


def _others_under_way(trace: Trace, speed: float) -> float:
    """The mean number of other conversations that a turn meets, on a usual server."""
    requests, sent, starts, ends = trace.requests, [], [], []
    for turns in trace.conversations():
        first, ended = requests[turns[0]].arrival, dict[int | None, float]()
        for turn in turns:
            request = requests[turn]
            at = first / speed + (request.arrival - first)
            if request.follows in ended:
                at = ended[request.follows] + request.think_time
            sent.append(at)
            ended[turn] = at + usual_seconds(request.output_tokens)
        starts.append(first / speed)
        ends.append(max(ended.values()))
    ends.sort()
    return statistics.fmean(bisect_right(starts, at) - bisect_right(ends, at) - 1 for at in sent)


def prompt_of(request: TraceRequest, tokens_per_block: int) -> Prompt:
    return Prompt.of_blocks(
        block_hashes(request.blocks, 1), tokens_per_block, request.prompt_tokens
    )


@dataclass(slots=True)
class _Conversation:
    number: int  # no other in the replay has it
    first_block: int  # added to its block ids, so that a repeat finds nothing of its own cached
    turns_left: int


class Conversations:
    """Sends a trace's turns, each as its `conversation` and `arrival` in this replay."""

    def __init__(self, trace: Trace, loop: ClosedLoop, clock: SimClock, send: Send) -> None:
        self.turns_per_second: float | None = None  # that ended while it measured
        self._trace, self._loop, self._clock, self._send = trace, loop, clock, send
        self._recorded = trace.conversations()
        self._next_turns: defaultdict[int | None, list[int]] = defaultdict(list)
        for number, request in enumerate(trace.requests):
            self._next_turns[request.follows].append(number)
        self._block_ids = 1 + max(max(each.blocks, default=0) for each in trace.requests)
        self._numbers = itertools.count()
        self._from, self._duration = loop.periods(trace)
        self._until = self._from + self._duration
        self._ended_at: list[float] = []  # of each turn that was sent in time to be measured
        self._unanswered = 0  # of those

    def run(self) -> Sequence[int]:
        """The whole replay. Returns `measured`."""
        self.start()
        self._clock.run(math.inf)
        return self.measured()

    def start(self) -> None:
        loop, requests = self._loop, self._trace.requests
        if loop.concurrency is None:
            starts = [requests[turns[0]].arrival / loop.speed for turns in self._recorded]
        else:
            gap = _STAGGERED_SHARE * self._from / loop.concurrency
            starts = [gap * n for n in range(loop.concurrency)]
        for start in starts:
            self._clock.call_at(start, self._start_next)

    def measured(self) -> Sequence[int]:
        """The turns that were under way while it measured, by their order of sending."""
        if self._loop.concurrency is not None:
            ended = sum(self._from <= at < self._until for at in self._ended_at)
            self.turns_per_second = ended / self._duration
        measured = [number for number, at in enumerate(self._ended_at) if at >= self._from]
        if not measured:
            raise TraceError(
                f"no turn was sent in the {self._duration:g} s that were measured. "
                "Give a longer --duration, or a shorter --max_think_time."
            )
        return measured

    def _start_next(self) -> None:
        number, requests = next(self._numbers), self._trace.requests
        repeats, place = divmod(number, len(self._recorded))
        turns = self._recorded[place]
        conversation = _Conversation(number, repeats * self._block_ids, len(turns))
        for turn in turns:
            if requests[turn].follows is None:
                pause = requests[turn].arrival - requests[turns[0]].arrival
                self._send_after(pause, conversation, turn)

    def _send_after(self, seconds: float, conversation: _Conversation, turn: int) -> None:
        self._clock.call_at(self._clock.time() + seconds, partial(self._ask, conversation, turn))

    def _ask(self, conversation: _Conversation, turn: int) -> None:
        now, measured = self._clock.time(), None
        if now < self._until:
            measured = len(self._ended_at)
            self._ended_at.append(math.inf)
            self._unanswered += 1
        elif not self._unanswered or now > self._until + _MAX_OVERTIME:
            # Until then the load stays on, or the last measured turns would have it easy.
            return
        request = self._trace.requests[turn]
        blocks, common = request.blocks, self._trace.common_blocks
        if first := conversation.first_block:
            blocks = tuple([each if each in common else first + each for each in blocks])
        request = request._replace(arrival=now, blocks=blocks, conversation=conversation.number)
        prompt = prompt_of(request, self._trace.tokens_per_block)
        self._send(request, prompt, partial(self._ended, conversation, turn, measured))

    def _ended(self, conversation: _Conversation, turn: int, measured: int | None) -> None:
        if measured is not None:
            self._ended_at[measured] = self._clock.time()
            self._unanswered -= 1
        requests, loop = self._trace.requests, self._loop
        left_out = loop.first_token + loop.inter_token * (requests[turn].output_tokens - 1)
        for later in self._next_turns.get(turn, ()):
            self._send_after(left_out + requests[later].think_time, conversation, later)
        conversation.turns_left -= 1
        if not conversation.turns_left and loop.concurrency is not None:
            self._clock.call_at(self._clock.time() + left_out, self._start_next)
