"""Finds tool calls in generated text, as it streams.

A call is `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, as Hermes and Qwen write it. A
forced call is that JSON alone.
"""

import re
import secrets
from dataclasses import dataclass, field
from typing import Any

import msgspec

from disagg_server.worker.engine import FinishReason
from disagg_server.worker.frontends.text import possible_start

CALL_START, CALL_END = "<tool_call>", "</tool_call>"

_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"arguments"\s*:\s*(?=\{)')
# Whole strings are one match, so that their braces are not counted. A lone quote starts a string
# that is still being generated.
_STRUCTURE = re.compile(r'"(?:[^"\\]|\\.)*+"|["{}]', re.DOTALL)


@dataclass(slots=True)
class Parsed:
    """What some text adds to a message. `calls` are in the format of a stream's `tool_calls`."""

    content: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)


class _Call(msgspec.Struct):
    name: str
    arguments: dict[str, Any] = {}


class ToolCallParser:
    """Splits one choice's text into content and calls. Text that is no valid call stays content."""

    def __init__(self, *, forced: bool) -> None:
        self._read = self._read_head if forced else self._read_content
        self._text = ""  # not yet dealt with
        self._tag = ""  # what opened the call that is being read
        self._num_calls = 0
        self._depth = 0  # of the braces in the arguments
        self._sent = 0  # leading characters of `_text` that have been passed on as arguments

    def add(self, text: str, *, last: bool) -> Parsed:
        self._text += text
        parsed = Parsed()
        while self._read(parsed):
            pass
        if last and self._read in (self._read_content, self._read_head):
            rest = self._tag + self._text
            parsed.content += rest.rstrip() if self._num_calls else rest
        return parsed

    def finish_reason(self, reason: FinishReason | None) -> str | None:
        if reason != "stop" or not self._num_calls:
            return reason
        return "length" if self._depth else "tool_calls"  # cut JSON must not look like a call

    # Each reader takes what it can from `_text`, and returns True if the next should go on.

    def _read_content(self, parsed: Parsed) -> bool:
        start = self._text.find(CALL_START)
        content = self._text[: start if start >= 0 else possible_start(self._text, CALL_START)]
        content = content.rstrip()  # white space before a call belongs to the template
        parsed.content += content
        if start < 0:
            self._text = self._text[len(content) :]
            return False
        end = start + len(CALL_START)
        self._tag, self._text = self._text[len(content) : end], self._text[end:]
        self._read = self._read_head
        return True

    def _read_head(self, parsed: Parsed) -> bool:
        if head := _HEAD.match(self._text):
            self._open(parsed, head[1], "")
            self._text, self._read = self._text[head.end() :], self._read_arguments
            return True
        # A call of any other shape, such as one with no arguments, is parsed when it is whole.
        whole, end, rest = self._text.partition(CALL_END)
        if not end:
            return False
        try:
            found = msgspec.json.decode(whole, type=_Call | list[_Call])
        except (msgspec.DecodeError, RecursionError):
            found = []
        if not found:
            parsed.content += self._tag + whole + end
        for call in found if isinstance(found, list) else [found]:
            self._open(parsed, call.name, msgspec.json.encode(call.arguments).decode())
        self._tag, self._text, self._read = "", rest, self._read_content
        return True

    def _read_arguments(self, parsed: Parsed) -> bool:
        end, carried = len(self._text), ""
        for match in _STRUCTURE.finditer(self._text):
            if match[0] == '"':
                # Carry over only what matters of the open string, so that it is scanned once.
                backslashes = len(self._text) - len(self._text.rstrip("\\"))
                carried = '"' + "\\" * (backslashes % 2)
                break
            self._depth += (match[0] == "{") - (match[0] == "}")
            if not self._depth:
                end, self._read = match.end(), self._read_tail
                break
        if fragment := self._text[self._sent : end]:
            parsed.calls.append({"index": self._num_calls - 1, "function": {"arguments": fragment}})
        self._text, self._sent = carried + self._text[end:], len(carried)
        return not self._depth

    def _read_tail(self, parsed: Parsed) -> bool:
        _, end, rest = self._text.partition(CALL_END)
        if end:
            self._text, self._read = rest, self._read_content
        return bool(end)

    def _open(self, parsed: Parsed, name: str, arguments: str) -> None:
        identity = {"index": self._num_calls, "id": f"call_{secrets.token_hex(12)}"}
        function = {"name": name, "arguments": arguments}
        parsed.calls.append(identity | {"type": "function", "function": function})
        self._num_calls += 1
        self._tag = ""


def whole_calls(fragments: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Join a stream's fragments into the `tool_calls` of a whole message."""
    calls: list[dict[str, Any]] = []
    for fragment in fragments:
        if "id" in fragment:
            calls.append({key: fragment[key] for key in ("id", "type", "function")})
        else:
            calls[-1]["function"]["arguments"] += fragment["function"]["arguments"]
    return calls
