"""Turns a chat's messages and tools into a prompt, with the model's chat template."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from disagg_server.common.tokenizer.hub_tokenizer import TemplateFailed
from disagg_server.worker.engine import RequestError, Tokenizer
from disagg_server.worker.frontends.http.schema import ChatBody, Message, ToolCall
from disagg_server.worker.frontends.http.tool_calls import CALL_END, CALL_START

Json = dict[str, Any]

_TOOL_INSTRUCTIONS = f"""You can call these functions:
<tools>
%s
</tools>
To call one, write its name and its arguments as JSON between these tags:
{CALL_START}
{{"name": "...", "arguments": {{...}}}}
{CALL_END}"""
_PROBE = "is_this_tool_rendered"


class ChatRenderer:
    """Renders chats for one model. If its template ignores tools, they are written as text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._own_renders_tools = self._renders_tools(None)

    def render(self, body: ChatBody, messages: list[Json]) -> str:
        """`messages` are those of the body, after `template_message`."""
        template, tools = body.chat_template, msgspec.to_builtins(body.tools or [])
        variables: Json = {}
        if body.reasoning_effort is not None:
            variables["reasoning_effort"] = body.reasoning_effort
        if not (self._own_renders_tools if template is None else self._renders_tools(template)):
            messages = _tools_as_text(messages, tools)
        elif tools:
            variables["tools"] = tools
        try:
            return self._tokenizer.render_chat(
                messages,
                add_generation_prompt=body.add_generation_prompt is not False,
                template=template,
                variables=variables | (body.chat_template_kwargs or {}),
            )
        except TemplateFailed as error:
            raise RequestError(str(error), param="messages") from error

    def _renders_tools(self, template: str | None) -> bool:
        parameters = {"type": "object", "properties": {}}
        function = {"name": _PROBE, "description": "", "parameters": parameters}
        try:
            return _PROBE in self._tokenizer.render_chat(
                [{"role": "user", "content": ""}],
                add_generation_prompt=True,
                template=template,
                variables={"tools": [{"type": "function", "function": function}]},
            )
        except TemplateFailed:
            return False


def template_message(message: Message) -> Json:
    """A message as chat templates expect it: one string of content, and parsed arguments."""
    content = message.content or ""
    if isinstance(content, list):
        for part in content:
            if part.type != "text":
                problem = f"this worker does not support content of type {part.type}"
                raise RequestError(problem, param="messages")
        content = "\n".join(part.text for part in content)
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [_template_call(call) for call in message.tool_calls or ()],
    }
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": content} | {k: v for k, v in optional.items() if v}


def _template_call(call: ToolCall) -> Json:
    arguments: Any = call.function.arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments)
        except msgspec.DecodeError:
            problem = f"the arguments of the call to {call.function.name} are not JSON"
            raise RequestError(problem, param="messages") from None
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _tools_as_text(messages: Sequence[Json], tools: Sequence[Mapping[str, Any]]) -> list[Json]:
    """Write tools, calls and results into the messages, in the format that Hermes and Qwen use."""
    written = [_message_as_text(message) for message in messages]
    if tools:
        instructions = _TOOL_INSTRUCTIONS % "\n".join(_json(tool["function"]) for tool in tools)
        if written[0]["role"] == "system":
            instructions = f"{written.pop(0)['content']}\n\n{instructions}"
        written.insert(0, {"role": "system", "content": instructions})
    return written


def _message_as_text(message: Json) -> Json:
    content = message["content"]
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
    if "tool_calls" not in message:
        return message
    calls = [f"{CALL_START}\n{_json(c['function'])}\n{CALL_END}" for c in message["tool_calls"]]
    return {"role": message["role"], "content": "\n".join(filter(None, [content, *calls]))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
