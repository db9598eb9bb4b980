"""Six equal workers and two kinds of load, the same on simulated time and on real processes."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.overload.cases import Fleet, trace_of
from disagg_server.common.config.models import Config
from disagg_server.planner.simulator.admission import AdmissionReplay, Clients, Result
from disagg_server.planner.simulator.cluster import Scenario
from disagg_server.planner.simulator.rebalancing import Moved, SimRebalancer
from disagg_server.planner.trace.model import Trace

WORKERS, RATE = 6, 5.0
TTFT_TARGET, ITL_TARGET = 2.0, 0.075
CLIENTS = Clients(timeout=10, retries=0)
# A worker prefills 1,500 tokens a second. It decodes 8 answers at once, with a step of 50 ms.
_WORKER = {
    "max_batch_size": 8,
    "sim": {
        "prefill_tokens_per_second": 1500,
        "decode_tokens_per_second": (1 + 7 / 64) / 0.05,
        "decode_doubles_at": 64,
    },
}


class Load(NamedTuple):
    """The mean request of a phase, and the context workers of the split that suits it."""

    name: str
    prompt_tokens: int
    output_tokens: int
    context_workers: int


# At `RATE`, these keep 3.7 and 0.5, 0.5 and 3.7, and 2.1 and 2.1 workers of each role busy.
PREFILL_HEAVY = Load("prefill-heavy", 1110, 17, 5)
DECODE_HEAVY = Load("decode-heavy", 150, 119, 1)
EVEN = Load("even", 630, 68, 3)


def config_of(context_workers: int, **proxy: object) -> Config:
    sections = {
        "context_servers": {"num_instances": context_workers, **_WORKER},
        "generation_servers": {"num_instances": WORKERS - context_workers, **_WORKER},
        "router": {"type": "kv_cache_aware" if "local_prefill" in proxy else "load_balancing"},
    }
    return Fleet("", sections, 0, 0).config(**proxy)


def phases(loads: Sequence[Load], seconds: float, seed: int = 0, rate: float = RATE) -> Trace:
    """Each of `loads` in turn, for `seconds`."""
    draw = random.Random(seed)
    return trace_of(
        *(
            Fleet("", {}, load.prompt_tokens, load.output_tokens).requests(
                draw, rate, at * seconds, (at + 1) * seconds
            )
            for at, load in enumerate(loads)
        )
    )


def simulated(
    config: Config, trace: Trace, clients: Clients = CLIENTS
) -> tuple[Sequence[Result], Sequence[Moved]]:
    scenario = Scenario.of(config)
    replay = AdmissionReplay(scenario, trace, clients)
    moves = SimRebalancer(scenario, trace, replay).moves if config.proxy.rebalance else ()
    return replay.run(), moves


def goodput(results: Sequence[Result]) -> float:
    """The share of the requests whose answers met both targets."""
    return sum(
        each.first_token_at - each.arrived_at <= TTFT_TARGET
        and each.ended_at - each.first_token_at <= ITL_TARGET * (each.request.output_tokens - 1)
        for each in results
    ) / len(results)
