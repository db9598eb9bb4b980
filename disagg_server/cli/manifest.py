"""`disagg-server manifest`: read and edit Dynamo's DynamoGraphDeployment files."""

from pathlib import Path
from typing import Any

import click

_PHASE = click.Choice(["prefill", "decode"])
_COUNT = click.IntRange(1)
_PATH = click.Path(path_type=Path)


@click.command()
@click.argument("file", type=_PATH)
@click.option("--target", type=_PHASE, help="Convert to one worker, for profiling this phase.")
@click.option("--moe", is_flag=True, help="The model is a mixture of experts.")
@click.option("--tp", type=_COUNT, metavar="N", help="Tensor parallelism over N GPUs.")
@click.option("--tep", type=_COUNT, metavar="N", help="Tensor and expert parallelism.")
@click.option("--dep", type=_COUNT, metavar="N", help="Data and expert parallelism.")
@click.option("--gpus-per-node", type=_COUNT, metavar="G", help="A larger worker spans nodes.")
@click.option("--role", type=_PHASE, help="Size only this role. By default, both.")
@click.option("--sweep", metavar="MIN:MAX", help="Write every candidate size into the folder -o.")
@click.option("--info", is_flag=True, help="Print the model, port, roles and sizes.")
@click.option("--log", type=_PATH, metavar="FILE", help="With --info: an engine's log.")
@click.option("--backend", type=click.Choice(["vllm", "sglang", "trtllm"]))
@click.option("-o", "--output", type=_PATH, metavar="PATH", help="Write here, and print nothing.")
def manifest(file: Path, **options: Any) -> None:
    """Read or edit a Dynamo deployment's manifest."""
    raise NotImplementedError
