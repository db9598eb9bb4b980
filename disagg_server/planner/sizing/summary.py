"""A plan in words and tables, for the terminal and the report alike."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from disagg_server.planner.profile.model import Phase
from disagg_server.planner.simulator.report import load_text
from disagg_server.planner.sizing.caveats import caveats
from disagg_server.planner.sizing.replayer import Latency
from disagg_server.planner.sizing.search import Option, Plan, RolePlan
from disagg_server.planner.sizing.trials import MOST_SPEED

Table = Sequence[Sequence[str]]

MEASURES: dict[Phase, str] = {"prefill": "first token", "decode": "inter-token"}


def ms(seconds: float) -> str:
    return f"{1000 * seconds:,.{int(seconds < 0.1)}f} ms"


def _ms_or_more(seconds: float) -> str:
    per_second = 10_000 if seconds < 0.1 else 1000
    return ms((int(seconds * per_second) + 1) / per_second)


def seconds_of(latency: Latency, phase: Phase) -> float:
    return latency.first_token if phase == "prefill" else latency.inter_token


def _shown(latency: Latency | None, phase: Phase) -> str:
    return ms(seconds_of(latency, phase)) if latency else "overloaded"


def _expected(plan: Plan, phase: Phase) -> Latency | None:
    role = plan.roles[phase]
    return role.option.trials.sustained(role.count) and plan.latency


def target_of(plan: Plan, phase: Phase) -> float:
    targets = plan.replayer.targets
    return targets.first_token if phase == "prefill" else targets.inter_token


def _per_second(rate: float, digits: int) -> str:
    number = f"{rate:,.0f}" if rate >= 10 ** (digits - 1) else f"{rate:.{digits}g}"
    return f"{number} requests/s"


def _gpus(count: int) -> str:
    return f"{count:,} GPU{'s' * (count != 1)}"


def _workers(option: Option, count: int | None = None) -> str:
    return f"{count or option.count:,} x {option.curves.worker.layout}"


def question(plan: Plan) -> list[str]:
    load, targets = plan.replayer.load, plan.replayer.targets
    requests = load.trace.requests
    lengths = (
        f"{fmean(each.prompt_tokens for each in requests):,.0f} prompt and "
        f"{fmean(each.output_tokens for each in requests):,.0f} output tokens"
    )
    if load.steady:
        what = f"{_per_second(load.rate, 4)}, arriving at random, of {lengths}."
    elif load.conversations:
        what = f"{load_text(load.conversations, True)} at once, whose turns average {lengths}."
    else:
        what = f"{len(requests):,} requests in {load.trace.duration:,.1f} s, averaging {lengths}."
    if load.loop:
        what += " Each turn waits for the last."
    if load.has_prefixes and plan.latency:
        what += f" Caches serve {plan.latency.reused:.0%} of the prompt tokens."
    budget = "" if plan.budget is None else f" Budget: {_gpus(plan.budget)}."
    headroom = f" Headroom: {100 * (plan.speed - 1):g}%." * (plan.speed > 1)
    return [
        f"Load: {what}",
        f"Targets at p{targets.percentile:g}: first token {ms(targets.first_token)}, "
        f"inter-token {ms(targets.inter_token)}.{headroom}{budget}",
    ]


def headline(plan: Plan) -> str:
    if not plan.roles:
        return "No plan: the budget does not hold one worker of each role."
    roles = (f"{_workers(role.option, role.count)} for {p}" for p, role in plan.roles.items())
    what = f"{' and '.join(roles)}, on {_gpus(plan.gpus)}."
    return f"Plan: {what}" if plan.meets else f"The targets cannot be met. The nearest is {what}"


def roles_table(plan: Plan) -> Table:
    rows = [["role", "workers", "GPUs", "measure", "expected", "target", "headroom", "one fewer"]]
    for phase, role in plan.roles.items():
        rows.append(
            [
                phase,
                _workers(role.option, role.count),
                str(role.gpus),
                MEASURES[phase],
                _shown(_expected(plan, phase), phase),
                ms(target_of(plan, phase)),
                _headroom(role),
                _shown(role.one_fewer, phase) if role.count > 1 else "-",
            ]
        )
    return rows


def _headroom(role: RolePlan) -> str:
    if not role.top_speed:
        return "none"
    return f"{'over ' * (role.top_speed >= MOST_SPEED)}{role.top_speed - 1:+.0%}"


def options_table(plan: Plan) -> Table:
    expected = "expected" if plan.speed == 1 else f"at {plan.speed:g} times the load"
    return [
        ["role", "profile", "workers", "GPUs", expected, "meets target"],
        *(
            [
                phase,
                option.curves.name,
                _workers(option),
                str(option.gpus),
                _shown(option.sustained, phase),
                "yes" if option.reaches else "no",
            ]
            for phase, options in plan.options.items()
            for option in options
        ),
    ]


def findings(plan: Plan) -> list[str]:
    return [*_verdict(plan), *_routing(plan), aggregated(plan)]


def _routing(plan: Plan) -> Iterator[str]:
    if not plan.roles or not all(_expected(plan, phase) for phase in plan.roles):
        return
    if plan.auto is None:
        yield "The config leaves out local_prefill: auto, as no profile has the decoders' prefill."
    elif plan.uses_auto:
        yield (
            "The table is for prefill on the prefill workers alone. The config has "
            f"local_prefill: auto, with which to expect: {_times(plan.auto)}."
        )
    else:
        yield f"The config leaves out local_prefill: auto, which gives: {_times(plan.auto)}."


def _times(latency: Latency) -> str:
    return f"first token {ms(latency.first_token)}, inter-token {ms(latency.inter_token)}"


def _floor(plan: Plan, phase: Phase) -> tuple[float, Option] | None:
    """If the role misses its target: the lowest target that it can meet, and with which profile."""
    options = plan.options[phase]
    if options[0].reaches:
        return None
    floors = [(seconds_of(each.floor, phase), each) for each in options if each.floor]
    return min(floors, key=lambda each: each[0])


def _verdict(plan: Plan) -> Iterator[str]:
    best = {phase: options[0] for phase, options in plan.options.items()}
    for phase in best:
        if floor := _floor(plan, phase):
            seconds, option = floor
            remedy = "For less, profile a faster worker, such as one with more GPUs."
            if phase == "prefill" and plan.replayer.targets.handoff >= target_of(plan, phase):
                remedy = "The hand-off alone takes as long as the target allows."
            yield (
                f"No number of workers meets the {MEASURES[phase].replace(' ', '-')} target. "
                f"Enough {option.curves.worker.layout} workers would meet one of "
                f"{_ms_or_more(seconds)}, which is the floor. {remedy}"
            )
    if plan.budget is not None and plan.needed_gpus > plan.budget:
        what = "The headroom asked for needs" if plan.meets else "The targets need"
        if not all(option.reaches for option in best.values()):
            what = "With no budget, the nearest plan needs"
        roles = " and ".join(f"{_workers(option)} for {phase}" for phase, option in best.items())
        yield f"{what} {_gpus(plan.needed_gpus)}: {roles}."
    if plan.roles and (speed := plan.roles[plan.tighter].top_speed):
        rate = plan.replayer.load.rate
        load = f"{speed:.2f} times the load"
        if plan.replayer.load.steady:
            load += f", or {_per_second(speed * rate, 3)}"
        elif conversations := plan.replayer.load.conversations:
            load += f", or {load_text(math.ceil(round(speed * conversations, 6)), True)}"
        if speed < MOST_SPEED:
            yield f"{plan.tighter.capitalize()} is tighter: the targets hold up to {load}."
        else:
            yield f"The targets hold even at {load}."


def aggregated(plan: Plan) -> str:
    option = plan.aggregated
    if option is None:
        return (
            "Aggregated serving was not compared: that needs both phases of one layout that fits."
        )
    what, latency = f"{_workers(option)} on {_gpus(option.gpus)}", option.sustained
    at = f" at {plan.speed:g} times the load" * (plan.speed > 1)
    if latency is None:
        return f"Aggregated serving is not cheaper: {what} would be overloaded{at}."
    times = _times(latency) + at
    if not option.reaches:
        return f"Aggregated serving is not cheaper: {what} would not keep to the targets ({times})."
    verdict = "would be cheaper" if option.gpus < plan.needed_gpus else "would cost the same"
    if not all(options[0].reaches for options in plan.options.values()):
        verdict = "would do better"
    prompts = [each.prompt_tokens for each in plan.replayer.load.trace.requests]
    pause = option.curves.prefill_seconds(round(plan.replayer.at_percentile(prompts)), 0)
    return (
        f"Aggregated serving {verdict}: {what} would meet the targets ({times}), "
        f"though an uncached prompt pauses its worker's streams for about {ms(pause)}."
    )


def as_text(plan: Plan) -> str:
    parts = [question(plan), [headline(plan)]]
    if plan.roles:
        parts.append(_aligned(roles_table(plan)))
    parts += [findings(plan), [f"Note: {note}" for note in caveats(plan)]]
    if any(len(options) > 1 for options in plan.options.values()):
        parts.append(["What each profile would need:", "", *_aligned(options_table(plan))])
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _aligned(table: Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in table]


def as_data(plan: Plan) -> dict[str, object]:
    def entry(option: Option, count: int) -> dict[str, object]:
        worker = option.curves.worker
        return {
            "profile": option.curves.name,
            "parallelism": worker.parallelism,
            "gpus_per_worker": worker.gpus,
            "workers": count,
        }

    def times(prefill: Latency | None, decode: Latency | None) -> dict[str, float | None]:
        return {
            "first_token_seconds": prefill.first_token if prefill else None,
            "inter_token_seconds": decode.inter_token if decode else None,
        }

    other = plan.aggregated
    return {
        "meets_targets": plan.meets,
        "gpus": plan.gpus,
        "needed_gpus": plan.needed_gpus,
        "tighter": plan.tighter if plan.roles else None,
        "expected": times(*(_expected(plan, p) for p in plan.roles)) if plan.roles else None,
        **dict.fromkeys(MEASURES),
        **{
            phase: entry(role.option, role.count)
            | {
                "headroom": role.top_speed - 1,
                "one_fewer_seconds": role.one_fewer and seconds_of(role.one_fewer, phase),
            }
            for phase, role in plan.roles.items()
        },
        "aggregated": other
        and entry(other, other.count)
        | {"meets_targets": other.reaches, "expected": times(other.sustained, other.sustained)},
        "floor_seconds": {p: (floor := _floor(plan, p)) and floor[0] for p in plan.options},
        "findings": findings(plan),
        "notes": caveats(plan),
    }
