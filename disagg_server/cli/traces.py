"""The options that `simulate` and `plan` share: a trace, how it is replayed, and numbers."""

import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from disagg_server.cli.options import Command

if TYPE_CHECKING:
    from disagg_server.planner.simulator.closed_loop import ClosedLoop
    from disagg_server.planner.trace.model import Trace


class Number(click.types.FloatParamType):
    """Unlike `click.FloatRange`, it refuses NaN and gives its bounds in plain words."""

    name = "number"

    def __init__(self, most: float = math.inf) -> None:
        self._most = most

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            number = float(value)
        except ValueError:
            self.fail(f"{value!r} must be a number, with no unit or separator.", param, ctx)
        if not 0.001 <= number <= self._most:
            end = "up" if self._most == math.inf else f"to {self._most:,.0f}"
            self.fail(f"{value} must be a number from 0.001 {end}.", param, ctx)
        return number


FINITE = Number(1e6)
POSITIVE = Number()


def between(low: float, high: float) -> dict[str, Any]:
    """The arguments of an option that takes such a number."""

    def check(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
        if value is not None and not low <= value <= high:  # NaN too
            raise click.BadParameter(f"must be a number from {low:g} to {high:g}.")
        return value

    return {"type": float, "callback": check, "metavar": "NUMBER"}


class TraceFlags(NamedTuple):
    """The values of `trace_options`."""

    part: str
    bursts: bool
    time_unit: str | None
    trace_block_size: int | None
    coarsen: int | None
    max_think_time: float | None
    closed_loop: bool
    concurrency: int | None
    warm_up: float | None
    duration: float | None

    def loop(self) -> "ClosedLoop | None":
        from disagg_server.planner.simulator.closed_loop import ClosedLoop

        for name in ("warm_up", "duration"):
            if getattr(self, name) is not None and not self.concurrency:
                raise click.UsageError(f"--{name} needs --concurrency.")
        if not (self.closed_loop or self.concurrency):
            return None
        return ClosedLoop(self.concurrency, warm_up=self.warm_up, duration=self.duration)


def trace_options(command: Command) -> Command:
    options = (
        click.option(
            "--slice",
            "part",
            metavar="FROM:TO",
            default=":",
            help="Only these requests, by number or share: :4000, or 50%: for the second half.",
        ),
        click.option(
            "--bursts", is_flag=True, help="Requests that share a timestamp come at once."
        ),
        click.option(
            "--time_unit",
            type=click.Choice(["ns", "us", "ms", "s", "days"]),
            help="Of timestamps that are plain numbers. By default, the format's.",
        ),
        click.option(
            "--trace_block_size",
            type=click.IntRange(1),
            metavar="N",
            help="The tokens under each of the hash_ids. By default, the format's.",
        ),
        click.option(
            "--coarsen",
            type=click.IntRange(1),
            metavar="N",
            help="Merge the trace's blocks into blocks of so many tokens, for quicker replays.",
        ),
        click.option(
            "--max_think_time",
            **between(0, 100_000),
            help="Cut longer pauses between turns to so many seconds.",
        ),
        click.option(
            "--closed_loop",
            is_flag=True,
            help="Each turn waits for the last answer, and then for its think time.",
        ),
        click.option(
            "--concurrency",
            type=click.IntRange(1, 20_000),
            metavar="N",
            help="A closed loop in which so many conversations are always under way.",
        ),
        click.option(
            "--warm_up",
            **between(0, 100_000),
            help="With --concurrency, the seconds that are left out of the figures.",
        ),
        click.option(
            "--duration", type=FINITE, help="With --concurrency, the seconds that are measured."
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


def load_trace(file: Path, flags: TraceFlags, headers: Collection[str] | None = None) -> "Trace":
    from disagg_server.planner.trace.model import TraceError
    from disagg_server.planner.trace.read import read_trace

    recorded = read_trace(
        file, time_unit=flags.time_unit, tokens_per_block=flags.trace_block_size, headers=headers
    )
    for note in recorded.notes:
        click.echo(note, err=True)
    trace = recorded if flags.bursts else recorded.spread()
    if trace != recorded:
        note = "Requests that share a timestamp are spread out. --bursts keeps them together."
        click.echo(note, err=True)
    if trace.has_conversations and not flags.loop():
        note = "Turns come at their recorded times. With --closed_loop, each waits for the last."
        click.echo(note, err=True)
    elif flags.loop() and not trace.has_conversations:
        click.echo("Warning: no request of the trace follows another, so none waits.", err=True)
    trace = _sliced(trace, flags.part, by_conversation=bool(flags.concurrency))
    if flags.max_think_time is not None:
        trace = trace.with_max_think_time(flags.max_think_time)
    try:
        return trace.coarsened(flags.coarsen) if flags.coarsen else trace
    except TraceError as error:
        raise click.BadParameter(f"{error}.", param_hint="--coarsen") from None


def _sliced(trace: "Trace", text: str, by_conversation: bool) -> "Trace":
    end = r"\s*(\d{1,12}|\d{1,3}(?:\.\d+)?%|)\s*"
    if not (found := re.fullmatch(f"{end}:{end}", text)):
        message = "must be FROM:TO, as in :4000, 1000:2000 or 50%:"
        raise click.BadParameter(message, param_hint="--slice")
    count = len(trace.conversations() if by_conversation else trace.requests)
    start, stop = (
        int(count * float(each[:-1]) / 100) if each.endswith("%") else int(each)
        for each in (found[1] or "0", found[2] or str(count))
    )
    if start >= min(stop, count):
        what = "conversations" if by_conversation else "requests"
        message = f"{text} holds none of the trace's {what}, which are 0:{count}."
        raise click.BadParameter(message, param_hint="--slice")
    return trace.whole_conversations(start, stop) if by_conversation else trace.part(start, stop)
