"""Most events of a stream differ only in their token. Those need no search and no parsing."""

import re
from functools import lru_cache

# All before a token's text, the text, all after it, and perhaps the token's one id.
_parts = re.compile(
    rb'(data: ?\{[^\n]*?"(?:content|text)": ?")[^"\n]+(?<!\\)'
    rb'(?:("[^\n]*"token_ids": ?\[)\d+(\][^\n]*\n\n)|("[^\n]*\n\n))'
).fullmatch
_QUOTE, _NEWLINE = b'"\n'
_MAX_EVENT_BYTES, _MAX_TOKEN_BYTES, _MAX_TOKENS = 1024, 256, 1024


class TokenShape:
    """Learnt from an event that held nothing but a token. It keeps the tokens of those like it."""

    __slots__ = ("_before", "_between", "_end", "_end_without_id", "_tokens", "count")

    def __init__(self, before: bytes, between: bytes, end: bytes, hide_ids: bool) -> None:
        """An event is `before`, a token's text, `between` and an id if it has one, and `end`."""
        self.count = 0
        self._before = before
        self._between, self._end, self._end_without_id = _ending(between, end, hide_ids)
        self._tokens = bytearray()  # each one's text and id, with a quote after both

    @classmethod
    def of(cls, event: bytes, hide_ids: bool) -> "TokenShape | None":
        found = _parts(event) if len(event) <= _MAX_EVENT_BYTES else None
        if found is None:
            return None
        if found[2]:
            return cls(found[1], found[2], found[3], hide_ids)
        # Several ids would stay in every event like this one, unhidden and unkept.
        return (
            None if re.search(rb'token_ids": ?\[', event) else cls(found[1], b"", found[4], False)
        )

    def take(self, data: bytes) -> bytes | None:
        """What the client should get, if `data` is one event of this shape."""
        before, end = self._before, self._end
        if not data.startswith(before) or not data.endswith(end) or self.count == _MAX_TOKENS:
            return None
        text, id = data[len(before) : -len(end)], b""
        if self._between:
            text, _, id = text.partition(self._between)
            if not id.isdigit():
                return None
        if not 0 < len(text) < _MAX_TOKEN_BYTES or _QUOTE in text or _NEWLINE in text:
            return None
        self._tokens += b'%b"%b"' % (text, id)
        self.count += 1
        return before + text + self._end_without_id if self._end_without_id else data

    def as_event(self) -> bytes:
        """All that it has kept as one event, for the transcript. It then starts afresh."""
        parts = bytes(self._tokens).split(b'"')
        self._tokens, self.count = bytearray(), 0
        text, ids = b"".join(parts[::2]), b",".join(parts[1::2]) if self._between else b""
        return b'data: {"choices":[{"text":"%b","token_ids":[%b]}]}\n\n' % (text, ids)


@lru_cache(16)
def _ending(between: bytes, end: bytes, hide_ids: bool) -> tuple[bytes, bytes, bytes]:
    """An engine ends its events alike in every stream. One copy stays in the CPU's cache."""
    return between, end, between[:-1] + b"null" + end[1:] if hide_ids else b""
