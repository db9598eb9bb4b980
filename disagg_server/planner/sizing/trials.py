"""Replays of the load on so many workers of one profile, and the searches over them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from disagg_server.config.load import parse_config
from disagg_server.planner.cluster import Scenario
from disagg_server.planner.replay import Simulator, Timeline, percentile
from disagg_server.planner.sizing.curves import Curves
from disagg_server.planner.sizing.load import Load, Targets
from disagg_server.planner.speeds import Speeds, WorkerModel
from disagg_server.planner.trace.model import TraceRequest

CONTEXT_ROUTER, GENERATION_ROUTER = "kv_cache_aware", "load_balancing"
MOST_SPEED = 16.0  # headroom is looked for between its inverse and this
NEAR = 1.5  # times the best that a worker can do: the aim, if a target is beyond that

_INSTANT = WorkerModel(math.inf, decode_tokens_per_second=math.inf, cache_tokens=0)
_MOST_WORKERS = 4096
_FIRST_STRIDE, _PRECISION = 1.4, 1.03


@dataclass(frozen=True)
class Latency:
    """Seconds at the targets' percentile. 0 for what was not replayed."""

    first_token: float
    inter_token: float
    reused: float = 0.0
    peak_batch_size: int = 0


@dataclass(frozen=True)
class Bench:
    """What all the trials of one plan share."""

    load: Load
    targets: Targets
    replayed: Callable[[], object] = lambda: None

    def replay(
        self, context: tuple[Speeds, int], generation: tuple[Speeds, int], speed: float = 1.0
    ) -> Timeline:
        """A role is its workers' speeds and their number. With no context worker: aggregated."""
        routers = [CONTEXT_ROUTER, GENERATION_ROUTER]
        if context[0] is _INSTANT:
            routers[0] = "round_robin"
        if not context[1] and self.load.has_prefixes:
            routers[1] = "kv_cache_aware"
        config = parse_config(
            {
                "context_servers": {"num_instances": context[1] or 1, "router": routers[0]},
                "generation_servers": {"num_instances": generation[1], "router": routers[1]},
            }
        ).config
        scenario = Scenario(
            config, context[0], generation[0], routers[0], aggregated=not context[1]
        )
        simulator = Simulator(scenario, self.load.trace, self.load.prompts)
        timeline = simulator.timeline(speed, inter_token=generation[0] is not _INSTANT)
        self.replayed()
        return timeline

    def latency(self, timeline: Timeline, handoff: float) -> Latency:
        judged, inter = self.load.judged, timeline.inter_token
        return Latency(
            self.at_percentile([timeline.first_token[n] for n in judged]) + handoff,
            self.at_percentile([inter[n] for n in judged if n in inter]),
            timeline.reused,
            timeline.peak_batch_size,
        )

    def at_percentile(self, values: Sequence[float]) -> float:
        return percentile(sorted(values), self.targets.percentile) if values else 0.0

    def strain(self, latency: Latency) -> float:
        """Above 1, a target is missed."""
        targets = self.targets
        return max(
            latency.first_token / targets.first_token, latency.inter_token / targets.inter_token
        )


class Trials(ABC):
    def __init__(self, bench: Bench, curves: Curves) -> None:
        self.bench = bench
        self.curves = curves
        self.tried: dict[tuple[int, float], Latency] = {}  # by count and speed

    @property
    @abstractmethod
    def demand(self) -> float:
        """How many workers the load's mean takes, with no room for its swings."""

    @property
    def busy(self) -> float:
        """The same, whatever the target."""
        return self.demand

    @abstractmethod
    def _replay(self, count: int, speed: float) -> Latency: ...

    def latency(self, count: int, speed: float = 1.0) -> Latency:
        if (count, speed) not in self.tried:
            self.tried[count, speed] = self._replay(count, speed)
        return self.tried[count, speed]

    def meets(self, count: int, speed: float = 1.0, slack: float = 1.0) -> bool:
        # A replay ends, so it would forgive a queue that grows slowly.
        if self.bench.load.steady and count <= self.demand * speed:
            return False
        return self.bench.strain(self.latency(count, speed)) <= slack

    def most(self, speed: float) -> int:
        """As many as are worth trying."""
        useful = min(32 * (int(self.demand * speed) + 2), len(self.bench.load.trace.requests))
        return min(useful, _MOST_WORKERS)

    def fewest(self, speed: float, most: int, slack: float = 1.0) -> int | None:
        """Strides from the steady state's answer until the outcome changes, then bisects."""
        if self.bench.load.steady and most <= self.demand * speed:
            return None
        bad, good = 0, most + 1
        count = min(int(self.demand * speed) + 1, most)
        stride = count // 8 + 1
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
        return good if good <= most else None

    def top_speed(self, count: int) -> float:
        """How many times the load so many workers carry. 0 if not even a trickle."""
        speed, stride = 1.0, _FIRST_STRIDE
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
            else:
                # Replays far into overload are the slowest.
                speed = min(full if full > good * _PRECISION else good * stride, MOST_SPEED)
            stride = min(stride * _FIRST_STRIDE, MOST_SPEED)
        return good


class PrefillTrials(Trials):
    @cached_property
    def demand(self) -> float:
        seconds = (self.curves.prefill_seconds(*each) for each in self._at_best())
        return self.bench.load.rate * fmean(seconds)

    @cached_property
    def unloaded(self) -> Latency:
        """With no queue, and every prefix in the cache."""
        seconds = [self.curves.first_token_seconds(*each) for each in self._at_best()]
        return Latency(self.bench.at_percentile(seconds) + self.bench.targets.handoff, 0.0)

    def _at_best(self) -> Iterator[tuple[int, int]]:
        trace = self.bench.load.trace
        hits = trace.reusable_tokens() if self.curves.cache_tokens else [0] * len(trace.requests)
        return zip((each.prompt_tokens for each in trace.requests), hits, strict=True)

    def _replay(self, count: int, speed: float) -> Latency:
        timeline = self.bench.replay((self.curves, count), (_INSTANT, 1), speed)
        return self.bench.latency(timeline, self.bench.targets.handoff)

    def handed_off(self, count: int) -> Bench:
        """The load as generation workers get it. Replaying that spares the context router."""
        load = self.bench.load
        waits = self.bench.replay((self.curves, count), (_INSTANT, 1)).first_token
        requests = sorted(
            TraceRequest(each.arrival + wait, each.prompt_tokens, each.output_tokens)
            for each, wait in zip(load.trace.requests, waits, strict=True)
        )
        trace = replace(load.trace, requests=tuple(requests))
        return replace(self.bench, load=replace(load, trace=trace))


class DecodeTrials(Trials):
    @cached_property
    def demand(self) -> float:
        # Where the target is out of reach, the search is for what comes near it.
        limit = self.bench.targets.inter_token
        if self.unloaded.inter_token > limit:
            limit = NEAR * self.unloaded.inter_token
        return self._workers(limit)

    @property
    def busy(self) -> float:
        return self._workers(math.inf)

    def _workers(self, limit: float) -> float:
        load = self.bench.load
        steps = load.rate * fmean(each.output_tokens - 1 for each in load.trace.requests)
        return steps / self.curves.decode_tokens_per_second(load.mean_context, limit)

    @cached_property
    def unloaded(self) -> Latency:
        """With a worker for each sequence."""
        seconds = [
            self.curves.step_seconds(1, each.prompt_tokens + each.output_tokens // 2)
            for each in self.bench.load.trace.requests
            if each.output_tokens > 1
        ]
        return Latency(0.0, self.bench.at_percentile(seconds))

    def _replay(self, count: int, speed: float) -> Latency:
        return self.bench.latency(self.bench.replay((_INSTANT, 1), (self.curves, count), speed), 0)


class AggregatedTrials(Trials):
    """Each worker does both phases, and its batch stands still while it prefills."""

    @cached_property
    def demand(self) -> float:
        return sum(role(self.bench, self.curves).demand for role in (PrefillTrials, DecodeTrials))

    def _replay(self, count: int, speed: float) -> Latency:
        return self.bench.latency(self.bench.replay((_INSTANT, 0), (self.curves, count), speed), 0)
