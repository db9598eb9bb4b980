"""The interface between the embedded engine and a model, real or simulated.

Outside a model, KV cache is plain bytes in token order, with a fixed size per token. The engine can
therefore slice, cache and send it without knowing its layout.
"""

import struct
import sys
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from disagg_server.worker.engine import Sampling, Token


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """A model's shape and limits, and its defaults for the engine's settings."""

    engine: str
    simulated: bool
    fingerprint: str  # equal for two models only if one can continue from the other's KV cache
    vocab_size: int
    eos_token_ids: frozenset[int]
    kv_bytes_per_token: int
    prefill_chunk: int  # prompt tokens to compute before other requests get a turn
    max_seq_len: int
    default_batch_size: int
    default_cache_tokens: int
    features: frozenset[str] = frozenset()  # sampling features beyond `Draw.banned`
    hidden_size: int = 0
    num_layers: int = 0
    num_heads: int = 0


@dataclass(frozen=True, slots=True)
class Draw:
    """The inputs for sampling the next token, other than the logits."""

    sampling: Sampling
    tokens: Sequence[int]  # the prompt and the output so far
    prompt_length: int
    banned: frozenset[int]
    allowed: bytearray | None = None  # from a grammar: a byte for each token id, 0 to rule it out


class ModelSequence(Protocol):
    """The KV cache of one sequence. After a cancelled call it must not be extended again."""

    async def prefill(self, tokens: Sequence[int]) -> None:
        """Compute a chunk of the prompt that is not the last, without sampling."""

    async def sample(self, tokens: Sequence[int], draw: Draw) -> Token:
        """Compute the prompt's last chunk, or the latest output token, and sample the next."""

    def export(self, start: int, end: int) -> bytes: ...


class Model(Protocol):
    """A model that the embedded engine can run."""

    @property
    def info(self) -> ModelInfo: ...

    def open(self, kv: Sequence[bytes]) -> ModelSequence:
        """Start a sequence from existing KV cache. Each piece holds whole tokens."""


def pack_tokens(tokens: Sequence[int]) -> bytes:
    """Token ids as little-endian int32."""
    return struct.pack(f"<{len(tokens)}i", *tokens)


def unpack_tokens(data: bytes) -> list[int]:
    packed = array("i", data)
    if sys.byteorder == "big":
        packed.byteswap()
    return packed.tolist()
