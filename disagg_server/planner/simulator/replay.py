"""One replay of a trace: the life of each request, as the proxy would lead it."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from disagg_server.common.core.errors import ApiError, StartupError
from disagg_server.planner.simulator.baselines import SimRoutingRequest
from disagg_server.planner.simulator.cluster import Scenario, SimCluster
from disagg_server.planner.simulator.speeds import Speeds
from disagg_server.planner.trace.model import Trace
from disagg_server.proxy.routing.lease import Lease
from disagg_server.proxy.routing.prompt import Prompt, block_hashes

ON_TIME_PERCENT = 90
_BYTES_PER_TOKEN = 4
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
        try:
            self._route(number)
        except ApiError as error:
            raise _refused(number, error) from None

    def _route(self, number: int) -> None:
        router, reserved = self._router_of[number], None
        if router.filtered:
            router.check_filters(self._routing_request(number))
        if self._aggregated:
            lease = router.generation.lease(self._routing_request(number))
            self._prefill(number, lease, lease)
            return
        if router.reserves:
            reserved, skip_prefill = router.reserve(self._routing_request(number))
            if skip_prefill:
                self._prefill(number, reserved, reserved)
                return
        request = self._routing_request(number)
        if router.queue is None:
            self._prefill(number, reserved, router.context.lease(request))
        else:
            router.queue.submit(request, partial(self._prefill, number, reserved))

    def _routing_request(self, number: int) -> SimRoutingRequest:
        request = self._requests[number]
        size = _BYTES_PER_TOKEN * request.prompt_tokens
        model, headers = request.model, request.headers
        prompt = self._prompts[number]
        return SimRoutingRequest(size, prompt, model=model, headers=headers, traced=request)

    def _prefill(self, number: int, reserved: Lease | None, lease: Lease | ApiError) -> None:
        if isinstance(lease, ApiError):
            raise _refused(number, lease)
        done = partial(self._prefilled, number, reserved, lease)
        self.workers[lease.worker].prefill(self._requests[number], done)

    def _prefilled(self, number: int, reserved: Lease | None, lease: Lease, cached: int) -> None:
        self.first_token[number] = self.clock.time() - self.arrivals[number]
        self.cached_tokens += cached
        counts = (self._requests[number].prompt_tokens, cached)
        if lease is reserved:
            self._decode(number, lease, counts)
            return
        lease.finish(*counts)
        if self._decodes:
            generation = self._router_of[number].generation
            try:
                lease = reserved or generation.lease(self._routing_request(number))
            except ApiError as error:
                raise _refused(number, error) from None
            self._decode(number, lease, ())

    def _decode(self, number: int, lease: Lease, counts: tuple[int, ...]) -> None:
        """`counts` are those that the reply will report, if this worker computed the prompt."""
        request, worker = self._requests[number], self.workers[lease.worker]
        steps, started = request.output_tokens - 1, self.clock.time()

        def done() -> None:
            if steps:
                self.inter_token[number] = (self.clock.time() - started) / steps
            lease.finish(*counts)

        worker.batch.add(request, done)


def _refused(number: int, error: ApiError) -> StartupError:
    """Latencies that left out the refused requests would flatter the policy, so we stop."""
    return StartupError(
        f"request {number} of the trace would get a 503: {error.message} A filter reads the model "
        "and each header from the trace's column of that name."
    )
