"""The simulator against a real GPU: it replays the loads that `scripts/bench gpu` measured.

The simulator is given only the worker's profile and each load's requests, never its latencies.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks.routing.worker import SAMPLES, gpu_worker
from benchmarks.verdict import Verdict
from disagg_server.common.config.load import parse_config
from disagg_server.planner.simulator.cluster import Scenario
from disagg_server.planner.simulator.curves import Curves
from disagg_server.planner.simulator.replay import Simulator, percentile
from disagg_server.planner.sizing.replayer import INSTANT
from disagg_server.planner.trace.model import Trace, TraceRequest

LATENCY = SAMPLES / "h200-llama-8b.latency.json"
TOLERANCE = 0.15


class Comparison(NamedTuple):
    """One p90 latency at one load, in seconds."""

    role: str
    rate: float  # requests a second
    metric: str
    measured: float
    simulated: float

    @property
    def error(self) -> float:
        return self.simulated / self.measured - 1


def compare() -> Iterator[Comparison]:
    """TTFT for a context worker alone, and ITL for a generation worker alone."""
    worker = gpu_worker()
    for load in json.loads(LATENCY.read_text())["loads"]:
        metric = "ttft" if load["role"] == "context" else "itl"
        measured = load["measured"][f"{metric}_p90"]
        yield Comparison(load["role"], load["rate"], metric, measured, _simulate(worker, load))


def _simulate(worker: Curves, load: dict[str, Any]) -> float:
    prefills = load["role"] == "context"
    context, generation = (worker, INSTANT) if prefills else (INSTANT, worker)
    scenario = Scenario(parse_config({}).config, context, generation, "round_robin")
    trace = Trace(tuple(TraceRequest(*request) for request in load["requests"]))
    outcome = Simulator(scenario, trace).replay(1)
    return percentile(outcome.first_token if prefills else outcome.inter_token, 90)


def accuracy() -> Iterator[Verdict]:
    for each in compare():
        yield Verdict(
            f"p90 {each.metric.upper()} of a {each.role} worker at {each.rate:g} requests/s",
            f"{1000 * each.simulated:.1f} ms simulated, {1000 * each.measured:.1f} ms measured, "
            f"{each.error:+.1%}",
            f"within {TOLERANCE:.0%}",
            abs(each.error) <= TOLERANCE,
        )
