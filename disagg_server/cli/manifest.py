"""`disagg-server manifest`: read and edit Dynamo's DynamoGraphDeployment files."""

import dataclasses
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from disagg_server.cli.flag_names import RoleChoice

if TYPE_CHECKING:
    from disagg_server.planner.manifest import Info, Manifest
    from disagg_server.planner.manifest.values import BackendName, Phase

_PHASE = RoleChoice("prefill", "decode")
_COUNT = click.IntRange(1, 65536)
_PATH = click.Path(path_type=Path)

_SIZES = ("tp", "tep", "dep")
# An option, and those of which it needs one.
_NEEDS = {
    "moe": ("target", "sweep", *_SIZES),
    "gpus_per_node": (*_SIZES, "sweep"),
    "role": (*_SIZES, "replicas", "log"),
    "log": ("info",),
    "json": ("info",),
    "sweep": ("output",),
}
_CONFLICTS = {
    "tp": ("tep", "dep"),
    "tep": ("dep",),
    "sweep": (*_SIZES, "replicas", "info"),
    "target": ("role", "replicas"),
}


@click.command()
@click.argument("file", type=_PATH)
@click.option("--target", type=_PHASE, help="Convert to one worker, for profiling this phase.")
@click.option("--moe", is_flag=True, help="The model is a mixture of experts.")
@click.option("--tp", type=_COUNT, metavar="N", help="Tensor parallelism over N GPUs.")
@click.option("--tep", type=_COUNT, metavar="N", help="Tensor and expert parallelism.")
@click.option("--dep", type=_COUNT, metavar="N", help="Data and expert parallelism.")
@click.option(
    "--gpus-per-node",
    type=_COUNT,
    metavar="G",
    help="A larger worker spans nodes. By default, as the manifest shows.",
)
@click.option("--replicas", type=click.IntRange(0), metavar="N", help="The number of workers.")
@click.option(
    "--role", type=_PHASE, help="The workers to size, or whose log it is. By default, all."
)
@click.option("--sweep", metavar="MIN:MAX", help="Write every candidate size into the folder -o.")
@click.option("--info", is_flag=True, help="Print the model, port, roles and sizes.")
@click.option("--log", type=_PATH, metavar="FILE", help="With --info: the KV capacity in this log.")
@click.option("--json", is_flag=True, help="With --info: print one JSON object.")
@click.option(
    "--backend", type=click.Choice(["vllm", "sglang", "trtllm"]), help="By default, it is detected."
)
@click.option("--deployment", metavar="NAME", help="Which one, in a file that has several.")
@click.option("-o", "--output", type=_PATH, metavar="PATH", help="Write the YAML here.")
def manifest(
    file: Path, backend: "BackendName | None", deployment: str | None, **options: Any
) -> None:
    """Read or edit a Dynamo deployment's manifest."""
    from disagg_server.planner.manifest import Manifest

    _check_together(options)
    source = Manifest.load(file, backend=backend, deployment=deployment)
    if options["sweep"] is not None:
        _sweep(source, options)
        return
    result = _edited(source, options)
    report = _report(result, options) if options["info"] else None
    if options["output"]:
        result.save(options["output"])
    if report:
        click.echo(report)
    elif not options["output"]:
        # As bytes, so that line ends pass unchanged.
        click.echo(result.text.encode(), nl=False)


def _check_together(options: dict[str, Any]) -> None:
    given = {name for name, value in options.items() if value is not None and value is not False}

    def spelled(*names: str) -> str:
        return " or ".join(f"--{name.replace('_', '-')}" for name in names)

    for name, conflicts in _CONFLICTS.items():
        if name in given and (other := next((each for each in conflicts if each in given), None)):
            raise click.UsageError(f"{spelled(name)} cannot go with {spelled(other)}.")
    for name, needs in _NEEDS.items():
        if name in given and given.isdisjoint(needs):
            raise click.UsageError(f"{spelled(name)} needs {spelled(*needs)}.")


def _edited(source: "Manifest", options: dict[str, Any]) -> "Manifest":
    from disagg_server.planner.manifest import Parallelism

    kinds: Any = _SIZES
    size = next((Parallelism(kind, options[kind]) for kind in kinds if options[kind]), None)
    role, per_node = options["role"], options["gpus_per_node"]
    if target := options["target"]:
        return source.for_profiling(target, size, moe=options["moe"], gpus_per_node=per_node)
    if size:
        source = source.with_parallelism(size, role=role, gpus_per_node=per_node)
    if options["replicas"] is not None:
        source = source.with_replicas(options["replicas"], role=role)
    return source


def _sweep(source: "Manifest", options: dict[str, Any]) -> None:
    if not (found := re.fullmatch(r"\s*(\d{1,5})\s*:\s*(\d{1,5})\s*", options["sweep"])):
        raise click.BadParameter("must be MIN:MAX in GPUs, as in 1:8.", param_hint="--sweep")
    folder, moe, per_node = options["output"], options["moe"], options["gpus_per_node"]
    phases: list[Phase] = [options["target"]] if options["target"] else ["prefill", "decode"]
    # All are made first, so that a failure leaves no half of a sweep.
    candidates = {
        folder / f"{phase}-{size}.yaml": source.for_profiling(
            phase, size, moe=moe, gpus_per_node=per_node
        )
        for phase in phases
        for size in source.candidates(int(found[1]), int(found[2]), moe=moe)
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise click.ClickException(f"Cannot make the folder {folder}: {error.strerror}.") from None
    for path, candidate in candidates.items():
        candidate.save(path)
        click.echo(path)


def _report(source: "Manifest", options: dict[str, Any]) -> str:
    from disagg_server.planner.manifest import files

    info, tokens = source.info(), None
    if info.model is None:
        raise click.ClickException(
            "The model cannot be found: no worker has a --served-model-name, --model or "
            "--model-path whose value is in the manifest."
        )
    if options["log"]:
        log, _ = files.read(options["log"], errors="replace")
        tokens = source.kv_capacity(log, role=options["role"])
    if options["json"]:
        return json.dumps(dataclasses.asdict(info) | {"kv_capacity": tokens}, indent=2)
    return _as_text(info, tokens)


def _as_text(info: "Info", tokens: int | None) -> str:
    lines = [
        f"Deployment   {info.name} ({info.api_version})",
        f"Backend      {info.backend}",
        f"Model        {info.model}",
        f"Port         {info.port or 'not set in the manifest'}",
    ]
    if tokens is not None:
        lines.append(f"KV capacity  {tokens} tokens")
    rows = [("Worker", "Role", "Replicas", "Parallelism", "Nodes", "GPUs per node")]
    for each in info.workers:
        replicas, gpus = (
            "not set" if n is None else str(n) for n in (each.replicas, each.gpus_per_node)
        )
        size = str(each.parallelism or "mixed or unknown")
        rows.append((each.name, each.role, replicas, size, str(each.nodes), gpus))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join([*lines, "", *table])
