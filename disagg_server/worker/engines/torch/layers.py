"""What we put into a transformers model: paged attention, and layers that take fewer kernels.

The architecture stays transformers'. A decode step is several hundred short kernels, so each one
saved in a layer shows in the time between tokens.
"""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AttentionInterface

from disagg_server.worker.engines.torch.batch import Batch

ATTENTION = "disagg_server"  # our name in transformers' registry


@cache
def ops_for(device: torch.device) -> Any:
    """gpu_ops or cpu_ops. A CPU build of torch comes without Triton."""
    name = "gpu_ops" if device.type == "cuda" else "cpu_ops"
    return importlib.import_module(f"{__package__}.{name}")


def fuse(model: nn.Module) -> None:
    """Replace layers of a model that was loaded with `attn_implementation=ATTENTION`."""
    for layer in model.model.layers:
        parts = {name: getattr(layer.self_attn, name) for name in ("q_proj", "k_proj", "v_proj")}
        qkv_proj, start = _merged(*parts.values()), 0
        for name, part in parts.items():
            columns = slice(start, start := start + part.out_features)
            setattr(layer.self_attn, name, _Projection(qkv_proj, columns))
        layer.self_attn.o_proj = _OutputProjection(layer.self_attn.o_proj)
        layer.mlp = _GatedMlp(layer.mlp)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__.endswith("RMSNorm"):
                setattr(parent, name, _RmsNorm(child))
    _defer_rotation(model)
    model.requires_grad_(False)


def _paged_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float,
    paged_batch: Batch,
    paged_cache: torch.Tensor,
    sliding_window: int | None = None,
    **unused: object,
) -> tuple[torch.Tensor, None]:
    """The step is one packed row, so each input is [1, heads, tokens, head_dim]."""
    query, rotation = query  # from `_defer_rotation`
    output = ops_for(key.device).attention(
        *(states[0].transpose(0, 1) for states in (query, key, value)),
        rotation,
        paged_cache[module.layer_idx],
        paged_batch,
        scaling,
        sliding_window,
    )
    return output[None], None


AttentionInterface.register(ATTENTION, _paged_attention)


class _Rotation(NamedTuple):
    cos: torch.Tensor
    sin: torch.Tensor


def _defer_rotation(model: nn.Module) -> None:
    """Leave RoPE to our attention, which applies it while it stores the keys.

    transformers has no hook for that, so we wrap the function in the model's module. The wrapper
    knows our models by their `_Rotation`, and leaves any other in the process as it was.
    """
    model.model.rotary_emb.register_forward_hook(
        lambda module, inputs, output: (_Rotation(*(part[0] for part in output)), None)
    )
    _wrap_rotation(type(model).__module__)


@cache
def _wrap_rotation(module_name: str) -> None:
    module: Any = sys.modules[module_name]
    original: Callable[..., object] = module.apply_rotary_pos_emb

    def rotate(query: object, key: object, cos: object, *args: object, **kwargs: object) -> object:
        if isinstance(cos, _Rotation):
            return (query, cos), key
        return original(query, key, cos, *args, **kwargs)

    module.apply_rotary_pos_emb = rotate


def _merged(*linears: nn.Linear) -> nn.Linear:
    """One layer whose output is those of `linears`, side by side."""
    width, biased = sum(each.out_features for each in linears), linears[0].bias is not None
    merged = nn.Linear(linears[0].in_features, width, biased, device="meta")
    for name, _ in list(merged.named_parameters()):
        joined = torch.cat([getattr(each, name) for each in linears])
        setattr(merged, name, nn.Parameter(joined, requires_grad=False))
    return merged


class _Projection(nn.Module):
    """The queries, keys or values. One product gives all three, and their input keeps it."""

    def __init__(self, qkv_proj: nn.Linear, columns: slice) -> None:
        super().__init__()
        self.qkv_proj = qkv_proj
        self._columns = columns

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if not hasattr(hidden, "qkv"):
            hidden.qkv = self.qkv_proj(hidden)
        return hidden.qkv[..., self._columns]


class _OutputProjection(nn.Module):
    """The last product of attention or of the MLP, which the layer then adds to its residual."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, hidden: torch.Tensor) -> "_Product":
        return _Product(hidden, self.linear)


@dataclass(frozen=True, slots=True)
class _Product:
    """A product that is computed only in `residual + product`, so that one kernel does both."""

    hidden: torch.Tensor
    linear: nn.Linear

    def __radd__(self, residual: torch.Tensor) -> torch.Tensor:
        residual[0].addmm_(self.hidden[0], self.linear.weight.T)
        return residual if self.linear.bias is None else residual.add_(self.linear.bias)


class _RmsNorm(nn.Module):
    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.weight = norm.weight
        self._epsilon = norm.variance_epsilon

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return ops_for(hidden.device).rms_norm(hidden, self.weight, self._epsilon)


class _GatedMlp(nn.Module):
    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.gate_up_proj = _merged(mlp.gate_proj, mlp.up_proj)
        self.down_proj = _OutputProjection(mlp.down_proj)

    def forward(self, hidden: torch.Tensor) -> Any:
        return self.down_proj(ops_for(hidden.device).silu_and_multiply(self.gate_up_proj(hidden)))
