"""A checkpoint's tensors, checked against its config and widened to float32."""

import math
import zlib
from contextlib import ExitStack
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches numpy bfloat16, without which safetensors cannot read it)
import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from disagg_server.common.core.errors import StartupError
from disagg_server.worker.engines.checkpoint import weight_files
from disagg_server.worker.engines.cpu.config import LlamaConfig
from disagg_server.worker.engines.memory import require_main_memory

Floats = NDArray[np.float32]

DTYPES = ("BF16", "F16", "F32")


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Floats
    qkv: Floats
    attention_out: Floats
    mlp_norm: Floats
    gate_up: Floats
    down: Floats


@dataclass(frozen=True, slots=True)
class Weights:
    embedding: Floats
    layers: list[Layer]
    norm: Floats
    head: Floats
    fingerprint: str


class _Checkpoint:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder = folder
        files = [stack.enter_context(safe_open(folder / n, "numpy")) for n in weight_files(folder)]
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        self.checksum = 0
        shapes = (file.get_slice(name).get_shape() for name, file in self._files.items())
        self.float32_bytes = 4 * sum(map(math.prod, shapes))

    def read(self, module: str, *shape: int) -> Floats:
        name = f"{module}.weight"
        if name not in self._files:
            raise StartupError(f"{self._folder}: the weights have no tensor {name}.")
        header = self._files[name].get_slice(name)
        if header.get_dtype() not in DTYPES:
            raise StartupError(
                f"{self._folder}: the cpu engine does not support {header.get_dtype()} weights "
                f"({name}), only {', '.join(DTYPES)}."
            )
        if tuple(header.get_shape()) != shape:
            raise StartupError(
                f"{self._folder}: {name} has shape {header.get_shape()}, "
                f"but config.json implies {list(shape)}."
            )
        tensor = self._files[name].get_tensor(name)
        self.checksum = zlib.crc32(tensor.view(np.uint8), self.checksum)
        return np.asarray(tensor, dtype=np.float32)


def load_weights(folder: Path, config: LlamaConfig) -> Weights:
    table = config.vocab_size, config.hidden_size
    try:
        with ExitStack() as stack:
            checkpoint = _Checkpoint(folder, stack)
            advice = "Use a smaller model, or `--engine torch` with a GPU."
            require_main_memory({"the weights": checkpoint.float32_bytes}, advice)
            embedding = checkpoint.read("model.embed_tokens", *table)
            layers = [_layer(checkpoint, config, n) for n in range(config.num_hidden_layers)]
            norm = checkpoint.read("model.norm", config.hidden_size)
            head = embedding if config.tie_word_embeddings else checkpoint.read("lm_head", *table)
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read the weights in {folder}: {error}") from error
    fingerprint = sha256(msgspec.json.encode([config, checkpoint.checksum])).hexdigest()
    return Weights(embedding, layers, norm, head, fingerprint)


def _layer(checkpoint: _Checkpoint, config: LlamaConfig, index: int) -> Layer:
    def read(module: str, *shape: int) -> Floats:
        return checkpoint.read(f"model.layers.{index}.{module}", *shape)

    hidden, inner = config.hidden_size, config.intermediate_size
    queries = config.num_attention_heads * config.head_size
    keys = config.num_kv_heads * config.head_size
    sizes = {"q": queries, "k": keys, "v": keys}
    return Layer(
        attention_norm=read("input_layernorm", hidden),
        qkv=np.vstack([read(f"self_attn.{x}_proj", size, hidden) for x, size in sizes.items()]),
        attention_out=read("self_attn.o_proj", hidden, queries),
        mlp_norm=read("post_attention_layernorm", hidden),
        gate_up=np.vstack([read(f"mlp.{x}_proj", inner, hidden) for x in ("gate", "up")]),
        down=read("mlp.down_proj", hidden, inner),
    )
