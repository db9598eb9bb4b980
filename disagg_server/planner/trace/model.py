"""A trace, once it is read."""

import random
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from typing import NamedTuple

from disagg_server.common.core.errors import StartupError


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


@dataclass(frozen=True)
class Trace:
    """Recorded requests, to be replayed."""

    requests: tuple[TraceRequest, ...]  # in order of arrival
    tokens_per_block: int = 512
    notes: tuple[str, ...] = field(default=(), compare=False)  # how its file was read

    @property
    def duration(self) -> float:
        return self.requests[-1].arrival

    def part(self, start: int, stop: int) -> "Trace":
        """Those requests, as a trace of their own."""
        kept = self.requests[start:stop]
        if not kept:
            raise TraceError(f"that slice holds none of the {len(self.requests):,} requests")
        moved = (each._replace(arrival=each.arrival - kept[0].arrival) for each in kept)
        return replace(self, requests=tuple(moved))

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
