"""Agent conversations, simulated: `proxy.local_prefill: auto` beside the published rules.

Each rule's split and settings are the best of those tried on the first half of the conversations.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from benchmarks.outcome import Json
from benchmarks.routing.worker import gpu_worker
from benchmarks.verdict import Verdict
from disagg_server.common.config.load import parse_config
from disagg_server.common.config.models import Config
from disagg_server.planner.parallel import run_all, usable_cores
from disagg_server.planner.simulator.capacity import Targets, find_capacity
from disagg_server.planner.simulator.closed_loop import ClosedLoop
from disagg_server.planner.simulator.cluster import Scenario
from disagg_server.planner.simulator.replay import Outcome, Simulator, percentile
from disagg_server.planner.trace.model import Trace, in_order

AUTO, CONDITIONAL = "local_prefill: auto", "conditional, 16k"

_COLUMNS = "Reused | TTFT p90, p99 (s) | ITL p90 (ms) |"
_WORKERS = 14
_MAX_THINK_TIME, _BLOCK_TOKENS = 60, 1024
_TARGETS = Targets(first_token=5, inter_token=0.025, first_token_p99=20)
_WARM_UP, _DURATION = 900, 700
_OPEN_LOOP_REQUESTS, _OPEN_LOOP_SECONDS = 2500, 600
_OPEN_LOOP_SPEEDS = {"prefill_tokens_per_second": 42_000, "prefill_doubles_at": 27_000}


class Rule(NamedTuple):
    name: str
    context_workers: int
    settings: Mapping[str, float] = {}


class Caches(NamedTuple):
    tokens: int
    guess: int  # of the capacity, from which the search starts
    least_gain: float
    rules: tuple[Rule, ...]


_LLM_D = {"affinity_threshold": 0.5}
_SMETRIC = {"target_scale": 3}
_THUNDER = {"overcommit": 1.3, "max_wait_seconds": 10}
_CACHES = (
    Caches(
        900_000,
        100,
        1.25,
        (
            Rule(AUTO, 2),
            Rule(CONDITIONAL, 4),
            Rule("kv_cache_aware", 9),
            Rule("least_token_work", 9),
            Rule("lmetric", 9),
            Rule("smetric", 9, _SMETRIC),
            Rule("llm_d", 9, _LLM_D),
            Rule("thunder_agent", 9, _THUNDER),
        ),
    ),
    Caches(
        3_000_000,
        170,
        1.1,
        (
            Rule(AUTO, 3),
            Rule(CONDITIONAL, 2),
            Rule("kv_cache_aware", 7),
            Rule("least_token_work", 7),
            Rule("lmetric", 7),
            Rule("smetric", 6, _SMETRIC),
            Rule("llm_d", 6, _LLM_D),
            Rule("thunder_agent", 6, _THUNDER),
        ),
    ),
)


def config_of(rule: str, context: int, generation: int) -> Config:
    sections: Json = {
        "context_servers": {"num_instances": context, "router": "kv_cache_aware"},
        "generation_servers": {"num_instances": generation, "router": "load_balancing"},
    }
    if rule in (AUTO, CONDITIONAL):
        sections["generation_servers"]["router"] = "kv_cache_aware"
        local = {"conditional_disagg_config": {"max_local_prefill_length": 16_384}}
        sections |= {"proxy": {"local_prefill": "auto"}} if rule == AUTO else local
    return parse_config(sections).config


def agents(whole: Trace, *, first_half: bool) -> Iterator[str | Verdict]:
    whole = whole.with_max_think_time(_MAX_THINK_TIME).coarsened(_BLOCK_TOKENS)
    yield from _open_loop(whole)
    count = len(whole.conversations())
    half = whole.whole_conversations(*((0, count // 2) if first_half else (count // 2, count)))
    for caches in _CACHES:
        yield f"\nIn a closed loop, with caches of {caches.tokens:,} tokens:\n"
        yield f"| Rule | Split | Conversations | Turns/s | {_COLUMNS}"
        tasks = [partial(_capacity, half, caches, rule) for rule in caches.rules]
        found = list(run_all(tasks, usable_cores(), lambda: None))
        for rule, (most, outcome) in zip(caches.rules, found, strict=True):
            split = f"{rule.context_workers} + {_WORKERS - rule.context_workers}"
            rate = outcome.turns_per_second
            yield f"| {rule.name} | {split} | {most} | {rate:.2f} | {_cells(outcome)}"
        ours, *others = (most for most, _ in found)
        gain, wanted = ours / max(others), caches.least_gain
        yield Verdict("Against the best other rule", f"{gain:.2f}x", f"{wanted}x", gain >= wanted)


def _open_loop(whole: Trace) -> Iterator[str | Verdict]:
    conversations, requests = whole.conversations(), list(whole.requests)
    for place, turns in enumerate(conversations):
        shift = _OPEN_LOOP_SECONDS * place / len(conversations) - requests[turns[0]].arrival
        for turn in turns:
            requests[turn] = requests[turn]._replace(arrival=requests[turn].arrival + shift)
    trace = replace(whole, requests=in_order(requests)).part(0, _OPEN_LOOP_REQUESTS)
    yield "In an open loop, on 6 + 8 workers with caches of 900,000 tokens:\n"
    yield f"| Rule | {_COLUMNS}"
    found = {}
    for rule in ("kv_cache_aware", CONDITIONAL, AUTO):
        scenario = Scenario.of(config_of(rule, 6, 8), cache_tokens=900_000, **_OPEN_LOOP_SPEEDS)
        found[rule] = Simulator(scenario, trace).replay(1)
        yield f"| {rule} | {_cells(found[rule])}"
    ours, first = (percentile(found[rule].first_token, 90) for rule in (AUTO, "kv_cache_aware"))
    yield Verdict(
        "p90 TTFT against the first row", f"{ours / first:.2f}x", "0.4x", ours <= 0.4 * first
    )
    gap = percentile(found[AUTO].inter_token, 90)
    yield Verdict("p90 ITL", f"{1000 * gap:.1f} ms", "25 ms", gap <= 0.025)


def simulator_of(trace: Trace, cache_tokens: int, rule: Rule, conversations: int) -> Simulator:
    config = config_of(rule.name, rule.context_workers, _WORKERS - rule.context_workers)
    scenario = Scenario.of(config, profiles=[gpu_worker()], cache_tokens=cache_tokens)
    if rule.name not in (AUTO, CONDITIONAL):
        scenario = replace(scenario.with_policy(rule.name), baseline_args=rule.settings)
    return Simulator(scenario, trace, loop=ClosedLoop(conversations, 1, _WARM_UP, _DURATION))


def _capacity(trace: Trace, caches: Caches, rule: Rule, progress: object) -> tuple[int, Outcome]:
    simulator = simulator_of(trace, caches.tokens, rule, caches.guess)
    most = int(find_capacity(simulator, _TARGETS))
    return most, simulator.replay(max(most, 1))


def _cells(outcome: Outcome) -> str:
    p90, p99 = (percentile(outcome.first_token, at) for at in (90, 99))
    gap = 1000 * percentile(outcome.inter_token, 90)
    return f"{outcome.reused:.1%} | {p90:.2f}, {p99:.1f} | {gap:.1f} |"
