"""`disagg-server plan`: how many workers of each role a load needs."""

import contextlib
import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from disagg_server.cli.traces import FINITE, TraceFlags, between, load_trace, trace_options

TARGETS_MISSED = 3  # the exit status

_TOKENS = click.IntRange(1, 10**9)
_FILE = click.Path(dir_okay=False, path_type=Path)
_GIVEN = click.core.ParameterSource.COMMANDLINE
_CLEAR_LINE = "\r\x1b[K"


@click.command()
@click.argument("files", metavar="PROFILE...", nargs=-1, required=True, type=_FILE)
@click.option("--rate", type=FINITE, help="Requests a second.")
@click.option("--prompt_tokens", "--isl", type=_TOKENS, metavar="N", help="Of each request.")
@click.option("--output_tokens", "--osl", type=_TOKENS, metavar="N", help="Of each request.")
@click.option(
    "--trace",
    "trace_file",
    type=click.Path(path_type=Path),
    metavar="PATH",
    help="In their place: a request trace.",
)
@click.option(
    "--speed", type=FINITE, default=1.0, help="Multiplies the rate, or that of the trace."
)
@click.option(
    "--max_requests",
    type=click.IntRange(2),
    metavar="N",
    default=4000,
    help="Of a longer trace, plan for the busiest stretch of so many. By default, 4000.",
)
@trace_options
@click.option("--ttft_ms", type=FINITE, required=True, help="The first-token target.")
@click.option("--itl_ms", type=FINITE, required=True, help="The inter-token target.")
@click.option(
    "--percentile",
    default=90,
    **between(50, 100),
    help="The percentage of requests that must meet each. By default, 90.",
)
@click.option("--gpus", type=click.IntRange(1), metavar="N", help="The budget. By default, none.")
@click.option(
    "--headroom", default=0, **between(0, 1000), help="Plan for this percentage more load."
)
@click.option(
    "--handoff_ms",
    default=0,
    **between(0, 100_000),
    help="What the KV transfer adds to a first token. By default, 0.",
)
@click.option("--manifest", "manifest_file", type=_FILE, help="A DynamoGraphDeployment to size.")
@click.option("--gpus_per_node", type=click.IntRange(1), metavar="N", help="For --manifest.")
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default="plan",
    help="The folder for the config, the report and the manifest. By default, plan.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def plan(
    files: Sequence[Path],
    rate: float | None,
    prompt_tokens: int | None,
    output_tokens: int | None,
    trace_file: Path | None,
    speed: float,
    max_requests: int,
    ttft_ms: float,
    itl_ms: float,
    percentile: float,
    gpus: int | None,
    headroom: float,
    handoff_ms: float,
    manifest_file: Path | None,
    gpus_per_node: int | None,
    output: Path,
    as_json: bool,
    **trace_flags: Any,
) -> None:
    """Work out how many workers a load needs, from profiles."""
    from disagg_server.planner.manifest import Manifest
    from disagg_server.planner.profile.file import read_profile
    from disagg_server.planner.simulator.curves import Curves
    from disagg_server.planner.sizing import folder, outputs, page, summary
    from disagg_server.planner.sizing.load import Load, Targets
    from disagg_server.planner.sizing.replayer import Replayer
    from disagg_server.planner.sizing.search import make_plan

    targets = Targets(ttft_ms / 1000, itl_ms / 1000, percentile, handoff_ms / 1000)
    if trace_file and not (rate or prompt_tokens or output_tokens):
        flags = TraceFlags(**trace_flags)
        load = Load.of_trace(load_trace(trace_file, flags), speed, max_requests, flags.loop())
    elif rate and prompt_tokens and output_tokens and not trace_file:
        _refuse_flags("max_requests", *trace_flags)
        load = Load.of_rate(rate * speed, prompt_tokens, output_tokens, targets)
    else:
        raise click.UsageError(
            "Give the load either as --rate, --prompt_tokens and --output_tokens, or as --trace."
        )
    profiles = [Curves(click.format_filename(f), read_profile(f)) for f in dict.fromkeys(files)]
    manifest = Manifest.load(manifest_file) if manifest_file else None
    if manifest:
        outputs.check_roles(manifest, str(manifest_file))
    names = [folder.CONFIG, folder.REPORT, *([folder.MANIFEST] if manifest else [])]
    folder.check_free(output, names, manifest_file)

    with _Progress() as progress:
        answer = make_plan(
            profiles, Replayer(load, targets, progress.show), gpus, 1 + headroom / 100
        )
        texts = {}
        if answer.roles:
            texts[folder.CONFIG] = outputs.proxy_config(answer)
            if answer.recommends_aggregated:
                folder.check_free(output, [folder.AGGREGATED], manifest_file)
                texts[folder.AGGREGATED] = outputs.aggregated_config(answer)
            texts[folder.REPORT] = page.as_html(answer, profiles)
    click.echo(
        json.dumps(summary.as_data(answer), indent=2) if as_json else summary.as_text(answer)
    )
    if texts:
        click.echo(err=True)
        if manifest:
            manifest = outputs.sized_manifest(answer, manifest, gpus_per_node)
            for mismatch in outputs.mismatches(answer, manifest):
                click.echo(f"Warning: {mismatch}", err=True)
        click.echo(f"Wrote {', '.join(map(str, folder.save(output, texts, manifest)))}", err=True)
        if folder.AGGREGATED in texts:
            click.echo(f"For aggregated serving, use {output / folder.AGGREGATED}.", err=True)
    if not answer.meets:
        raise SystemExit(TARGETS_MISSED)


def _refuse_flags(*names: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        if option.name in names and context.get_parameter_source(option.name) is _GIVEN:
            raise click.UsageError(f"{option.opts[0]} needs --trace.")


class _Progress(contextlib.AbstractContextManager["_Progress"]):
    """A terminal gets one line that changes with each replay, and a log a line for each subject."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._subjects: set[str] = set()
        self._replays = 0

    def show(self, subject: str) -> None:
        self._replays += 1
        if self._live:
            line = f"Replay {self._replays}: {subject}"[: shutil.get_terminal_size().columns - 1]
            click.echo(f"{_CLEAR_LINE}{line}", err=True, nl=False)
        elif subject not in self._subjects:
            self._subjects.add(subject)
            click.echo(f"Simulating {subject}", err=True)

    def __exit__(self, *_: object) -> None:
        if self._live:
            click.echo(_CLEAR_LINE, err=True, nl=False)
