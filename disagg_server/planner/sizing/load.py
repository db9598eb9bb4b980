"""What the workers must carry, and how quickly."""

import itertools
import math
import random
from dataclasses import dataclass, replace
from typing import Self

from disagg_server.planner.trace.model import Trace, TraceRequest

_FEWEST_REQUESTS, _MOST_REQUESTS = 5000, 30_000


@dataclass(frozen=True)
class Targets:
    """In seconds."""

    first_token: float
    inter_token: float
    percentile: float = 90
    handoff: float = 0.0  # what the KV transfer and the proxy add to a first token


@dataclass(frozen=True)
class Load:
    trace: Trace
    judged: range  # the requests whose times count
    steady: bool  # it goes on for ever, so the workers must keep up with its mean
    settles: bool = True  # the replay is long enough for the batches to fill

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
        return cls(Trace(requests), range(2 * edge, count - edge), True, running <= count / 3)

    @classmethod
    def of_trace(cls, trace: Trace, speed: float = 1.0) -> Self:
        requests = tuple(each._replace(arrival=each.arrival / speed) for each in trace.requests)
        return cls(replace(trace, requests=requests), range(len(requests)), steady=False)

    @property
    def rate(self) -> float:
        """Requests a second. 0 if they all come at once."""
        seconds = self.trace.duration - self.trace.requests[0].arrival
        return (len(self.trace.requests) - 1) / seconds if seconds else 0.0

    @property
    def has_prefixes(self) -> bool:
        return any(request.blocks for request in self.trace.requests)

    @property
    def mean_context(self) -> float:
        """Of the sequences in a batch, where a long answer stays longer."""
        requests = self.trace.requests
        total = sum(r.output_tokens * (r.prompt_tokens + r.output_tokens / 2) for r in requests)
        return total / sum(request.output_tokens for request in requests)
