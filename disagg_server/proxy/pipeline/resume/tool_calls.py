"""Holds back a stream's tool calls until the answer is complete.

No engine can continue from the middle of a call, since its parser has not seen the call begin. If
the client has had none of it, a cut there is like a cut just before the call, and can be resumed.
"""

from time import monotonic

from disagg_server.common.core.fields import NULL, Fields, split_object
from disagg_server.proxy.pipeline.token_shape import TokenShape

_CALL_KEYS = ("tool_calls", "function_call")
_NO_CALL = (b"null", b"[]", b"{}")

# Matches the key of a call in a JSON event. Generated text cannot, since its quotes are escaped.
CALL_PATTERN = rb'(?:tool_calls|function_call)":\s*(?:\[\s*)?\{'


class HeldCalls:
    """The events of a stream from its first tool call on."""

    def __init__(self, seconds: float, max_bytes: int, *, after_output: bool) -> None:
        self.after_output = after_output  # text or reasoning came before the call
        self.shown = bytearray()  # as the client will get them
        self.raw = bytearray()  # as the worker sent them
        self.events = 0
        self.shape: TokenShape | None = None  # of the last event, if that was a plain one
        self._until = monotonic() + seconds
        self._max_bytes = max_bytes

    def add(self, shown: bytes, raw: bytes) -> None:
        self.shown += shown
        self.raw += raw
        self.events += raw.count(b"\n\n")

    def take(self, data: bytes) -> bool:
        """Add `data` if it is one event of `shape`."""
        if (shape := self.shape) is None or not (shown := shape.take(data)):
            return False
        shape.kept.clear()  # the transcript will read `raw`
        self.add(shown, data)
        return True

    @property
    def is_too_long(self) -> bool:
        return len(self.shown) > self._max_bytes or monotonic() >= self._until


def has_call(choice: Fields) -> bool:
    delta = choice.get("delta", NULL)
    if delta == NULL:
        return False
    parts = split_object(delta)
    return any(bytes(parts.get(key, NULL)) not in _NO_CALL for key in _CALL_KEYS)
