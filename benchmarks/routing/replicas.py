"""Simulated replicas behind a random load balancer. These figures are the same on any machine."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import ceil
from typing import NamedTuple

from benchmarks.routing.rules import AUTO, COLUMNS, TARGETS, Rule, cells, half_of
from benchmarks.routing.worker import cache_sizes, gpu_worker
from benchmarks.verdict import Verdict
from disagg_server.common.config.load import override, parse_config
from disagg_server.planner.parallel import Progress, run_all, usable_cores
from disagg_server.planner.simulator.capacity import Targets, find_capacity
from disagg_server.planner.simulator.cluster import Scenario
from disagg_server.planner.simulator.replay import Outcome, Simulator
from disagg_server.planner.simulator.replicas import DEFAULT_MESSAGE_DELAY
from disagg_server.planner.simulator.speeds import Speeds
from disagg_server.planner.trace.model import Trace

MIN_CAPACITY = 0.95  # of one proxy's

_MOONCAKE_TARGETS = Targets(first_token=2)
_MOONCAKE_AUTO_TARGETS = Targets(first_token=2, inter_token=0.025)
# The cache's tokens, the rule, and the conversations from which the search starts.
_AGENT_CASES = ((900_000, Rule(AUTO, 1), 140), (3_000_000, Rule(AUTO, 3), 205))
# Every replica repeats the routing, so with `auto` only these shares of the capacity are tried.
_SHARES = (1, MIN_CAPACITY, 0.9, 0.75, 0.5, 0.25)


class _Setup(NamedTuple):
    replicas: int
    delay: float | None  # None with no store

    def __str__(self) -> str:
        store = "no store" if self.delay is None else f"messages take {1000 * self.delay:g} ms"
        return f"{self.replicas} replicas, {store}"

    def of(self, alone: Simulator) -> Simulator:
        config = alone.scenario.config
        config = override(config, proxy=override(config.proxy, replicas=self.replicas))
        scenario = replace(
            alone.scenario, config=config, replicas=self.replicas, message_delay=self.delay
        )
        return Simulator(scenario, alone.trace, loop=alone.loop)


_SHARING = (_Setup(2, DEFAULT_MESSAGE_DELAY), _Setup(4, DEFAULT_MESSAGE_DELAY))
_SLOW_STORE, _NO_STORE = _Setup(4, 0.02), (_Setup(2, None), _Setup(4, None))


def replicas(trace: Trace) -> Iterator[str | Verdict]:
    setups = (*_SHARING, _SLOW_STORE, *_NO_STORE)
    for cache in cache_sizes():
        alone = Simulator(_mooncake_scenario(cache, auto=False), trace)
        tasks = [partial(_speed, each) for each in (alone, *(s.of(alone) for s in setups))]
        most, *others = run_all(tasks, usable_cores(), lambda: None)
        yield f"\nWith caches of {cache:,} tokens, one proxy's capacity is {most:.2f}x.\n"
        for setup, speed in zip(setups, others, strict=True):
            yield _kept(setup, speed / most, f"{speed:.2f}x")
    cache = cache_sizes()[0]
    yield f"\nWith `local_prefill: auto` and caches of {cache:,} tokens:\n"
    alone = Simulator(_mooncake_scenario(cache, auto=True), trace)
    yield from _by_shares(alone, _MOONCAKE_AUTO_TARGETS)


def agent_replicas(whole: Trace, *, first_half: bool) -> Iterator[str | Verdict]:
    half = half_of(whole, first=first_half)
    for cache, rule, guess in _AGENT_CASES:
        yield f"\nWith `local_prefill: auto` on {rule.split} workers that cache {cache:,} tokens:\n"
        yield from _by_shares(rule.simulator(half, cache, guess), TARGETS)


def _mooncake_scenario(cache: int, *, auto: bool) -> Scenario[Speeds]:
    decode = "kv_cache_aware" if auto else "load_balancing"
    settings = {
        "context_servers": {"num_instances": 8, "router": "kv_cache_aware"},
        "generation_servers": {"num_instances": 8, "router": decode},
        "proxy": {"local_prefill": "auto"} if auto else {},
    }
    return Scenario.of(parse_config(settings).config, profiles=[gpu_worker()], cache_tokens=cache)


def _speed(simulator: Simulator, progress: Progress) -> float:
    return find_capacity(simulator, _MOONCAKE_TARGETS, progress)


def _by_shares(alone: Simulator, targets: Targets) -> Iterator[str | Verdict]:
    most, setups = find_capacity(alone, targets), (*_SHARING, _NO_STORE[0])
    tasks = [partial(_highest_share, setup.of(alone), targets, most) for setup in setups]
    found = run_all(tasks, usable_cores(), lambda: None)
    yield f"Of each row: | {COLUMNS}"
    yield f"One proxy's capacity is {most:.3g}: | {cells(alone.replay(most))}"
    for setup, (share, outcome) in zip(setups, found, strict=True):
        yield _kept(setup, share, f"| {cells(outcome)}")


def _highest_share(
    simulator: Simulator, targets: Targets, most: float, progress: Progress
) -> tuple[float, Outcome]:
    """0 if the targets hold at none of them."""
    for share in _SHARES:
        outcome = simulator.replay(ceil(share * most) if simulator.loop else share * most)
        if targets.met_by(outcome):
            return share, outcome
    return 0, outcome


def _kept(setup: _Setup, share: float, detail: str) -> str | Verdict:
    figure = f"{share:.0%} of it: {detail}"
    if setup not in _SHARING:
        return f"{'':<7}{setup}: {figure}"
    return Verdict(str(setup), figure, f"at least {MIN_CAPACITY:.0%}", share >= MIN_CAPACITY)
