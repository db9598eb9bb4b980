"""`disagg-server serve`: one worker."""

from pathlib import Path
from typing import Any

import click

from disagg_server.cli.options import log_format_option, metadata_server_option
from disagg_server.telemetry.logs import LEVELS, configure_logging


@click.command(context_settings={"show_default": True})
@click.argument("model", required=False)
@click.option(
    "--engine",
    type=click.Choice(["cpu", "sim"], case_sensitive=False),
    default="cpu",
    help="cpu runs a real model; sim simulates one, and needs no download.",
)
@click.option("--host", default="localhost", help="Address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 picks a free port.")
@click.option(
    "--report_addr",
    type=click.Path(dir_okay=False, path_type=Path),
    help="File that receives host:port once the worker is ready.",
)
@click.option("--served_model_name", help="The model's name in replies. By default, MODEL.")
@click.option(
    "--server_role",
    type=click.Choice(["context", "generation"], case_sensitive=False),
    help="The role in which it registers. Any worker serves any type of request.",
)
@click.option(
    "--disagg_cluster_uri",
    metavar="URI",
    help="Register at http://PROXY:PORT or etcd://HOST:PORT. Overrides disagg_cluster.cluster_uri.",
)
@metadata_server_option(help="Register with the metadata server that this YAML file names.")
@click.option(
    "--config",
    "--extra_llm_api_options",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="YAML file of worker arguments, in TensorRT-LLM's spelling.",
)
@click.option("--grpc", is_flag=True, help="Serve trtllm.TrtllmService in place of HTTP.")
@click.option(
    "--remote-prefill-endpoint",
    metavar="URL",
    help="With --grpc: the context worker that does this one's prefill.",
)
@click.option(
    "--log_level",
    type=click.Choice(list(LEVELS), case_sensitive=False),
    default="info",
    help="How much to log.",
)
@log_format_option()
def serve(log_level: str, **options: Any) -> None:
    """Run one worker.

    MODEL is the Hub name or the folder of a Llama-architecture model, by default
    HuggingFaceTB/SmolLM2-135M-Instruct. For the sim engine it is only a name.
    """
    from disagg_server.worker.run import Options, run_worker

    if options["remote_prefill_endpoint"] is not None and not options["grpc"]:
        raise click.UsageError("--remote-prefill-endpoint needs --grpc.")
    configure_logging(log_level)
    run_worker(Options(log_level=log_level, **options))
