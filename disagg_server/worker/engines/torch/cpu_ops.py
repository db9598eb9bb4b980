"""The engine's operations in plain torch. They run on the CPU, and define what gpu_ops.py does."""

import torch
from torch.nn import functional

from disagg_server.worker.engines.torch.batch import Batch, Tile


def tile_queries(group: int, head_dim: int, dtype: torch.dtype) -> int:
    """The most queries in a prefill tile."""
    return 256


def rms_norm(hidden: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Over the last dimension of [1, tokens, width] or [1, tokens, heads, head_dim]."""
    return functional.rms_norm(hidden, weight.shape, weight, epsilon)


def silu_and_multiply(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    rotation: tuple[torch.Tensor, torch.Tensor],
    cache: torch.Tensor,
    batch: Batch,
    scale: float,
    window: int | None,
) -> torch.Tensor:
    """Rotate the queries and keys, store the keys and values, and attend causally to the cache.

    `query`, `key`, `value` and the result are [tokens, heads, head_dim]. `rotation` is cos and
    sin, each [tokens, head_dim]. `cache` is one layer's: [2, slots, kv_heads, head_dim].
    """
    cos, sin = (part[:, None] for part in rotation)
    query, key = _rotate(query, cos, sin), _rotate(key, cos, sin)
    cache[0, batch.slots], cache[1, batch.slots] = key, value
    output = torch.empty_like(query)
    size = batch.tokens_per_block
    whole_decodes = batch.decode_tiles[batch.spans[:, 0]]  # spans are of no use on a CPU
    for tile in map(Tile._make, whole_decodes.tolist() + batch.prefill_tiles.tolist()):
        rows = slice(tile.row, tile.row + tile.num_queries)
        keys = torch.arange(tile.position + tile.num_queries, device=query.device)
        distance = keys[tile.position :, None] - keys
        visible = (distance >= 0) & (distance < (window or len(keys)))
        slots = batch.tables[tile.table + keys // size] * size + keys % size
        k, v = cache.index_select(1, slots).transpose(1, 2)[:, None]
        output[rows] = functional.scaled_dot_product_attention(
            query[None, rows].transpose(1, 2), k, v, visible, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)
    return output


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin
