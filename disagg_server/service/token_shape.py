"""Most events of a stream differ only in their token. Those need no search and no parsing."""

import re
from functools import lru_cache

# All before a token's text, the text, all after it, and perhaps the token's one id.
_parts = re.compile(
    rb'(data: ?\{[^\n]*?"(?:content|text)": ?")[^"\n]+(?<!\\)'
    rb'(?:("[^\n]*"token_ids": ?\[)\d+(\][^\n]*\n\n)|("[^\n]*\n\n))'
).fullmatch
_QUOTE, _NEWLINE = b'"\n'
_MAX_EVENT_BYTES, _MAX_TOKEN_BYTES, _MAX_KEPT_BYTES = 1024, 256, 8192


def shape_of(event: bytes, hide_ids: bool) -> "TokenShape | None":
    """`event` held nothing but output."""
    found = _parts(event) if len(event) <= _MAX_EVENT_BYTES else None
    if found is None:
        return None
    if found[2]:
        return _ShapeWithId(found[1], *_ending(found[2], found[3], hide_ids))
    # Several ids would stay in every event like this one, unhidden and unkept.
    return None if re.search(rb'token_ids": ?\[', event) else TokenShape(found[1], found[4])


class TokenShape:
    """An event that is `before`, a token's text, and `end`. It keeps the tokens that it takes."""

    __slots__ = ("_before", "_end", "_start", "_stop", "kept")

    def __init__(self, before: bytes, end: bytes) -> None:
        self.kept = bytearray()  # each token's text and id, with a quote after both
        self._before, self._end = before, end
        self._start, self._stop = len(before), -len(end)

    @property
    def count(self) -> int:
        return self.kept.count(_QUOTE) // 2

    def take(self, data: bytes) -> bytes | None:
        """What the client should get, if `data` is one event of this shape."""
        text = data[self._start : self._stop]
        if (
            0 < len(text) < _MAX_TOKEN_BYTES
            and data.startswith(self._before)
            and data.endswith(self._end)
            and _QUOTE not in text
            and _NEWLINE not in text
            and len(self.kept) < _MAX_KEPT_BYTES
        ):
            self.kept += text + b'""'
            return data
        return None

    def as_event(self) -> bytes:
        """All that it has kept as one event, for the transcript. It then starts afresh."""
        parts, self.kept = bytes(self.kept).split(b'"'), bytearray()
        text, ids = b"".join(parts[::2]), b",".join(filter(None, parts[1::2]))
        return b'data: {"choices":[{"text":"%b","token_ids":[%b]}]}\n\n' % (text, ids)


class _ShapeWithId(TokenShape):
    """After the text come `between` and the token's id. Every chunk runs this, so it is apart."""

    __slots__ = ("_between", "_hidden")

    def __init__(self, before: bytes, between: bytes, end: bytes, hidden: bytes) -> None:
        """`hidden`, unless it is empty, is what the client gets after the text."""
        super().__init__(before, end)
        self._between, self._hidden = between, hidden

    def take(self, data: bytes) -> bytes | None:
        text, _, id = data[self._start : self._stop].partition(self._between)
        if (
            0 < len(text) < _MAX_TOKEN_BYTES
            and id.isdigit()
            and data.startswith(self._before)
            and data.endswith(self._end)
            and _QUOTE not in text
            and _NEWLINE not in text
            and len(self.kept) < _MAX_KEPT_BYTES
        ):
            self.kept += text + b'"' + id + b'"'
            return self._before + text + self._hidden if self._hidden else data
        return None


@lru_cache(16)
def _ending(between: bytes, end: bytes, hide_ids: bool) -> tuple[bytes, bytes, bytes]:
    """An engine ends its events alike in every stream. One copy stays in the CPU's cache."""
    return between, end, between[:-1] + b"null" + end[1:] if hide_ids else b""
