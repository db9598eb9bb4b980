"""Which models the torch engine serves. Needs no torch, so it can refuse before a download."""

from pathlib import Path
from typing import Any

from disagg_server.common.core.errors import StartupError
from disagg_server.common.core.extras import require_extra
from disagg_server.common.tokenizer.files import read_json
from disagg_server.worker.engines.checkpoint import fetch_checkpoint

MODULES = (
    "huggingface_hub",
    "jinja2",
    "llguidance",
    "numpy",
    "tokenizers",
    "torch",
    "transformers",
)

# Each has a test against transformers. Another family may differ in a way that layers.py would
# silently drop, such as soft-capped scores or interleaved rotary embeddings.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# The other types depend on the longest sequence in a batch, so requests would affect each other.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def fetch_model(name_or_folder: str, *, needs_tokenizer: bool, dummy: bool) -> Path:
    """The folder of a model that the engine can run. With `dummy`, its config.json is enough."""
    require_extra("torch", MODULES, needed_by="the torch engine")
    return fetch_checkpoint(
        name_or_folder,
        check_config,
        needs_tokenizer=needs_tokenizer and not dummy,
        needs_weights=not dummy,
    )


def check_config(folder: Path) -> None:
    """Raise StartupError, with the cause, unless the engine computes this model correctly."""
    path = folder / "config.json"
    values = read_json(path, dict[str, Any])
    rope = values.get("rope_scaling") or values.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise StartupError(f"{path}: the RoPE parameters must be an object.")
    partial = rope.get("partial_rotary_factor") or values.get("partial_rotary_factor") or 1
    for key, value, supported in (
        ("model_type", values.get("model_type"), FAMILIES),
        ("rope_type", rope.get("rope_type") or rope.get("type") or "default", ROPE_TYPES),
        ("hidden_act", values.get("hidden_act", "silu"), ("silu",)),
        ("partial_rotary_factor", partial, (1,)),
    ):
        if value not in supported:
            raise StartupError(
                f"{path}: the torch engine does not support {key}={value!r}, "
                f"only {', '.join(map(str, supported))}."
            )
    for name in values.get("architectures") or ():
        if not str(name).endswith("ForCausalLM"):
            raise StartupError(f"{path}: the torch engine generates text, which {name} does not.")
    for key in ("quantization_config", "dual_chunk_attention_config"):
        if values.get(key):
            raise StartupError(f"{path}: the torch engine does not support {key}.")
