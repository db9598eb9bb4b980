"""`disagg-server profile`: measure how fast a worker prefills and decodes."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from disagg_server.cli.flag_names import RoleChoice
from disagg_server.cli.options import config_option
from disagg_server.cli.traces import FINITE
from disagg_server.common.core.errors import StartupError, Stopped

if TYPE_CHECKING:
    from disagg_server.common.config.models import Config
    from disagg_server.launcher.plan import WorkerPlan
    from disagg_server.planner.profile.model import Phase

_COUNT = click.IntRange(1, 10**12)
_FILE = click.Path(dir_okay=False, path_type=Path)
_say = partial(click.echo, err=True)


@click.command()
@click.option("--url", help="A running worker with the OpenAI API, such as localhost:8001.")
@config_option(required=False, help="In place of --url: start this config's workers here.")
@click.option(
    "-o", "--output", type=_FILE, default="profile.json", help="By default, profile.json."
)
@click.option("--gpus", type=_COUNT, metavar="N", help="How many the worker uses.")
@click.option(
    "--parallelism",
    type=click.Choice(["tp", "tep", "dep", "mixed"], case_sensitive=False),
    help="How it spreads the model over them. By default, tp.",
)
@click.option("--model", help="By default, the first that the worker lists.")
@click.option("--context_limit", type=_COUNT, metavar="N", help="If the worker does not tell.")
@click.option("--kv_tokens", type=_COUNT, metavar="N", help="Its KV capacity, over all ranks.")
@click.option(
    "--manifest", "manifest_file", type=_FILE, help="Its deployment, for GPUs and parallelism."
)
@click.option(
    "--log", "log_file", type=_FILE, help="With --manifest: its log, for the KV capacity."
)
@click.option(
    "--phase",
    type=RoleChoice("prefill", "decode", "both"),
    help="By default, both.",
)
@click.option(
    "--max_prompt_tokens",
    type=_COUNT,
    metavar="N",
    help="By default, prompts grow to the context limit, or until one takes 4 s.",
)
@click.option("--max_concurrency", type=_COUNT, metavar="N", default=256, help="By default, 256.")
@click.option("--api_key", envvar="DISAGG_WORKER_API_KEY", show_envvar=True, help="The worker's.")
@click.option("--ca_file", type=_FILE, help="The certificates to trust for https.")
@click.option(
    "--timeout", type=FINITE, default=600, help="Seconds for one request. By default, 600."
)
def profile(
    url: str | None,
    config_file: Path | None,
    output: Path,
    manifest_file: Path | None,
    log_file: Path | None,
    phase: "Phase | None",
    max_prompt_tokens: int | None,
    max_concurrency: int,
    api_key: str | None,
    ca_file: Path | None,
    timeout: float,
    **flags: Any,
) -> None:
    """Measure how fast a worker prefills and decodes."""
    from disagg_server.common.config.load import override
    from disagg_server.common.config.proxy import ProxySettings
    from disagg_server.planner.profile.model import PHASES
    from disagg_server.planner.profile.run import ProfileRun
    from disagg_server.planner.profile.sweep import Limits

    if (url is None) == (config_file is None):
        raise click.UsageError("Give either --url, for a running worker, or -c, to start one.")
    if log_file and not manifest_file:
        raise click.UsageError(
            "--log needs --manifest, which says how many ranks have such a cache. "
            "Without one, give the total as --kv_tokens."
        )
    try:
        settings = override(
            ProxySettings(), worker_api_key=api_key, worker_ca_file=ca_file, request_timeout=timeout
        )
    except StartupError as error:
        raise click.UsageError(str(error).replace("worker_", "--")) from None
    given = {key: value for key, value in flags.items() if value is not None}
    phases = [each for each in PHASES if each == phase] or PHASES
    if manifest_file:
        given = _deployed(manifest_file, log_file, phases) | given
    limits = Limits(phases, max_prompt_tokens, max_concurrency)
    try:
        if config_file is None:
            ProfileRun(output, limits, _say).measure(_address(url or ""), settings, given)
            click.echo(f"The profile is in {output}")
            return
        config, workers = _workers(config_file)
        for role, worker in workers.items():
            file, own = output, limits
            if len(workers) > 1 and phase in PHASES:
                if role != phase:
                    continue
            elif len(workers) > 1:
                file = output.with_stem(f"{output.stem}.{role}")
                own = limits if phase else replace(limits, phases=[role])
            run = ProfileRun(file, own, _say)
            with _started(config, worker) as address:
                run.measure(address, settings, _facts(worker) | given)
            click.echo(f"The profile is in {file}")
    except Stopped as stop:
        raise SystemExit(128 + stop.signal_number) from None


def _address(url: str) -> str:
    from disagg_server.common.config.urls import normalise_url

    try:
        return normalise_url(re.sub(r"/v1(/(chat/)?completions)?/?\s*$", "", url))
    except ValueError as error:
        raise click.BadParameter(f"{error}.", param_hint="--url") from None


def _deployed(
    manifest_file: Path, log_file: Path | None, phases: Sequence["Phase"]
) -> dict[str, Any]:
    from disagg_server.planner.manifest import Manifest, files

    manifest = Manifest.load(manifest_file)
    info = manifest.info()
    workers = [each for each in info.workers if each.role in (*phases, "aggregated")]
    if len({each.parallelism for each in workers}) != 1:
        raise StartupError(
            f"{manifest_file}: its workers differ. Say which one it is with --phase."
        )
    facts: dict[str, Any] = {"engine": info.backend}
    if layout := workers[0].parallelism:
        facts |= {"gpus": layout.gpus, "parallelism": layout.kind}
    else:
        facts["parallelism"] = "mixed"
        if workers[0].gpus_per_node:
            facts["gpus"] = workers[0].nodes * workers[0].gpus_per_node
    if log_file:
        log, _ = files.read(log_file, errors="replace")
        role = workers[0].role
        facts["kv_tokens"] = manifest.kv_capacity(log, role=None if role == "aggregated" else role)
    return facts


def _workers(config_file: Path) -> tuple["Config", dict["Phase", "WorkerPlan"]]:
    """One of each section's workers, or just one if they are alike."""
    from disagg_server.common.config.load import load_config
    from disagg_server.launcher.plan import plan_workers

    loaded = load_config(config_file)
    for warning in loaded.warnings:
        _say(f"Warning: {warning}")
    if loaded.config.gen_only:
        raise StartupError("TRTLLM_DISAGG_BENCHMARK_GEN_ONLY is set. Unset it to profile.")
    plans = plan_workers(loaded.config)
    # In no role, a worker takes whole requests.
    context, generation = (
        replace(plan, name="worker", url=None, roles=("context", "generation"))
        for plan in (plans[0], next(each for each in plans if "generation" in each.roles))
    )
    if context == generation:
        return loaded.config, {"prefill": context}
    return loaded.config, {"prefill": context, "decode": generation}


def _facts(worker: "WorkerPlan") -> dict[str, Any]:
    from disagg_server.planner.profile.launch import facts_of, kept_args

    args = kept_args(worker.args)
    launch = {"model": worker.model, "args": args}
    return facts_of(args) | {"engine": worker.engine, "launch": launch}


@contextlib.contextmanager
def _started(config: "Config", worker: "WorkerPlan") -> Iterator[str]:
    from disagg_server.common.config.load import parse_config
    from disagg_server.common.signals import stop_on_signals
    from disagg_server.launcher.cluster import LocalCluster

    # Not the user's own: its port may be taken, and its registries must not hear of this worker.
    waiting = {"server_start_timeout": config.proxy.server_start_timeout}
    private = parse_config({"hostname": "127.0.0.1", "port": 0, "proxy": waiting}).config
    cluster = LocalCluster(private, [worker], "error")
    cluster.prepare()
    with stop_on_signals(), cluster:
        cluster.start()
        yield cluster.workers[0].url
