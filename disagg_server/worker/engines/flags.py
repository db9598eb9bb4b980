"""What a command line says about an engine. Importing this loads no engine."""

import logging
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

log = logging.getLogger(__name__)

ENGINES = ("trtllm", "torch", "cpu", "sim")

# Each argument of TensorRT-LLM's LLM API that has a flag, and how `trtllm-serve` spells that.
FLAGS = {
    "tokenizer": ("--tokenizer",),
    "backend": ("--backend",),
    "load_format": ("--load_format",),
    "max_beam_width": ("--max_beam_width",),
    "max_batch_size": ("--max_batch_size",),
    "max_num_tokens": ("--max_num_tokens",),
    "max_seq_len": ("--max_seq_len",),
    "tensor_parallel_size": ("--tp_size", "--tensor_parallel_size"),
    "pipeline_parallel_size": ("--pp_size", "--pipeline_parallel_size"),
    "context_parallel_size": ("--cp_size", "--context_parallel_size"),
    "moe_expert_parallel_size": ("--ep_size", "--moe_expert_parallel_size"),
    "moe_cluster_parallel_size": ("--cluster_size", "--moe_cluster_parallel_size"),
    "gpus_per_node": ("--gpus_per_node",),
    "kv_cache_config.free_gpu_memory_fraction": (
        "--kv_cache_free_gpu_memory_fraction",
        "--free_gpu_memory_fraction",
    ),
    "num_postprocess_workers": ("--num_postprocess_workers",),
    "trust_remote_code": ("--trust_remote_code",),
    "reasoning_parser": ("--reasoning_parser",),
    "otlp_traces_endpoint": ("--otlp_traces_endpoint",),
    "allow_request_chat_template": ("--allow_request_chat_template",),
}


def default_engine() -> str:
    return "trtllm" if find_spec("tensorrt_llm") else "cpu"


def choose_engine(given: str | None) -> str:
    if given:
        return given
    engine = default_engine()
    state = "installed" if engine == "trtllm" else "not installed"
    log.info("The engine defaults to %s, since TensorRT-LLM is %s", engine, state)
    return engine


def flag_name(key: str) -> str:
    """An argument, as a message names it to someone who gave it as a flag."""
    flag = FLAGS.get(key, [None])[0]
    if flag is None or flag == f"--{key}":
        return flag or key
    return f"{flag} ({key})"


def overlay(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """`over` wins, key by key: a block in both keeps the keys that only `under` has."""
    merged = dict(under)
    for key, value in over.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = overlay(merged[key], value) if both else value
    return merged
