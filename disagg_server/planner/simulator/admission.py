"""A replay through the proxy's scheduler, with tenants and with clients that give up."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from disagg_server.common.config.models import Config
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.tenant import NO_TENANT, Tenant
from disagg_server.planner.simulator.closed_loop import ClosedLoop, Conversations, prompt_of
from disagg_server.planner.simulator.cluster import Scenario, SimCluster
from disagg_server.planner.simulator.legs import Legs
from disagg_server.planner.simulator.speeds import Speeds
from disagg_server.planner.trace.model import Trace, TraceRequest
from disagg_server.proxy.routing.lease import Lease
from disagg_server.proxy.routing.prompt import Prompt
from disagg_server.proxy.scheduling.scheduler import Scheduler
from disagg_server.proxy.scheduling.shares import Shares
from disagg_server.proxy.scheduling.ticket import Ticket, Usage


class Clients(NamedTuple):
    """How the trace's clients behave. They wait for as long as `Retry-After` says."""

    timeout: float = math.inf  # for the first token of a stream, or for a whole answer
    retries: int = 2
    stream: bool = True


@dataclass(slots=True)
class Result:
    """What became of one request of the trace. The times are infinite if it was never answered."""

    request: TraceRequest
    arrived_at: float
    first_token_at: float = math.inf  # of the try that was answered
    ended_at: float = math.inf
    cached_tokens: int = 0
    refusals: int = 0
    timeouts: int = 0


class _Call(NamedTuple):
    """A request of the trace, through all of its tries."""

    number: int
    prompt: Prompt
    result: Result
    done: Callable[[], None]  # it is answered, or its client has given up


def backoff(tries: int, draw: random.Random) -> float:
    """The seconds that OpenAI's SDK waits after a timeout."""
    return float(0.5 * 2 ** min(tries - 1, 4) * draw.uniform(0.75, 1))


def is_scheduled(config: Config, trace: Trace, clients: Clients) -> bool:
    """Whether the scheduler could do more than start each request at once."""
    targets = config.proxy.ttft_target or config.proxy.itl_target
    tenants = any(request.tenant for request in trace.requests)
    return bool(targets or tenants or clients != Clients())


def tenants_of(config: Config, trace: Trace) -> dict[str, Tenant]:
    """By the trace's names. One that the config does not list has the default settings."""
    tenants = {"": NO_TENANT}
    for name in {request.tenant for request in trace.requests} - {""}:
        known = config.proxy.tenants.get(name)
        tenants[name] = Tenant(name, known.priority, known.weight) if known else Tenant(name)
    return tenants


class AdmissionReplay:
    """One replay. A stream's first token counts once a generation worker has a place for it."""

    def __init__(
        self,
        scenario: Scenario[Speeds],
        trace: Trace,
        clients: Clients,
        shares: Callable[[], Shares] = Shares,
    ) -> None:
        self.cluster = SimCluster(scenario, trace.tokens_per_block)
        self.clients = clients
        self.aggregated = scenario.config.aggregated
        self._trace = trace
        self._tenants = tenants_of(scenario.config, trace)
        self.proxies = [
            (each, Scheduler(scenario.config, each, shares())) for each in self.cluster.routers
        ]
        self._random = random.Random(1)
        self.on_send: Callable[[], None] = lambda: None  # before each try

    def run(self, speed: float = 1.0, until: float = math.inf) -> Sequence[Result]:
        results = [Result(each, each.arrival / speed) for each in self._trace.requests]
        for number, result in enumerate(results):
            self.cluster.clock.run(result.arrived_at)
            prompt = prompt_of(result.request, self._trace.tokens_per_block)
            self._send(_Call(number, prompt, result, lambda: None))
        self.cluster.clock.run(until)
        return results

    def closed_loop(self, loop: ClosedLoop) -> Sequence[Result]:
        """The turns that were measured. A client that gives up on one goes on to its next."""
        results: list[Result] = []

        def send(request: TraceRequest, prompt: Prompt, done: Callable[[], None]) -> None:
            results.append(Result(request, request.arrival))
            self._send(_Call(len(results) - 1, prompt, results[-1], done))

        measured = Conversations(self._trace, loop, self.cluster.clock, send).run()
        return [results[number] for number in measured]

    def retry(self, call: _Call, error: ApiError | None) -> None:
        """After a 429, or with no `error` after a timeout."""
        result = call.result
        result.refusals += error is not None
        result.timeouts += error is None
        if (tries := result.refusals + result.timeouts) > self.clients.retries:
            call.done()
            return
        if error is None:
            pause = backoff(tries, self._random)
        else:
            pause = float(dict(error.headers)[b"retry-after"])
        clock = self.cluster.clock
        clock.call_at(clock.time() + pause, partial(self._send, call))

    def _send(self, call: _Call) -> None:
        self.on_send()
        router, scheduler = self._random.choice(self.proxies)
        request = call.result.request
        one = _Try(call.number, request, call.prompt, router, self.cluster.workers)
        one.enter(self, scheduler, self._tenants[request.tenant], call)


class _Try(Legs):
    """One HTTP request: the first for an entry of the trace, or a retry."""

    _ticket: Ticket
    _cached = 0
    _ended = False

    def enter(
        self, replay: AdmissionReplay, scheduler: Scheduler, tenant: Tenant, call: _Call
    ) -> None:
        self._replay, self._scheduler, self._call = replay, scheduler, call
        self._clock, self.priority = replay.cluster.clock, tenant.priority
        self.on_joined = self._joined
        refuse = self._soon(self._fail)
        try:
            ticket = scheduler.let_through(tenant, refuse)
            self._ticket = ticket or scheduler.enter(tenant, self.routing_request(), refuse)
        except ApiError as error:
            replay.retry(call, error)
            return
        if replay.clients.timeout < math.inf:
            self._clock.call_at(self._clock.time() + replay.clients.timeout, self._time_out)
        if self._ticket.started_at is None:
            self._ticket.wake = self._soon(self._start)
        else:
            self._start()

    def on_sent(self, lease: Lease) -> None:
        self._scheduler.sent(self._ticket, lease, shows_start=self._replay.clients.stream)

    def on_prefilled(self, cached: int) -> None:
        self._cached = cached

    def on_done(self) -> None:
        result, now = self._call.result, self._clock.time()
        self._joined()  # an answer of one token is done before that is reported
        result.first_token_at, result.ended_at = self._ticket.output_at or now, now
        result.cached_tokens = self._cached
        self._close(self.request.output_tokens, served=True, late=False)
        self._call.done()

    def _soon(self, callback: Callable[..., None]) -> Callable[..., object]:
        """As a task is woken: not inside the scheduler's own call."""
        return lambda *args: self._clock.call_at(self._clock.time(), partial(callback, *args))

    def _start(self) -> None:
        if not self._ended:
            self.start(aggregated=self._replay.aggregated)

    def _joined(self) -> None:
        if self._replay.clients.stream and not self._ended:
            self._scheduler.first_output(self._ticket)
            self._call.result.first_token_at = self._ticket.output_at or self._clock.time()

    def _time_out(self) -> None:
        if self._ticket.output_at is None:
            self._fail(None)

    def _fail(self, error: ApiError | None) -> None:
        if not self._ended:
            self.abort()
            self._close(0, served=False, late=error is None)
            self._replay.retry(self._call, error)

    def _close(self, outputs: int, *, served: bool, late: bool) -> None:
        self._ended = True
        usage = Usage(self.request.prompt_tokens, self._cached, outputs)
        self._scheduler.close(self._ticket, usage, served, late)
