"""Decides the exit status of every benchmark, and gives each its `--strict`."""

from collections.abc import Callable
from functools import wraps

import click

from benchmarks.failures import Failed
from benchmarks.verdict import Skipped, Verdict

Line = str | Verdict | Skipped | Failed


class Scorecard:
    """Prints a benchmark's lines, and counts those that can fail it."""

    def __init__(self) -> None:
        self.failures = 0
        self.unmet = 0  # targets that were missed or not measured

    def add(self, line: Line) -> None:
        self.failures += isinstance(line, Failed)
        self.unmet += isinstance(line, Skipped) or (isinstance(line, Verdict) and not line.met)
        click.echo(f"FAILED {line}" if isinstance(line, Failed) else str(line))


def scored(benchmark: Callable[..., None]) -> Callable[..., None]:
    """Decorates a command's function, which gets a `Scorecard` as its first argument."""

    @click.option(
        "--strict",
        is_flag=True,
        help="Also exit with 1 if a target is missed, or skipped for lack of a trace or a peer.",
    )
    @wraps(benchmark)
    def run(strict: bool, **options: object) -> None:
        card = Scorecard()
        try:
            benchmark(card, **options)
        except Failed as failure:
            card.add(failure)
        if strict and card.unmet:
            raise click.ClickException(f"--strict: {card.unmet} missed or skipped")
        raise SystemExit(bool(card.failures))

    return run
