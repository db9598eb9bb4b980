"""TensorRT-LLM's arguments: the flags, overridden by the YAML file."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from disagg_server.worker.engines.flags import flag_name, overlay
from disagg_server.worker.engines.settings import CacheTransceiverConfig, read_worker_file

log = logging.getLogger(__name__)

# Keys that only the cpu and sim engines know. TensorRT-LLM would refuse to start with them.
EMBEDDED_KEYS = ("kv_transfer", "max_body_bytes", "sim")


def merge_arguments(flags: Mapping[str, Any], config: Path | None) -> dict[str, Any]:
    """Merge the file over the flags. Keep nulls: `cuda_graph_config: null` is not the default."""
    written = read_worker_file(config) if config else {}
    # Disaggregated configs write this one at the top level.
    if (fraction := written.pop("free_gpu_memory_fraction", None)) is not None:
        written = overlay({"kv_cache_config": {"free_gpu_memory_fraction": fraction}}, written)
    return overlay(flags, written)


def needed_for_handoffs(*, prefills: bool) -> dict[str, Any]:
    """Defaults for a worker that takes part in hand-offs."""
    # Only this timeout frees an unclaimed hand-off, and TensorRT-LLM 1.2 has no default for it.
    timeout = CacheTransceiverConfig().kv_transfer_timeout_ms
    transceiver = {"backend": "DEFAULT", "kv_transfer_timeout_ms": timeout}
    needed: dict[str, Any] = {"cache_transceiver_config": transceiver}
    if prefills:
        # With the overlap scheduler, older versions refuse every context request.
        needed["disable_overlap_scheduler"] = True
    return needed


def drop_keys(
    arguments: dict[str, Any], keys: Iterable[str], flags: Mapping[str, Any], who: str
) -> None:
    """Remove `keys`, which `who` does not support, and warn about any that were set."""
    if asked := [key for key in keys if arguments.pop(key, None)]:
        names = (flag_name(key) if key in flags else key for key in asked)
        log.warning("%s ignores %s", who, ", ".join(names))
