"""One conversation as a chat, a Responses and a Messages request, with checks of the replies."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from benchmarks.failures import Failed
from benchmarks.scripted import script
from benchmarks.workloads import SERIAL, Workload

Json = dict[str, Any]

_ARGUMENTS = {"path": "src/harbour/lamp.py", "limit": 200}
_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string", "description": script.prose(120)} for name in "abcd"},
}


class Conversation(NamedTuple):
    """A question, and then `turns` of a few words, a tool call and its result. Sizes are bytes."""

    question: int
    tools: int = 0
    turns: int = 0
    result: int = 0


ONE_MESSAGE = Conversation(question=390_000)
AGENT_HISTORY = Conversation(question=16_000, tools=20, turns=100, result=3_000)
SHORT = Conversation(question=1024)


@dataclass(frozen=True)
class _Translated(Workload):
    def check(self, serial: int, status: int, body: bytes) -> None:
        if status != 200:
            super().check(serial, status, body)
        lines = body.splitlines() if self.stream else [b"data:" + body]
        parts = [msgspec.json.decode(line[5:]) for line in lines if line.startswith(b"data:")]
        try:
            got = self._read(parts)
        except (KeyError, IndexError) as error:
            raise Failed(f"not a whole answer: {body[-200:]!r}") from error
        if got != ("".join(script.answer_tokens(serial, self.num_tokens)), self.num_tokens):
            raise Failed(f"wrong text or usage for request {serial}: {got}")

    def _read(self, parts: list[Json]) -> tuple[str, int]:
        """The text and the number of output tokens."""
        if self.path == b"/v1/messages":
            if not self.stream:
                return parts[0]["content"][0]["text"], parts[0]["usage"]["output_tokens"]
            text = "".join(part.get("delta", {}).get("text", "") for part in parts)
            return text, parts[-2]["usage"]["output_tokens"]
        if not self.stream:
            return parts[0]["output"][0]["content"][0]["text"], parts[0]["usage"]["output_tokens"]
        text = "".join(part.get("delta", "") for part in parts)
        return text, parts[-1]["response"]["usage"]["output_tokens"]


def chat(talk: Conversation, num_tokens: int = 16, stream: bool = False) -> Workload:
    messages: list[Json] = [{"role": "user", "content": _question(talk)}]
    for id, words, result in _turns(talk):
        function = {"name": "tool_0", "arguments": msgspec.json.encode(_ARGUMENTS).decode()}
        call = {"id": id, "type": "function", "function": function}
        messages.append({"role": "assistant", "content": words, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": id, "content": result})
    tools = [{"type": "function", "function": tool} for tool in _tools(talk, "parameters")]
    body = {"messages": messages, "tools": tools, "max_completion_tokens": num_tokens}
    body |= {"stream_options": {"include_usage": True}} if stream else {}
    return Workload(b"/v1/chat/completions", *_split(body, stream), num_tokens, stream)


def responses(talk: Conversation, num_tokens: int = 16, stream: bool = False) -> Workload:
    """It is stored, as a request is by default."""
    items: list[Json] = [{"role": "user", "content": _question(talk)}]
    for id, words, result in _turns(talk):
        said = [{"type": "output_text", "text": words}]
        arguments = msgspec.json.encode(_ARGUMENTS).decode()
        items += [
            {"type": "message", "role": "assistant", "content": said},
            {"type": "function_call", "call_id": id, "name": "tool_0", "arguments": arguments},
            {"type": "function_call_output", "call_id": id, "output": result},
        ]
    tools = [{"type": "function", **tool} for tool in _tools(talk, "parameters")]
    body = {"input": items, "tools": tools, "max_output_tokens": num_tokens}
    return _Translated(b"/v1/responses", *_split(body, stream), num_tokens, stream, 4)


def messages(talk: Conversation, num_tokens: int = 16, stream: bool = False) -> Workload:
    history: list[Json] = [{"role": "user", "content": [{"type": "text", "text": _question(talk)}]}]
    for id, words, result in _turns(talk):
        call = {"type": "tool_use", "id": id, "name": "tool_0", "input": _ARGUMENTS}
        answer = {"type": "tool_result", "tool_use_id": id, "content": result}
        history.append({"role": "assistant", "content": [{"type": "text", "text": words}, call]})
        history.append({"role": "user", "content": [answer]})
    body = {"messages": history, "tools": _tools(talk, "input_schema"), "max_tokens": num_tokens}
    return _Translated(b"/v1/messages", *_split(body, stream), num_tokens, stream, 2)


def _question(talk: Conversation) -> str:
    return f"{SERIAL} {script.prose(talk.question)}"


def _turns(talk: Conversation) -> list[tuple[str, str, str]]:
    return [(f"call_{n}", script.prose(200), script.prose(talk.result)) for n in range(talk.turns)]


def _tools(talk: Conversation, schema_key: str) -> list[Json]:
    described = {"description": script.prose(800), schema_key: _SCHEMA}
    return [{"name": f"tool_{n}", **described} for n in range(talk.tools)]


def _split(fields: Json, stream: bool) -> tuple[bytes, bytes]:
    body = {"model": script.MODEL, "stream": stream} | {k: v for k, v in fields.items() if v}
    before, after = msgspec.json.encode(body).split(SERIAL.encode())
    return before, after
