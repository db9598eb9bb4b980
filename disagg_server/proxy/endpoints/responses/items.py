"""A Responses request's input items as chat messages."""

from base64 import b64decode, b64encode
from binascii import Error as Base64Error

from msgspec import Raw, Struct, ValidationError

from disagg_server.common.core.fields import BAD_JSON, NULL, encode
from disagg_server.common.core.long_lists import enumerate_list
from disagg_server.proxy.endpoints.chat import EMPTY, ChatMessages, Part, image_part, join_text
from disagg_server.proxy.endpoints.reading import (
    decode_string,
    decoder,
    invalid,
    is_string,
    string,
    unsupported,
)
from disagg_server.proxy.endpoints.responses.tools import Tools, function_name

# Marks the `encrypted_content` that we wrote, and its version. It is only encoded.
_REASONING_PREFIX = "disagg-v1:"
# The items of tools that OpenAI hosts, and summaries that only OpenAI can read.
_DROPPED = frozenset(
    {
        *("compaction", "compaction_summary", "web_search_call", "file_search_call"),
        *("code_interpreter_call", "image_generation_call", "mcp_call", "mcp_list_tools"),
        *("mcp_approval_request", "mcp_approval_response", "tool_search_call"),
    }
)
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


class Item(Struct, gc=False):
    """An input item of any type. Each type has only a few of these fields."""

    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: Raw = NULL
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Raw = NULL
    input: Raw = NULL
    output: Raw = NULL
    summary: Raw = NULL
    encrypted_content: Raw = NULL
    tools: Raw = NULL

    @property
    def is_reference(self) -> bool:
        if self.type is None:
            return self.role is None and self.id is not None
        return self.type == "item_reference"


class _Part(Struct, gc=False):
    type: str
    text: Raw = NULL
    refusal: Raw = NULL
    image_url: Raw = NULL


decode_items = decoder(list[Item])
_decode_parts = decoder(list[_Part])


def as_item_list(input: Raw) -> Raw:
    """`input` may be a string, which stands for one user message."""
    return Raw(encode([{"role": "user", "content": input}])) if is_string(input) else input


def encode_reasoning(text: bytes) -> str:
    """The `encrypted_content` for a text in UTF-8."""
    return _REASONING_PREFIX + b64encode(text).decode()


async def add_items(items: list[Item], chat: ChatMessages, tools: Tools, first: int = 0) -> None:
    """Raises a 400 that names the bad item. The client's own items start at `first`."""
    async for index, item in enumerate_list(items, -first):
        try:
            _add(item, chat, tools)
        except BAD_JSON as error:
            raise invalid(f"input[{index}]", error) from None


def _add(item: Item, chat: ChatMessages, tools: Tools) -> None:
    kind = item.type
    if kind is None or kind == "message":
        _add_message(item, chat)
    elif kind in ("function_call", "custom_tool_call"):
        if not (item.call_id and item.name):
            raise ValidationError(f"a `{kind}` needs a `call_id` and a `name`")
        chat.tool_call(item.call_id, function_name(item.name, item.namespace), _arguments(item))
    elif kind in ("function_call_output", "custom_tool_call_output"):
        if not item.call_id:
            raise ValidationError(f"a `{kind}` needs a `call_id`")
        chat.tool_result(item.call_id, _parts(item.output, "output"))
    elif kind == "reasoning":
        if (text := _reasoning(item)) != EMPTY:
            chat.reasoning(text)
    elif kind in ("additional_tools", "tool_search_output"):
        tools.add(item.tools)
    elif kind not in _DROPPED:
        raise unsupported("an item", kind)


def _add_message(item: Item, chat: ChatMessages) -> None:
    if item.role == "user":
        for part in _parts(item.content):
            chat.user(part)
    elif item.role == "assistant":
        chat.assistant(_text(item.content))
    elif item.role in ("system", "developer"):
        chat.system(_text(item.content))
    else:
        raise ValidationError("`role` must be user, assistant, system or developer")


def _arguments(item: Item) -> Raw | str:
    if item.type == "custom_tool_call":
        return encode({"input": string(item.input, "input")}).decode()
    return "{}" if item.arguments == EMPTY else string(item.arguments, "arguments")


def _reasoning(item: Item) -> Raw:
    """The fullest form that the client has kept. Another provider's encrypted form is ignored."""
    if (text := _text(item.content)) != EMPTY:
        return text
    blob = "" if item.encrypted_content == NULL else decode_string(item.encrypted_content)
    if not blob.startswith(_REASONING_PREFIX):
        return _text(item.summary)
    try:
        return Raw(encode(b64decode(blob.removeprefix(_REASONING_PREFIX).encode()).decode()))
    except Base64Error:
        raise ValidationError("its `encrypted_content` is damaged") from None


def _text(content: Raw) -> Raw:
    parts = [] if content == NULL else _parts(content)
    texts = [part for part in parts if isinstance(part, Raw)]
    if len(texts) < len(parts):
        raise ValidationError("only a user's message or a tool's output may have an image")
    return texts[0] if len(texts) == 1 else join_text(texts)


def _parts(content: Raw, name: str = "content") -> list[Part]:
    if content == NULL:
        raise ValidationError(f"it needs `{name}`, as a string or a list of parts")
    return [content] if is_string(content) else [_part(part) for part in _decode_parts(content)]


def _part(part: _Part) -> Part:
    if part.type in _TEXT_PARTS:
        return string(part.text, "text")
    if part.type == "refusal":
        return string(part.refusal, "refusal")
    if part.type != "input_image":
        raise unsupported("a content part", part.type)
    if part.image_url == NULL:
        raise ValidationError("an image needs an `image_url`, since `file_id` is not supported")
    return image_part(string(part.image_url, "image_url"))
