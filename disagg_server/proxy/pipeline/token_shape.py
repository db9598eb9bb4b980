"""Most events of a stream differ only in their token. Those need no search and no parsing."""

import re
from functools import lru_cache

# All before a token's text, the text, all after its closing quote, and perhaps the token's one id.
_parts = re.compile(
    rb'(data: ?\{[^\n]*?"(?:content|text|reasoning|reasoning_content)": ?")[^"\n]+(?<!\\)"'
    rb'(?:([^\n]*"token_ids": ?\[)\d+(\][^\n]*\n\n)|([^\n]*\n\n))'
).fullmatch
_ends_at_reasoning = re.compile(rb'"reasoning(?:_content)?": ?"$').search
_has_text = re.compile(rb'"(?:content|text)": ?"[^"]').search
_has_logprobs = re.compile(rb'"(?:logprob|token_logprobs)":').search
_MERGED = b'data: {"choices":[{"delta":{"%b":"%b"},"token_ids":[%b],"merged_events":%d}]}\n\n'
_QUOTE, _NEWLINE = b'"\n'
_MAX_EVENT_BYTES, _MAX_TOKEN_BYTES, _MAX_KEPT_BYTES = 1024, 256, 8192


class TokenShape:
    """Learnt from an event that held nothing but a token. It keeps the tokens of those like it."""

    __slots__ = ("_after", "_before", "_end", "_fixed_bytes", "_without_id", "kept")

    def __init__(self, before: bytes, after: bytes, end: bytes, hide_ids: bool) -> None:
        """An event is `before`, a token's text, a quote, `after`, and perhaps an id and `end`."""
        self.kept = bytearray()  # each token's text and id, with a quote after both
        self._before = before
        self._after, self._end, self._without_id = _ending(after, end, hide_ids)
        self._fixed_bytes = len(before) + 1 + len(after) + len(end)

    @classmethod
    def of(cls, event: bytes, hide_ids: bool) -> "TokenShape | None":
        found = _parts(event) if len(event) <= _MAX_EVENT_BYTES else None
        if found is None or _has_logprobs(event):  # the transcript must count those
            return None
        if _ends_at_reasoning(found[1]) and _has_text(event):
            return None  # that text would be in every event like this one, and go unkept
        if found[2]:
            return cls(found[1], found[2], found[3], hide_ids)
        if re.search(rb'token_ids": ?\[', event):
            return None  # several ids would stay in every event like this one, unhidden and unkept
        return cls(found[1], found[4], b"", False)

    @property
    def count(self) -> int:
        return self.kept.count(_QUOTE) // 2

    def take(self, data: bytes) -> bytes | None:
        """What the client should get, if `data` is one event of this shape."""
        # Cheaper than `startswith`. The lengths add up only if every fixed part was there.
        text, _, rest = data.removeprefix(self._before).partition(b'"')
        id = rest.removeprefix(self._after).removesuffix(self._end)
        if (
            len(data) - len(text) - len(id) == self._fixed_bytes
            and (id.isdigit() if self._end else not id)
            and 0 < len(text) < _MAX_TOKEN_BYTES
            and _NEWLINE not in text
            and len(self.kept) < _MAX_KEPT_BYTES
        ):
            self.kept += text + b'"' + id + b'"'
            return self._before + text + self._without_id if self._without_id else data
        return None

    def as_event(self) -> bytes:
        """All that it has kept as one event, for the transcript. It then starts afresh."""
        parts, self.kept = bytes(self.kept).split(b'"'), bytearray()
        text, ids = b"".join(parts[::2]), b",".join(filter(None, parts[1::2]))
        name = b"reasoning" if _ends_at_reasoning(self._before) else b"content"
        return _MERGED % (name, text, ids, len(parts) // 2)


@lru_cache(16)
def _ending(after: bytes, end: bytes, hide_ids: bool) -> tuple[bytes, bytes, bytes]:
    """An engine ends its events alike in every stream. One copy stays in the CPU's cache."""
    without_id = b'"%bnull%b' % (after[:-1], end[1:]) if hide_ids else b""
    return after, end, without_id
