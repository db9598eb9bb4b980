"""Most events of a stream differ only in their tokens. Those need no search and no parsing.

Such an event has up to three parts that vary, in this order: the text, its logprobs, and its ids.
The text may be content, reasoning or a tool call's arguments.
"""

import re
from functools import lru_cache

from disagg_server.common.core.fields import BAD_JSON, is_set
from disagg_server.common.core.reply import split_reply
from disagg_server.proxy.pipeline.resume.transcript import count_logprobs

_TEXT = rb'((?:[^"\\\n]++|\\.)++)"'  # to the end of a JSON string that is not empty
_match_text = re.compile(_TEXT).match
_find_texts = re.compile(rb'"(content|text|reasoning(?:_content)?|arguments)": ?"' + _TEXT).finditer
_find_ids = re.compile(rb'"token_ids": ?\[([\d,]*)').search
_are_ids = re.compile(rb"\d+(?:,\d+)*").fullmatch
_has_logprobs = re.compile(rb'"logprobs": ?\{').search
_DELTAS = {
    **dict.fromkeys((b"content", b"text"), b'"content":"%b"'),
    **dict.fromkeys((b"reasoning", b"reasoning_content"), b'"reasoning":"%b"'),
    b"arguments": b'"tool_calls":["%b"]',
}
_MERGED = (
    b'data: {"choices":[{"delta":{%b},"token_ids":[%b],'
    b'"merged_events":%d,"merged_logprobs":%d}]}\n\n'
)
_BACKSLASH, _NEWLINE = b"\\\n"
_MAX_EVENT_BYTES, _MAX_TEXT_BYTES, _MAX_KEPT_BYTES = 8192, 256, 8192


class TokenShape:
    """Learnt from an event that held nothing but output. It keeps the tokens of those like it."""

    __slots__ = (
        *("_after", "_before", "_before_logprobs", "_delta", "_end", "_fixed_bytes"),
        *("_logprobs", "_null_end", "kept"),
    )

    def __init__(
        self, key: bytes, before: bytes, ending: tuple[bytes, ...], hide_ids: bool
    ) -> None:
        """An event is `before`, the text and a quote. `ending` has the three parts that follow.

        The logprobs come after the first, and the ids before the last. Without them it is empty.
        """
        self.kept = bytearray()  # each event's text and ids, with a newline after both
        self._logprobs = 0
        self._delta = _DELTAS[key]
        self._before = before
        self._before_logprobs, self._after, self._end, self._null_end = _shared(ending, hide_ids)
        self._fixed_bytes = len(before) + 1 + sum(map(len, ending))

    @classmethod
    def of(cls, event: bytes, hide_ids: bool) -> "TokenShape | None":
        if len(event) > _MAX_EVENT_BYTES or event.find(b"\n") != len(event) - 2:
            return None
        texts = list(_find_texts(event))
        if len(texts) != 1:  # a second would be in every event like this one, and go unkept
            return None
        before, after = event[: texts[0].start(2)], event[texts[0].end() :]
        before_logprobs = end = b""
        if _has_logprobs(event):
            if (logprobs := _logprobs_of(event)) is None or after.find(logprobs) < 1:
                return None
            before_logprobs, _, after = after.partition(logprobs)
        if _find_ids(before + before_logprobs):
            return None
        if ids := _find_ids(after):
            after, end = after[: ids.start(1)], after[ids.end(1) :]
            if not (ids[1] and end.startswith(b"]")) or _find_ids(end):
                return None
        return cls(texts[0][1], before, (before_logprobs, after, end), hide_ids)

    @property
    def count(self) -> int:
        return self.kept.count(_NEWLINE) // 2

    def take(self, data: bytes) -> bytes | None:
        """What the client should get, if `data` is one event of this shape."""
        # Cheaper than `startswith`. The lengths add up only if every fixed part was there.
        text, _, rest = data.removeprefix(self._before).partition(b'"')
        if _BACKSLASH in text and (found := _match_text(data, len(self._before))):
            if not data.startswith(self._before):
                return None
            text, rest = found[1], data[found.end() :]
        size, logprobs = len(data), b""
        if self._before_logprobs:
            logprobs, _, rest = rest.removeprefix(self._before_logprobs).rpartition(self._after)
            ids = rest.removesuffix(self._end)
        else:
            ids = rest.removeprefix(self._after).removesuffix(self._end)
        if not (
            size - len(text) - len(logprobs) - len(ids) == self._fixed_bytes
            and (ids.isdigit() or _are_ids(ids) if self._end else not ids)
            and 0 < len(text) < _MAX_TEXT_BYTES
            and _NEWLINE not in text
            and size <= _MAX_EVENT_BYTES
            and len(self.kept) < _MAX_KEPT_BYTES
        ):
            return None
        if self._before_logprobs:
            if _NEWLINE in logprobs or (count := count_logprobs(logprobs)) is None:
                return None
            self._logprobs += count
        self.kept += b"%b\n%b\n" % (text, ids)
        if self._null_end:
            return data[: -1 - len(ids) - len(self._end)] + self._null_end
        return data

    def as_events(self) -> bytes:
        """All that it has kept, for the transcript. It then starts afresh.

        They are merged but for the last, since a resume must know how many tokens that had.
        """
        *parts, text, ids, _ = bytes(self.kept).split(b"\n")
        events = _MERGED % (self._delta % text, ids, 1, self._logprobs)
        self.kept, self._logprobs = bytearray(), 0
        if not parts:
            return events
        text, ids = b"".join(parts[::2]), b",".join(filter(None, parts[1::2]))
        return _MERGED % (self._delta % text, ids, len(parts) // 2, 0) + events


def _logprobs_of(event: bytes) -> bytes | None:
    """The JSON of its one choice's logprobs."""
    try:
        (choice,) = split_reply(event.removeprefix(b"data:"))["choices"]
    except (*BAD_JSON, KeyError, ValueError):
        return None
    return bytes(choice["logprobs"]) if is_set(choice, "logprobs") else None


@lru_cache(16)
def _shared(ending: tuple[bytes, ...], hide_ids: bool) -> tuple[bytes, ...]:
    """An engine ends its events alike in every stream. One copy stays in the CPU's cache."""
    return *ending, b"null" + ending[-1][1:] if hide_ids and ending[-1] else b""
