"""A trace, once it is read."""

import random
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, pairwise
from typing import NamedTuple

from disagg_server.common.core.errors import StartupError

# Where a trace does not tell when its conversations start, they do so evenly over this time.
STARTS_SECONDS = 600


def usual_seconds(output_tokens: int) -> float:
    """How long an answer takes on a usual server, for where a trace does not tell."""
    return 0.5 + 0.02 * output_tokens


class TraceError(StartupError):
    """The trace cannot be used."""


class TraceRequest(NamedTuple):
    """One request of a trace: when it came, its lengths, and what its prompt shares."""

    arrival: float  # seconds after the first request
    prompt_tokens: int
    output_tokens: int
    # An id stands for its block and all before it. Empty if the trace does not tell.
    blocks: tuple[int, ...] = ()
    # Read only for routing plugins.
    model: str | None = None
    headers: Mapping[str, str] | None = None
    tenant: str = ""  # from a column of that name
    conversation: int | None = None  # the same for all of its turns, and for its subagents'
    follows: int | None = None  # the number in the trace of the earlier turn that it waits for
    think_time: float = 0.0  # seconds from the end of that turn's answer


@dataclass(frozen=True)
class Trace:
    """Recorded requests, to be replayed."""

    requests: tuple[TraceRequest, ...]  # in order of arrival
    tokens_per_block: int = 512
    notes: tuple[str, ...] = field(default=(), compare=False)  # how its file was read
    # The blocks that any further conversation would start with too, such as a system prompt's.
    common_blocks: frozenset[int] = frozenset()

    @property
    def duration(self) -> float:
        return self.requests[-1].arrival

    @property
    def has_conversations(self) -> bool:
        return any(each.follows is not None for each in self.requests)

    def part(self, start: int, stop: int) -> "Trace":
        """Those requests, as a trace of their own."""
        if not (kept := range(len(self.requests))[start:stop]):
            raise TraceError(f"that slice holds none of the {len(self.requests):,} requests")
        return replace(self, requests=in_order(self.requests, kept))

    def conversations(self) -> list[list[int]]:
        """The numbers of each one's turns. A request that is in none counts as one of its own."""
        turns: dict[object, list[int]] = {}
        for number, request in enumerate(self.requests):
            key = (number,) if request.conversation is None else request.conversation
            turns.setdefault(key, []).append(number)
        return list(turns.values())

    def whole_conversations(self, start: int, stop: int) -> "Trace":
        """Those conversations, counted in order of their first turns, as a trace of their own."""
        conversations = self.conversations()
        if not (kept := sorted(chain.from_iterable(conversations[start:stop]))):
            raise TraceError(f"that slice holds none of the {len(conversations):,} conversations")
        return replace(self, requests=in_order(self.requests, kept))

    def with_max_think_time(self, seconds: float) -> "Trace":
        """With no think time longer, nor any gap between the arrivals of two turns."""
        requests: list[TraceRequest] = []
        for each in self.requests:
            arrival = each.arrival
            if each.follows is not None:
                gap = each.arrival - self.requests[each.follows].arrival
                arrival = requests[each.follows].arrival + min(gap, seconds)
            requests.append(
                each._replace(arrival=arrival, think_time=min(each.think_time, seconds))
            )
        return replace(self, requests=in_order(requests))

    def coarsened(self, tokens_per_block: int) -> "Trace":
        """With longer blocks, which replay sooner. A prompt's last part block is never reused."""
        factor, rest = divmod(tokens_per_block, self.tokens_per_block)
        if rest:
            raise TraceError(
                f"{tokens_per_block} is not a multiple of the trace's blocks of "
                f"{self.tokens_per_block} tokens"
            )
        requests = (
            each._replace(blocks=each.blocks[factor - 1 :: factor]) for each in self.requests
        )
        return replace(self, requests=tuple(requests), tokens_per_block=tokens_per_block)

    def spread(self) -> "Trace":
        """With requests that share a timestamp scattered over one tick of the log's clock.

        Mooncake's clock ticks every 3 s, which would replay as bursts that never happened.
        """
        groups = [list(group) for _, group in groupby(self.requests, lambda each: each.arrival)]
        gaps = [later[0].arrival - group[0].arrival for group, later in pairwise(groups)]
        tick = statistics.median_low(gaps or [0.0])
        draw = random.Random(0).random
        requests = []
        for (first, *others), gap in zip(groups, [*gaps, tick], strict=True):
            times = sorted(first.arrival + min(gap, tick) * draw() for _ in others)
            requests.append(first)
            requests += (each._replace(arrival=at) for each, at in zip(others, times, strict=True))
        return replace(self, requests=tuple(requests))

    def reusable_share(self) -> float:
        """The share of prompt tokens that one cache of no limit would reuse."""
        return sum(self.reusable_tokens()) / sum(each.prompt_tokens for each in self.requests)

    def reusable_tokens(self) -> list[int]:
        """For each request."""
        seen: set[int] = set()
        reused = []
        for request in self.requests:
            known = len(seen.intersection(request.blocks))
            reused.append(min(known * self.tokens_per_block, request.prompt_tokens - 1))
            seen.update(request.blocks)
        return reused


def in_order(
    requests: Sequence[TraceRequest], kept: Iterable[int] | None = None
) -> tuple[TraceRequest, ...]:
    """Sorted by arrival and starting at 0. A turn whose last one is not `kept` follows none."""
    order = sorted(
        range(len(requests)) if kept is None else kept, key=lambda n: requests[n].arrival
    )
    places: dict[int | None, int] = {number: place for place, number in enumerate(order)}
    start = requests[order[0]].arrival
    return tuple(
        each._replace(arrival=each.arrival - start, follows=places.get(each.follows))
        for each in map(requests.__getitem__, order)
    )
