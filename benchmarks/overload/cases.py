"""The fleets and loads, which are the same on simulated time and on real processes."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from benchmarks.outcome import Json
from disagg_server.common.config.load import parse_config
from disagg_server.common.config.models import Config
from disagg_server.planner.simulator.admission import AdmissionReplay, Clients, Result
from disagg_server.planner.simulator.cluster import Scenario
from disagg_server.planner.trace.model import Trace, TraceRequest

CAPACITY = 5.0  # requests a second, of either fleet

# Serves a trace for so many seconds.
Serve = Callable[[Config, Trace, Clients, float], Sequence[Result]]


class Fleet(NamedTuple):
    """Workers, and the mean request of which they serve `CAPACITY` a second."""

    name: str
    sections: Json
    prompt_tokens: int
    output_tokens: int

    def config(self, **proxy: object) -> Config:
        address = {"hostname": "127.0.0.1", "port": 0}
        return parse_config(address | {"engine": "sim", "proxy": proxy} | self.sections).config

    def requests(
        self, draw: random.Random, rate: float, start: float, end: float, tenant: str = ""
    ) -> Iterator[TraceRequest]:
        """Poisson arrivals, with lengths within 30% of the mean."""
        at = start
        while (at := at + draw.expovariate(rate)) < end:
            prompt, output = (
                round(mean * draw.uniform(0.7, 1.3))
                for mean in (self.prompt_tokens, self.output_tokens)
            )
            yield TraceRequest(at, prompt, output, tenant=tenant)


PREFILL_BOUND = Fleet(
    "prefill-bound",
    {
        "context_servers": {"num_instances": 4, "sim": {"prefill_tokens_per_second": 1250}},
        "generation_servers": {"num_instances": 1},
    },
    prompt_tokens=1000,
    output_tokens=20,
)


def decode_bound(batch_size: int) -> Fleet:
    """Two generation workers. A step of a full batch takes 50 ms."""
    steps = round(2 * batch_size / CAPACITY / 0.05)
    speed = {
        "decode_tokens_per_second": (1 + (batch_size - 1) / 64) / 0.05,
        "decode_doubles_at": 64,
    }
    sections = {
        "context_servers": {"num_instances": 2, "sim": {"prefill_tokens_per_second": 2000}},
        "generation_servers": {"num_instances": 2, "max_batch_size": batch_size, "sim": speed},
    }
    return Fleet("decode-bound", sections, prompt_tokens=200, output_tokens=steps + 1)


def trace_of(*parts: Iterable[TraceRequest]) -> Trace:
    return Trace(tuple(sorted((each for part in parts for each in part), key=lambda r: r.arrival)))


def simulated(config: Config, trace: Trace, clients: Clients, seconds: float) -> Sequence[Result]:
    return AdmissionReplay(Scenario.of(config), trace, clients).run(until=seconds)
