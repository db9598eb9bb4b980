"""The options that `simulate` and `plan` share: a trace, and numbers."""

import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from disagg_server.cli.options import Command

if TYPE_CHECKING:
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


def trace_options(command: Command) -> Command:
    """The arguments of `load_trace`, but for the file."""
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
    )
    for option in reversed(options):
        command = option(command)
    return command


def load_trace(
    file: Path,
    part: str,
    bursts: bool,
    time_unit: str | None,
    trace_block_size: int | None,
    headers: Collection[str] | None = None,
) -> "Trace":
    from disagg_server.planner.trace.read import read_trace

    recorded = read_trace(
        file, time_unit=time_unit, tokens_per_block=trace_block_size, headers=headers
    )
    for note in recorded.notes:
        click.echo(note, err=True)
    trace = recorded if bursts else recorded.spread()
    if trace != recorded:
        note = "Requests that share a timestamp are spread out. --bursts keeps them together."
        click.echo(note, err=True)
    return _sliced(trace, part)


def _sliced(trace: "Trace", text: str) -> "Trace":
    end = r"\s*(\d{1,12}|\d{1,3}(?:\.\d+)?%|)\s*"
    if not (found := re.fullmatch(f"{end}:{end}", text)):
        message = "must be FROM:TO, as in :4000, 1000:2000 or 50%:"
        raise click.BadParameter(message, param_hint="--slice")
    count = len(trace.requests)
    start, stop = (
        int(count * float(each[:-1]) / 100) if each.endswith("%") else int(each)
        for each in (found[1] or "0", found[2] or str(count))
    )
    if start >= min(stop, count):
        message = f"{text} holds none of the trace's requests, which are 0:{count}."
        raise click.BadParameter(message, param_hint="--slice")
    return trace.part(start, stop)
