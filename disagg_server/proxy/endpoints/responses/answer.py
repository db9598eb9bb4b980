"""A chat's answer as a response, or as the events that stream one."""

import secrets
import time
from contextlib import suppress

from msgspec import Struct

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import BAD_JSON, Fields, encode
from disagg_server.proxy.endpoints.base import AnswerWriter, Ending, ToolCall, Usage
from disagg_server.proxy.endpoints.reading import decoder
from disagg_server.proxy.endpoints.responses.items import encode_reasoning
from disagg_server.proxy.endpoints.responses.request import Options

# Each becomes the template of one item's deltas, with places for the numbers and the text.
_TEXT_DELTA = (
    b'event: response.output_text.delta\ndata: {"type":"response.output_text.delta",'
    b'"sequence_number":%d,PLACE,"content_index":0,"delta":%b,"logprobs":[]}\n\n'
)
_REASONING_DELTAS = (
    b'event: response.reasoning_text.delta\ndata: {"type":"response.reasoning_text.delta",'
    b'"sequence_number":%d,PLACE,"content_index":0,"delta":%b}\n\n'
    b"event: response.reasoning_summary_text.delta\n"
    b'data: {"type":"response.reasoning_summary_text.delta",'
    b'"sequence_number":%d,PLACE,"summary_index":0,"delta":%b}\n\n'
)
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


class _CustomArguments(Struct):
    input: str


_decode_custom = decoder(_CustomArguments)


class ResponseWriter(AnswerWriter):
    """One response, whose items are reasoning and text as they come, and then the tool calls.

    Reasoning goes out twice. Vercel's SDK and Codex show only a summary, and pydantic-ai replays
    only `content`.
    """

    streams_overflow = True

    def __init__(self, options: Options) -> None:
        self.id = _new_id("resp")
        self.output: list[Fields] = []  # the finished items
        self._options = options
        self._state: Fields = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "in_progress",
            "incomplete_details": None,
            "error": None,
            "output": self.output,
            "usage": None,
        }
        self._sequence = -1
        self._open = ""  # the type of the item that is being streamed
        self._item: Fields = {}
        self._said = bytearray()  # its text so far
        self._delta = b""

    def start(self, usage: Usage) -> bytes:
        return self._created()

    def reasoning(self, delta: str) -> bytes:
        if self._open != "reasoning":
            return self._begin_reasoning() + self.reasoning(delta)
        self._said += delta.encode()
        self._sequence = number = self._sequence + 2
        quoted = encode(delta)
        return self._delta % (number - 1, quoted, number, quoted)

    def text(self, delta: str) -> bytes:
        if self._open != "message":
            return self._begin_message() + self.text(delta)
        self._said += delta.encode()
        self._sequence = number = self._sequence + 1
        return self._delta % (number, encode(delta))

    def end(self, ending: Ending) -> bytes:
        reason = _INCOMPLETE.get(ending.reason)
        status = "completed" if reason is None else "incomplete"
        events = [self._close("completed" if ending.calls else status)]
        events += map(self._call, ending.calls)
        self._state.update(status=status, usage=_usage(ending.usage))
        if reason is None:
            self._state["completed_at"] = int(time.time())
        else:
            self._state["incomplete_details"] = {"reason": reason}
        return b"".join(events) + self._response_event(f"response.{status}")

    def whole(self) -> bytes:
        return encode(self._state | self._options.echoed)

    def heartbeat(self) -> bytes:
        return self._created() + self._event("keepalive")

    def failure(self, error: ApiError) -> bytes:
        """Codex reads the error in the response, and OpenAI's SDKs the one beside it."""
        created = self._created()
        code = error.code if isinstance(error.code, str) else error.type
        details = {"code": code, "message": error.message}
        self._state.update(status="failed", error=details)
        beside = details | {"type": error.type, "param": error.param}
        return created + self._response_event("response.failed", error=beside)

    def _created(self) -> bytes:
        """The events that must come first, unless they have been sent."""
        if self._sequence >= 0:
            return b""
        return b"".join(map(self._response_event, ("response.created", "response.in_progress")))

    def _begin_message(self) -> bytes:
        item = {"type": "message", "role": "assistant", "status": "in_progress", "content": []}
        events = self._begin("msg", item, _TEXT_DELTA)
        return events + self._item_event("content_part.added", content_index=0, part=_text_part(""))

    def _begin_reasoning(self) -> bytes:
        item = {"type": "reasoning", "summary": [], "content": []}
        content, summary = _reasoning_parts("")
        return (
            self._begin("rs", item, _REASONING_DELTAS)
            + self._item_event("content_part.added", content_index=0, part=content)
            + self._item_event("reasoning_summary_part.added", summary_index=0, part=summary)
        )

    def _begin(self, prefix: str, item: Fields, delta: bytes) -> bytes:
        events = self._close("completed") + self._add(prefix, item)
        place = b'"item_id":"%b","output_index":%d' % (self._item["id"].encode(), len(self.output))
        self._open, self._delta = item["type"], delta.replace(b"PLACE", place)
        return events

    def _close(self, status: str) -> bytes:
        was_open, said = self._open, bytes(self._said)
        self._open, self._said, text = "", bytearray(), said.decode()
        if was_open == "message":
            part = _text_part(text)
            return (
                self._item_event("output_text.done", content_index=0, text=text, logprobs=[])
                + self._item_event("content_part.done", content_index=0, part=part)
                + self._done(status=status, content=[part])
            )
        if was_open == "reasoning":
            content, summary = _reasoning_parts(text)
            if self._options.encodes_reasoning:
                self._item["encrypted_content"] = encode_reasoning(said)
            return (
                self._item_event("reasoning_text.done", content_index=0, text=text)
                + self._item_event("content_part.done", content_index=0, part=content)
                + self._item_event("reasoning_summary_text.done", summary_index=0, text=text)
                + self._item_event("reasoning_summary_part.done", summary_index=0, part=summary)
                + self._done(summary=[summary], content=[content])
            )
        return b""

    def _call(self, call: ToolCall) -> bytes:
        origin, value = self._options.tools.origin(call.name), call.arguments
        kind, prefix, field = "function_call", "fc", "arguments"
        if origin.custom:
            kind, prefix, field = "custom_tool_call", "ctc", "input"
            with suppress(*BAD_JSON):  # then the tool tells the model what it makes of the object
                value = _decode_custom(value).input
        item = {"type": kind, "call_id": call.id or _new_id("call"), "name": origin.name}
        if origin.namespace is not None:
            item["namespace"] = origin.namespace
        return (
            self._add(prefix, item | {field: "", "status": "in_progress"})
            + self._item_event(f"{kind}_{field}.delta", delta=value)
            + self._item_event(f"{kind}_{field}.done", name=origin.name, **{field: value})
            + self._done(status="completed", **{field: value})
        )

    def _add(self, prefix: str, item: Fields) -> bytes:
        self._item = item = {"id": _new_id(prefix), **item}
        return self._event("response.output_item.added", output_index=len(self.output), item=item)

    def _done(self, **changes: object) -> bytes:
        index, item = len(self.output), self._item | changes
        self.output.append(item)
        return self._event("response.output_item.done", output_index=index, item=item)

    def _item_event(self, name: str, /, **fields: object) -> bytes:
        id, index = self._item["id"], len(self.output)
        return self._event(f"response.{name}", item_id=id, output_index=index, **fields)

    def _response_event(self, type: str, **fields: object) -> bytes:
        return self._event(type, response=self._state | self._options.echoed, **fields)

    def _event(self, type: str, **fields: object) -> bytes:
        self._sequence += 1
        data = encode({"type": type, "sequence_number": self._sequence, **fields})
        if b"\n" in data or b"\r" in data:  # white space in JSON that the client sent
            data = data.translate(None, b"\r\n")
        return b"event: %b\ndata: %b\n\n" % (type.encode(), data)


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


def _text_part(text: str) -> Fields:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _reasoning_parts(text: str) -> tuple[Fields, Fields]:
    return {"type": "reasoning_text", "text": text}, {"type": "summary_text", "text": text}


def _usage(usage: Usage) -> Fields:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.output,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.output,
    }
