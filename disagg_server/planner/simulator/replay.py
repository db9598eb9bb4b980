"""One replay of a trace in which every request starts at once: what routing alone achieves."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from disagg_server.planner.simulator.closed_loop import ClosedLoop, Conversations, prompt_of
from disagg_server.planner.simulator.cluster import Scenario, SimCluster
from disagg_server.planner.simulator.legs import Legs
from disagg_server.planner.simulator.speeds import Speeds
from disagg_server.planner.trace.model import Trace, TraceRequest
from disagg_server.proxy.routing.lease import Lease
from disagg_server.proxy.routing.prompt import Prompt

ON_TIME_PERCENT = 90
_BALANCER_SEED = 1


@dataclass(frozen=True)
class Outcome:
    """The latency distributions and reuse of one replay. Times are in seconds, and sorted."""

    speed: float  # or the number of conversations, in a closed loop that has one
    reused: float  # the share of prompt tokens that came from a cache
    skipped: float  # the share of requests that had no context leg
    first_token: Sequence[float]
    inter_token: Sequence[float]  # the mean of each answer that has two tokens or more
    turns_per_second: float | None = None  # with a set number of conversations


@dataclass(frozen=True)
class Timeline:
    """The latencies of one replay in seconds, for each request by its number in the trace.

    A closed loop numbers the turns that it measured, in the order in which they were sent.
    """

    reused: float
    skipped: float
    first_token: Sequence[float]
    inter_token: Mapping[int, float]
    peak_batch_size: int
    requests: Sequence[TraceRequest] = ()  # in a closed loop, with the times at which they came
    turns_per_second: float | None = None

    def outcome(self, speed: float = 1.0) -> Outcome:
        first, inter = sorted(self.first_token), sorted(self.inter_token.values())
        return Outcome(speed, self.reused, self.skipped, first, inter, self.turns_per_second)


def percentile(ordered: Sequence[float], percent: float) -> float:
    """The percentile by the nearest-rank method."""
    return ordered[max(math.ceil(len(ordered) * percent / 100) - 1, 0)]


def prompts_of(trace: Trace) -> list[Prompt]:
    return [prompt_of(each, trace.tokens_per_block) for each in trace.requests]


class Simulator:
    """Replays one trace through one scenario. Every replay starts with empty caches."""

    def __init__(
        self,
        scenario: Scenario[Speeds],
        trace: Trace,
        prompts: Sequence[Prompt] = (),
        loop: ClosedLoop | None = None,
    ) -> None:
        """Simulators of one trace can share its `prompts_of`.

        With `loop`, every replay is closed, and a speed is as `ClosedLoop.at` takes it.
        """
        self.loop = loop
        self.scenario = scenario
        self.trace = trace
        self._shared_prompts = prompts

    @cached_property
    def _prompts(self) -> Sequence[Prompt]:
        return self._shared_prompts or prompts_of(self.trace)

    def replay(self, speed: float, *, inter_token: bool = True) -> Outcome:
        """Without `inter_token`, answers are simulated only if first tokens depend on them."""
        return self.timeline(speed, inter_token=inter_token).outcome(speed)

    def timeline(self, speed: float, *, inter_token: bool = True) -> Timeline:
        """In an open loop, each request comes at its recorded time, whatever became of others."""
        if self.loop is not None:
            return self.closed_loop(self.loop.at(speed))
        run = _Run(self.scenario, self.trace.tokens_per_block, inter_token)
        for request, prompt in zip(self.trace.requests, self._prompts, strict=True):
            run.clock.run(request.arrival / speed)
            run.send(request, prompt)
        run.clock.run(math.inf)
        return run.timeline(range(len(run.sent)))

    def closed_loop(self, loop: ClosedLoop) -> Timeline:
        """Each turn waits for the answer to the one that it follows, and for its think time."""
        run = _Run(self.scenario, self.trace.tokens_per_block, inter_token=True)
        conversations = Conversations(self.trace, loop, run.clock, run.send)
        measured = conversations.run()
        return run.timeline(measured, conversations.turns_per_second)

    def meets(self, speed: float, target: float, percent: float = ON_TIME_PERCENT) -> bool:
        """Whether enough first tokens come within `target`. An open loop stops once they cannot."""
        if self.loop is not None:
            return percentile(self.replay(speed).first_token, percent) <= target
        run = _Run(self.scenario, self.trace.tokens_per_block, inter_token=False)
        count = len(self._prompts)
        allowed = count - math.ceil(count * percent / 100)
        late = judged = 0
        for request, prompt in zip(self.trace.requests, self._prompts, strict=True):
            run.clock.run(request.arrival / speed)
            run.send(request, prompt)
            while run.sent[judged].at + 2 * target < run.clock.time():
                late += run.sent[judged].first_token > target
                judged += 1
            if late > allowed:
                return False
        run.clock.run(run.clock.time() + 2 * target)
        return sum(each.first_token > target for each in run.sent) <= allowed


@dataclass(slots=True)
class _Sent:
    """What has become of one request so far."""

    request: TraceRequest
    at: float
    first_token: float = math.inf
    inter_token: float | None = None
    cached_tokens: int = 0
    skipped: bool = False


class _Run:
    """The state of one replay. A request is known by its number in the order of sending."""

    def __init__(
        self, scenario: Scenario[Speeds], tokens_per_block: int, inter_token: bool
    ) -> None:
        cluster = SimCluster(scenario, tokens_per_block)
        self.clock, self.routers, self.workers = cluster.clock, cluster.routers, cluster.workers
        self.aggregated = scenario.config.aggregated
        self.sent: list[_Sent] = []
        self._balancer = random.Random(_BALANCER_SEED)
        self._decodes = inter_token or self.routers[0].reserves

    def send(
        self, request: TraceRequest, prompt: Prompt, done: Callable[[], None] | None = None
    ) -> None:
        [router] = self._balancer.choices(self.routers)
        legs = _TimedLegs(len(self.sent), request, prompt, router, self.workers)
        legs.run, legs.decodes, legs.done = self, self._decodes, done
        legs.sent = _Sent(request, self.clock.time())
        self.sent.append(legs.sent)
        legs.start(aggregated=self.aggregated)

    def timeline(self, numbers: Sequence[int], turns_per_second: float | None = None) -> Timeline:
        sent = [self.sent[number] for number in numbers]
        return Timeline(
            sum(each.cached_tokens for each in sent)
            / sum(each.request.prompt_tokens for each in sent),
            sum(each.skipped for each in sent) / len(sent),
            [each.first_token for each in sent],
            {n: each.inter_token for n, each in enumerate(sent) if each.inter_token is not None},
            max(worker.batch.peak_size for worker in self.workers.values()),
            [each.request for each in sent],
            turns_per_second,
        )


class _TimedLegs(Legs):
    """Enters a request's latencies in its replay."""

    run: _Run
    sent: _Sent
    done: Callable[[], None] | None
    _prefilled_at: float | None = None

    def on_sent(self, lease: Lease) -> None:
        if self._prefilled_at is None and not self.run.aggregated:
            self.sent.skipped = lease.worker in self._router.generation.workers

    def on_prefilled(self, cached: int) -> None:
        self._prefilled_at = self.run.clock.time()
        self.sent.first_token = self._prefilled_at - self.sent.at
        self.sent.cached_tokens = cached

    def on_done(self) -> None:
        assert self._prefilled_at is not None
        if steps := self.request.output_tokens - 1:
            self.sent.inter_token = (self.run.clock.time() - self._prefilled_at) / steps
        if self.done is not None:
            self.done()
