"""The `overhead` command line."""

import asyncio
import json
import os
import signal
from collections.abc import Callable, Collection
from pathlib import Path

import click
import uvloop

from benchmarks.contenders import CONTENDERS
from benchmarks.envs import InstallError
from benchmarks.machine import allow_open_files, two_cores
from benchmarks.overhead import report
from benchmarks.overhead.measures import MEASURES, NUM_HELD_STREAMS
from benchmarks.overhead.results import Results
from benchmarks.overhead.rounds import Plan, run_rounds
from benchmarks.scorecard import Scorecard, scored

_DEFAULT_CONTENDERS = "fast-vllm,fast-trtllm,httpx-vllm,httpx-trtllm,vllm-router,smg"


def _names_from(known: Collection[str]) -> Callable[[click.Context, object, str], set[str]]:
    def parse(context: click.Context, option: object, text: str) -> set[str]:
        names = set(known) if text == "all" else {name.strip() for name in text.split(",")}
        if unknown := names - set(known):
            raise click.BadParameter(f"{min(unknown)!r} is not one of {', '.join(known)}")
        return names

    return parse


@click.command(context_settings={"show_default": True})
@click.option(
    "--contenders",
    metavar="NAMES",
    default=_DEFAULT_CONTENDERS,
    callback=_names_from(CONTENDERS),
    help=f"'all', or some of these with commas between: {', '.join(CONTENDERS)}.",
)
@click.option(
    "--measures",
    metavar="NAMES",
    default="all",
    callback=_names_from(MEASURES),
    help=f"'all', or some of these with commas between: {', '.join(MEASURES)}.",
)
@click.option("--rounds", type=click.IntRange(1, 100), default=5, help="Rounds to interleave.")
@click.option(
    "--scale",
    type=click.FloatRange(0.1, 10),
    default=1.0,
    help="Multiplies the length of every timed window.",
)
@click.option(
    "--json",
    "json_path",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also write the results, with every sample, to this file.",
)
@click.option(
    "--chart",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also draw the ratios into this .png file.",
)
@scored
def overhead(
    card: Scorecard,
    contenders: set[str],
    measures: set[str],
    rounds: int,
    scale: float,
    json_path: Path | None,
    chart: Path | None,
) -> None:
    """Measure what the proxy costs, beside its peers.

    Needs Linux and two idle cores. Prints a Markdown table. Exits with 1 if a contender crashed,
    gave a wrong answer or did not make its hand-offs, or if ours refused the load or timed out.
    """
    for flag, path in (("--json", json_path), ("--chart", chart)):
        if path and not path.parent.is_dir():
            raise click.BadParameter(f"there is no folder {path.parent}", param_hint=flag)
    if chart and chart.suffix != ".png":
        raise click.BadParameter("it must end in .png", param_hint="--chart")
    if "p99" in measures:
        measures.add("peak")  # It sets the offered load.
    load_core, proxy_core = two_cores()
    allow_open_files(2 * NUM_HELD_STREAMS + 2000 if "memory" in measures else 4000)
    plan = Plan(
        contenders=[each for name, each in CONTENDERS.items() if name in contenders],
        measures=[each for name, each in MEASURES.items() if name in measures],
        rounds=rounds,
        scale=scale,
        proxy_core=proxy_core,
    )
    try:
        for contender in plan.contenders:
            contender.install()
    except InstallError as error:
        raise click.ClickException(str(error)) from error
    os.sched_setaffinity(0, {load_core})
    try:
        results = uvloop.run(_run(plan))
    except asyncio.CancelledError:
        raise click.Abort from None
    document = report.document(plan, results)
    card.add(report.markdown(document))
    for line in report.shortfalls(plan, results):
        card.add(line)
    if json_path:
        json_path.write_text(json.dumps(document, indent=2) + "\n")
    if chart:
        from benchmarks.overhead.chart import save_chart

        save_chart(document, chart)


async def _run(plan: Plan) -> Results:
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    return await run_rounds(plan, progress=lambda line: click.echo(line, err=True))
