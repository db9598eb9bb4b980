"""The choice of a profile and a count for each role, within the budget."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from disagg_server.common.core.errors import StartupError
from disagg_server.planner.profile.model import Phase
from disagg_server.planner.simulator.curves import Curves
from disagg_server.planner.sizing.replayer import RECOMMENDED, Latency, Replayer
from disagg_server.planner.sizing.trials import (
    NEAR,
    AggregatedTrials,
    DecodeTrials,
    PrefillTrials,
    RoleTrials,
    Trials,
)


@dataclass(frozen=True)
class Option:
    """One profile in one role."""

    trials: Trials
    count: int  # the fewest workers that meet the target, or else that come near their best
    speed: float  # at so many times the load
    reaches: bool
    floor: Latency | None = None  # the least that any count gives, if no profile meets the target

    @property
    def curves(self) -> Curves:
        return self.trials.curves

    @property
    def gpus(self) -> int:
        return self.count * self.curves.worker.gpus

    @property
    def latency(self) -> Latency:
        return self.trials.latency(self.count, self.speed)

    @property
    def sustained(self) -> Latency | None:
        return self.trials.sustained(self.count, self.speed)

    @property
    def rank(self) -> tuple[float, ...]:
        """The lowest is the best."""
        target_ratio = (
            self.trials.replayer.target_ratio(self.sustained) if self.sustained else math.inf
        )
        return (0, self.gpus, target_ratio) if self.reaches else (1, target_ratio, self.gpus)


@dataclass(frozen=True)
class RolePlan:
    """The profile and worker count that a plan gives one role."""

    option: Option
    count: int
    top_speed: float  # how many times the load it carries within its target
    one_fewer: Latency | None  # None: with one worker fewer, the queue would grow without end

    @property
    def curves(self) -> Curves:
        return self.option.curves

    @property
    def gpus(self) -> int:
        return self.count * self.curves.worker.gpus


@dataclass(frozen=True)
class Plan:
    """The recommended workers for a load, with the alternatives that were considered."""

    replayer: Replayer
    budget: int | None
    speed: float  # the counts are for so many times the load
    options: dict[Phase, list[Option]]  # the best first
    roles: dict[Phase, RolePlan]  # empty if the budget does not hold two workers
    latency: Latency | None  # of both roles in one replay
    aggregated: Option | None  # on no more GPUs than the targets take otherwise
    auto: Latency | None  # of both roles under `RECOMMENDED`, if the profiles can tell

    @property
    def uses_auto(self) -> bool:
        """Whether `RECOMMENDED` meets the targets, or comes as near as the roles kept apart."""
        if self.auto is None or self.latency is None:
            return False
        ratio = self.replayer.target_ratio
        return ratio(self.auto) <= max(ratio(self.latency), 1)

    @property
    def gpus(self) -> int:
        return sum(role.gpus for role in self.roles.values())

    @property
    def needed_gpus(self) -> int:
        return sum(options[0].gpus for options in self.options.values())

    @property
    def recommends_aggregated(self) -> bool:
        """Whether aggregated serving meets the targets on fewer GPUs, or where the roles do not."""
        option = self.aggregated
        if option is None or not option.reaches or option.gpus > (self.budget or option.gpus):
            return False
        reached = all(options[0].reaches for options in self.options.values())
        return option.gpus < self.needed_gpus or not reached

    @property
    def meets(self) -> bool:
        if self.latency is None or self.replayer.target_ratio(self.latency) > 1:
            return False
        return all(role.top_speed >= 1 for role in self.roles.values())

    @property
    def tighter(self) -> Phase:
        def slack(phase: Phase) -> tuple[float, float]:
            role = self.roles[phase]
            return role.top_speed, -self.replayer.target_ratio(
                role.option.trials.latency(role.count)
            )

        return min(self.roles, key=slack)


def make_plan(
    profiles: Sequence[Curves], replayer: Replayer, budget: int | None, speed: float = 1.0
) -> Plan:
    _check_alike(profiles)
    prefillers, decoders = _able(profiles, "prefill", replayer), _able(profiles, "decode", replayer)
    # The sooner answers end, the sooner a closed loop sends its next prompts.
    quickest = min(each.step_seconds(1, round(replayer.load.mean_context)) for each in decoders)
    prompted = replayer.with_other_role(Latency(0.0, quickest))
    prefills = [PrefillTrials(prompted, each) for each in prefillers]
    prefill = _options(prefills, speed)
    handed_off = next(each for each in prefills if each is prefill[0].trials).handed_off(
        prefill[0].count
    )

    @cache
    def both_roles(context: tuple[Curves, int], generation: tuple[Curves, int]) -> Latency:
        return replayer.latency(
            replayer.replay("both roles", context, generation), replayer.targets.handoff
        )

    decodes = [DecodeTrials(handed_off, each) for each in decoders]
    while (best := (decode := _options(decodes, speed))[0]).reaches:
        together = both_roles((prefill[0].curves, prefill[0].count), (best.curves, best.count))
        if together.inter_token <= replayer.targets.inter_token:
            break
        # Simultaneous events can come in another order than in the replay of decode alone. This
        # replay decides whether the plan meets the target, so search again with its result.
        best.trials.tried[best.count, 1.0] = replace(together, first_token=0.0)
    options: dict[Phase, list[Option]] = {"prefill": prefill, "decode": decode}

    needed = prefill[0].gpus + decode[0].gpus
    chosen: Sequence[tuple[Option, int]] = [(each[0], each[0].count) for each in options.values()]
    if budget is not None and needed > budget:
        chosen = _within(budget, prefill, decode)
    roles = {phase: _role(*each) for phase, each in zip(options, chosen, strict=False)}
    latency = both_roles(*((role.curves, role.count) for role in roles.values())) if roles else None
    aggregated = _aggregated([each.curves for each in prefill], decoders, replayer, needed, speed)
    auto = _under_auto(replayer, *roles.values()) if roles else None
    return Plan(replayer, budget, speed, options, roles, latency, aggregated, auto)


def _under_auto(replayer: Replayer, prefill: RolePlan, decode: RolePlan) -> Latency | None:
    """None if no profile says how fast the generation workers would prefill."""
    decoder, proxy = decode.curves, RECOMMENDED
    if decoder.worker.engine == "sglang":
        proxy = proxy | {"dialect": "sglang"}
    elif not decoder.profile.prefill:
        if decoder.worker.layout != prefill.curves.worker.layout:
            return None
        decoder = _both_phases(prefill.curves, decoder)
    context, generation = (prefill.curves, prefill.count), (decoder, decode.count)
    timeline = replayer.replay("local_prefill: auto", context, generation, proxy=proxy)
    return replayer.latency(timeline, replayer.targets.handoff)


def _both_phases(prefill: Curves, decode: Curves) -> Curves:
    both = decode.profile.model_copy(update={"prefill": prefill.profile.prefill})
    return Curves(decode.name, both)


def _check_alike(profiles: Sequence[Curves]) -> None:
    for field in ("model", "engine", "simulated"):
        values = [(each.name, getattr(each.worker, field)) for each in profiles]
        for (name, value), (other, differing) in itertools.pairwise(
            each for each in values if each[1] is not None
        ):
            if value != differing:
                raise StartupError(
                    f"{name} has worker.{field} {value!r}, but {other} has {differing!r}. "
                    "Workers can hand off only to their like, so give profiles of one kind."
                )


def too_long(curves: Curves, phase: Phase, replayer: Replayer) -> int:
    """How many requests such a worker would refuse."""
    limit = curves.worker.longest_sequence or math.inf
    return sum(
        each.prompt_tokens + (each.output_tokens if phase == "decode" else 1) > limit
        for each in replayer.load.trace.requests
    )


def _able(profiles: Sequence[Curves], phase: Phase, replayer: Replayer) -> list[Curves]:
    measured = [each for each in profiles if getattr(each.profile, phase)]
    if not measured:
        raise StartupError(f"no profile has {phase} measurements. Add one from `profile`.")
    spare = len(replayer.load.trace.requests) * (1 - replayer.targets.percentile / 100)
    if able := [each for each in measured if too_long(each, phase, replayer) <= spare]:
        return able
    best = min(measured, key=lambda each: too_long(each, phase, replayer))
    share = too_long(best, phase, replayer) / len(replayer.load.trace.requests)
    raise StartupError(
        f"{share:.0%} of the requests are too long for {phase}: the worker of {best.name} takes "
        f"{best.worker.longest_sequence:,} tokens. Profile one with a higher context limit, or "
        "with more GPUs for its KV cache."
    )


def _options(candidates: Sequence[RoleTrials], speed: float) -> list[Option]:
    """The best first. Once one meets the target, others get twice its GPUs at most."""
    options: list[Option] = []
    for trials in sorted(candidates, key=lambda each: each.replayer.target_ratio(each.unloaded)):
        if gpus := min((each.gpus for each in options if each.reaches), default=0):
            most = min(2 * gpus // trials.curves.worker.gpus + 1, trials.most(speed))
            hopeless = trials.replayer.target_ratio(trials.unloaded) > 1
            count = None if hopeless else trials.fewest(speed, most)
            options.append(Option(trials, count or most, speed, reaches=count is not None))
        else:
            options.append(_option(trials, speed))
    return sorted(options, key=lambda each: each.rank)


def _option(trials: RoleTrials, speed: float) -> Option:
    most, target_ratio = trials.most(speed), trials.replayer.target_ratio
    if most <= trials.demand * speed and trials.replayer.load.steady:
        raise StartupError(
            f"that load needs over {most:,} workers of {trials.curves.name}. Plan for a part of it."
        )
    if target_ratio(trials.unloaded) <= 1 and (count := trials.fewest(speed, most)):
        return Option(trials, count, speed, reaches=True)
    fastest = trials.fastest(speed)
    floor = trials.latency(fastest, speed)
    if target_ratio(floor) <= 1 and (count := trials.fewest(speed, fastest)):
        return Option(trials, count, speed, reaches=True)
    near = trials.fewest(speed, fastest, NEAR * target_ratio(floor))
    return Option(trials, near or fastest, speed, reaches=False, floor=floor)


def _within(
    budget: int, prefill: Sequence[Option], decode: Sequence[Option]
) -> Sequence[tuple[Option, int]]:
    """The split in which the worse-off role has the largest share of what it needs."""

    def splits() -> Iterator[list[tuple[Option, int]]]:
        for first, second in itertools.product(prefill, decode):
            for count in range(1, first.count + 1):
                left = budget - count * first.curves.worker.gpus
                if (other := min(left // second.curves.worker.gpus, second.count)) > 0:
                    yield [(first, count), (second, other)]

    def merit(split: list[tuple[Option, int]]) -> tuple[float, ...]:
        shares = sorted(count / option.count for option, count in split)
        return sum(option.reaches for option, _ in split), *shares

    return max(splits(), key=merit, default=[])


def _role(option: Option, count: int) -> RolePlan:
    trials = option.trials
    fewer = trials.sustained(count - 1) if count > 1 else None
    return RolePlan(option, count, trials.top_speed(count, option.speed), fewer)


def _aggregated(
    prefills: Sequence[Curves],
    decoders: Sequence[Curves],
    replayer: Replayer,
    gpus: int,
    speed: float,
) -> Option | None:
    """A layout's two phases may come from two profiles."""
    pairs = [(first, first) for first in prefills if first in decoders]
    pairs += [
        (first, second)
        for first, second in itertools.product(prefills, decoders)
        if first.worker.layout == second.worker.layout
        and not (first.profile.decode and second.profile.prefill)
    ]
    options = []
    for first, second in pairs:
        if most := gpus // second.worker.gpus:
            trials = AggregatedTrials(replayer, _both_phases(first, second))
            count = trials.fewest(speed, most) if trials.meets(most, speed) else None
            options.append(Option(trials, count or most, speed, reaches=count is not None))
    return min(options, key=lambda each: each.rank, default=None)
