"""Conversations in a table of requests: aiperf's and BurstGPT's sessions, and Bailian's parents."""

from collections.abc import Sequence

from disagg_server.planner.trace.blocks import BlockIds
from disagg_server.planner.trace.formats import CHAT, DELAY, ELAPSED, PARENT, SESSION
from disagg_server.planner.trace.model import (
    STARTS_SECONDS,
    TraceError,
    TraceRequest,
    usual_seconds,
)
from disagg_server.planner.trace.rows import Row
from disagg_server.planner.trace.values import MAX_TOKENS, Cell, read_durations


def link(requests: Sequence[TraceRequest], rows: Sequence[Row]) -> list[TraceRequest]:
    """Give each turn the one that it follows. Turns are in order, and rows may have no time."""
    delays, elapsed = _durations(rows, DELAY), _durations(rows, ELAPSED)
    latest: dict[tuple[str, str | None], int] = {}
    follows = []
    for number, row in enumerate(rows):
        session, chat = row.extra(SESSION), row.extra(CHAT)
        follows.append(latest.get((CHAT, row.extra(PARENT)), latest.get((SESSION, session))))
        latest |= {key: number for key in ((SESSION, session), (CHAT, chat)) if key[1]}
    followed, starts = set(follows), follows.count(None)
    linked: list[TraceRequest] = []
    started = 0
    for number, (request, earlier) in enumerate(zip(requests, follows, strict=True)):
        timed = rows[number].is_timed
        if earlier is None:
            arrival = request.arrival if timed else STARTS_SECONDS * started / starts
            conversation = number if number in followed else None
            linked.append(request._replace(arrival=arrival, conversation=conversation))
            started += 1
            continue
        last = linked[earlier]
        ended = last.arrival + elapsed.get(earlier, usual_seconds(last.output_tokens))
        if number in delays or not timed:
            think_time = delays.get(number, 0) / 1000
        else:
            think_time = max(request.arrival - ended, 0)
        linked.append(
            request._replace(
                arrival=max(request.arrival, last.arrival) if timed else ended + think_time,
                conversation=last.conversation,
                follows=earlier,
                think_time=think_time,
            )
        )
    return linked


def _durations(rows: Sequence[Row], column: str) -> dict[int, float]:
    """Only in a session, for any other trace may have a column of such a name."""
    cells = {
        number: Cell(row.line, row.extra_value(column))
        for number, row in enumerate(rows)
        if row.extra(SESSION) and row.extra(column)
    }
    return dict(zip(cells, read_durations(column, list(cells.values())), strict=True))


def omits_history(requests: Sequence[TraceRequest], rows: Sequence[Row]) -> bool:
    """Whether later turns have only their new tokens, as in aiperf's sessions."""
    later = [
        (each, row) for each, row in zip(requests, rows, strict=True) if each.follows is not None
    ]
    if not any(row.extra(DELAY) or not row.is_timed for _, row in later):
        return False
    repeats = sum(
        bool(each.blocks) and each.blocks[:1] == requests[each.follows or 0].blocks[:1]
        for each, _ in later
    )
    return repeats <= len(later) / 2


def with_history(
    requests: Sequence[TraceRequest], rows: Sequence[Row], size: int, ids: BlockIds
) -> list[TraceRequest]:
    """Each prompt starts with the last one and its answer, which no other conversation has."""
    whole: list[TraceRequest] = []
    for request, row in zip(requests, rows, strict=True):
        tokens, blocks = request.prompt_tokens, request.blocks
        if request.follows is not None:
            last = whole[request.follows]
            tokens += last.prompt_tokens + last.output_tokens
            blocks = last.blocks[: last.prompt_tokens // size]
        if tokens > MAX_TOKENS:
            raise TraceError(f"line {row.line}: its session has over {MAX_TOKENS:,} tokens.")
        own = [("session", request.conversation)] * (tokens // size - len(blocks))
        if request.conversation is not None:
            blocks += ids.of(own, blocks[-1] if blocks else -1)
        whole.append(request._replace(prompt_tokens=tokens, blocks=blocks))
    return whole
