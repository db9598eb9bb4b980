"""Reads a chat's answer, streamed or whole, and has an `AnswerWriter` put it in another format.

Tool calls are passed on only at the end, once their JSON is known to be whole. SDKs turn cut JSON
into `{}` without a word, and agents run any call that they see.
"""

from typing import Any

from msgspec import DecodeError, Struct

from disagg_server.common.core import sse
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import BAD_JSON, split_object
from disagg_server.proxy.endpoints.base import AnswerWriter, Ending, ToolCall, Usage
from disagg_server.proxy.endpoints.reading import decoder

UNTRANSLATABLE = "untranslatable_reply"

_DATA = len(b"data:")
# Any other finish reason, such as TensorRT-LLM's `timeout`, means that the engine gave up.
_ENDINGS: dict[str | None, str] = {"length": "length", "content_filter": "content_filter"}
_ENDINGS |= dict.fromkeys((None, "stop", "tool_calls", "function_call"), "stop")


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class _Fragment(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None  # vLLM's name
    reasoning_content: str | None = None  # SGLang's and TensorRT-LLM's
    tool_calls: list[_Fragment] | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    stop_reason: Any = None  # the stop string or token that matched
    matched_stop: Any = None  # SGLang's name for it


class _Details(Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    reasoning_tokens: int | None = None  # where SGLang has it
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None


class _PartialCall(Struct, gc=False):
    id: str | None = None
    name: str = ""
    arguments: list[str] = []


_decode_chunk = decoder(_Chunk)


class AnswerReader:
    """One answer. Its methods return the writer's events, and raise `ApiError` for a bad reply."""

    __slots__ = ("_calls", "_finish", "_last_call", "_room", "_usage", "_writer")

    def __init__(self, writer: AnswerWriter, max_length: int) -> None:
        """`max_length` bounds the characters of the answer, since it may be kept whole."""
        self._writer = writer
        self._room = max_length
        self._calls: list[_PartialCall] = []
        self._last_call: dict[int | None, _PartialCall] = {}  # by the worker's index
        self._finish = _Choice()
        self._usage = _Usage()

    def events(self, events: bytes) -> bytes:
        """Read whole events of a chat stream."""
        try:
            chunk = _decode_chunk(events[_DATA:])  # nearly always there is just one
        except BAD_JSON:
            return b"".join([self.reply(data) for _, data in sse.event_data(events) if data])
        return self._read(chunk)

    def reply(self, body: bytes) -> bytes:
        """Read an unstreamed reply, or one chunk."""
        try:
            chunk = _decode_chunk(body)
        except BAD_JSON:
            raise _untranslatable("The generation worker's reply is not a chat.") from None
        return self._read(chunk)

    def ending(self, max_tokens: int | None, parallel_calls: bool) -> Ending:
        """A call that is cut short is left out, and the answer then ends for its length."""
        finish, usage = self._finish, _counts(self._usage)
        if (reason := _ENDINGS.get(finish.finish_reason)) is None:
            problem = f"The worker ended the answer early, with `{finish.finish_reason!s:.100}`."
            raise _untranslatable(problem)
        # An engine may report `tool_calls` although the limit ended the answer.
        at_limit = reason == "length" or (max_tokens is not None and usage.output >= max_tokens)
        calls: list[ToolCall] = []
        for call in self._calls if parallel_calls else self._calls[:1]:
            may_be_cut = at_limit and call is self._calls[-1]
            if (whole := _whole(call, may_be_cut)) is None:
                return Ending("length", None, calls, usage)
            calls.append(whole)
        matched = finish.stop_reason or finish.matched_stop
        return Ending(reason, matched if isinstance(matched, str) else None, calls, usage)

    def _read(self, chunk: _Chunk) -> bytes:
        if chunk.usage is not None:
            self._usage = chunk.usage
        if not chunk.choices:
            return b""
        choice, written = chunk.choices[0], b""
        if choice.finish_reason is not None:
            self._finish = choice
        if (delta := choice.delta or choice.message) is None:
            return written
        if reasoning := delta.reasoning or delta.reasoning_content:
            self._room -= len(reasoning)
            written = self._writer.reasoning(reasoning)
        if text := delta.content:
            self._room -= len(text)
            written += self._writer.text(text)
        if delta.tool_calls:
            for fragment in delta.tool_calls:
                self._add(fragment, whole=choice.delta is None)
        if self._room < 0:
            problem = "The answer is larger than proxy.max_reply_bytes."
            raise ApiError(502, problem, code="reply_too_large")
        return written

    def _add(self, fragment: _Fragment, *, whole: bool) -> None:
        function, call = fragment.function or _Function(), self._last_call.get(fragment.index)
        # Some parsers give every call the same index. A new id with a name is a new call.
        if (
            call is None
            or whole
            or (function.name and call.name and fragment.id not in (None, call.id))
        ):
            call = self._last_call[fragment.index] = _PartialCall()
            self._calls.append(call)
        call.id, call.name = call.id or fragment.id, call.name or function.name or ""
        call.arguments.append(function.arguments or "")
        self._room -= len(call.arguments[-1]) + 1


def _whole(call: _PartialCall, may_be_cut: bool) -> ToolCall | None:
    """None if the call is cut short. Raises `ApiError` if it is malformed in another way."""
    arguments = "".join(call.arguments)
    if not arguments.strip():
        if may_be_cut:
            return None
        arguments = "{}"
    try:
        split_object(arguments)
    except BAD_JSON as error:
        if may_be_cut or (type(error) is DecodeError and "truncated" in str(error)):
            return None
        raise _untranslatable("The model's tool call has no JSON object as arguments.") from None
    if not call.name:
        raise _untranslatable("The model's tool call has no name.")
    return ToolCall(call.id, call.name, arguments)


def _counts(usage: _Usage) -> Usage:
    prompt = usage.prompt_tokens or 0
    cached = (usage.prompt_tokens_details or _Details()).cached_tokens or 0
    reasoning = (usage.completion_tokens_details or usage).reasoning_tokens or 0
    return Usage(prompt, min(cached, prompt), usage.completion_tokens or 0, reasoning)


def _untranslatable(problem: str) -> ApiError:
    return ApiError(502, problem, code=UNTRANSLATABLE)
