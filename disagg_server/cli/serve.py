"""`disagg-server serve`: one worker."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from disagg_server.cli.flag_names import RoleChoice
from disagg_server.cli.options import (
    Command,
    engine_option,
    log_format_option,
    metadata_server_option,
)
from disagg_server.common.core.labels import DEFAULT_REVISION, revision_name
from disagg_server.common.logs import LEVELS, configure_logging
from disagg_server.worker.engines.flags import FLAGS


def _argument(key: str, help: str, **details: Any) -> Callable[[Command], Command]:
    """The flag of an engine's argument. It is None unless given, so that engines can tell."""
    return click.option(*FLAGS[key], key.rpartition(".")[2], default=None, help=help, **details)


def _count(key: str, help: str, least: int = 1) -> Callable[[Command], Command]:
    return _argument(key, help, type=click.IntRange(least), metavar="N")


def _fraction(_context: click.Context, _option: click.Parameter, value: float | None) -> Any:
    if value is not None and not 0 < value <= 1:  # FloatRange lets nan through
        raise click.BadParameter(f"{value} is not above 0 and at most 1.")
    return value


@click.command(context_settings={"show_default": True})
@click.argument("model", required=False)
@engine_option("By default, trtllm where it is installed, else cpu.")
@click.option("--host", default="localhost", help="Address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 picks a free port.")
@click.option(
    "--report_addr",
    type=click.Path(dir_okay=False, path_type=Path),
    help="File that receives the worker's host:port.",
)
@click.option("--served_model_name", help="The model's name in replies. By default, MODEL.")
@click.option(
    "--server_role",
    type=RoleChoice("context", "generation"),
    help="The role in which it registers; prefill and decode work too. "
    "Any worker serves any type of request.",
)
@click.option(
    "--served_revision",
    type=revision_name,
    default=DEFAULT_REVISION,
    metavar="NAME",
    help="The revision under which it registers. The proxy pairs only workers of one revision.",
)
@click.option(
    "--disagg_cluster_uri",
    metavar="URI",
    help="Register at http://PROXY:PORT or etcd://HOST:PORT. Overrides disagg_cluster.cluster_uri.",
)
@metadata_server_option(help="Register with the metadata server that this YAML file names.")
@click.option("--grpc", is_flag=True, help="Serve trtllm.TrtllmService in place of HTTP.")
@click.option(
    "--remote-prefill-endpoint",
    metavar="URL",
    help="With --grpc: the context worker that does this one's prefill.",
)
@click.option(
    "-c",
    "--config",
    "--config_file",
    "--extra_llm_api_options",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="YAML file of worker arguments, in TensorRT-LLM's spelling. It overrides the flags below.",
)
@_argument("tokenizer", "A tokenizer's Hub name or folder. By default, MODEL's.")
@_argument("backend", "TensorRT-LLM's backend. By default, pytorch.")
@_argument(
    "load_format",
    "dummy makes random weights from MODEL's config.json, for benchmarks.",
    type=click.Choice(["auto", "dummy"], case_sensitive=False),
)
@_count("max_beam_width", "The most beams in a beam search.")
@_count("max_batch_size", "The most requests that run at once.")
@_count("max_num_tokens", "The most tokens in one step of a batch.")
@_count("max_seq_len", "The most tokens in a prompt and its answer. By default, the model's.", 2)
@_count("tensor_parallel_size", "GPUs that share each layer.")
@_count("pipeline_parallel_size", "Stages that the layers are split into.")
@_count("context_parallel_size", "GPUs that share each sequence.")
@_count("moe_expert_parallel_size", "GPUs that the experts are spread over.")
@_count("moe_cluster_parallel_size", "The expert cluster size.")
@_count("gpus_per_node", "By default, as many as this machine has.")
@_argument(
    "kv_cache_config.free_gpu_memory_fraction",
    "The share of free GPU memory that holds KV cache. By default, 0.9.",
    type=float,
    callback=_fraction,
)
@_count("num_postprocess_workers", "Processes that turn tokens into replies.", 0)
@_argument("trust_remote_code", "Run the code that comes with the model.", is_flag=True)
@_argument("reasoning_parser", "The parser that sets reasoning apart, such as deepseek-r1.")
@_argument("otlp_traces_endpoint", "Where TensorRT-LLM sends its traces.", metavar="URL")
@_argument("allow_request_chat_template", "Accept chat_template in a request.", is_flag=True)
@click.option(
    "--log_level",
    type=click.Choice(list(LEVELS), case_sensitive=False),
    default="info",
    help="How much to log.",
)
@log_format_option()
def serve(**options: Any) -> None:
    """Run one worker.

    MODEL is a Hub name or a folder, by default HuggingFaceTB/SmolLM2-135M-Instruct. For the sim
    engine it is only a name. An engine warns of each flag that it cannot honour.
    """
    if options["remote_prefill_endpoint"] is not None and not options["grpc"]:
        raise click.UsageError("--remote-prefill-endpoint needs --grpc.")
    from disagg_server.worker.run import Options, run_worker

    args: dict[str, Any] = {}
    for key in FLAGS:
        block, _, name = key.rpartition(".")
        if (value := options.pop(name)) is not None and value is not False:
            (args.setdefault(block, {}) if block else args)[name] = value
    configure_logging(options["log_level"])
    run_worker(Options(args=args, **options))
