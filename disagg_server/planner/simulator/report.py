"""A study's findings, as data and as tables."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from typing import Any

from disagg_server.planner.simulator.capacity import MAX_CONVERSATIONS
from disagg_server.planner.simulator.closed_loop import speed_warning
from disagg_server.planner.simulator.curves import MAX_EXTRAPOLATION, Curves
from disagg_server.planner.simulator.replay import Outcome, percentile
from disagg_server.planner.simulator.speeds import WorkerModel
from disagg_server.planner.simulator.study import PolicyResult, Study
from disagg_server.planner.trace.model import Trace

_FIRST_TOKEN = (("p50", 50), ("p90", 90), ("p99", 99), ("max", 100))
_INTER_TOKEN = _FIRST_TOKEN[:3]
_WIDTH = 8


def as_data(study: Study, findings: Sequence[PolicyResult]) -> dict[str, Any]:
    scenario, trace = study.scenario, study.trace
    load = "conversations" if study.counts_conversations else "speed"
    return {
        "trace": {
            "requests": len(trace.requests),
            "seconds": trace.duration,
            "reusable": trace.reusable_share(),
        },
        "context": _role(scenario.config.context.num_instances, scenario.context),
        "generation": _role(scenario.config.generation.num_instances, scenario.generation),
        "kv_events": scenario.kv_events,
        "replicas": scenario.replicas,
        "message_delay_seconds": scenario.message_delay,
        "target_seconds": study.target,
        "percentile": study.percent,
        "inter_token_target_seconds": study.inter_token_target,
        "p99_target_seconds": study.p99_target,
        "closed_loop": study.loop is not None,
        "capacity_unit": load,
        "policies": {
            each.policy: {
                "at_speed": _outcome(each.at_speed, load),
                "capacity": "unlimited" if each.capacity == math.inf else each.capacity,
                "at_capacity": _outcome(each.at_capacity, load),
                "curve": [
                    {load: at, f"first_token_p{study.percent:g}": seconds}
                    for at, seconds in each.curve
                ],
            }
            for each in findings
        },
    }


def _role(count: int, model: WorkerModel | Curves) -> dict[str, Any]:
    if isinstance(model, Curves):
        limits = ("cache_tokens", "max_batch_size", "max_num_tokens")
        return {"workers": count, "profile": model.name} | {k: getattr(model, k) for k in limits}
    fields = asdict(model)
    if model.decode_doubles_at_tokens == math.inf:
        del fields["decode_doubles_at_tokens"]
    # JSON has no infinity.
    return {"workers": count} | {k: None if v == math.inf else v for k, v in fields.items()}


def _outcome(outcome: Outcome | None, load: str) -> dict[str, Any] | None:
    if outcome is None:
        return None
    first, inter = outcome.first_token, outcome.inter_token
    turns = outcome.turns_per_second
    return {
        load: outcome.speed,
        **({} if turns is None else {"turns_per_second": turns}),
        "reused": outcome.reused,
        "prefills_skipped": outcome.skipped,
        "first_token_seconds": {name: percentile(first, at) for name, at in _FIRST_TOKEN},
        "inter_token_seconds": {
            name: percentile(inter, at) if inter else None for name, at in _INTER_TOKEN
        },
    }


def describe(study: Study) -> list[str]:
    """What was simulated."""
    trace, scenario = study.trace, study.scenario
    config, context, generation = scenario.config, scenario.context, scenario.generation
    count, seconds = len(trace.requests), trace.duration
    reuse = "It has no hash_ids, so nothing can be reused."
    if any(request.blocks for request in trace.requests):
        reuse = f"One unlimited cache would reuse {trace.reusable_share():.1%} of their tokens."
    lines = [
        f"Trace: {count:,} request{'s' * (count != 1)} in {_amount(seconds)} s. {reuse}",
        f"Context: {config.context.num_instances} x {_prefill_speed(context)}, with caches of "
        f"{context.cache_tokens:,} tokens and {'' if scenario.kv_events else 'no '}KV events.",
        f"Generation: {config.generation.num_instances} x {_decode_speed(generation)}, "
        f"routed by {config.generation.router.name}.",
    ]
    if config.aggregated:
        lines[1] = lines[1].replace("Context: 0 x", "Prefill, on the generation workers:")
    if isinstance(context, Curves):
        lines += _beyond_profile(context, trace)
    if scenario.replicas > 1:
        lines.append(f"Proxies: {scenario.replicas} replicas, picked at random for each request.")
        if (delay := scenario.message_delay) is not None:
            lines.append(f"They share their load, with a message delay of {1000 * delay:g} ms.")
    if study.loop is not None:
        lines.append(
            "Closed loop: each turn waits for the last answer, and then for its think time."
        )
    return lines


def _prefill_speed(model: WorkerModel | Curves) -> str:
    if isinstance(model, Curves):
        steps = model.max_num_tokens
        return f"{model.name}, " + (f"{steps:,} tokens a step" if steps else "one prompt at a time")
    speed = f"{_amount(model.prefill_tokens_per_second)} tokens/s"
    if model.prefill_doubles_at < math.inf:
        speed += f" (half that at {model.prefill_doubles_at:,.0f} tokens of context)"
    return speed


def _decode_speed(model: WorkerModel | Curves) -> str:
    if isinstance(model, Curves):
        return model.name
    return f"{_amount(model.decode_tokens_per_second)} tokens/s for a sequence alone"


def _beyond_profile(model: Curves, trace: Trace) -> Iterator[str]:
    lengths = [request.prompt_tokens for request in trace.requests]
    if count := sum(length > MAX_EXTRAPOLATION * model.measured_prompt for length in lengths):
        yield (
            f"Extrapolated: {count:,} of the prompts are longer than the profile's "
            f"{model.measured_prompt:,} tokens."
        )
    limit = model.worker.longest_sequence
    if count := sum(length >= (limit or math.inf) for length in lengths):
        yield f"Counted as served: {count:,} of the prompts exceed the worker's {limit:,} tokens."


def _amount(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e12 else f"{value:.3g}"


def load_text(load: float | None, conversations: bool) -> str:
    """As in "all at 2x"."""
    return f"{load:,.0f} conversation{'s' * (load != 1)}" if conversations else f"{load:g}x"


def targets_text(study: Study) -> str:
    text = f"{study.percent:g}% of first tokens come within {study.target:g} s"
    if study.p99_target:
        text += f", and 99% within {study.p99_target:g} s"
    if study.inter_token_target:
        text += f", with a p{study.percent:g} ITL within {1000 * study.inter_token_target:g} ms"
    return text


def as_text(study: Study, findings: Sequence[PolicyResult]) -> str:
    lines, counts = describe(study), study.counts_conversations
    if study.speed is not None:
        title = f"All replayed at {study.speed:g}x the trace's own speed:"
        if study.loop and counts:
            warm_up, duration = map(_amount, study.loop.periods(study.trace))
            title = (
                f"All replayed with {load_text(study.speed, counts)} at once, for {duration} s "
                f"after a warm-up of {warm_up} s:"
            )
        lines += ["", title, "", *_table(study, findings, at_capacity=False)]
    notes = []
    if study.target is not None:
        what = "most conversations at once" if counts else "highest speed"
        lines += [
            "",
            f"Each replayed at its own capacity, the {what} at which {targets_text(study)}:",
            "",
            *_table(study, findings, at_capacity=True),
        ]
        if not study.inter_token_target:
            notes.append("Capacity ignores how slowly answers decode. --itl_ms sets a limit.")
    if study.loop and not counts:
        capacity = max(each.at_capacity.speed if each.at_capacity else 0 for each in findings)
        warnings = (speed_warning(study.trace, each) for each in (study.speed or 0, capacity))
        notes += islice(filter(None, warnings), 1)
    if study.scenario.policy in study.policies:
        notes.append("* The config's context router.")
    if any(each.capacity == 0 for each in findings):
        when = "for one conversation" if counts else "when requests are far apart"
        flags = "--target" + " or --itl_ms" * bool(study.inter_token_target)
        notes.append(f"0: misses the target even {when}. Try a longer {flags}.")
    if any(each.capacity == math.inf for each in findings):
        notes.append(
            f"any: meets the target even with {MAX_CONVERSATIONS:,} conversations."
            if counts
            else "any: meets the target even if all requests come at once. Try a longer trace"
            + (", or --concurrency." if study.loop else ".")
        )
    return "\n".join([*lines, "", *notes]).rstrip()


def capacity_text(capacity: float | None, conversations: bool = False) -> str:
    if not capacity:
        return "0"
    if capacity == math.inf:
        return "any"
    if conversations:
        return f"{capacity:,.0f}"
    return f"{capacity:.3g}x" if capacity < 1 else f"{capacity:.2f}x"


def _table(study: Study, findings: Sequence[PolicyResult], *, at_capacity: bool) -> list[str]:
    outcomes = [each.at_capacity if at_capacity else each.at_speed for each in findings]
    skips = any(outcome and outcome.skipped for outcome in outcomes)
    shares = ["reused", "skipped"] if skips else ["reused"]
    counts = study.counts_conversations
    load = ["conversations", "turns/s"] if counts else ["capacity" if at_capacity else "speed"]
    header = ["policy", *load, *shares]
    times = [name for name, _ in (*_FIRST_TOKEN, *_INTER_TOKEN)]
    rows = [header + times]
    for finding, outcome in zip(findings, outcomes, strict=True):
        name = finding.policy + (" *" if finding.policy == study.scenario.policy else "")
        row = [name, capacity_text(finding.capacity if at_capacity else study.speed, counts)]
        if outcome is not None:
            if outcome.turns_per_second is not None:
                row.append(_amount(outcome.turns_per_second))
            row += [f"{share:.1%}" for share in (outcome.reused, outcome.skipped)[: len(shares)]]
            row += [f"{percentile(outcome.first_token, at):.2f}" for _, at in _FIRST_TOKEN]
            if inter := outcome.inter_token:
                row += [f"{1000 * percentile(inter, at):.1f}" for _, at in _INTER_TOKEN]
        rows.append(row + ["-"] * (len(rows[0]) - len(row)))

    widths = [max(_WIDTH, 2 + max(map(len, column))) for column in zip(*rows, strict=True)]
    first, inter_at = len(header), len(header) + len(_FIRST_TOKEN)
    groups = (
        " " * sum(widths[:first])
        + f"  {' first token (s) ':-^{sum(widths[first:inter_at]) - 2}}"
        + f"  {' inter-token (ms) ':-^{sum(widths[inter_at:]) - 2}}"
    )
    return [groups] + [
        row[0].ljust(widths[0]) + "".join(map(str.rjust, row[1:], widths[1:])) for row in rows
    ]
