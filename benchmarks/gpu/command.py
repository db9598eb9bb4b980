"""The `gpu` command line."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any

import click
import uvloop

from benchmarks.failures import Failed
from benchmarks.gpu import report, serving
from benchmarks.gpu.clusters import Cluster, deployed
from benchmarks.gpu.models import LLAMA_8B, write_model
from benchmarks.gpu.workloads import Prompts
from benchmarks.scorecard import Scorecard, scored
from benchmarks.verdict import Skipped
from disagg_server.common.core.errors import StartupError

MODEL = "Llama-3.1-8B-shape"
LATENCY_FORMAT, LATENCY_VERSION = "disagg-server-measured-latency", 1

# The steps that each part reports on. report.py has a function of each part's name.
_PARTS = {
    "floors": ["engine"],
    "handoff": ["handoff"],
    "throughput": ["engine", "throughput, disaggregated", "throughput, aggregated"],
    "baselines": ["transformers", "throughput, disaggregated"],
    "mixed": ["mixed, disaggregated", "mixed, aggregated", "mixed, chunked"],
    "routing": ["routing"],
    "profile": ["profile"],
    "latency": ["latency, context", "latency, generation"],
}
# In the order in which they run: each step's deployment, and what it measures there.
_STEPS: dict[str, tuple[str | None, Callable[..., Any] | None]] = {
    "engine": (None, None),
    "transformers": (None, None),
    "handoff": ("disaggregated", serving.handoff),
    "throughput, disaggregated": ("disaggregated", serving.throughput),
    "mixed, disaggregated": ("disaggregated", serving.mixed),
    "routing": ("disaggregated", serving.short_prompts),
    "throughput, aggregated": ("aggregated", serving.throughput),
    "mixed, aggregated": ("aggregated", serving.mixed),
    "latency, context": ("aggregated", partial(serving.role_latency, role="context")),
    "profile": ("aggregated", None),
    "mixed, chunked": ("chunked", serving.mixed),
    "latency, generation": ("generation only", partial(serving.role_latency, role="generation")),
}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(_PARTS)))
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default="bench-gpu",
    show_default=True,
    help="The folder for results.json, profile.json and latency.json.",
)
@scored
def gpu(card: Scorecard, parts: tuple[str, ...], output: Path) -> None:
    """Measure the torch engine on one GPU of 80 GB or more: every part, or those named.

    \b
    floors      A decode step and a prefill, against the card's bandwidth and matmul rate
    handoff     The time that 8k tokens of KV cache add to a request
    throughput  128 streams through the proxy, against the bare engine
    baselines   The same load against transformers' generate and generate_batch
    mixed       Streams beside long prompts: disaggregated, aggregated, and chunked
    routing     kv_cache_aware against load_balancing on short prompts
    profile     `disagg-server profile` of a worker
    latency     TTFT and ITL of each role alone at three loads, to check `simulate` against

    The model has Llama-3.1-8B's shape, and random weights. Exits with 1 if a part fails.
    """
    if (setup := _choose_gpu()) is None:
        card.add(Skipped("this needs an NVIDIA GPU, and nvidia-smi lists none."))
        return
    click.echo(", ".join(f"{name} {value}" for name, value in setup.items()))
    parts = parts or tuple(_PARTS)
    steps = [step for step in _STEPS if any(step in _PARTS[part] for part in parts)]
    results: report.Results = {"setup": setup}
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="disagg-bench-") as folder:
        for step, result in _run(steps, write_model(Path(folder, MODEL), LLAMA_8B), output):
            if isinstance(result, Exception):
                card.add(Failed(f"{step}: {result}"))
            else:
                results[step] = result
                (output / "results.json").write_text(json.dumps(results))
    for part in parts:
        if results.keys() >= set(_PARTS[part]):
            click.echo(f"\n== {part} ==")
            for line in getattr(report, part)(results):
                card.add(line)
    if results.keys() >= set(_PARTS["latency"]):
        _write_latency(results, output / "latency.json")


def _choose_gpu() -> dict[str, str] | None:
    """Keep every process that we start to the first visible GPU, and describe that."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    query = ["nvidia-smi", f"--id={first}", "--query-gpu=name", "--format=csv,noheader"]
    try:
        name = subprocess.run(query, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
    os.environ["CUDA_VISIBLE_DEVICES"] = first
    return {"gpu": name} | {each: version(each) for each in ("torch", "triton", "transformers")}


def _run(steps: list[str], model: Path, output: Path) -> Iterator[tuple[str, Any]]:
    """Each step's result, or its failure. Steps on the same deployment share its workers."""
    prompts = Prompts(LLAMA_8B["vocab_size"])
    for deployment, group in groupby(steps, key=lambda step: _STEPS[step][0]):
        if deployment is None:
            yield from (_attempt(step, _bare, step, model) for step in group)
            continue
        try:
            with deployed(model, deployment) as cluster:
                for step in group:
                    if measure := _STEPS[step][1]:
                        yield _attempt(step, uvloop.run, measure(cluster, prompts))
                    else:
                        yield _attempt(step, _profile, cluster, output / "profile.json")
        except StartupError as error:
            yield deployment, error


def _attempt(step: str, measure: Callable[..., Any], *args: object) -> tuple[str, Any]:
    click.echo(f"{datetime.now():%H:%M:%S} Measuring: {step}", err=True)
    try:
        return step, measure(*args)
    except (Failed, OSError, subprocess.SubprocessError) as error:
        return step, error


def _bare(step: str, model: Path) -> Any:
    file = model.with_name(f"{step}.json")
    command = [sys.executable, "-m", "benchmarks.gpu.bare", step, model, file]
    subprocess.run(command, check=True, timeout=600)
    return json.loads(file.read_text())


def _profile(cluster: Cluster, file: Path) -> str:
    command = [sys.executable, "-m", "disagg_server", "profile", "--url", cluster.workers[0].url]
    command += ["--max_prompt_tokens", "32768", "--output", str(file)]
    subprocess.run(command, check=True, timeout=600)
    return str(file)


def _write_latency(results: report.Results, file: Path) -> None:
    """For `scripts/bench routing accuracy`. Times are in seconds, and a load is one line."""
    head = {
        "format": LATENCY_FORMAT,
        "version": LATENCY_VERSION,
        "measured_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "model": MODEL,
        "setup": results["setup"],
        "request_fields": ["arrival_seconds", "prompt_tokens", "output_tokens"],
    }
    loads = [load for step in _PARTS["latency"] for load in results[step]]
    lines = ",\n".join(f"    {json.dumps(load, separators=(',', ':'))}" for load in loads)
    file.write_text(f'{json.dumps(head, indent=2)[:-2]},\n  "loads": [\n{lines}\n  ]\n}}\n')
