"""What a profile keeps of the arguments of a worker that was started for it."""

import math
from collections.abc import Mapping
from typing import Any

from disagg_server.planner.profile.model import Kind

# Named one by one, since other arguments may hold secrets.
_KEPT: Mapping[str, tuple[str, ...] | None] = {
    "max_batch_size": None,
    "max_seq_len": None,
    "max_num_tokens": None,
    "tensor_parallel_size": None,
    "pipeline_parallel_size": None,
    "moe_expert_parallel_size": None,
    "enable_attention_dp": None,
    "kv_cache_config": ("enable_block_reuse", "tokens_per_block", "max_tokens"),
    "sim": (
        "prefill_tokens_per_second",
        "prefill_doubles_at",
        "decode_tokens_per_second",
        "decode_doubles_at",
        "decode_doubles_at_tokens",
    ),
}
_NO_LIMIT = 1e12  # JSON has no infinity


def kept_args(args: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that set a worker's speed, or that it cannot start without."""
    kept: dict[str, Any] = {}
    if isinstance(args.get("tokenizer"), str):
        kept["tokenizer"] = args["tokenizer"]
    for key, inner in _KEPT.items():
        value = args.get(key)
        if inner is None:
            if (plain := _plain(value)) is not None:
                kept[key] = plain
        elif isinstance(value, dict):
            found = {name: _plain(value.get(name)) for name in inner}
            if found := {name: each for name, each in found.items() if each is not None}:
                kept[key] = found
    return kept


def _plain(value: object) -> float | None:
    if isinstance(value, str):  # quoted in the YAML
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
        try:
            value = int(value) if value.isdecimal() else float(value)
        except ValueError:
            return None
    if not isinstance(value, int | float) or value != value:
        return None
    return _NO_LIMIT if value == math.inf else value


def facts_of(args: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `WorkerFacts` that follow from arguments that were kept."""
    tensor, stages = args.get("tensor_parallel_size", 1), args.get("pipeline_parallel_size", 1)
    experts = args.get("moe_expert_parallel_size", 1)
    kind: Kind = "tep" if experts > 1 else "tp"
    if stages > 1 or 1 < experts < tensor:
        kind = "mixed"
    elif args.get("enable_attention_dp"):
        kind = "dep"
    return {
        "gpus": tensor * stages,
        "parallelism": kind,
        "kv_tokens": args.get("kv_cache_config", {}).get("max_tokens"),
    }
