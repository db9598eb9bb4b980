"""The Llama forward pass."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from disagg_server.worker.engines.cpu.config import LlamaConfig
from disagg_server.worker.engines.cpu.weights import Floats, Weights

PANEL_ROWS = 64


class KvCache:
    """One sequence's keys and values, as [layer, key or value, head, token, channel].

    As bytes, the token axis comes first, so that pieces can be joined end to end.
    """

    def __init__(self, config: LlamaConfig) -> None:
        shape = config.num_hidden_layers, 2, config.num_kv_heads, 0, config.head_size
        self.data: Floats = np.empty(shape, np.float32)
        self.length = 0

    def reserve(self, num_tokens: int) -> None:
        layers, _, heads, capacity, channels = self.data.shape
        needed = self.length + num_tokens
        if needed > capacity:
            grown = np.empty((layers, 2, heads, needed + needed // 2, channels), np.float32)
            grown[..., : self.length, :] = self.data[..., : self.length, :]
            self.data = grown

    def load(self, pieces: Sequence[bytes]) -> None:
        layers, _, heads, _, channels = self.data.shape
        arrays = [np.frombuffer(p, "<f4").reshape(-1, layers, 2, heads, channels) for p in pieces]
        self.reserve(sum(map(len, arrays)))
        for array in arrays:
            self.data[..., self.length : self.length + len(array), :] = np.moveaxis(array, 0, 3)
            self.length += len(array)

    def export(self, start: int, end: int) -> bytes:
        return np.ascontiguousarray(
            np.moveaxis(self.data[..., start:end, :], 3, 0), "<f4"
        ).tobytes()


class Llama:
    """A Llama model in NumPy. Its only state is in the caller's `KvCache` objects."""

    def __init__(self, config: LlamaConfig, weights: Weights) -> None:
        self._config = config
        self._weights = weights
        self._frequencies = _rope_frequencies(config)

    def prefill(self, cache: KvCache, tokens: Sequence[int]) -> Floats:
        """Add `tokens` to the cache, and return the logits that follow the last of them."""
        hidden = self._forward([(cache, len(tokens))], tokens, _project_together)
        logits: Floats = _project_each(hidden[-1:], self._weights.head)[0]
        return logits

    def decode(self, caches: Sequence[KvCache], tokens: Sequence[int]) -> Floats:
        """Add one token to each cache, and return a row of logits for each."""
        hidden = self._forward([(cache, 1) for cache in caches], tokens, _project_each)
        return _project_each(hidden, self._weights.head)

    def _forward(
        self,
        spans: Sequence[tuple[KvCache, int]],
        tokens: Sequence[int],
        project: Callable[[Floats, Floats], Floats],
    ) -> Floats:
        """`spans` splits `tokens` by sequence: each has a KV cache and its number of new tokens."""
        config = self._config
        heads, kv_heads = config.num_attention_heads, config.num_kv_heads
        positions: list[int] = []
        rows = []
        for cache, count in spans:
            cache.reserve(count)
            rows.append(slice(len(positions), len(positions) + count))
            positions += range(cache.length, cache.length + count)
        angles = np.array(positions, np.float32)[:, None, None] * self._frequencies
        cos, sin = np.cos(angles), np.sin(angles)

        x = self._weights.embedding[list(tokens)]
        for index, layer in enumerate(self._weights.layers):
            qkv = project(self._norm(x, layer.attention_norm), layer.qkv)
            qkv = qkv.reshape(len(x), heads + 2 * kv_heads, config.head_size)
            rotated = _rotate(qkv[:, : heads + kv_heads], cos, sin)
            q, k, v = rotated[:, :heads], rotated[:, heads:], qkv[:, heads + kv_heads :]
            attended = [
                _attend(q[own], k[own], v[own], cache.data[index], cache.length)
                for (cache, _), own in zip(spans, rows, strict=True)
            ]
            x += project(np.concatenate(attended), layer.attention_out)
            gate_up = project(self._norm(x, layer.mlp_norm), layer.gate_up)
            gate, up = (
                gate_up[:, : config.intermediate_size],
                gate_up[:, config.intermediate_size :],
            )
            x += project(_silu(gate) * up, layer.down)
        for cache, count in spans:
            cache.length += count
        return self._norm(x, self._weights.norm)

    def _norm(self, x: Floats, weight: Floats) -> Floats:
        mean_square = np.square(x).sum(axis=-1, keepdims=True) / x.shape[-1]
        normed: Floats = x / np.sqrt(mean_square + self._config.rms_norm_eps) * weight
        return normed


def _project_together(x: Floats, weight: Floats) -> Floats:
    return (weight @ x.T).T  # OpenBLAS is much faster with the long side first


def _project_each(x: Floats, weight: Floats) -> Floats:
    """Multiply row by row, so that a row's rounding never depends on the rest of the batch.

    The weight is read in panels that stay in the CPU's cache while every row uses them.
    """
    panels = weight.reshape(-1, 1, math.gcd(len(weight), PANEL_ROWS), weight.shape[1])
    return (panels @ x[:, :, None]).transpose(1, 0, 2, 3).reshape(len(x), -1)


def _attend(q: Floats, k: Floats, v: Floats, cache: Floats, start: int) -> Floats:
    """Causal attention for new tokens, given as [token, head, channel], which it also caches."""
    count, heads, channels = q.shape
    end = start + count
    keys, values = cache[0, :, :end], cache[1, :, :end]
    keys[:, start:], values[:, start:] = k.swapaxes(0, 1), v.swapaxes(0, 1)
    # The query heads that share a KV head are stacked, so that the keys are never repeated.
    stacked = (q * channels**-0.5).swapaxes(0, 1).reshape(len(keys), -1, channels)
    scores = stacked @ keys.swapaxes(1, 2)
    if count > 1:
        future = np.triu(np.full((count, count), -np.inf, np.float32), 1)
        scores.reshape(heads, count, end)[:, :, start:] += future
    scores -= scores.max(axis=-1, keepdims=True)
    np.exp(scores, out=scores)
    mixed: Floats = scores @ values / scores.sum(axis=-1, keepdims=True)
    return mixed.reshape(heads, count, channels).swapaxes(0, 1).reshape(count, -1)


def _rotate(x: Floats, cos: Floats, sin: Floats) -> Floats:
    half = x.shape[-1] // 2
    first, second = x[..., :half], x[..., half:]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _silu(x: Floats) -> Floats:
    half = x / 2
    result: Floats = half * (1 + np.tanh(half))  # x * sigmoid(x), in a form that cannot overflow
    return result


def _rope_frequencies(config: LlamaConfig) -> Floats:
    rope = config.rope
    frequencies = rope.rope_theta ** -(np.arange(0, config.head_size, 2) / config.head_size)
    if rope.rope_type == "linear":
        frequencies /= rope.factor
    elif rope.rope_type == "llama3":
        # Low frequencies are divided by `factor`, high ones are kept, and the rest interpolated.
        turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
        frequencies *= kept + (1 - kept) / rope.factor
    return np.asarray(frequencies, np.float32)
