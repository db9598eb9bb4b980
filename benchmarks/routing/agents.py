"""Agent conversations, simulated: the recommended config beside the published rules.

Each baseline has the split and settings that `tuned` found on the first half of the conversations.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from benchmarks.routing.rules import (
    AUTO,
    AUTO_SGLANG,
    COLUMNS,
    CONDITIONAL,
    TARGETS,
    Rule,
    cells,
    half_of,
)
from benchmarks.routing.tuning import tune, worst_ratio
from benchmarks.verdict import Verdict
from disagg_server.planner.parallel import run_all, usable_cores
from disagg_server.planner.simulator.capacity import find_capacity
from disagg_server.planner.simulator.cluster import BASELINES
from disagg_server.planner.simulator.replay import Outcome, Simulator, percentile
from disagg_server.planner.trace.model import Trace, in_order

_OURS, _LEAST_WORK = "kv_cache_aware", "least_token_work"
_OPEN_LOOP_REQUESTS, _OPEN_LOOP_SECONDS = 2500, 600
_OPEN_LOOP_SPEEDS = {"prefill_tokens_per_second": 42_000, "prefill_doubles_at": 27_000}


class Caches(NamedTuple):
    tokens: int
    least_gain: float
    # Each with its capacity on the first half, from which a search starts. `AUTO` is the first.
    rules: tuple[tuple[Rule, int], ...]


_LOCAL = {"max_local_prefill_length": 16_384}
_THUNDER = {"overcommit": 1.3, "max_wait_seconds": 1800, "idle_seconds": 61}
_CACHES = (
    Caches(
        900_000,
        1.25,
        (
            (Rule(AUTO, 1), 140),
            (Rule(AUTO_SGLANG, 9), 90),
            (Rule(_OURS, 9), 60),
            (Rule("thunder_agent", 9, _THUNDER), 95),
            (Rule("llm_d", 10, {"affinity_threshold": 0.3, "max_penalty_seconds": 6}), 93),
            (Rule("smetric", 9, {"target_scale": 2, "hit_share": 0.8}), 90),
            (Rule(_LEAST_WORK, 10), 88),
            (Rule("lmetric", 11), 67),
            (Rule(AUTO, 0), 140),
            (Rule("smetric", 0, {"target_scale": 6}), 144),
            (Rule("thunder_agent", 0, _THUNDER), 142),
        ),
    ),
    Caches(
        3_000_000,
        1.1,
        (
            (Rule(AUTO, 3), 205),
            (Rule(_OURS, 6), 181),
            (Rule("thunder_agent", 7, _THUNDER), 150),
            (Rule("llm_d", 7), 166),
            (Rule("smetric", 7, {"target_scale": 2, "hit_share": 0.25}), 165),
            (Rule(_LEAST_WORK, 8), 140),
            (Rule("lmetric", 10), 100),
            (Rule("smetric", 0, {"target_scale": 2}), 160),
            (Rule("thunder_agent", 0, _THUNDER), 150),
        ),
    ),
)


def agents(whole: Trace, *, first_half: bool) -> Iterator[str | Verdict]:
    yield from _open_loop(whole)
    half = half_of(whole, first=first_half)
    for caches in _CACHES:
        yield f"\nIn a closed loop, with caches of {caches.tokens:,} tokens:\n"
        yield f"| Rule | Split | Conversations | Turns/s | {COLUMNS}"
        tasks = [partial(_capacity, half, caches.tokens, *each) for each in caches.rules]
        results = run_all(tasks, usable_cores(), lambda: None)
        found = []
        for (rule, _), (most, outcome) in zip(caches.rules, results, strict=True):
            found.append((rule, most))
            rate = outcome.turns_per_second
            yield f"| {rule.name} | {rule.split} | {most} | {rate:.2f} | {cells(outcome)}"
        yield from _gains(found, caches.least_gain)


def tuned(whole: Trace, *, first_half: bool) -> Iterator[str]:
    """Whatever `first_half` says, the second half is never used for tuning."""
    half = half_of(whole, first=True)
    for caches in _CACHES:
        yield f"\nWith caches of {caches.tokens:,} tokens:\n"
        yield "| Rule | Split | Settings | Conversations |"
        tasks = [partial(_tune, half, caches.tokens, *each) for each in caches.rules]
        for rule, load in run_all(tasks, usable_cores(), lambda: None):
            yield f"| {rule.name} | {rule.split} | {dict(rule.settings)} | {load} |"


def _gains(found: list[tuple[Rule, int]], wanted: float) -> Iterator[Verdict]:
    ours = found[0][1]
    for kind, split in (("disaggregated", True), ("aggregated", False)):
        best = max(
            most
            for rule, most in found
            if rule.name in BASELINES and bool(rule.context_workers) == split
        )
        gain = ours / best
        yield Verdict(
            f"Over the best {kind} baseline", f"{gain:.2f}x", f"{wanted}x", gain >= wanted
        )


def _open_loop(whole: Trace) -> Iterator[str | Verdict]:
    trace, p90 = _started_together(whole), {}
    yield "In an open loop, on 6 + 8 workers:\n"
    yield f"| Caches | Rule | {COLUMNS}"
    for tokens in (900_000, 3_000_000):
        for rule in (
            Rule(_OURS, 6),
            Rule(_LEAST_WORK, 6),
            Rule(CONDITIONAL, 6, _LOCAL),
            Rule(AUTO, 6),
        ):
            scenario = rule.scenario(cache_tokens=tokens, **_OPEN_LOOP_SPEEDS)
            outcome = Simulator(scenario, trace).replay(1)
            times = (outcome.first_token, outcome.inter_token)
            p90[tokens, rule.name] = [percentile(each, 90) for each in times]
            yield f"| {tokens:,} | {rule.name} | {cells(outcome)}"
    for tokens, ours, other, most in (
        (900_000, AUTO, _OURS, 0.4),
        (3_000_000, AUTO, _LEAST_WORK, 1),
        (3_000_000, _OURS, _LEAST_WORK, 1),
    ):
        ratio = p90[tokens, ours][0] / p90[tokens, other][0]
        what = f"{tokens:,} tokens, p90 TTFT of {ours} over {other}'s"
        yield Verdict(what, f"{ratio:.2f}x", f"at most {most}x", ratio <= most)
    gap = p90[900_000, AUTO][1]
    yield Verdict("p90 ITL", f"{1000 * gap:.1f} ms", "25 ms", gap <= 0.025)


def _started_together(whole: Trace) -> Trace:
    conversations, requests = whole.conversations(), list(whole.requests)
    for place, turns in enumerate(conversations):
        shift = _OPEN_LOOP_SECONDS * place / len(conversations) - requests[turns[0]].arrival
        for turn in turns:
            requests[turn] = requests[turn]._replace(arrival=requests[turn].arrival + shift)
    return replace(whole, requests=in_order(requests)).part(0, _OPEN_LOOP_REQUESTS)


def _capacity(
    trace: Trace, cache_tokens: int, rule: Rule, guess: int, progress: object
) -> tuple[int, Outcome]:
    simulator = rule.simulator(trace, cache_tokens, guess)
    most = int(find_capacity(simulator, TARGETS))
    return most, simulator.replay(max(most, 1))


def _tune(
    trace: Trace, cache_tokens: int, rule: Rule, guess: int, progress: object
) -> tuple[Rule, int]:
    return tune(partial(worst_ratio, trace, cache_tokens), rule, guess)
