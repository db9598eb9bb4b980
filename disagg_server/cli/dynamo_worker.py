"""`disagg-server dynamo-worker`: one worker behind NVIDIA Dynamo's frontend."""

from pathlib import Path
from typing import Any

import click

from disagg_server.cli.flag_names import RoleChoice
from disagg_server.cli.options import engine_option, log_format_option, log_level_option
from disagg_server.common.logs import configure_logging


def _one_task(_context: click.Context, _option: click.Parameter, tasks: tuple[str, ...]) -> str:
    if len(set(tasks)) > 1:
        raise click.BadParameter(
            f"a worker has one task, but got {' and '.join(dict.fromkeys(tasks))}. "
            "For both phases, give prefill_and_decode."
        )
    return tasks[0]


@click.command("dynamo-worker")
@click.option(
    "--task",
    type=RoleChoice("prefill", "decode", "prefill_and_decode"),
    multiple=True,
    default=["prefill_and_decode"],
    show_default=True,
    callback=_one_task,
    help="A decode worker has its prompts computed by the prefill workers.",
)
@click.option(
    "--endpoint",
    metavar="NAME",
    help="What the frontend calls, as dyn://NAMESPACE.COMPONENT.ENDPOINT. "
    "By default, dyn://dynamo.backend.generate.",
)
@click.option(
    "--remote-prefill-endpoint",
    metavar="NAME",
    help="Where a decode worker finds the prefill workers. "
    "By default, dyn://dynamo.prefill.generate.",
)
@click.option("--model-path", metavar="MODEL", help="The model's Hub name or folder.")
@click.option("--model-name", help="The name that clients ask for. By default, from the path.")
@engine_option("By default, trtllm where it is installed, else cpu.")
@click.option(
    "--tensor-parallel-size",
    type=click.IntRange(1),
    metavar="N",
    help="The GPUs of a trtllm engine. By default, 1.",
)
@click.option(
    "--kv-block-size",
    type=click.IntRange(1),
    metavar="N",
    help="Tokens in a block of KV cache, for the engine and the router. By default, 32.",
)
@click.option(
    "--context-length",
    type=click.IntRange(2),
    metavar="N",
    help="The most tokens in a prompt and its answer. By default, the model's limit.",
)
@click.option(
    "--extra-engine-args",
    metavar="FILE",
    callback=lambda _context, _option, path: Path(path) if path else None,
    help="YAML file of worker arguments, laid over the flags.",
)
@click.option(
    "--publish-events-and-metrics",
    is_flag=True,
    help="Tell Dynamo's KV router what is cached, and how busy the worker is.",
)
@click.option(
    "--host",
    default="localhost",
    show_default=True,
    help="Where a cpu or sim engine listens for the workers that fetch its KV cache.",
)
@log_level_option("info")
@log_format_option()
def dynamo_worker(**options: Any) -> None:
    """Run one worker behind NVIDIA Dynamo's frontend.

    It finds the frontend through Dynamo's own variables, such as DYN_DISCOVERY_BACKEND.
    """
    from disagg_server.worker.frontends.dynamo.run import Options, run_dynamo_worker

    configure_logging(options["log_level"])
    run_dynamo_worker(Options(**options))
