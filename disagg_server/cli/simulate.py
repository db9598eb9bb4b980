"""`disagg-server simulate`: replay a trace through the routing code, on simulated time."""

import json
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from disagg_server.cli.options import config_option
from disagg_server.cli.traces import (
    FINITE,
    POSITIVE,
    TraceFlags,
    between,
    load_trace,
    trace_options,
)
from disagg_server.common.core.extras import install_line

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@click.command()
@config_option(required=True, help="The YAML config: worker counts, routers and speeds.")
@click.option(
    "--trace",
    "trace_file",
    type=click.Path(path_type=Path),
    metavar="PATH",
    required=True,
    help="The proxy's recording, agent conversations, or a JSONL or CSV file of requests.",
)
@click.option(
    "--policies",
    metavar="NAMES",
    default="all",
    help="Context routers, scorers and baselines to compare, with commas between. "
    "`config` is the config's own. By default, all.",
)
@click.option(
    "--speed", type=FINITE, default=1.0, help="Compare all at this replay speed. By default, 1."
)
@click.option(
    "--target", type=FINITE, default=2.0, help="Seconds to the first token. By default, 2."
)
@click.option("--itl_ms", type=FINITE, help="Hold capacity to this inter-token time too.")
@click.option(
    "--percentile",
    default=90,
    **between(50, 100),
    help="The percentage of requests that must meet --target and --itl_ms. By default, 90.",
)
@click.option("--p99_target", type=FINITE, help="Seconds for 99% of first tokens, as well.")
@click.option("--no_capacity", is_flag=True, help="Replay only at --speed, which is quicker.")
@click.option(
    "--client_timeout",
    type=FINITE,
    help="Clients give up after so many seconds with no output, and retry twice.",
)
@click.option("--unstreamed", is_flag=True, help="Clients wait for whole answers.")
@click.option("--kv_events", is_flag=True, help="Workers publish KV events to the router.")
@click.option(
    "--message_delay_ms",
    type=FINITE,
    help="Replicas share their load with this delay. By default, 2 with proxy.shared_state.",
)
@click.option(
    "--profile",
    "profile_files",
    type=click.Path(dir_okay=False, path_type=Path),
    multiple=True,
    help="Take the workers' speeds from this file of `profile`. Give two for prefill and decode.",
)
@click.option("--prefill_tokens_per_second", type=POSITIVE, help="Uncached tokens, on one worker.")
@click.option(
    "--prefill_doubles_at", type=POSITIVE, help="The context length at which a token costs double."
)
@click.option("--decode_tokens_per_second", type=POSITIVE, help="For a sequence alone.")
@click.option(
    "--decode_doubles_at", type=POSITIVE, help="How many more sequences double a step's time."
)
@click.option("--cache_tokens", type=click.IntRange(0), metavar="N", help="Each worker's cache.")
@trace_options
@click.option(
    "--plot",
    "plot_file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .png, .svg or .pdf. By default, simulate.png.",
)
@click.option("--no_plot", is_flag=True, help="Write no plot.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option(
    "--jobs", type=click.IntRange(1), metavar="N", help="Processes. By default, one for each core."
)
def simulate(
    config_file: Path,
    trace_file: Path,
    policies: str,
    speed: float,
    target: float,
    itl_ms: float | None,
    percentile: float,
    p99_target: float | None,
    no_capacity: bool,
    client_timeout: float | None,
    unstreamed: bool,
    kv_events: bool,
    message_delay_ms: float | None,
    profile_files: Sequence[Path],
    plot_file: Path | None,
    no_plot: bool,
    as_json: bool,
    jobs: int | None,
    **others: Any,
) -> None:
    """Compare routing policies on a trace, with no workers."""
    from disagg_server.common.config.load import load_config
    from disagg_server.planner.parallel import usable_cores
    from disagg_server.planner.profile.file import read_profile
    from disagg_server.planner.simulator import rebalancing, report, tenant_report
    from disagg_server.planner.simulator.admission import (
        AdmissionReplay,
        Clients,
        Result,
        is_scheduled,
    )
    from disagg_server.planner.simulator.cluster import Scenario, plugin_headers
    from disagg_server.planner.simulator.curves import Curves
    from disagg_server.planner.simulator.study import Study

    flags = TraceFlags(*map(others.pop, TraceFlags._fields))
    speeds, loop = others, flags.loop()
    if flags.concurrency and speed != 1:
        raise click.UsageError("--speed cannot be used with --concurrency, which sets the load.")
    load = flags.concurrency or speed
    if len(profile_files) > 2:
        raise click.UsageError("Give --profile once, or twice: for prefill and then for decode.")
    for name, given in speeds.items() if profile_files else ():
        if given is not None and name != "cache_tokens":
            raise click.UsageError(f"--{name} cannot be used with --profile, which has the speeds.")
    plot_file = None if no_plot else _plot_path(plot_file)
    loaded = load_config(config_file)
    for warning in loaded.warnings:
        click.echo(f"Warning: {warning}", err=True)
    profiles = [Curves(click.format_filename(file), read_profile(file)) for file in profile_files]
    scenario = Scenario.of(loaded.config, kv_events=kv_events, profiles=profiles, **speeds)
    if message_delay_ms is not None:
        if scenario.replicas == 1:
            raise click.UsageError("--message_delay_ms needs proxy.replicas of 2 or more.")
        scenario = replace(scenario, message_delay=message_delay_ms / 1000)
    names = _policy_names(policies, scenario.policy)
    headers = plugin_headers(scenario.config, names)
    trace = load_trace(trace_file, flags, headers)

    if loaded.config.proxy.tenants and not any(each.tenant for each in trace.requests):
        click.echo("Warning: the config has tenants, but the trace has no tenant column.", err=True)

    study = Study(
        scenario,
        trace,
        names,
        load,
        None if no_capacity else target,
        percent=percentile,
        inter_token_target=itl_ms and itl_ms / 1000,
        p99_target=p99_target,
        loop=loop,
    )
    with click.progressbar(length=study.steps, label="Simulating", file=sys.stderr) as bar:
        findings = study.run(jobs or usable_cores(), lambda: bar.update(1))
    clients = Clients(client_timeout or math.inf, stream=not unstreamed)
    scheduled = is_scheduled(scenario.config, trace, clients)
    results: Sequence[Result] = ()
    if scheduled:
        replay = AdmissionReplay(scenario, trace, clients)
        results = replay.closed_loop(loop.at(load)) if loop else replay.run(speed)
    moves = rebalancing.compare(scenario, trace, clients, speed)
    if as_json:
        more = {"scheduler": tenant_report.as_data(results)} if scheduled else {}
        more |= {"rebalancing": moves} if moves else {}
        click.echo(json.dumps(report.as_data(study, findings) | more, indent=2))
    else:
        click.echo(report.as_text(study, findings))
        if scheduled:
            click.echo(
                "\n"
                + tenant_report.as_text(results, report.load_text(load, study.counts_conversations))
            )
        if moves:
            click.echo("\n" + rebalancing.as_text(moves, speed))
    if plot_file:
        from disagg_server.planner.simulator.plot import save_plot

        save_plot(study, findings, plot_file)
        click.echo(f"The plot is in {plot_file}", err=True)


def _policy_names(text: str, configured: str) -> list[str]:
    from disagg_server.common.config.fields import canonical_name
    from disagg_server.common.config.routers import router_name
    from disagg_server.planner.simulator.cluster import POLICIES

    groups = {name: [name] for name in POLICIES}
    groups |= {"config": [configured], "all": [*POLICIES, configured]}
    names: list[str] = []
    for word in text.strip(", ").split(","):
        try:
            names += groups.get(str(canonical_name(word))) or [router_name(word)]
        except ValueError:
            message = f"{word!r} is not one of {', '.join(groups)}, or the name of a scorer."
            raise click.BadParameter(message, param_hint="--policies") from None
    return list(dict.fromkeys(names))


def _plot_path(given: Path | None) -> Path | None:
    """Where the plot goes, if there can be one. Checked now, and not after a minute's work."""
    if find_spec("matplotlib") is None:
        if given:
            raise click.ClickException(f"--plot needs matplotlib. Run {install_line('plot')}.")
        click.echo(f"For a plot too, run {install_line('plot')}.", err=True)
        return None
    path = given or Path("simulate.png")
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        problem = f"must end in one of {', '.join(_PLOT_SUFFIXES)}."
    elif not os.path.isdir(path.parent):
        problem = f"there is no folder {path.parent}."
    elif not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        problem = f"{path} cannot be written. Give another path, or --no_plot."
    else:
        return path
    raise click.BadParameter(problem, param_hint="--plot")
