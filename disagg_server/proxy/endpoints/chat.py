"""Builds the chat request that a translated request becomes.

A conversation's next turn must give the same messages with more at their end, or the workers'
prefix caches miss. So nothing moves forward, and text takes one form however it was split.
"""

from typing import Any

from msgspec import Raw, Struct

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import NULL, Fields, encode
from disagg_server.common.core.long_lists import encode_list, enumerate_list

Part = Raw | dict[str, Any]  # text as a JSON string, or an `image_part`

EMPTY = Raw(b'""')

# These mean the same in every API, or are the engines' own additions. Other fields are dropped.
_PASSED_ON = (
    *("model", "temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty"),
    *("frequency_penalty", "repetition_penalty", "min_tokens", "ignore_eos", "priority"),
    *("cache_salt", "chat_template_kwargs"),
)
# Every engine accepts these three efforts, and some accept no other.
_EFFORTS = {"minimal": "low", "low": "low", "medium": "medium"}
_EFFORTS |= dict.fromkeys(("high", "xhigh", "max"), "high")
# Chat templates know one switch or the other.
_THINKING = {on: Raw(encode({"enable_thinking": on, "thinking": on})) for on in (True, False)}
_STREAM = {"stream": Raw(b"true"), "stream_options": Raw(b'{"include_usage":true}')}
_NO_PARAMETERS = Raw(b'{"type":"object","properties":{}}')


class _Message(Struct, omit_defaults=True, gc=False):
    role: str
    content: Any  # a list of parts, until `ChatMessages.encode`
    tool_call_id: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    reasoning_content: Raw | None = None


class ChatMessages:
    """A chat's messages. Neighbours of one role are merged, as many chat templates require."""

    def __init__(self) -> None:
        self._messages: list[_Message] = []
        self._role = ""  # of the last message
        self._after_results: list[Part] = []  # a user message that waits for the tools' results

    @property
    def ends_with_assistant_text(self) -> bool:
        if self._role != "assistant":
            return False
        last = self._messages[-1]
        return not last.tool_calls and any(part != EMPTY for part in last.content)

    def system(self, text: Raw) -> None:
        """A late one joins the message before it.

        Many templates refuse it where it stands, and at the front it would change the whole prefix.
        """
        if self._role == "tool":
            self._messages[-1].content.append(text)
        elif self._role in ("", "system"):
            self._last("system").content.append(text)
        else:
            self.user(text)

    def user(self, part: Part) -> None:
        """Templates expect results right after their calls, so a part between them waits."""
        if self._role == "assistant" and self._messages[-1].tool_calls:
            self._after_results.append(part)
        else:
            self._last("user").content.append(part)

    def assistant(self, text: Raw) -> None:
        self._last("assistant").content.append(text)

    def reasoning(self, text: Raw) -> None:
        last = self._last("assistant")
        earlier = last.reasoning_content
        last.reasoning_content = text if earlier is None else join_text([earlier, text])

    def tool_call(self, id: str, name: str, arguments: Raw | str) -> None:
        last = self._last("assistant")
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        if last.tool_calls is None:
            last.tool_calls = [call]
        else:
            last.tool_calls.append(call)

    def tool_result(self, id: str, parts: list[Part]) -> None:
        """A `tool` message holds only text, so images follow the results in a user message."""
        if dict in map(type, parts):
            self._after_results += [part for part in parts if type(part) is dict]
            parts = [part for part in parts if type(part) is not dict]
        self._messages.append(_Message("tool", parts, id))
        self._role = "tool"

    async def encode(self, param: str) -> Raw:
        """Call once, at the end. Raises a 400 that names `param` if there is no message."""
        self._end_results()
        if not self._messages:
            raise ApiError(400, f"`{param}` must have one or more messages.", param=param)
        async for _, message in enumerate_list(self._messages):
            parts = message.content
            if len(parts) == 1 and type(parts[0]) is Raw:
                message.content = parts[0]
            elif dict in map(type, parts):
                message.content = [
                    part if type(part) is dict else {"type": "text", "text": part} for part in parts
                ]
            else:
                message.content = join_text(parts)
        return Raw(await encode_list(self._messages))

    def _last(self, role: str) -> _Message:
        if self._after_results:
            self._end_results()
        if self._role != role:
            self._messages.append(_Message(role, []))
            self._role = role
        return self._messages[-1]

    def _end_results(self) -> None:
        if self._after_results:
            self._messages.append(_Message("user", self._after_results))
            self._role, self._after_results = "user", []


def join_text(texts: list[Raw], separator: bytes = b"\\n\\n") -> Raw:
    """Join JSON strings into one, without parsing them."""
    pieces: list[bytes | memoryview] = []
    for text in texts:
        if text != EMPTY:
            pieces += separator, memoryview(text)[1:-1]
    return Raw(b"".join((b'"', *pieces[1:], b'"')))  # one copy, since an image may be megabytes


def image_part(url: Raw) -> Part:
    return {"type": "image_url", "image_url": {"url": url}}


def function_tool(name: str, description: Raw, parameters: Raw, strict: bool | None) -> Fields:
    function: Fields = {"name": name}
    if description != NULL:
        function["description"] = description
    function["parameters"] = _NO_PARAMETERS if parameters == NULL else parameters
    if strict:
        function["strict"] = True
    return {"type": "function", "function": function}


def tool_fields(tools: dict[str, Fields], mode: str, name: str | None = None) -> Fields:
    """`tools` are by name. `mode` is "auto", "none" or "required", which `name` narrows."""
    if mode == "required" and not (tools if name is None else name in tools):
        problem = "`tool_choice` requires a tool that is not in `tools`, or that is a hosted tool."
        raise ApiError(400, problem, param="tool_choice")
    if not tools:
        return {}
    fields: Fields = {"tools": list(tools.values())}
    if mode != "auto":
        named = {"type": "function", "function": {"name": name}}
        fields["tool_choice"] = mode if name is None else named
    return fields


def reasoning_fields(effort: str | None, thinking: bool | None = None) -> Fields:
    if effort == "none":
        thinking = False
    fields: Fields = {} if thinking is None else {"chat_template_kwargs": _THINKING[thinking]}
    if effort in _EFFORTS and thinking is not False:
        fields["reasoning_effort"] = _EFFORTS[effort]
    return fields


def chat_fields(client: Fields, translated: Fields, stream: bool) -> Fields:
    """The chat request: the `translated` fields, and those of the `client` that need no change."""
    fields = {
        name: item if type(item) is Raw else Raw(encode(item))
        for name, item in translated.items()
        if item is not None
    }
    fields.update((name, client[name]) for name in _PASSED_ON if client.get(name, NULL) != NULL)
    return fields | _STREAM if stream else fields
