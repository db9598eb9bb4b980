"""Reading a trace file."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from disagg_server.planner.trace.agents import agent_files, read_agents
from disagg_server.planner.trace.blocks import BlockIds, fits
from disagg_server.planner.trace.formats import BLOCKS, OUTPUT, PROMPT, TIME
from disagg_server.planner.trace.model import Trace, TraceError, TraceRequest
from disagg_server.planner.trace.rows import Row, read_rows
from disagg_server.planner.trace.units import read_arrivals
from disagg_server.planner.trace.values import Cell, read_counts

_USUAL_BLOCK_SIZES = tuple(1 << n for n in range(14))


def read_trace(
    path: Path,
    *,
    time_unit: str | None = None,
    tokens_per_block: int | None = None,
    headers: Collection[str] | None = None,
) -> Trace:
    """Errors start with the path. The two units are by default those of the file's format.

    With `headers`, each request also gets its model and those headers, from columns so named.
    """
    try:
        if files := agent_files(path):
            return read_agents(files, tokens_per_block)
        return _parse(path.read_bytes(), time_unit, tokens_per_block, headers)
    except OSError as error:
        raise TraceError(f"{path}: cannot read the file: {error.strerror}") from None
    except TraceError as error:
        raise TraceError(f"{path}: {error}") from None


def _parse(
    data: bytes,
    time_unit: str | None,
    tokens_per_block: int | None,
    headers: Collection[str] | None,
) -> Trace:
    rows = read_rows(data)
    if not rows:
        raise TraceError("has no requests.")
    format = rows[0].format
    if other := next((row for row in rows if row.format != format), None):
        raise TraceError(
            f"line {other.line}: has the columns of the {other.format.name} format, but line "
            f"{rows[0].line} has those of {format.name}, whose units differ. Keep to one format."
        )
    times, prompts, outputs = (
        [Cell(row.line, row.values[name]) for row in rows] for name in (TIME, PROMPT, OUTPUT)
    )
    arrivals, unit, warnings = read_arrivals(times, format, time_unit)
    fields = zip(
        arrivals,
        read_counts("the prompt's length", prompts),
        read_counts("the answer's length", outputs),
        rows,
        strict=True,
    )
    chains = BlockIds()
    requests, lines = [], []
    # The sort is stable: requests that share a timestamp keep the file's order.
    for arrival, prompt_tokens, output_tokens, row in sorted(fields, key=lambda each: each[0]):
        if not prompt_tokens:
            raise TraceError(f"line {row.line}: the prompt's length is 0. Remove that request.")
        blocks = chains.of(_block_ids(row))
        # A worker makes at least the first token.
        request = TraceRequest(
            arrival, prompt_tokens, max(output_tokens, 1), blocks, tenant=_tenant(row)
        )
        requests.append(request if headers is None else _with_headers(request, row, headers))
        lines.append(row.line)
    size = tokens_per_block or format.tokens_per_block
    _check_block_size(requests, lines, size)
    block_size = f", and each of the {BLOCKS} covers {size} tokens" if chains else ""
    note = f"The trace is read in the {format.name} format: timestamps are {unit}{block_size}."
    return Trace(tuple(requests), size, (note, *warnings))


def _tenant(row: Row) -> str:
    given = (value for name, value in row.cells if name.strip().lower() == "tenant")
    return next((str(value).strip() for value in given if value is not None), "")


def _with_headers(request: TraceRequest, row: Row, names: Collection[str]) -> TraceRequest:
    cells = {name.lower(): str(value) for name, value in row.cells if value not in (None, "")}
    headers = {name: cells[name.lower()] for name in names if name.lower() in cells}
    return request._replace(model=cells.get("model"), headers=headers)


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


def _check_block_size(requests: Sequence[TraceRequest], lines: Sequence[int], size: int) -> None:
    for request, line in zip(requests, lines, strict=True):
        if not _fits(request, size):
            fitting = [n for n in _USUAL_BLOCK_SIZES if all(_fits(each, n) for each in requests)]
            fix = "If the trace has another size, give it with --trace_block_size."
            if len(fitting) == 1:
                fix = f"Every line fits --trace_block_size {fitting[0]}."
            raise TraceError(
                f"line {line}: has {len(request.blocks)} {BLOCKS} for {request.prompt_tokens} "
                f"tokens, which does not fit blocks of {size}. {fix}"
            )


def _fits(request: TraceRequest, size: int) -> bool:
    return fits(len(request.blocks), request.prompt_tokens, size)
