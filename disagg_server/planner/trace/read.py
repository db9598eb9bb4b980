"""Reading a trace file."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from disagg_server.planner.trace.agents import is_conversation, read_agents
from disagg_server.planner.trace.blocks import BlockIds, fits
from disagg_server.planner.trace.files import read_files
from disagg_server.planner.trace.formats import BLOCKS, OUTPUT, PROMPT, TIME
from disagg_server.planner.trace.model import (
    STARTS_SECONDS,
    Trace,
    TraceError,
    TraceRequest,
    in_order,
)
from disagg_server.planner.trace.recorded import is_recording, read_recording
from disagg_server.planner.trace.rows import Row, read_rows
from disagg_server.planner.trace.sessions import link, omits_history, with_history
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
        files = read_files(path)
        if recordings := list(filter(is_recording, files)):
            return read_recording(recordings)
        if conversations := list(filter(is_conversation, files)):
            return read_agents(conversations, tokens_per_block)
        if len(files) != 1:
            raise TraceError("holds no recording of the proxy, and no agent conversation.")
        return _parse(files[0].text, time_unit, tokens_per_block, headers)
    except OSError as error:
        raise TraceError(f"{path}: cannot read the file: {error.strerror}") from None
    except TraceError as error:
        raise TraceError(f"{path}: {error}") from None


def _parse(
    text: str,
    time_unit: str | None,
    tokens_per_block: int | None,
    headers: Collection[str] | None,
) -> Trace:
    rows = read_rows(text)
    if not rows:
        raise TraceError("has no requests.")
    format = rows[0].format
    if other := next((row for row in rows if row.format != format), None):
        raise TraceError(
            f"line {other.line}: has the columns of the {other.format.name} format, but line "
            f"{rows[0].line} has those of {format.name}, whose units differ. Keep to one format."
        )
    prompts, outputs = ([Cell(row.line, row.values[n]) for row in rows] for n in (PROMPT, OUTPUT))
    times = {n: Cell(row.line, row.values.get(TIME)) for n, row in enumerate(rows) if row.is_timed}
    seconds, unit, notes = read_arrivals(list(times.values()), format, time_unit)
    arrivals = dict(zip(times, seconds, strict=True))
    lengths = list(
        zip(
            read_counts("the prompt's length", prompts),
            read_counts("the answer's length", outputs),
            strict=True,
        )
    )
    # The sort is stable: requests that share a timestamp keep the file's order.
    order = (
        sorted(arrivals, key=arrivals.__getitem__) if len(times) == len(rows) else range(len(rows))
    )
    chains = BlockIds()
    requests, kept = [], []
    for number in order:
        row, (prompt_tokens, output_tokens) = rows[number], lengths[number]
        if not prompt_tokens and format.logs_failures:
            continue
        if not prompt_tokens:
            raise TraceError(f"line {row.line}: the prompt's length is 0. Remove that request.")
        blocks, arrival = chains.of(_block_ids(row)), arrivals.get(number, 0.0)
        # A worker makes at least the first token.
        request = TraceRequest(
            arrival, prompt_tokens, max(output_tokens, 1), blocks, tenant=_tenant(row)
        )
        requests.append(request if headers is None else _with_headers(request, row, headers))
        kept.append(row)
    if not kept:
        raise TraceError("has only requests that failed.")
    if failed := len(rows) - len(kept):
        notes.append(f"Requests that have no prompt, and are left out as failed: {failed:,}.")
    size = tokens_per_block or format.tokens_per_block
    _check_block_size(requests, [row.line for row in kept], size)
    block_size = f", and each of the {BLOCKS} covers {size} tokens" if chains else ""
    note = f"The trace is read in the {format.name} format: timestamps are {unit}{block_size}."
    requests = link(requests, kept)
    if any(r.follows is None and not row.is_timed for r, row in zip(requests, kept, strict=True)):
        notes.append(f"Sessions with no timestamp start over {STARTS_SECONDS // 60} minutes.")
    if omits_history(requests, kept):
        requests = with_history(requests, kept, size, chains)
        notes.append("As in aiperf, each turn of a session is added to the turns before it.")
    return Trace(in_order(requests), size, (note, *notes))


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
