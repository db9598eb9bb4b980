"""Most events of a stream differ only in their token. Those need no search and no parsing."""

import re

# All before a token's text, the text, all after it, and perhaps the token's one id.
_parts = re.compile(
    rb'(data: ?\{[^\n]*?"(?:content|text)": ?")[^"\n]+(?<!\\)'
    rb'(?:("[^\n]*"token_ids": ?\[)\d+\]([^\n]*\n\n)|("[^\n]*\n\n))'
).fullmatch
_QUOTE, _NEWLINE = b'"\n'
_MAX_EVENT_BYTES, _MAX_TOKEN_BYTES, _MAX_TOKENS = 1024, 256, 1024


class TokenShape:
    """Learnt from an event that held nothing but a token. It keeps the tokens of those like it."""

    __slots__ = ("_after", "_before", "_end", "_hide_ids", "_ids", "_start", "_text", "count")

    def __init__(self, before: bytes, after: bytes, end: bytes | None, hide_ids: bool) -> None:
        self.count = 0
        self._before, self._start = before, len(before)
        self._after = after
        self._end = end  # after the id, if there is one
        self._hide_ids = hide_ids
        self._text = bytearray()
        self._ids = bytearray()

    @classmethod
    def of(cls, event: bytes, hide_ids: bool) -> "TokenShape | None":
        found = _parts(event) if len(event) <= _MAX_EVENT_BYTES else None
        if found is None:
            return None
        if found[2]:
            return cls(found[1], found[2], found[3], hide_ids)
        # Several ids would stay in every event like this one, unhidden and unkept.
        return (
            None if re.search(rb'token_ids": ?\[', event) else cls(found[1], found[4], None, False)
        )

    def take(self, data: bytes) -> bytes | None:
        """What the client should get, if `data` is one event of this shape."""
        if not data.startswith(self._before):
            return None
        text, found, rest = data[self._start :].partition(self._after)
        if not found or not 0 < len(text) < _MAX_TOKEN_BYTES or self.count == _MAX_TOKENS:
            return None
        if _QUOTE in text or _NEWLINE in text:
            return None
        if self._end is not None:
            id, _, end = rest.partition(b"]")
            if end != self._end or not id.isdigit():
                return None
            self._ids += id + b","
            if self._hide_ids:
                data = b"%bnull%b" % (data[: -len(rest) - 1], end)
        elif rest:
            return None
        self._text += text
        self.count += 1
        return data

    def as_event(self) -> bytes:
        """All that it has kept as one event, for the transcript. It then starts afresh."""
        event = b'data: {"choices":[{"text":"%b","token_ids":[%b]}]}\n\n' % (
            bytes(self._text),
            bytes(self._ids[:-1]),
        )
        self._text, self._ids, self.count = bytearray(), bytearray(), 0
        return event
