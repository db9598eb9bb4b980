"""How deeply JSON is nested, found without parsing it."""

import re
from array import array
from collections.abc import Iterable
from itertools import accumulate

from msgspec import Raw

TOO_DEEP = "json_too_deep"

_WINDOW = 1 << 16  # bounds the memory of a scan
_SHORT = 2048
_QUOTE = ord('"')
_split_at_quotes = re.compile(rb'"(?<!\\")').split
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def nests_deeper(body: bytes, values: Iterable[Raw], limit: int) -> bool:
    """`body` is a valid JSON object, which counts as one level, and `values` are its values."""
    if len(body) <= 2 * limit or not _opens_more(body, limit):
        return False
    for raw in values:
        if len(raw) >= 2 * limit:
            view = memoryview(raw)
            if view[0] != _QUOTE and _reaches(view, limit):
                return True
    return False


def _opens_more(text: bytes, limit: int) -> bool:
    """Depth needs brackets. `find` is memchr, which over long gaps is far faster than `count`."""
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


def _reaches(text: memoryview, limit: int) -> bool:
    depth = start = in_string = 0
    while start < len(text):
        window = bytes(text[start : start + _WINDOW])
        start += _WINDOW
        if b"\\" in window:
            window = window.replace(b"\\\\", b"")  # every backslash left escapes what follows it
            start += window.endswith(b"\\")
        pieces = _split_at_quotes(window)
        brackets = b"".join(pieces[in_string::2]).translate(_STEPS, _NOT_BRACKETS)
        in_string = (in_string + len(pieces) - 1) % 2
        opened = brackets.count(1)
        if depth + opened >= limit and depth + max(accumulate(array("b", brackets))) >= limit:
            return True
        depth += 2 * opened - len(brackets)
    return False
