"""Reading a trace file."""

import re
from collections.abc import Sequence
from pathlib import Path

from disagg_server.planner.trace.model import Trace, TraceError, TraceRequest
from disagg_server.planner.trace.rows import BLOCKS, OUTPUT, PROMPT, TIME, Row, read_rows
from disagg_server.planner.trace.values import Cell, read_counts, read_times

MOONCAKE_BLOCK = 512


def read_trace(
    path: Path, *, time_unit: str | None = None, tokens_per_block: int = MOONCAKE_BLOCK
) -> Trace:
    """Errors start with the path. `time_unit` is that of timestamps that are plain numbers."""
    try:
        return _parse(path.read_bytes(), time_unit, tokens_per_block)
    except OSError as error:
        raise TraceError(f"{path}: cannot read the file: {error.strerror}") from None
    except TraceError as error:
        raise TraceError(f"{path}: {error}") from None


def _parse(data: bytes, time_unit: str | None, tokens_per_block: int) -> Trace:
    rows, is_mooncake = read_rows(data)
    if not rows:
        raise TraceError("has no requests.")
    times, prompts, outputs = (
        [Cell(row.line, row.values[name]) for row in rows] for name in (TIME, PROMPT, OUTPUT)
    )
    fields = zip(
        read_times(times, time_unit or ("ms" if is_mooncake else None)),
        read_counts("the prompt's length", prompts),
        read_counts("the answer's length", outputs),
        rows,
        strict=True,
    )
    chains: dict[tuple[int, int], int] = {}
    requests = []
    # The sort is stable: requests that share a timestamp keep the file's order.
    for arrival, prompt_tokens, output_tokens, row in sorted(fields, key=lambda each: each[0]):
        if not prompt_tokens:
            raise TraceError(f"line {row.line}: the prompt's length is 0. Remove that request.")
        ids = _block_ids(row)
        _check_block_size(row.line, len(ids), prompt_tokens, tokens_per_block)
        # A worker makes at least the first token.
        requests.append(
            TraceRequest(arrival, prompt_tokens, max(output_tokens, 1), _chained(ids, chains))
        )
    return Trace(tuple(requests), tokens_per_block)


def _block_ids(row: Row) -> list[int]:
    value = row.values.get(BLOCKS)
    if value is None:
        return []
    if isinstance(value, str):
        value = re.findall(r"[^\s,;\[\]]+", value)
    if isinstance(value, list):
        if all(type(each) is int for each in value):
            return value
        ids = [re.fullmatch(r"\s*(-?\d{1,40})(\.0*)?\s*", str(each)) for each in value]
        if all(ids):
            return [int(each[1]) for each in ids if each]
    raise TraceError(f"line {row.line}: {BLOCKS} must be a list of whole numbers.")


def _check_block_size(line: int, count: int, prompt_tokens: int, size: int) -> None:
    # A last block that is not full may have an id or not.
    if count and not prompt_tokens // size <= count <= -(-prompt_tokens // size):
        raise TraceError(
            f"line {line}: has {count} {BLOCKS} for {prompt_tokens} tokens, which does not fit "
            f"blocks of {size}. If the trace has another size, give it with --trace_block_size."
        )


def _chained(ids: Sequence[int], chains: dict[tuple[int, int], int]) -> tuple[int, ...]:
    """Ids of our own, since the same block after another prefix is not a cache hit."""
    blocks = []
    parent = -1
    for each in ids:
        parent = chains.setdefault((parent, each), len(chains))
        blocks.append(parent)
    return tuple(blocks)
