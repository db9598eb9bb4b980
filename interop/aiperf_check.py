"""`scripts/interop aiperf`: profile, plan, launch the plan, and let aiperf judge it."""

import json
import math
import random
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import yaml

from benchmarks.envs import ensure_env
from benchmarks.process import Process
from disagg_server.planner.profile.file import read_profile
from disagg_server.planner.sizing.fit import sim_settings
from interop.openapi_check import reported_url

VERSION = "0.13.0"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # aiperf loads one, though the server counts

_COMMAND = [sys.executable, "-m", "disagg_server"]
# Slow, so that the machine's own delays are small beside the simulated ones.
_SPEEDS = {
    "prefill_tokens_per_second": 4000,
    "decode_tokens_per_second": 50,
    "decode_doubles_at": 16,
    "decode_doubles_at_tokens": 20_000,
}
_TOLERANCE = 0.1
_PERCENTILE = 90
_RUN_SECONDS = 900
_SECTIONS = {"prefill": "context_servers", "decode": "generation_servers"}
_METRICS = {"prefill": "time_to_first_token", "decode": "inter_token_latency"}
_TARGET_MS = {"prefill": 1200, "decode": 42}


@dataclass(frozen=True)
class Case:
    tighter: str
    rate: float
    prompt_tokens: int
    output_tokens: int


_CASES = (Case("prefill", 5, 1000, 20), Case("decode", 5, 200, 100))


@click.command()
@click.option("--requests", default=300, show_default=True, help="In each of the four runs.")
@click.option("--seed", default=0, show_default=True, help="Of aiperf's arrivals.")
def aiperf(requests: int, seed: int) -> None:
    """Check that a plan meets its targets under aiperf's load, and that one worker fewer fails."""
    env = ensure_env(f"aiperf-{VERSION}", [f"aiperf=={VERSION}"])
    folder = Path(tempfile.mkdtemp(prefix="interop-aiperf-"))
    click.echo(f"aiperf {VERSION}; logs in {folder}")
    problems = list(_profile(folder))
    for case in _CASES:
        problems += _close_the_loop(case, [str(env / "bin/aiperf")], folder, requests, seed)
    for problem in problems:
        click.echo(f"FAILED {problem}")
    raise SystemExit(bool(problems))


def _profile(folder: Path) -> Iterator[str]:
    worker = {"sim": _SPEEDS, "max_seq_len": 2048, "kv_cache_config": {"max_tokens": 32768}}
    (folder / "worker.yaml").write_text(json.dumps({"engine": "sim"} | worker))
    _ours(folder, "profile", "-c", "worker.yaml", "--max_concurrency", "64")
    recovered = sim_settings(read_profile(folder / "profile.json"))
    for name, value in _SPEEDS.items():
        error = recovered.get(name, math.inf) / value - 1
        click.echo(f"{name}: set to {value:g}, recovered {recovered.get(name)} ({error:+.1%})")
        if abs(error) > _TOLERANCE:
            yield f"{name} was not recovered within {_TOLERANCE:.0%}"


def _close_the_loop(
    case: Case, program: list[str], folder: Path, requests: int, seed: int
) -> Iterator[str]:
    flags = ["--rate", case.rate, "--isl", case.prompt_tokens, "--osl", case.output_tokens]
    flags += ["--ttft_ms", _TARGET_MS["prefill"], "--itl_ms", _TARGET_MS["decode"], "--gpus", 8]
    plan = json.loads(_ours(folder, "plan", "profile.json", *flags, "-o", case.tighter, "--json"))
    click.echo(
        f"\n{case.rate} requests/s of {case.prompt_tokens} + {case.output_tokens} tokens: "
        f"{plan['prefill']['workers']} prefill and {plan['decode']['workers']} decode workers. "
        f"{plan['findings'][0]}"
    )
    if plan["tighter"] != case.tighter or plan[case.tighter]["workers"] < 2:
        yield f"the plan should have {case.tighter} tighter, with two workers or more"
        return

    config = yaml.safe_load((folder / case.tighter / "config.yaml").read_text())
    config[_SECTIONS[case.tighter]]["num_instances"] -= 1
    (fewer := folder / f"{case.tighter}-fewer").mkdir()
    (fewer / "config.yaml").write_text(yaml.safe_dump(config))

    measured = _drive(case, program, folder / case.tighter, requests, seed)
    for phase, key in (("prefill", "first_token_seconds"), ("decode", "inter_token_seconds")):
        _show("as planned", phase, plan["expected"][key], measured[phase])
        if measured[phase] > _TARGET_MS[phase]:
            yield f"with {case.tighter} tighter, the plan misses its {_METRICS[phase]} target"
    phase = case.tighter
    measured = _drive(case, program, fewer, requests, seed)
    _show("one fewer", phase, plan[phase]["one_fewer_seconds"], measured[phase])
    if measured[phase] <= _TARGET_MS[phase]:
        yield f"one {phase} worker fewer meets the target too"


def _show(run: str, phase: str, expected: float | None, measured: float) -> None:
    guess = "overload" if expected is None else f"{1000 * expected:,.1f} ms"
    click.echo(
        f"  {run}: {_METRICS[phase]} p{_PERCENTILE} expected {guess}, "
        f"measured {measured:,.1f} ms, target {_TARGET_MS[phase]} ms"
    )


def _drive(
    case: Case, program: list[str], folder: Path, requests: int, seed: int
) -> dict[str, float]:
    """Launch the folder's config. Returns the milliseconds that aiperf reports for each phase."""
    # To the sim engine, each of these letters is one token.
    draw = random.Random(seed).choices
    prompts = ("".join(draw(string.ascii_uppercase, k=case.prompt_tokens)) for _ in range(requests))
    rows = ({"text": text, "output_length": case.output_tokens} for text in prompts)
    (folder / "prompts.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))

    up = [*_COMMAND, "up", "-c", "config.yaml", "--port", "0", "--report_addr", "address"]
    cluster = Process(up, None, folder / "cluster.log")
    try:
        command = [*program, "profile", "--model", "sim", "--tokenizer", TOKENIZER]
        command += ["--url", reported_url(cluster, folder), "--endpoint-type", "completions"]
        command += ["--streaming", "--use-server-token-count", "--extra-inputs", "ignore_eos:true"]
        command += ["--input-file", "prompts.jsonl", "--custom-dataset-type", "single_turn"]
        command += ["--dataset-sampling-strategy", "sequential", "--request-count", str(requests)]
        command += ["--request-rate", str(case.rate), "--arrival-pattern", "poisson"]
        command += ["--random-seed", str(seed), "--no-gpu-telemetry", "--no-server-metrics"]
        _wait_for([*command, "--ui-type", "none", "--artifact-dir", "aiperf"], folder)
    finally:
        cluster.kill()

    report = json.loads((folder / "aiperf/profile_export_aiperf.json").read_text())
    sent = (
        report["request_count"]["avg"],
        report["input_sequence_length"]["avg"],
        report["output_sequence_length"]["avg"],
    )
    if sent != (requests, case.prompt_tokens, case.output_tokens):
        raise click.ClickException(f"aiperf's load was not the planned one, but {sent}")
    return {phase: report[name][f"p{_PERCENTILE}"] for phase, name in _METRICS.items()}


def _wait_for(command: list[str], folder: Path) -> None:
    process = Process(command, None, folder / "aiperf.log")
    deadline = time.monotonic() + _RUN_SECONDS
    try:
        while not (obituary := process.obituary()) and time.monotonic() < deadline:
            time.sleep(0.5)
    finally:
        process.kill()
    if not obituary or not obituary.startswith("ended with status 0"):
        raise click.ClickException(f"aiperf {obituary or f'did not end in {_RUN_SECONDS} s'}")


def _ours(folder: Path, *arguments: Any) -> str:
    done = subprocess.run(
        [*_COMMAND, *map(str, arguments)], cwd=folder, capture_output=True, text=True
    )
    if done.returncode:
        raise click.ClickException(f"{arguments[0]} failed:\n{done.stdout}{done.stderr[-2000:]}")
    return done.stdout
