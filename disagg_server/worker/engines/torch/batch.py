"""A step's tokens and block tables, packed into one buffer that takes one copy to the device."""

from array import array
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from disagg_server.worker.engines.torch.sequence import Chunk

# Decoding cuts the batch's contexts into about this many spans, so that a few long sequences
# still occupy the whole GPU. A span is a multiple of the kernel's keys for one iteration.
NUM_SPANS, SPAN_MULTIPLE = 64, 128


class Tile(NamedTuple):
    """The work of one attention program: consecutive queries of a sequence, and a range of keys."""

    row: int  # of the first query, in the batch
    num_queries: int  # 0 for padding
    position: int  # of the first query, in its sequence
    table: int  # where the sequence's blocks start in `Batch.tables`
    first_key: int
    end_key: int


TILE_FIELDS = len(Tile._fields)


class Shape(NamedTuple):
    """The sizes of a batch, with padding. A CUDA graph is captured for one shape."""

    tokens: int
    decodes: int  # sequences that compute one token; they take the first rows
    prefill_tiles: int


@dataclass(frozen=True, slots=True)
class Batch:
    """The inputs of a step, as int32 tensors on the device."""

    tokens: torch.Tensor  # negative for one that is pending: `~Sequence.pending`
    positions: torch.Tensor
    slots: torch.Tensor  # where each token's KV is stored; -1 for padding
    spans: torch.Tensor  # for each decoding sequence, its first decode tile and how many it has
    decode_tiles: torch.Tensor
    prefill_tiles: torch.Tensor
    tables: torch.Tensor  # the block tables, one after another
    tokens_per_block: int


def slots_of(blocks: "array[int]", start: int, end: int, size: int) -> NDArray[np.int32]:
    """Where in the cache the tokens from `start` to `end` of a sequence are."""
    table = np.array(blocks[start // size : -(-end // size)], np.int32)
    slots = (table[:, None] * size + np.arange(size, dtype=np.int32)).ravel()
    return np.asarray(slots[start % size :][: end - start], np.int32)


class BatchBuffer:
    """Its address on the device never changes, as CUDA graphs require."""

    def __init__(
        self,
        device: torch.device,
        tokens_per_block: int,
        tile_queries: int,
        max_batch_size: int,
        max_num_tokens: int,
        max_seq_len: int,
    ) -> None:
        self._tokens_per_block = tokens_per_block
        self._tile_queries = tile_queries
        self._max_batch_size = max_batch_size
        tables = max_batch_size * -(-max(max_seq_len, max_num_tokens) // tokens_per_block)
        size = self._offsets(self.any_batch_of(max_num_tokens))[-1] + tables
        self._device = torch.zeros(size, dtype=torch.int32, device=device)

    def any_batch_of(self, num_tokens: int) -> Shape:
        """A shape that fits every batch of up to this many tokens."""
        sequences = min(num_tokens, self._max_batch_size)
        return Shape(num_tokens, sequences, num_tokens // self._tile_queries + sequences)

    def exact_shape(self, chunks: list[Chunk]) -> Shape:
        counts = [end - start for _, start, end in chunks]
        tiles = sum(-(-count // self._tile_queries) for count in counts if count > 1)
        return Shape(sum(counts), counts.count(1), tiles)

    def view(self, shape: Shape) -> Batch:
        offsets = self._offsets(shape)
        tokens, positions, slots, spans, decode_tiles, prefill_tiles = (
            self._device[offset : offset + size]
            for offset, size in zip(offsets, self._sizes(shape), strict=False)
        )
        return Batch(
            tokens,
            positions,
            slots,
            spans.view(-1, 2),
            decode_tiles.view(-1, TILE_FIELDS),
            prefill_tiles.view(-1, TILE_FIELDS),
            self._device[offsets[-1] :],
            self._tokens_per_block,
        )

    def fill(self, chunks: list[Chunk], shape: Shape) -> None:
        """Write a step, whose chunks of one token come first."""
        size = self._tokens_per_block
        sections = tokens, positions, slots, spans, decode_tiles, prefill_tiles, tables = [
            array("i") for _ in range(7)
        ]
        context = sum([end for _, start, end in chunks if end - start == 1])
        span = -(-context // (NUM_SPANS * SPAN_MULTIPLE)) * SPAN_MULTIPLE
        tiles = []
        for sequence, start, end in chunks:
            row, table = len(tokens), len(tables)
            tables.extend(sequence.blocks)
            if end - start == 1:
                pending = sequence.pending
                tokens.append(sequence.tokens[start] if pending is None else ~pending)
                positions.append(start)
                slots.append(sequence.blocks[start // size] * size + start % size)
                spans.extend((len(decode_tiles) // TILE_FIELDS, -(-end // span)))
                for key in range(0, end, span):
                    decode_tiles.extend((row, 1, start, table, key, min(key + span, end)))
                continue
            tokens.fromlist(sequence.tokens[start:end])
            positions.frombytes(np.arange(start, end, dtype=np.int32).tobytes())
            slots.frombytes(slots_of(sequence.blocks, start, end, size).tobytes())
            for first in range(start, end, self._tile_queries):
                last = min(first + self._tile_queries, end)
                tiles.append(Tile(row + first - start, last - first, first, table, 0, last))
        # Longest first, so that the GPU does not end on a few long ones.
        for tile in sorted(tiles, key=lambda tile: -tile.end_key):
            prefill_tiles.extend(tile)
        slots.extend([-1] * (shape.tokens - len(slots)))

        offsets = self._offsets(shape)
        used = offsets[-1] + len(tables)
        # A new one each time, since the last step's may not have been copied yet.
        host = torch.empty(used, dtype=torch.int32, pin_memory=self._device.is_cuda)
        values = host.numpy()
        values.fill(0)
        for offset, section in zip(offsets, sections, strict=True):
            values[offset : offset + len(section)] = section
        self._device[:used].copy_(host, non_blocking=True)

    def _sizes(self, shape: Shape) -> list[int]:
        decode_tiles = shape.decodes + NUM_SPANS if shape.decodes else 0
        tiles = [TILE_FIELDS * decode_tiles, TILE_FIELDS * shape.prefill_tiles]
        return [*[shape.tokens] * 3, 2 * shape.decodes, *tiles]

    def _offsets(self, shape: Shape) -> list[int]:
        # Triton compiles a kernel again for each argument that is not aligned to 16 bytes.
        return [0, *accumulate(-(-size // 4) * 4 for size in self._sizes(shape))]
