"""Where in its token ids a cut answer can be continued.

The ids of a stream can run ahead of its text. vLLM holds back the last few characters when there
is a stop string, and its parsers hold back or drop the markers of reasoning and tool calls.
"""

import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from disagg_server.common.core.request import Request
from disagg_server.proxy.pipeline.resume.rules import begun_stops, has_tools, stop_strings
from disagg_server.proxy.pipeline.resume.transcript import Transcript

Detokenize = Callable[[list[int]], Awaitable[str | None]]

_MAX_REWOUND_TOKENS = 32
_may_start_marker = re.compile(r"[<\[{]").search


class CutPoint(NamedTuple):
    """Token ids for the next prompt, and the content and reasoning that they stand for."""

    ids: list[int]
    text: str
    reasoning: str


def last_output(request: Request, said: Transcript) -> CutPoint | None:
    """The ids up to the last output. That is right unless the worker held back some text."""
    if said.ids is None or stop_strings(request):
        return None
    return CutPoint(said.ids[: said.ids_with_output].tolist(), said.text, said.reasoning)


async def find_cut_point(
    request: Request, said: Transcript, detokenize: Detokenize
) -> CutPoint | None:
    """The last point at which the text of the ids is known to be content or reasoning."""
    assert said.ids is not None
    stops, tools = stop_strings(request), has_tools(request)
    if not (stops or tools or said.reasoning or said.several_ids):
        return last_output(request, said)

    ids = said.ids[: None if stops else said.ids_with_output].tolist()
    held_back = max(map(len, stops), default=1) - 1
    # No parser is at work on the end of such an answer.
    plain = bool(said.text) and not tools
    last = said.reasoning if said.in_reasoning else said.text
    whole = await detokenize(ids)
    if whole is None:
        return None
    # SentencePiece drops the space at the start.
    space = " " if (said.reasoning or said.text)[:1] == " " != whole[:1] else ""
    whole = space + whole
    if (start := _start_of_last_part(whole, said)) is None:
        return None

    for count in range(len(ids), max(len(ids) - _MAX_REWOUND_TOKENS, 0), -1):
        text = whole if count == len(ids) else space + (await detokenize(ids[:count]) or "")
        if len(text) <= start:
            return None
        part = text[start:]
        unsent = part[len(last) :]
        if (
            whole.startswith(text)
            and text[-1] != "\ufffd"  # half a character
            and not begun_stops(request, text)  # a worker sees no stop in its prompt
            and len(unsent) <= held_back
            and (plain or not _may_start_marker(unsent))
        ):
            if said.in_reasoning:
                return CutPoint(ids[:count], "", part)
            return CutPoint(ids[:count], part, said.reasoning)
    return None


def _start_of_last_part(whole: str, said: Transcript) -> int | None:
    """Where the reasoning, or else the content after it, starts among the markers in `whole`."""
    if said.in_reasoning:
        return None if said.text else _locate(whole, said.reasoning, 0)
    start = _locate(whole, said.reasoning, 0)
    return None if start is None else _locate(whole, said.text, start + len(said.reasoning))


def _locate(whole: str, part: str, start: int) -> int | None:
    if whole.startswith(part, start):
        return start
    at = whole.find(part, start)
    return at if at >= 0 and whole.find(part, at + 1) < 0 else None
