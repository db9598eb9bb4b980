"""Detects the workers' engine, and builds its dialect."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from disagg_server.common.config.models import Config
from disagg_server.common.core.engines import ENGINE_BY_OWNER
from disagg_server.common.core.errors import StartupError
from disagg_server.proxy.dialects import trtllm
from disagg_server.proxy.dialects.base import Dialect
from disagg_server.proxy.dialects.sglang import Sglang
from disagg_server.proxy.dialects.vllm.mooncake import Mooncake
from disagg_server.proxy.dialects.vllm.nixl import Nixl
from disagg_server.proxy.dialects.vllm.shared_store import SharedStore

# One for each value of `proxy.kv_connector`.
_VLLM_CONNECTORS: Mapping[str, Callable[[], Dialect]] = {
    "nixl": Nixl,
    "mooncake": Mooncake,
    "shared_store": SharedStore,
}


def recognise(models: Iterable[Mapping[str, Any]], server_info: Mapping[str, Any]) -> str | None:
    """The dialect that a worker's /v1/models and /server_info identify, if any."""
    for model in models:
        if name := ENGINE_BY_OWNER.get(str(model.get("owned_by"))):
            return name
    if "disaggregation_mode" in server_info:
        return "sglang"
    return "trtllm" if trtllm.PARAMS in server_info else None


def fleet_dialect(recognised: Mapping[str, str | None]) -> str | None:
    """The dialect that the workers share. `recognised` is by URL, with None for unknown engines."""
    urls: dict[str, list[str]] = {}
    for url, name in recognised.items():
        if name is not None:
            urls.setdefault(name, []).append(url)
    if len(urls) > 1:
        groups = "; ".join(f"{name} at {', '.join(found)}" for name, found in urls.items())
        raise StartupError(
            f"the fleet is mixed: {groups}. KV cannot pass between engines, so give each "
            "engine's workers a revision or a model name of their own."
        )
    return next(iter(urls), None)


def make_dialect(name: str, config: Config, model_names: Iterable[str] = ()) -> Dialect:
    """Raises `StartupError` if the config asks for something that this engine cannot do."""
    if name == "trtllm":
        if config.gen_only:
            return trtllm.BenchmarkGenerationOnly(config)
        if config.schedule_style == "generation_first":
            return trtllm.GenerationFirst(config)
        return trtllm.ContextFirst(config)
    if config.gen_only:
        raise StartupError(
            f"TRTLLM_DISAGG_BENCHMARK_GEN_ONLY needs TensorRT-LLM workers, not {name}. Unset it."
        )
    if name == "sglang":
        if config.conditional_disagg_config or config.proxy.overflow_prefills:
            raise StartupError(
                "an SGLang decode worker cannot prefill for itself. Remove "
                "conditional_disagg_config and proxy.overflow_prefills."
            )
        return Sglang()
    if config.schedule_style == "generation_first":
        raise StartupError("vLLM has no `schedule_style: generation_first`. Remove that setting.")
    connector = config.proxy.model_settings(model_names).kv_connector
    return _VLLM_CONNECTORS[connector or config.proxy.kv_connector]()
