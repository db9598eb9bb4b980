"""Builds TensorRT-LLM's `LLM`, for the frontends that drive it through the adapter."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from disagg_server.common.core.errors import StartupError
from disagg_server.common.tokenizer.hub_tokenizer import TemplateFailed
from disagg_server.worker.engines.flags import overlay
from disagg_server.worker.engines.settings import Settings, check_settings
from disagg_server.worker.engines.trtllm.arguments import drop_keys, merge_arguments
from disagg_server.worker.engines.trtllm.runtime import count_gpus, describe, explained, load_module

log = logging.getLogger(__name__)

DEFAULTS = {
    "backend": "pytorch",
    "enable_iter_perf_stats": True,  # needed to report KV cache usage
    "kv_cache_config": {"free_gpu_memory_fraction": 0.9},
    "scheduler_config": {
        "capacity_scheduler_policy": "GUARANTEED_NO_EVICT",
        "dynamic_batch_config": {
            "enable_batch_size_tuning": True,
            "enable_max_num_tokens_tuning": False,
            "dynamic_batch_moving_average_window": 128,
        },
    },
}
_FRONTEND_KEYS = ("internal_request_auth_key", "max_body_bytes")
_IGNORED = (
    "allow_request_chat_template",
    "disagg_cluster",
    "kv_transfer",
    "model",  # the frontends would still report MODEL's name and serve its tokenizer
    "num_postprocess_workers",  # they detokenize, and return only the first beam
    "reasoning_parser",
    "sim",
    "skip_tokenizer_init",  # the tokenizer is needed for the EOS id and for stop strings
)


def load_llm(
    model: str, flags: Mapping[str, Any], config: Path | None, log_level: str
) -> tuple[Any, Settings]:
    """Create the LLM, and the frontend's settings. This blocks while the model loads."""
    arguments = overlay(DEFAULTS, merge_arguments(flags, config))
    drop_keys(arguments, _IGNORED, flags, "Behind gRPC or Dynamo, the trtllm engine")
    settings = check_settings(arguments, config, os.environ)
    if arguments["backend"] != "pytorch":
        raise StartupError(
            f"backend is {arguments['backend']}, but behind gRPC or Dynamo it must be pytorch."
        )
    arguments = {key: value for key, value in arguments.items() if key not in _FRONTEND_KEYS}
    arguments = _with_defaults_of(settings, arguments)
    arguments.setdefault("gpus_per_node", count_gpus())

    package = load_module("tensorrt_llm")
    log.info("Engine: trtllm. Loading %s with TensorRT-LLM %s", model, package.__version__)
    with explained():
        load_module("tensorrt_llm.logger").logger.set_level(log_level)
        # This converts nested sections into config objects, since `LLM` does not accept dicts.
        convert = load_module("tensorrt_llm.llmapi.llm_utils").update_llm_args_with_extra_dict
        llm = package.LLM(**convert({"model": model}, arguments))
    if llm.tokenizer is None:
        llm.shutdown()
        raise StartupError(f"TensorRT-LLM found no tokenizer for {model}. Give it as --tokenizer.")
    return llm, settings


def _with_defaults_of(settings: Settings, arguments: dict[str, Any]) -> dict[str, Any]:
    """Give the engine the defaults from `settings`, which the frontends rely on."""
    cache = settings.kv_cache_config
    events = cache.event_buffer_max_size if cache.enable_block_reuse else 0
    agreed: dict[str, Any] = {"kv_cache_config": {"event_buffer_max_size": events}}
    if arguments.get("cache_transceiver_config"):
        # Only this timeout frees an unclaimed hand-off, and some versions have no default.
        timeout = settings.cache_transceiver_config.kv_transfer_timeout_ms
        agreed["cache_transceiver_config"] = {"kv_transfer_timeout_ms": timeout}
    return overlay(arguments, agreed)


class LlmTokenizer:
    """A `Tokenizer` that wraps TensorRT-LLM's, which supports more models than our loader."""

    def __init__(self, llm: Any) -> None:
        self._tokenizer = llm.tokenizer

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool,
        template: str | None,
        variables: Mapping[str, Any],
    ) -> str:
        fixed = {"add_generation_prompt": add_generation_prompt, "chat_template": template}
        options = {**variables, **fixed, "tokenize": False}
        try:
            return str(self._tokenizer.apply_chat_template(list(messages), **options))
        except Exception as error:  # a template may raise anything
            raise TemplateFailed(describe(error)) from error
