"""Limits on the depth of JSON and on the number of its parts, checked without parsing it."""

import re
from collections.abc import Iterable, Iterator

from msgspec import Raw

from disagg_server.common.core.bounded import too_complex

TOO_DEEP = "json_too_deep"
# The most lists, objects and strings in a body. Each takes time to scan. No real prompt has more,
# since each would be at least one token.
MAX_PARTS = 1 << 20

_WINDOW = 1 << 16  # bounds the memory of a scan
_SHORT = 2048
_QUOTE = ord('"')
_split_at_quotes = re.compile(rb'"(?<!\\")').split
_AS_SQUARE = bytes.maketrans(b"[{]}", b"[[]]")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_CLOSE_THEN_OPEN = [b"]" * count + b"[" * count for count in (64, 16, 4, 1)]


def nests_deeper(
    body: bytes, values: Iterable[Raw], limit: int, max_parts: int = MAX_PARTS
) -> bool:
    """Whether a valid JSON object nests deeper than `limit`, counting itself as one level.

    `values` are its top-level values.
    Raises `ApiError` if the scan meets more than `max_parts` lists, objects and strings.
    """
    if len(body) <= 2 * limit or not _opens_more(body, limit):
        return False
    marks = 0
    for raw in values:
        if len(raw) < 2 * limit or (view := memoryview(raw))[0] == _QUOTE:
            continue
        depth = 0
        for brackets, quotes in _outside_strings(view):
            marks += len(brackets) + quotes
            if marks > 2 * max_parts:
                raise too_complex(
                    f"The request has more than {max_parts} lists, objects and strings."
                )
            opened = brackets.count(b"[")
            if depth + opened >= limit and depth + _greatest_rise(brackets) >= limit:
                return True
            depth += 2 * opened - len(brackets)
    return False


def _opens_more(text: bytes, limit: int) -> bool:
    """Whether `text` has more than `limit` opening brackets, without which it cannot be too deep.

    Long text uses `find`, which is memchr and far faster than `count` over long gaps.
    """
    if len(text) < _SHORT:
        return text.count(b"{") + text.count(b"[") > limit
    find = text.find
    for bracket in b"{[":
        at = find(bracket)
        while at >= 0:
            limit -= 1
            if limit < 0:
                return True
            at = find(bracket, at + 1)
    return False


def _outside_strings(text: memoryview) -> Iterator[tuple[bytes, int]]:
    """For each window of `text`: its brackets, all made square, and its number of quotes."""
    start = in_string = 0
    while start < len(text):
        window = bytes(text[start : start + _WINDOW])
        start += _WINDOW
        if b"\\" in window:
            window = window.replace(b"\\\\", b"")  # every backslash left escapes what follows it
            start += window.endswith(b"\\")
        pieces = _split_at_quotes(window)
        quotes = len(pieces) - 1
        yield b"".join(pieces[in_string::2]).translate(_AS_SQUARE, _NOT_BRACKETS), quotes
        in_string = (in_string + quotes) % 2


def _greatest_rise(brackets: bytes) -> int:
    """The greatest depth that `brackets` reach. Removing each `][` does not change it."""
    while b"][" in brackets:
        for pairs in _CLOSE_THEN_OPEN:
            brackets = brackets.replace(pairs, b"")
    return brackets.count(b"[")
