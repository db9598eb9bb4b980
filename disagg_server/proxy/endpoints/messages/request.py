"""A Messages request as a chat request."""

import re
from typing import Literal

from msgspec import Raw, Struct, ValidationError

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import BAD_JSON, NULL, Fields, encode
from disagg_server.common.core.long_lists import enumerate_list
from disagg_server.proxy.endpoints.base import Translation
from disagg_server.proxy.endpoints.chat import (
    EMPTY,
    ChatMessages,
    Part,
    chat_fields,
    function_tool,
    image_part,
    join_text,
    reasoning_fields,
    tool_fields,
)
from disagg_server.proxy.endpoints.reading import (
    decode_flag,
    decode_strings,
    decode_token_limit,
    decoder,
    invalid,
    is_string,
    read,
    read_list,
    require,
    string,
    unsupported,
)

# Claude Code starts its system prompt with this line, which differs from one request to the next.
_billing_line = re.compile(rb'"x-anthropic-billing-header:(?:[^\\"]|\\[^n])*+(?:\\n)*').match
# The blocks of tools that Anthropic hosts, and reasoning that only Anthropic can read.
_is_dropped = re.compile(r"redacted_thinking|\w+_tool_(?:use|result)").fullmatch
_TOOL_MODES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_THINKING = {"enabled": True, "disabled": False}
_FAILED = Raw(b'"Error:"')


class _Message(Struct, gc=False):
    role: Literal["user", "assistant", "system"]
    content: Raw


class _Block(Struct, gc=False):
    """A content block of any type. Each type has only a few of these fields."""

    type: str
    text: Raw = NULL
    thinking: Raw = NULL
    id: str = ""
    name: str = ""
    input: Raw = NULL
    tool_use_id: str = ""
    content: Raw = NULL
    is_error: bool | None = None
    source: Raw = NULL
    title: Raw = NULL
    tool_name: str = ""
    tool: Raw = NULL


class _Source(Struct, gc=False):
    type: str
    media_type: str = ""
    data: Raw = NULL
    url: Raw = NULL
    content: Raw = NULL


class _Tool(Struct, gc=False):
    type: str | None = None
    name: str = ""
    description: Raw = NULL
    input_schema: Raw = NULL
    strict: bool | None = None
    definition: "_Tool | None" = None  # in a `tool_addition` block


class _ToolChoice(Struct, gc=False):
    type: Literal["auto", "none", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Format(Struct, gc=False):
    type: Literal["json_schema"]
    schema: Raw


class _OutputConfig(Struct, gc=False):
    format: _Format | None = None
    effort: str | None = None


class _Thinking(Struct, gc=False):
    type: str


_decode_messages = decoder(list[_Message])
_decode_blocks = decoder(list[_Block])
_decode_source = decoder(_Source)
_decode_tool = decoder(_Tool)
_decode_tools = decoder(list[_Tool])
_decode_tool_choice = decoder(_ToolChoice)
_decode_format = decoder(_Format)
_decode_output_config = decoder(_OutputConfig)
_decode_thinking = decoder(_Thinking)


async def to_chat(fields: Fields, *, counting: bool = False) -> Translation:
    """Raises a 400 that names what is wrong. A request for `counting` needs no `max_tokens`."""
    require(fields, "model", lambda raw: string(raw, "model"))
    max_tokens = None if counting else require(fields, "max_tokens", decode_token_limit)
    stream = not counting and bool(read(fields, "stream", decode_flag))
    history = _History()
    read(fields, "tools", history.add_tools)
    read(fields, "system", history.add_system)
    if not (messages := await read_list(fields, "messages", _decode_messages)):
        raise ApiError(400, "`messages` must have one or more messages.", param="messages")
    async for index, message in enumerate_list(messages):
        try:
            history.add(message)
        except BAD_JSON as error:
            raise invalid(f"messages[{index}].content", error) from None

    choice = read(fields, "tool_choice", _decode_tool_choice) or _ToolChoice("auto")
    output = read(fields, "output_config", _decode_output_config) or _OutputConfig()
    thinking = read(fields, "thinking", _decode_thinking)
    continues = history.chat.ends_with_assistant_text
    translated = {
        "messages": await history.chat.encode("messages"),
        "max_completion_tokens": max_tokens,
        "stop": read(fields, "stop_sequences", decode_strings) or None,
        **tool_fields(
            history.tools, _TOOL_MODES[choice.type], choice.name if choice.type == "tool" else None
        ),
        **reasoning_fields(output.effort, _THINKING.get(thinking.type) if thinking else None),
    }
    if format := output.format or read(fields, "output_format", _decode_format):
        schema = {"name": "output", "schema": format.schema, "strict": True}
        translated["response_format"] = {"type": "json_schema", "json_schema": schema}
    if continues:  # the client has written the start of the answer
        translated.update(continue_final_message=True, add_generation_prompt=False)
    chat = chat_fields(fields, translated, stream)
    return Translation(chat, stream, not choice.disable_parallel_tool_use)


class _History:
    """Collects the chat's messages, and its tools, which blocks in the messages may change."""

    def __init__(self) -> None:
        self.chat = ChatMessages()
        self.tools: dict[str, Fields] = {}
        self._removed: dict[str, Fields] = {}

    def add_tools(self, tools: Raw) -> None:
        """Deferred tools are listed from the start: adding one later would change the prefix."""
        for tool in _decode_tools(tools):
            self._add_tool(tool)

    def add_system(self, content: Raw) -> None:
        for block in _blocks(content):
            if block.type == "text":
                text = string(block.text, "text")
                if found := _billing_line(text):
                    text = Raw(b'"' + memoryview(text)[found.end() :])
                if text != EMPTY:
                    self.chat.system(text)
            else:
                self._change_tools(block)

    def add(self, message: _Message) -> None:
        if message.role == "user":
            self._add_user(message.content)
        elif message.role == "assistant":
            self._add_assistant(message.content)
        else:
            self.add_system(message.content)

    def _add_user(self, content: Raw) -> None:
        for block in _blocks(content):
            if block.type == "tool_result":
                if not block.tool_use_id:
                    raise ValidationError("a `tool_result` block needs a `tool_use_id`")
                parts = [] if block.content == NULL else _content_parts(block.content)
                self.chat.tool_result(
                    block.tool_use_id, [_FAILED, *parts] if block.is_error else parts
                )
            elif block.type in ("tool_addition", "tool_removal"):
                self._change_tools(block)
            else:
                for part in _parts(block):
                    self.chat.user(part)

    def _add_assistant(self, content: Raw) -> None:
        for block in _blocks(content):
            if block.type == "text":
                self.chat.assistant(string(block.text, "text"))
            elif block.type == "tool_use":
                arguments = "{}" if block.input == NULL else str(block.input, "utf-8")
                if not (block.id and block.name and arguments[0] == "{"):
                    problem = "a `tool_use` block needs an `id`, a `name` and an object as `input`"
                    raise ValidationError(problem)
                self.chat.tool_call(block.id, block.name, arguments)
            elif block.type == "thinking":
                self.chat.reasoning(string(block.thinking, "thinking"))
            elif block.type == "compaction":
                if block.content != NULL:
                    self.chat.assistant(string(block.content, "content"))
            elif not _is_dropped(block.type):
                raise unsupported("an assistant's block", block.type)

    def _add_tool(self, tool: _Tool) -> None:
        if tool.type == "function":
            raise ValidationError("a tool has OpenAI's shape. Give it `name` and `input_schema`")
        if tool.type not in (None, "custom"):
            return  # Anthropic hosts it, or its models know its schema by heart
        if not tool.name:
            raise ValidationError("a tool needs a `name`")
        self.tools[tool.name] = function_tool(
            tool.name, tool.description, tool.input_schema, tool.strict
        )

    def _change_tools(self, block: _Block) -> None:
        if block.type not in ("tool_addition", "tool_removal"):
            raise unsupported("a system block", block.type)
        tool = _decode_tool(block.tool)
        if block.type == "tool_removal":
            if tool.name in self.tools:
                self._removed[tool.name] = self.tools.pop(tool.name)
        elif tool.definition is not None:
            self._add_tool(tool.definition)
        elif tool.name in self._removed:
            self.tools[tool.name] = self._removed.pop(tool.name)


def _blocks(content: Raw) -> list[_Block]:
    return [_Block("text", content)] if is_string(content) else _decode_blocks(content)


def _content_parts(content: Raw) -> list[Part]:
    if is_string(content):
        return [content]
    return [part for block in _decode_blocks(content) for part in _parts(block)]


def _parts(block: _Block) -> list[Part]:
    """A block of a user's message or of a tool's result."""
    if block.type == "text":
        return [string(block.text, "text")]
    if block.type == "image":
        return [image_part(_image_url(_decode_source(block.source)))]
    if block.type == "tool_reference":
        return [Raw(encode(f"The tool {block.tool_name} is available."))]
    title: list[Part] = [] if block.title == NULL else [string(block.title, "title")]
    if block.type == "search_result":
        return [*title, string(block.source, "source"), *_text_and_images(block.content)]
    if block.type == "document":
        source = _decode_source(block.source)
        if source.type == "text":
            return [*title, string(source.data, "data")]
        if source.type == "content":
            return [*title, *_text_and_images(source.content)]
        raise unsupported("a document source", source.type)
    if _is_dropped(block.type):
        return []
    raise unsupported("a block", block.type)


def _text_and_images(content: Raw) -> list[Part]:
    """Documents may not nest, since each level would be scanned again."""
    blocks = _blocks(content)
    for block in blocks:
        if block.type not in ("text", "image"):
            raise unsupported("a document's block", block.type)
    return [part for block in blocks for part in _parts(block)]


def _image_url(source: _Source) -> Raw:
    if source.type == "url":
        return string(source.url, "url")
    if source.type != "base64":
        raise unsupported("an image source", source.type)
    prefix = Raw(encode(f"data:{source.media_type};base64,"))
    return join_text([prefix, string(source.data, "data")], b"")
