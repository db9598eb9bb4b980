"""Loads a transformers model onto the device, and says so if it will not fit."""

import logging
import os
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from disagg_server.common.core.errors import StartupError
from disagg_server.common.tokenizer.files import read_json
from disagg_server.worker.engines.checkpoint import eos_token_ids
from disagg_server.worker.engines.memory import GIB, require_main_memory
from disagg_server.worker.engines.settings import Settings
from disagg_server.worker.engines.torch.batch import Batch
from disagg_server.worker.engines.torch.layers import ATTENTION, fuse

log = logging.getLogger(__name__)

# What a process takes on a GPU outside torch's allocator: its context, and libraries' kernels.
CUDA_CONTEXT_BYTES = 3 * GIB // 4
_FINGERPRINT_SAMPLES = 4096  # from each tensor


@dataclass(frozen=True)
class Model:
    """A causal language model whose attention reads and writes a paged KV cache."""

    module: Any
    device: torch.device
    dtype: torch.dtype
    weight_bytes: int
    fingerprint: str  # equal for two models only if one can continue from the other's KV cache
    eos_token_ids: frozenset[int]

    @property
    def config(self) -> Any:
        return self.module.config

    def cache_shape(self, num_slots: int) -> tuple[int, int, int, int, int]:
        """Layers, keys and values, a slot for each token, KV heads, and the size of a head."""
        config, head_dim = self.config, self.module.model.layers[0].self_attn.head_dim
        return config.num_hidden_layers, 2, num_slots, config.num_key_value_heads, head_dim

    @property
    def kv_bytes_per_token(self) -> int:
        return int(torch.Size(self.cache_shape(1)).numel() * self.dtype.itemsize)

    def hidden_states(
        self, tokens: torch.Tensor, batch: Batch, cache: torch.Tensor
    ) -> torch.Tensor:
        """Compute a step, store its KV in `cache`, and return a row for each token."""
        return self.module.model(
            input_ids=tokens[None],
            position_ids=batch.positions[None],
            use_cache=False,
            paged_batch=batch,
            paged_cache=cache,
        ).last_hidden_state[0]

    def logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.module.lm_head(hidden_states)


def load_model(folder: Path, settings: Settings) -> Model:
    """Onto the first visible GPU, or else the CPU. Raises StartupError."""
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu" and "OMP_NUM_THREADS" not in os.environ:
        # Another worker shares the machine, and idle OpenMP threads spin.
        torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    if device.type == "cpu" and os.environ.get("CUDA_VISIBLE_DEVICES"):
        log.warning("torch %s can use no GPU, so the model runs on the CPU", torch.__version__)
    transformers.logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(folder)
        dtype = _choose_dtype(settings.dtype, config.dtype, device)
        options = {"dtype": dtype, "attn_implementation": ATTENTION}
        with torch.device("meta"):
            weight_bytes = AutoModelForCausalLM.from_config(
                config, **options
            ).get_memory_footprint()
        if device.type == "cpu":
            advice = "Use a GPU, a smaller model or a smaller dtype."
            require_main_memory({"the weights": weight_bytes}, advice)
        elif weight_bytes > (free := free_gpu_bytes(settings)):
            raise does_not_fit(f"its weights take {weight_bytes / GIB:.1f} GiB", free, settings)
        if settings.load_format == "dummy":
            module = _random_weights(config, options, device)
        else:
            module = _read_weights(folder, options).to(device)
    except StartupError:
        raise
    except Exception as error:  # transformers has no common base for a faulty config or checkpoint
        raise StartupError(f"cannot load {folder}: {' '.join(str(error).split())}") from error
    module.eval().requires_grad_(False)
    fingerprint = _fingerprint(folder, module, dtype)
    fuse(module)
    eos = frozenset(id for id in eos_token_ids(folder) if id < config.vocab_size)
    return Model(module, device, dtype, weight_bytes, fingerprint, eos)


def free_gpu_bytes(settings: Settings) -> int:
    """How much more this worker may take."""
    free: int = torch.cuda.mem_get_info()[0]
    if settings.gpu_memory_limit_gib is None:
        return free
    taken: int = torch.cuda.memory_reserved() + CUDA_CONTEXT_BYTES
    return max(0, min(free, int(settings.gpu_memory_limit_gib * GIB) - taken))


def does_not_fit(needs: str, free: int, settings: Settings) -> StartupError:
    card = torch.cuda.get_device_properties(0)
    limit = settings.gpu_memory_limit_gib
    share = f" within this worker's share of {limit:.1f} GiB" if limit else ""
    return StartupError(
        f"the model does not fit on the {card.name} ({card.total_memory / GIB:.1f} GiB): {needs}, "
        f"and {free / GIB:.1f} GiB is free{share}. "
        f"Use a smaller model{', or fewer workers on each GPU' if limit else ''}."
    )


def _choose_dtype(asked: str, stored: torch.dtype | None, device: torch.device) -> torch.dtype:
    if asked != "auto":
        return getattr(torch, asked)
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if stored == torch.float16 else torch.bfloat16


def _random_weights(config: Any, options: dict[str, Any], device: torch.device) -> Any:
    # Seeded, so that the workers of a cluster have the same model.
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), device:
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config, **options)


def _read_weights(folder: Path, options: dict[str, Any]) -> Any:
    module, report = AutoModelForCausalLM.from_pretrained(
        folder, use_safetensors=True, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):  # transformers would leave them random
        raise StartupError(f"{folder}: the weights have no tensor {missing[0]}.")
    return module


def _fingerprint(folder: Path, module: Any, dtype: torch.dtype) -> str:
    config = read_json(folder / "config.json", dict[str, Any])
    digest = sha256(msgspec.json.encode(["torch", str(dtype), config], order="sorted"))
    for _, weight in sorted(module.named_parameters()):
        values = weight.flatten()
        step = len(values) // _FINGERPRINT_SAMPLES | 1  # odd, so as to visit every column
        digest.update(values[::step].float().cpu().numpy().tobytes())
    return digest.hexdigest()
