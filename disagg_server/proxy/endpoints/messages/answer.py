"""A chat's answer as a message, or as the events that stream one."""

import secrets

from msgspec import Raw

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import Fields, encode
from disagg_server.proxy.endpoints.base import AnswerWriter, Ending, Usage
from disagg_server.proxy.endpoints.messages.errors import error_body

# Anthropic signs reasoning so that it can trust a replay. We need not, but some clients drop a
# block that has no signature.
_SIGNATURE = "unsigned"
_DELTA = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{"type":"%b_delta","%b":%%b}}\n\n'
)
# Anthropic's schema requires these keys, if only as null.
_UNUSED_IN_USAGE = dict.fromkeys(
    ("cache_creation", "inference_geo", "server_tool_use", "service_tier")
)
_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}


class MessageWriter(AnswerWriter):
    """One message, whose blocks are thinking and text as they come, and then the tool calls."""

    def __init__(self, model: Raw, stream: bool) -> None:
        self._message: Fields = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "stop_details": None,
            "container": None,
        }
        self._stream = stream
        self._index = -1
        self._open = ""  # the type of the block that is open
        self._delta = b""  # its delta event, with a place for the text

    def start(self, usage: Usage) -> bytes:
        return _event("message_start", message=self._message | {"usage": _usage(usage)})

    def reasoning(self, delta: str) -> bytes:
        if self._open == "thinking":
            return self._delta % encode(delta)
        self._keep({"type": "thinking", "thinking": delta, "signature": _SIGNATURE})
        return self._begin("thinking", thinking="", signature="") + self._delta % encode(delta)

    def text(self, delta: str) -> bytes:
        if self._open == "text":
            return self._delta % encode(delta)
        self._keep({"type": "text", "text": delta, "citations": None})
        return self._begin("text", text="", citations=None) + self._delta % encode(delta)

    def end(self, ending: Ending) -> bytes:
        events = []
        for call in ending.calls:
            id = call.id or f"toolu_{secrets.token_hex(12)}"
            block = {"id": id, "name": call.name, "caller": {"type": "direct"}}
            self._keep({"type": "tool_use", **block, "input": Raw(call.arguments)})
            events.append(self._begin("tool_use", **block, input={}))
            events.append(self._block_delta(type="input_json_delta", partial_json=call.arguments))
        reason, sequence = _STOP_REASONS.get(ending.reason), None
        if reason is None and ending.calls:
            reason = "tool_use"
        elif reason is None:
            sequence = ending.stop_sequence
            reason = "end_turn" if sequence is None else "stop_sequence"
        stop, usage = {"stop_reason": reason, "stop_sequence": sequence}, _usage(ending.usage)
        self._message.update(stop, usage=usage)
        events += self._close(), _event("message_delta", delta=stop, usage=usage)
        return b"".join(events) + _event("message_stop")

    def whole(self) -> bytes:
        return encode(self._message)

    def heartbeat(self) -> bytes:
        return _event("ping")

    def failure(self, error: ApiError) -> bytes:
        return b"event: error\ndata: %b\n\n" % error_body(error)

    def _keep(self, block: Fields) -> None:
        """An unstreamed answer gives each block in one piece."""
        if not self._stream:
            self._message["content"].append(block)

    def _begin(self, type: str, **block: object) -> bytes:
        closed = self._close()
        self._index += 1
        self._open, self._delta = type, _DELTA % (self._index, type.encode(), type.encode())
        block = {"type": type, **block}
        return closed + _event("content_block_start", index=self._index, content_block=block)

    def _close(self) -> bytes:
        was_open, self._open = self._open, ""
        stop = _event("content_block_stop", index=self._index) if was_open else b""
        if was_open == "thinking":
            return self._block_delta(type="signature_delta", signature=_SIGNATURE) + stop
        return stop

    def _block_delta(self, **delta: str) -> bytes:
        return _event("content_block_delta", index=self._index, delta=delta)


def _event(type: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (type.encode(), encode({"type": type, **fields}))


def _usage(usage: Usage) -> Fields:
    """Anthropic's `input_tokens` leaves out the cached ones."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached,
        "output_tokens": usage.output,
        "output_tokens_details": {"thinking_tokens": usage.reasoning} if usage.reasoning else None,
        **_UNUSED_IN_USAGE,
    }
