"""One replay of a trace in which every request starts at once: what routing alone achieves."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from disagg_server.planner.simulator.cluster import Scenario, SimCluster
from disagg_server.planner.simulator.legs import Legs
from disagg_server.planner.simulator.speeds import Speeds
from disagg_server.planner.trace.model import Trace
from disagg_server.proxy.routing.prompt import Prompt, block_hashes

ON_TIME_PERCENT = 90
_BALANCER_SEED = 1


@dataclass(frozen=True)
class Outcome:
    """The latency distributions and reuse of one replay. Times are in seconds, and sorted."""

    speed: float
    reused: float  # the share of prompt tokens that came from a cache
    skipped: float  # the share of requests that had no context leg
    first_token: Sequence[float]
    inter_token: Sequence[float]  # the mean of each answer that has two tokens or more


@dataclass(frozen=True)
class Timeline:
    """The latencies of one replay in seconds, for each request by its number in the trace."""

    reused: float
    skipped: float
    first_token: Sequence[float]
    inter_token: Mapping[int, float]
    peak_batch_size: int


def percentile(ordered: Sequence[float], percent: float) -> float:
    """The percentile by the nearest-rank method."""
    return ordered[max(math.ceil(len(ordered) * percent / 100) - 1, 0)]


def prompts_of(trace: Trace) -> list[Prompt]:
    return [
        Prompt.of_blocks(block_hashes(each.blocks, 1), trace.tokens_per_block, each.prompt_tokens)
        for each in trace.requests
    ]


class Simulator:
    """Replays one trace through one scenario. Every replay starts with empty caches."""

    def __init__(
        self, scenario: Scenario[Speeds], trace: Trace, prompts: Sequence[Prompt] = ()
    ) -> None:
        """Simulators of one trace can share its `prompts_of`."""
        self.scenario = scenario
        self.trace = trace
        self._prompts = prompts or prompts_of(trace)

    def replay(self, speed: float, *, inter_token: bool = True) -> Outcome:
        """Without `inter_token`, answers are simulated only if first tokens depend on them."""
        times = self.timeline(speed, inter_token=inter_token)
        first, inter = sorted(times.first_token), sorted(times.inter_token.values())
        return Outcome(speed, times.reused, times.skipped, first, inter)

    def timeline(self, speed: float, *, inter_token: bool = True) -> Timeline:
        run = _Run(self.scenario, self.trace, self._prompts, speed, inter_token)
        for number in range(len(self._prompts)):
            run.arrive(number)
        run.clock.run(math.inf)
        requests = self.trace.requests
        return Timeline(
            run.cached_tokens / sum(request.prompt_tokens for request in requests),
            sum(router.skipped.total() for router in run.routers) / len(requests),
            run.first_token,
            run.inter_token,
            max(worker.batch.peak_size for worker in run.workers.values()),
        )

    def meets(self, speed: float, target: float) -> bool:
        """Whether 90% of first tokens come within `target`. Stops once they cannot."""
        run = _Run(self.scenario, self.trace, self._prompts, speed, inter_token=False)
        count = len(self._prompts)
        allowed = count - math.ceil(count * ON_TIME_PERCENT / 100)
        late = judged = 0
        for number in range(count):
            run.arrive(number)
            while run.arrivals[judged] + 2 * target < run.arrivals[number]:
                late += run.first_token[judged] > target
                judged += 1
            if late > allowed:
                return False
        run.clock.run(run.arrivals[-1] + 2 * target)
        return sum(seconds > target for seconds in run.first_token) <= allowed


class _Run:
    """The state of one replay. A request is known by its number in the trace."""

    def __init__(
        self,
        scenario: Scenario[Speeds],
        trace: Trace,
        prompts: Sequence[Prompt],
        speed: float,
        inter_token: bool,
    ) -> None:
        cluster = SimCluster(scenario, trace.tokens_per_block)
        self.clock, self.routers, self.workers = cluster.clock, cluster.routers, cluster.workers
        self._router_of = random.Random(_BALANCER_SEED).choices(self.routers, k=len(prompts))
        self._requests, self._prompts = trace.requests, prompts
        self._decodes = inter_token or self.routers[0].reserves
        self._aggregated = scenario.config.aggregated
        self.arrivals = [request.arrival / speed for request in trace.requests]
        self.first_token = [math.inf] * len(prompts)
        self.inter_token: dict[int, float] = {}
        self.cached_tokens = 0

    def arrive(self, number: int) -> None:
        self.clock.run(self.arrivals[number])
        router = self._router_of[number]
        legs = _TimedLegs(
            number, self._requests[number], self._prompts[number], router, self.workers
        )
        legs.run, legs.decodes = self, self._decodes
        legs.start(aggregated=self._aggregated)


class _TimedLegs(Legs):
    """Enters a request's latencies in its replay."""

    run: _Run
    _prefilled_at: float

    def on_prefilled(self, cached: int) -> None:
        run = self.run
        self._prefilled_at = run.clock.time()
        run.first_token[self.number] = self._prefilled_at - run.arrivals[self.number]
        run.cached_tokens += cached

    def on_done(self) -> None:
        if steps := self.request.output_tokens - 1:
            self.run.inter_token[self.number] = (self.run.clock.time() - self._prefilled_at) / steps
