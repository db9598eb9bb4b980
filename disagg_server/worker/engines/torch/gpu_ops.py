"""The operations of cpu_ops.py as Triton kernels, and the copy between two KV caches."""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from disagg_server.worker.engines.torch.batch import TILE_FIELDS, Batch
from disagg_server.worker.engines.torch.ipc import DevicePointer


class Tiling(NamedTuple):
    """How the attention kernel is compiled."""

    rows: int  # queries times the query heads that share a KV head
    keys: int  # in one iteration
    warps: int
    stages: int


DECODE, PREFILL = Tiling(16, 64, 2, 2), Tiling(128, 64, 8, 5)  # from a sweep on an H200
# For wide heads, float32, and cards with less shared memory than a data-centre GPU.
SMALL_DECODE, SMALL_PREFILL = Tiling(16, 32, 4, 2), Tiling(32, 32, 4, 2)


@cache
def tilings(group: int, head_dim: int, dtype: torch.dtype) -> tuple[Tiling, Tiling]:
    """For decode, and for prefill."""
    shared = torch.cuda.get_device_properties(0).shared_memory_per_block_optin
    large = shared >= 160 << 10 and head_dim <= 128 and dtype.itemsize == 2
    decode, prefill = (DECODE, PREFILL) if large else (SMALL_DECODE, SMALL_PREFILL)
    least = triton.next_power_of_2(group)
    return (
        decode._replace(rows=max(decode.rows, least)),
        prefill._replace(rows=max(prefill.rows, least)),
    )


def tile_queries(group: int, head_dim: int, dtype: torch.dtype) -> int:
    return tilings(group, head_dim, dtype)[1].rows // group


def rms_norm(hidden: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    output = hidden.new_empty(hidden.shape)
    width, heads = len(weight), hidden.shape[2:-1].numel()
    padded = {
        "WIDTH_PAD": triton.next_power_of_2(width),
        "HEADS_PAD": triton.next_power_of_2(heads),
    }
    _rms_norm[hidden.shape[1],](
        hidden, weight, output, hidden.stride(1), epsilon, width, heads, num_warps=8, **padded
    )
    return output


def silu_and_multiply(gate_up: torch.Tensor) -> torch.Tensor:
    width = gate_up.shape[-1] // 2
    output = gate_up.new_empty(*gate_up.shape[:-1], width)
    grid = output.numel() // width, triton.cdiv(width, 1024)
    _silu_and_multiply[grid](gate_up, output, WIDTH=width, BLOCK=1024)
    return output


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
    """Overwrites `query`. Within a token, the heads of each input must be contiguous."""
    tokens, heads, dim = query.shape
    kv_heads = key.shape[1]
    keys, values = cache.unbind()
    padded = triton.next_power_of_2
    sizes = {"HEADS": heads, "DIM": dim, "DIM_PAD": max(16, padded(dim))}
    _rotate_and_store[tokens,](
        *(query, key, value, *rotation, batch.slots, keys, values),
        *(query.stride(0), key.stride(0), value.stride(0)),
        KV_HEADS=kv_heads,
        HEADS_PAD=padded(heads),
        KV_HEADS_PAD=padded(kv_heads),
        **sizes,
    )

    def attend(tiles: torch.Tensor, tiling: Tiling, to: torch.Tensor, lse: torch.Tensor) -> None:
        _attend[kv_heads, len(tiles)](
            *(query, keys, values, tiles, batch.tables, to, lse),
            *(query.stride(0), scale * math.log2(math.e)),
            KV_HEADS=kv_heads,
            TILE_FIELDS=TILE_FIELDS,
            PAGE=batch.tokens_per_block,
            WINDOW=window or 0,
            PARTIAL=lse is not None,
            ROWS=tiling.rows,
            KEYS=tiling.keys,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **sizes,
        )

    output = query.new_empty(tokens, heads, dim)
    decode, prefill = tilings(heads // kv_heads, dim, query.dtype)
    if len(batch.prefill_tiles):
        attend(batch.prefill_tiles, prefill, output, None)
    if count := len(batch.decode_tiles):
        partial = query.new_empty(count, heads, dim, dtype=torch.float32)
        lse = partial.new_empty(count, heads)
        attend(batch.decode_tiles, decode, partial, lse)
        _merge[len(batch.spans), heads](partial, lse, batch.spans, output, num_warps=1, **sizes)
    return output


def copy_slots(
    source: DevicePointer, source_size: int, cache: torch.Tensor, slots: torch.Tensor
) -> None:
    """Copy from the slots `slots[:, 0]` of a cache with `source_size` slots, to `slots[:, 1]`."""
    layers, _, size, kv_heads, dim = cache.shape
    row = kv_heads * dim
    _copy_slots[len(slots), layers](
        source, cache, slots, source_size, size, ROW=row, ROW_PAD=triton.next_power_of_2(row)
    )


@triton.jit
def _rms_norm(
    hidden, weight, output, stride, epsilon,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, WIDTH_PAD: tl.constexpr, HEADS_PAD: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads, columns = tl.arange(0, HEADS_PAD)[:, None], tl.arange(0, WIDTH_PAD)[None, :]
    offsets, inside = heads * WIDTH + columns, (heads < HEADS) & (columns < WIDTH)
    x = tl.load(hidden + token * stride + offsets, inside, 0.0).to(tl.float32)
    scale = tl.load(weight + columns, columns < WIDTH).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, 1) / WIDTH + epsilon)[:, None] * scale
    tl.store(output + token * (HEADS * WIDTH) + offsets, normed, inside)


@triton.jit
def _silu_and_multiply(gate_up, output, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + 2 * row * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(output + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _rotate_and_store(
    query, key, value, cosines, sines, slots, keys, values, query_stride, key_stride, value_stride,
    HEADS: tl.constexpr, HEADS_PAD: tl.constexpr, KV_HEADS: tl.constexpr,
    KV_HEADS_PAD: tl.constexpr, DIM: tl.constexpr, DIM_PAD: tl.constexpr,
):  # fmt: skip
    """One program for each token. It works on the two halves of every head."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    HALF: tl.constexpr = DIM // 2
    dims = tl.arange(0, DIM_PAD // 2)[None, :]
    cos = tl.load(cosines + token * DIM + dims, dims < HALF).to(tl.float32)
    sin = tl.load(sines + token * DIM + dims, dims < HALF).to(tl.float32)

    heads = tl.arange(0, HEADS_PAD)[:, None]
    at = query + token * query_stride + heads * DIM + dims
    _rotate(at, at, cos, sin, (heads < HEADS) & (dims < HALF), HALF)

    kv_heads = tl.arange(0, KV_HEADS_PAD)[:, None]
    offsets = kv_heads * DIM + dims
    inside = (kv_heads < KV_HEADS) & (dims < HALF) & (slot >= 0)
    stored = slot * (KV_HEADS * DIM) + offsets
    _rotate(key + token * key_stride + offsets, keys + stored, cos, sin, inside, HALF)
    for half in tl.static_range(2):
        part = tl.load(value + token * value_stride + offsets + half * HALF, inside)
        tl.store(values + stored + half * HALF, part, inside)


@triton.jit
def _rotate(source, target, cos, sin, inside, HALF: tl.constexpr):
    first = tl.load(source, inside).to(tl.float32)
    second = tl.load(source + HALF, inside).to(tl.float32)
    tl.store(target, first * cos - second * sin, inside)
    tl.store(target + HALF, second * cos + first * sin, inside)


@triton.jit
def _attend(
    query, keys, values, tiles, tables, output, lse, query_stride, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, DIM_PAD: tl.constexpr,
    TILE_FIELDS: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr, PARTIAL: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Paged attention with an online softmax, for one `batch.Tile` and one KV head.

    With PARTIAL the tile has only a span of its query's keys, and writes a result for `_merge`.
    """
    kv_head, index = tl.program_id(0), tl.program_id(1)
    tile = tiles + index * TILE_FIELDS
    num_queries = tl.load(tile + 1)
    if num_queries == 0:
        return
    first_row, position, table = tl.load(tile), tl.load(tile + 2), tables + tl.load(tile + 3)
    start, end = tl.load(tile + 4), tl.load(tile + 5)

    GROUP: tl.constexpr = HEADS // KV_HEADS
    queries = tl.arange(0, ROWS) // GROUP
    heads = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    dims = tl.arange(0, DIM_PAD)[None, :]
    inside = (queries < num_queries)[:, None] & (dims < DIM)
    rows = (first_row + queries).to(tl.int64)
    q = tl.load(query + (rows * query_stride + heads * DIM)[:, None] + dims, inside, 0.0)

    # Keys before `unmasked` are visible to every query of the tile.
    if WINDOW:
        start = tl.maximum(start, tl.maximum(position - WINDOW + 1, 0) // KEYS * KEYS)
        unmasked = start
    else:
        unmasked = tl.minimum(position + 1, end) // KEYS * KEYS
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, DIM_PAD], tl.float32)
    for masked in tl.static_range(2):
        low, high = (unmasked, end) if masked else (start, unmasked)
        for first in range(low, high, KEYS):
            columns = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
            # Past the end, the last key is read again: slots that were never written may hold NaN.
            read = tl.minimum(columns, end - 1) if masked else columns
            slots = tl.load(table + read // PAGE).to(tl.int64) * PAGE + read % PAGE
            offsets = ((slots * KV_HEADS + kv_head) * DIM)[:, None] + dims
            k = tl.load(keys + offsets, dims < DIM, 0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if masked:
                distance = (position + queries)[:, None] - columns[None, :]
                visible = (distance >= 0) & (columns < end)[None, :]
                if WINDOW:
                    visible &= distance < WINDOW
                scores = tl.where(visible, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights = tl.exp2(scores * scale - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weights, 1)
            v = tl.load(values + offsets, dims < DIM, 0.0)
            result = tl.dot(weights.to(v.dtype), v, result * decay[:, None], input_precision="ieee")
            peak = new_peak

    total = tl.maximum(total, 1e-30)  # a span may lie wholly outside the window
    if PARTIAL:
        rows = (index + queries).to(tl.int64)
        tl.store(lse + rows * HEADS + heads, peak + tl.log2(total), queries < num_queries)
    at = output + ((rows * HEADS + heads) * DIM)[:, None] + dims
    tl.store(at, result / total[:, None], inside)


@triton.jit
def _merge(
    partial, lse, spans, output, HEADS: tl.constexpr, DIM: tl.constexpr, DIM_PAD: tl.constexpr
):
    """Weigh the spans of one sequence and head by the logarithms of their softmax sums."""
    row, head = tl.program_id(0), tl.program_id(1)
    first, count = tl.load(spans + 2 * row), tl.load(spans + 2 * row + 1)
    if count == 0:
        return
    dims = tl.arange(0, DIM_PAD)
    peak, total = -1e30, 0.0
    result = tl.zeros([DIM_PAD], tl.float32)
    for start in range(0, count, 8):
        some = start + tl.arange(0, 8)
        at = (first + some) * HEADS + head
        logs = tl.load(lse + at, some < count, float("-inf"))
        inside = (some < count)[:, None] & (dims < DIM)[None, :]
        parts = tl.load(partial + at[:, None] * DIM + dims[None, :], inside, 0.0)
        new_peak = tl.maximum(peak, tl.max(logs))
        weights, decay = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights)
        result = result * decay + tl.sum(parts * weights[:, None], 0)
        peak = new_peak
    tl.store(output + (row * HEADS + head) * DIM + dims, result / total, dims < DIM)


@triton.jit(do_not_specialize=["source_size"])
def _copy_slots(
    source, target, slots, source_size, target_size, ROW: tl.constexpr, ROW_PAD: tl.constexpr
):
    """One program for each token and layer."""
    token = tl.program_id(0)
    planes = (2 * tl.program_id(1) + tl.arange(0, 2)).to(tl.int64)[:, None]  # keys and values
    columns = tl.arange(0, ROW_PAD)[None, :]
    read = (planes * source_size + tl.load(slots + 2 * token)) * ROW + columns
    write = (planes * target_size + tl.load(slots + 2 * token + 1)) * ROW + columns
    tl.store(target + write, tl.load(source + read, columns < ROW), columns < ROW)
