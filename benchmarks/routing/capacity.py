"""Simulated capacity on public traces. These figures are the same on any machine."""

from collections.abc import Iterator, Sequence

from benchmarks.routing.worker import cache_sizes, gpu_worker
from benchmarks.verdict import Verdict
from disagg_server.common.config.load import parse_config
from disagg_server.planner.parallel import usable_cores
from disagg_server.planner.simulator import report
from disagg_server.planner.simulator.capacity import Targets, find_capacity
from disagg_server.planner.simulator.cluster import BASELINES, Scenario
from disagg_server.planner.simulator.replay import Simulator, percentile
from disagg_server.planner.simulator.study import PolicyResult, Study
from disagg_server.planner.trace.model import Trace

_OURS = "kv_cache_aware"
_OVER_ROUND_ROBIN, _OVER_BASELINES = 3, 1.15
_POOL = {"num_instances": 8}
_TTFT_TARGET = 2
_AUTO_TARGETS = Targets(_TTFT_TARGET, inter_token=0.025)


def mooncake(trace: Trace) -> Iterator[str | Verdict]:
    others = ["round_robin", "load_balancing", "conversation", *BASELINES]
    for cache in cache_sizes():
        table, found = _compare(trace, [_OURS, *others], cache_tokens=cache)
        yield table
        table, announced = _compare(trace, [_OURS], cache_tokens=cache, kv_events=True)
        yield table
        best = max((found[name] for name in BASELINES), key=lambda each: each.capacity or 0)
        for ours, how in ((found[_OURS], "no events"), (announced[_OURS], "KV events")):
            what = f"{cache / 1e6:.1f}M tokens, {how}"
            yield _ratio(what, ours, found["round_robin"], _OVER_ROUND_ROBIN)
            yield _ratio(what, ours, best, _OVER_BASELINES)
        yield from _recommended(trace, found[_OURS], cache)


def azure(trace: Trace) -> Iterator[str | Verdict]:
    table, found = _compare(trace, [_OURS, "load_balancing", "round_robin", "least_token_work"])
    yield table
    yield _ratio("No reuse", found[_OURS], found["load_balancing"], 1)
    yield from _recommended(trace, found[_OURS])


def _recommended(
    trace: Trace, plain: PolicyResult, cache_tokens: int | None = None
) -> Iterator[Verdict]:
    """It can gain by stalling the generation workers, so it must keep to an ITL target too."""
    for dialect in ("vllm", "sglang"):
        proxy = {"local_prefill": "auto", "dialect": dialect}
        pools = dict.fromkeys(("context_servers", "generation_servers"), _POOL)
        config = parse_config(pools | {"proxy": proxy}).config
        scenario = Scenario.of(config, profiles=[gpu_worker()], cache_tokens=cache_tokens)
        simulator, least = Simulator(scenario, trace), plain.capacity or 0
        capacity = find_capacity(simulator, _AUTO_TARGETS if dialect == "vllm" else _TTFT_TARGET)
        outcome = simulator.replay(capacity or 1)
        figure = (
            f"{capacity:.2f}, with {outcome.reused:.1%} reused and "
            f"a p99 of {percentile(outcome.first_token, 99):.2f} s"
        )
        what = f"Capacity with local_prefill: auto, on {dialect}"
        yield Verdict(what, figure, f"at least {least:.2f}", capacity >= least)


def _compare(
    trace: Trace, policies: Sequence[str], cache_tokens: int | None = None, kv_events: bool = False
) -> tuple[str, dict[str, PolicyResult]]:
    sections = {
        "context_servers": _POOL | {"router": _OURS},
        "generation_servers": _POOL | {"router": "load_balancing"},
    }
    config = parse_config(sections).config
    scenario = Scenario.of(
        config, kv_events=kv_events, profiles=[gpu_worker()], cache_tokens=cache_tokens
    )
    study = Study(scenario, trace, policies, speed=None, curves=False)
    findings = study.run(usable_cores())
    return f"\n{report.as_text(study, findings)}\n", {each.policy: each for each in findings}


def _ratio(what: str, ours: PolicyResult, other: PolicyResult, least: float) -> Verdict:
    what, target = f"{what}, capacity over {other.policy}'s", f"at least {least:g}x"
    if ours.at_capacity is None or other.at_capacity is None:
        capacities = (report.capacity_text(each.capacity) for each in (ours, other))
        return Verdict(what, f"cannot compare {' with '.join(capacities)}", target, False)
    ratio = ours.at_capacity.speed / other.at_capacity.speed
    p99, their_p99 = (
        percentile(outcome.first_token, 99) for outcome in (ours.at_capacity, other.at_capacity)
    )
    figure = f"{ratio:.3f}x, with a p99 of {p99:.1f} s against {their_p99:.1f} s"
    return Verdict(what, figure, target, ratio >= least)
