"""What a checkpoint's JSON files say, and whether we can run it. Needs no numpy."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from disagg_server.common.core.errors import StartupError
from disagg_server.common.tokenizer.files import read_json

Size = Annotated[int, Meta(gt=0)]

# Keys of config.json that change the arithmetic, and the only value of each that we implement.
REQUIRED_VALUES = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
}
ROPE_TYPES = ("default", "linear", "llama3")


class Rope(Struct, frozen=True):
    rope_type: str = "default"
    rope_theta: float = 10_000.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


class LlamaConfig(Struct, frozen=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    rope: Rope
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False

    @property
    def num_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def read_config(folder: Path) -> LlamaConfig:
    path = folder / "config.json"
    values = read_json(path, dict[str, Any])
    for key, required in REQUIRED_VALUES.items():
        if values.get(key) not in (None, required):
            raise StartupError(
                f"{path}: the cpu engine does not support {key}={values[key]!r}, only {required!r}."
            )
    if values.get("quantization_config"):
        raise StartupError(f"{path}: the cpu engine does not support quantization_config.")
    try:
        # transformers 4 writes rope_theta and rope_scaling; 5 merges them into rope_parameters.
        rope = dict(values.get("rope_scaling") or values.get("rope_parameters") or {})
        rope.setdefault("rope_type", rope.get("type", "default"))
        rope.setdefault("rope_theta", values.get("rope_theta", 10_000.0))
        config = msgspec.convert(values | {"rope": rope}, LlamaConfig)
    except (TypeError, ValueError) as error:
        raise StartupError(f"{path}: {error}") from error
    if config.rope.rope_type not in ROPE_TYPES:
        raise StartupError(
            f"{path}: the cpu engine does not support rope_type={config.rope.rope_type!r}, "
            f"only {', '.join(ROPE_TYPES)}."
        )
    return config
