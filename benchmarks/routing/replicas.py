"""Simulated replicas behind a random load balancer. These figures are the same on any machine."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from benchmarks.routing.worker import cache_sizes, gpu_worker
from benchmarks.verdict import Verdict
from disagg_server.common.config.load import parse_config
from disagg_server.planner.parallel import Progress, run_all, usable_cores
from disagg_server.planner.simulator.capacity import find_capacity
from disagg_server.planner.simulator.cluster import Scenario
from disagg_server.planner.simulator.replay import Outcome, Simulator, percentile
from disagg_server.planner.simulator.report import capacity_text
from disagg_server.planner.trace.model import Trace

# Within the capacity of two replicas, near it, and near that of one.
_SPEEDS = (1.5, 3.0, 4.5)
_TARGET_SECONDS = 2
_MIN_KEPT = 0.9


class _Setup(NamedTuple):
    replicas: int
    told: bool  # `proxy.replicas` is set, and so there is hashing
    kv_events: bool = False

    def __str__(self) -> str:
        how = "KV events" if self.kv_events else "hashing" if self.told else "no hashing"
        return "1" if self.replicas == 1 else f"{self.replicas}, {how}"


_ALONE, _PAIR = _Setup(1, False), _Setup(2, True)
_SETUPS = (
    _ALONE,
    _Setup(2, False),
    _PAIR,
    _Setup(2, True, True),
    _Setup(4, False),
    _Setup(4, True),
)


def replicas(trace: Trace) -> Iterator[str | Verdict]:
    for cache in cache_sizes():
        tasks = [partial(_examine, trace, cache, setup) for setup in _SETUPS]
        found = dict(zip(_SETUPS, run_all(tasks, usable_cores(), lambda: None), strict=True))
        caches = f"{cache / 1e6:.1f}M tokens"
        yield f"\n8 context workers with caches of {caches}. Reused, and the p90 first token:\n"
        yield _row("replicas", "capacity", [f"at {speed:g}x" for speed in _SPEEDS])
        for setup, (capacity, outcomes) in found.items():
            cells = [f"{o.reused:.1%}, {percentile(o.first_token, 90):.2f} s" for o in outcomes]
            yield _row(str(setup), capacity_text(capacity), cells)
        yield ""
        for pair, alone in zip(found[_PAIR][1], found[_ALONE][1], strict=True):
            yield kept_reuse(f"Two replicas, {caches}, {pair.speed:g}x", pair.reused, alone.reused)


def kept_reuse(what: str, reused: float, alone: float) -> Verdict:
    what, target = f"{what}, reuse over one process's", f"at least {_MIN_KEPT:.0%}"
    if not alone:
        return Verdict(what, "one process reused nothing", target, False)
    figure = f"{reused / alone:.1%}, or {reused:.1%} of tokens against {alone:.1%}"
    return Verdict(what, figure, target, reused >= _MIN_KEPT * alone)


def _examine(
    trace: Trace, cache: int, setup: _Setup, progress: Progress
) -> tuple[float, list[Outcome]]:
    settings = {
        "context_servers": {"num_instances": 8, "router": "kv_cache_aware"},
        "generation_servers": {"num_instances": 8, "router": "load_balancing"},
        "proxy": {"replicas": setup.replicas if setup.told else 1},
    }
    config = parse_config(settings).config
    scenario = Scenario.of(
        config, kv_events=setup.kv_events, profiles=[gpu_worker()], cache_tokens=cache
    )
    simulator = Simulator(replace(scenario, replicas=setup.replicas), trace)
    outcomes = [simulator.replay(speed, inter_token=False) for speed in _SPEEDS]
    return find_capacity(simulator, _TARGET_SECONDS, progress), outcomes


def _row(name: str, capacity: str, cells: Sequence[str]) -> str:
    return f"{name:<14}{capacity:>9}" + "".join(f"{cell:>17}" for cell in cells)
