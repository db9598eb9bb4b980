"""What the workers must carry, and how quickly."""

import itertools
import math
import random
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from disagg_server.planner.simulator.closed_loop import ClosedLoop, usual_turn_seconds
from disagg_server.planner.simulator.replay import prompts_of
from disagg_server.planner.trace.model import Trace, TraceRequest
from disagg_server.proxy.routing.prompt import Prompt

_FEWEST_REQUESTS, _MOST_REQUESTS = 4000, 30_000


@dataclass(frozen=True)
class Targets:
    """The latencies that a plan must meet, in seconds."""

    first_token: float
    inter_token: float
    percentile: float = 90
    handoff: float = 0.0  # what the KV transfer and the proxy add to a first token


@dataclass(frozen=True)
class Load:
    """The requests that a plan must serve: a trace, or Poisson arrivals at a steady rate."""

    trace: Trace
    rate: float  # requests a second. 0 if they all come at once
    counted: range  # the requests whose times count
    steady: bool  # it goes on for ever, so the workers must keep up with its mean
    settles: bool = True  # the replay is long enough for the batches to fill
    recorded: int = 0  # the requests of the trace that this is a stretch of
    loop: ClosedLoop | None = None  # with it, `rate` is an estimate and `counted` is not used
    speed: float = 1.0  # by which the trace's arrivals have been divided

    @classmethod
    def of_rate(cls, rate: float, prompt_tokens: int, output_tokens: int, targets: Targets) -> Self:
        """Poisson arrivals. Those that meet a cluster that is filling or draining do not count."""
        running = math.ceil(rate * output_tokens * targets.inter_token)
        count = min(max(5 * running, _FEWEST_REQUESTS), _MOST_REQUESTS)
        draw = random.Random(0).expovariate
        times = list(itertools.accumulate((draw(1) for _ in range(count - 1)), initial=0.0))
        scale = (count - 1) / rate / times[-1]
        requests = tuple(TraceRequest(at * scale, prompt_tokens, output_tokens) for at in times)
        edge = min(running, count // 5)
        counted = range(2 * edge, count - edge)
        return cls(Trace(requests), rate, counted, steady=True, settles=running <= count / 3)

    @classmethod
    def of_trace(
        cls, trace: Trace, speed: float, max_requests: int, loop: ClosedLoop | None = None
    ) -> Self:
        """Of a longer trace, its busiest stretch, unless `loop` has a number of conversations."""
        if loop and loop.concurrency:
            rate = speed * loop.concurrency / usual_turn_seconds(trace)
            return cls(trace, rate, range(0), steady=False, loop=loop.at(speed * loop.concurrency))
        recorded = len(trace.requests)
        if recorded > max_requests:
            start = _busiest(trace, max_requests)
            trace = trace.part(start, start + max_requests)
        requests = tuple(each._replace(arrival=each.arrival / speed) for each in trace.requests)
        trace = replace(trace, requests=requests)
        rate = (len(requests) - 1) / trace.duration if trace.duration else 0.0
        counted = range(len(requests))
        return cls(trace, rate, counted, steady=False, recorded=recorded, loop=loop, speed=speed)

    @property
    def conversations(self) -> int | None:
        """How many are always under way, if the load is given so."""
        return self.loop.concurrency if self.loop else None

    @cached_property
    def prompts(self) -> list[Prompt]:
        return prompts_of(self.trace)

    @cached_property
    def has_prefixes(self) -> bool:
        return any(request.blocks for request in self.trace.requests)

    @property
    def mean_context(self) -> float:
        """Of the sequences in a batch, where a long answer stays longer."""
        requests = self.trace.requests
        total = sum(r.output_tokens * (r.prompt_tokens + r.output_tokens / 2) for r in requests)
        return total / sum(request.output_tokens for request in requests)


def _busiest(trace: Trace, count: int) -> int:
    """The run of requests that brings work the fastest, weighing both phases equally."""
    requests = trace.requests
    prompts = sum(each.prompt_tokens for each in requests)
    outputs = sum(each.output_tokens for each in requests)
    shares = (each.prompt_tokens / prompts + each.output_tokens / outputs for each in requests)
    before = list(itertools.accumulate(shares, initial=0.0))

    def seconds_for_work(start: int) -> float:
        seconds = requests[start + count - 1].arrival - requests[start].arrival
        return seconds / (before[start + count] - before[start])

    return min(range(len(requests) - count + 1), key=seconds_for_work)
