"""Replays of the load on so many workers of one profile, and the searches over them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from operator import attrgetter
from statistics import fmean

from disagg_server.planner.simulator.curves import Curves
from disagg_server.planner.simulator.replay import Timeline
from disagg_server.planner.sizing.replayer import INSTANT, RECOMMENDED, Latency, Replayer
from disagg_server.planner.trace.model import TraceRequest

MOST_SPEED = 16.0  # the search for headroom tries from 1/16 to 16 times the load
NEAR = 1.5  # if no count meets a target, aim for this multiple of the lowest possible latency

_MOST_WORKERS = 4096
_ROUNDING = 1 + 1e-6
_FIRST_STRIDE, _PRECISION = 1.4, 1.03


class Trials(ABC):
    """Searches for the worker count and load that one profile can serve. Replays are cached."""

    def __init__(self, replayer: Replayer, curves: Curves) -> None:
        self.replayer = replayer
        self.curves = curves
        self.tried: dict[tuple[int, float], Latency] = {}  # by count and speed

    @property
    @abstractmethod
    def demand(self) -> float:
        """How many workers the mean load takes within the target, with no room for bursts."""

    @property
    def busy(self) -> float:
        """How many workers the mean load takes at full throughput, ignoring the target."""
        return self.demand

    @abstractmethod
    def _replay(self, count: int, speed: float) -> Latency: ...

    def latency(self, count: int, speed: float = 1.0) -> Latency:
        if (count, speed) not in self.tried:
            self.tried[count, speed] = self._replay(count, speed)
        return self.tried[count, speed]

    def sustained(self, count: int, speed: float = 1.0) -> Latency | None:
        """`latency`, or None if the workers fall behind, so that a longer replay would be worse."""
        steady = self.replayer.load.steady
        if steady and count <= self.busy * speed:
            return None
        latency = self.latency(count, speed)
        too_short = self.replayer.target_ratio(latency) <= 1 and not self.meets(count, speed)
        return None if too_short else latency

    def meets(self, count: int, speed: float = 1.0, slack: float = 1.0) -> bool:
        # A finite replay would not reveal a queue that grows slowly.
        if self.replayer.load.steady and count <= self.demand * speed:
            return False
        return self.replayer.target_ratio(self.latency(count, speed)) <= slack

    def fewest(self, speed: float, most: int, slack: float = 1.0) -> int | None:
        """The fewest workers that meet the target, by exponential search from `demand`."""
        if self.replayer.load.steady and most <= self.demand * speed:
            return None
        bad, good = 0, most + 1
        count = min(int(self.demand * speed) + 1, most)
        # The first stride is about the room that bursts need. That grows with the square root of
        # the mean for Poisson arrivals, and in proportion to it for a trace.
        stride = min(count // 8, math.isqrt(count) // 2 if self.replayer.load.steady else count) + 1
        while good - bad > 1:
            if self.meets(count, speed, slack):
                good = count
            else:
                bad = count
            if bad and good <= most:
                count = (bad + good) // 2
            else:
                count = min(bad + stride, most) if bad else max(good - stride, 1)
                stride *= 2
        # Routing is not smooth: workers that carry a little more may miss at the load itself.
        return next((n for n in range(good, most + 1) if self.meets(n, slack=slack)), None)

    def top_speed(self, count: int, planned: float) -> float:
        """How many times the load so many workers carry. 0 if not even a small part."""
        speed, stride = planned if self.meets(count, planned) else 1.0, _FIRST_STRIDE
        full = count / self.demand if self.demand else math.inf
        good, bad = 0.0, math.inf
        while bad > good * _PRECISION:
            if self.meets(count, speed):
                good = speed
            else:
                bad = speed
            if good >= MOST_SPEED or bad <= 1 / MOST_SPEED:
                break
            if not good:
                speed = max(bad / stride, 1 / MOST_SPEED)
            elif bad < math.inf:
                speed = math.sqrt(good * bad)
            elif full <= good * _PRECISION:
                speed = min(good * stride, MOST_SPEED)
            elif self.replayer.load.steady or full > MOST_SPEED:
                speed = min(full, MOST_SPEED)
            else:  # replays far into overload are the slowest
                speed = math.sqrt(good * full)
            stride = min(stride * _FIRST_STRIDE, MOST_SPEED)
        return good


class RoleTrials(Trials):
    """Trials of workers that do one phase only."""

    @property
    @abstractmethod
    def unloaded(self) -> Latency:
        """A lower bound for any number of workers."""

    @abstractmethod
    def _seconds_alone(self, request: TraceRequest) -> float:
        """How long the request takes on a worker that has nothing else to do."""

    def most(self, speed: float) -> int:
        """As many as are worth trying: enough for every request to find an idle worker."""
        if conversations := self.replayer.load.conversations:
            return min(math.ceil(conversations * speed), _MOST_WORKERS)
        requests = self.replayer.load.trace.requests
        changes = [(each.arrival / speed, 1) for each in requests]
        changes += [(each.arrival / speed + self._seconds_alone(each), -1) for each in requests]
        peak = max(accumulate(change for _, change in sorted(changes)))
        useful = min(max(32 * (int(self.demand * speed) + 2), peak), len(requests))
        return min(useful, _MOST_WORKERS)

    def fastest(self, speed: float) -> int:
        """The count with the lowest latency. Fewer workers can be faster: they share caches."""
        best = count = self.most(speed)
        target_ratio = self.replayer.target_ratio
        while target_ratio(self.latency(best, speed)) > target_ratio(self.unloaded) * _ROUNDING:
            count //= 2
            if count <= self.demand * speed:
                break
            best = min(best, count, key=lambda n: target_ratio(self.latency(n, speed)))
        return best


class PrefillTrials(RoleTrials):
    """Trials of context workers, with decoding taken to be instant."""

    def __init__(self, replayer: Replayer, curves: Curves) -> None:
        super().__init__(replayer, curves)
        self._timelines: dict[tuple[int, float], Timeline] = {}

    @cached_property
    def demand(self) -> float:
        seconds = (self.curves.prefill_seconds(*each) for each in self._at_best())
        return self.replayer.load.rate * fmean(seconds)

    @cached_property
    def unloaded(self) -> Latency:
        """With no queue, and every prefix in the cache."""
        seconds = [self.curves.first_token_seconds(*each) for each in self._at_best()]
        return Latency(self.replayer.at_percentile(seconds) + self.replayer.targets.handoff, 0.0)

    def _seconds_alone(self, request: TraceRequest) -> float:
        return self.curves.first_token_seconds(request.prompt_tokens, 0)

    def _at_best(self) -> Iterator[tuple[int, int]]:
        trace = self.replayer.load.trace
        hits = trace.reusable_tokens() if self.curves.cache_tokens else [0] * len(trace.requests)
        return zip((each.prompt_tokens for each in trace.requests), hits, strict=True)

    def _replay(self, count: int, speed: float) -> Latency:
        return self.replayer.latency(self._timeline(count, speed), self.replayer.targets.handoff)

    def _timeline(self, count: int, speed: float) -> Timeline:
        if (count, speed) not in self._timelines:
            subject, workers = f"prefill on {self.curves.name}", (self.curves, count)
            self._timelines[count, speed] = self.replayer.replay(
                subject, workers, (INSTANT, 1), speed
            )
        return self._timelines[count, speed]

    def handed_off(self, count: int) -> Replayer:
        """The load as generation workers get it. Replaying that spares the context router."""
        load = self.replayer.load
        waits = self._timeline(count, 1.0).first_token
        if load.loop is not None:
            return self.replayer.with_other_role(Latency(fmean(waits), 0.0))
        requests = (
            TraceRequest(each.arrival + wait, each.prompt_tokens, each.output_tokens)
            for each, wait in zip(load.trace.requests, waits, strict=True)
        )
        trace = replace(load.trace, requests=tuple(sorted(requests, key=attrgetter("arrival"))))
        return replace(self.replayer, load=replace(load, trace=trace))


class DecodeTrials(RoleTrials):
    """Trials of generation workers, with prefill taken to be instant."""

    @cached_property
    def demand(self) -> float:
        # Where the target is out of reach, the search is for what comes near it.
        limit = self.replayer.targets.inter_token
        if self.unloaded.inter_token > limit:
            limit = NEAR * self.unloaded.inter_token
        return self._workers(limit)

    @property
    def busy(self) -> float:
        return self._workers(math.inf)

    def _workers(self, limit: float) -> float:
        load = self.replayer.load
        steps = load.rate * fmean(each.output_tokens - 1 for each in load.trace.requests)
        return steps / self.curves.decode_tokens_per_second(load.mean_context, limit)

    @cached_property
    def unloaded(self) -> Latency:
        """With a worker for each sequence."""
        requests = self.replayer.load.trace.requests
        seconds = [self._step_alone(each) for each in requests if each.output_tokens > 1]
        return Latency(0.0, self.replayer.at_percentile(seconds))

    def _step_alone(self, request: TraceRequest) -> float:
        return self.curves.step_seconds(1, request.prompt_tokens + request.output_tokens // 2)

    def _seconds_alone(self, request: TraceRequest) -> float:
        return (request.output_tokens - 1) * self._step_alone(request)

    def _replay(self, count: int, speed: float) -> Latency:
        subject = f"decode on {self.curves.name}"
        timeline = self.replayer.replay(subject, (INSTANT, 1), (self.curves, count), speed)
        return self.replayer.latency(timeline, 0)


class AggregatedTrials(Trials):
    """Trials of workers that do both phases, whose decoding pauses during a prefill."""

    @cached_property
    def demand(self) -> float:
        return sum(
            role(self.replayer, self.curves).demand for role in (PrefillTrials, DecodeTrials)
        )

    @property
    def busy(self) -> float:
        return sum(role(self.replayer, self.curves).busy for role in (PrefillTrials, DecodeTrials))

    def _replay(self, count: int, speed: float) -> Latency:
        subject = f"aggregated serving on {self.curves.name}"
        workers = (self.curves, count)
        timeline = self.replayer.replay(subject, (INSTANT, 0), workers, speed, RECOMMENDED)
        return self.replayer.latency(timeline, 0)
