"""A Responses request as a chat request."""

from typing import Literal, NamedTuple

from msgspec import Raw, Struct, ValidationError

from disagg_server.common.core.bounded import SMALL_BYTES, too_complex
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import NULL, Fields, split_object
from disagg_server.proxy.endpoints.base import Translation
from disagg_server.proxy.endpoints.chat import (
    EMPTY,
    ChatMessages,
    chat_fields,
    reasoning_fields,
)
from disagg_server.proxy.endpoints.reading import (
    decode_flag,
    decode_string,
    decode_strings,
    decode_token_limit,
    decoder,
    read,
    require,
    string,
)
from disagg_server.proxy.endpoints.responses.items import Item, add_items
from disagg_server.proxy.endpoints.responses.tools import Tools

_REFUSED = {
    "background": "Stream the response instead.",
    "conversation": "Use `previous_response_id`, or send the history as `input`.",
    "prompt": "Send its text as `instructions`.",
}
_PARSED = ("include", "metadata", "prompt_cache_key", "previous_response_id")
# A response repeats these fields of its request. Each has the value that it shows when unset.
_ECHOED: Fields = {
    "model": None,
    "instructions": None,
    "previous_response_id": None,
    "max_output_tokens": None,
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "temperature": 1,
    "top_p": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "metadata": {},
    "safety_identifier": None,
    "prompt_cache_key": None,
}
# What a response shows for the fields that have no effect here.
_FIXED: Fields = {
    "background": False,
    "truncation": "disabled",
    "service_tier": "default",
    "top_logprobs": 0,
    "max_tool_calls": None,
}
_FALSE = Raw(b"false")


class _Format(Struct, gc=False):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "output"
    description: str | None = None
    schema: Raw = NULL
    strict: bool | None = None

    def __post_init__(self) -> None:
        if self.type == "json_schema" and self.schema == NULL:
            raise ValidationError("a `json_schema` format needs a `schema`")


class _Text(Struct, gc=False):
    format: _Format | None = None


class _Reasoning(Struct, gc=False):
    effort: str | None = None
    summary: str | None = None


class Options(NamedTuple):
    """What a request says of how its response is written."""

    echoed: Fields  # the response's fields that do not depend on the answer
    tools: Tools
    encodes_reasoning: bool


_decode_text = decoder(_Text)
_decode_reasoning = decoder(_Reasoning)


def check_supported(fields: Fields) -> None:
    """Refuse what only OpenAI's own service can do, and fields too large to parse."""
    for name, instead in _REFUSED.items():
        if fields.get(name, NULL) not in (NULL, _FALSE):
            raise ApiError(400, f"`{name}` is not supported. {instead}", param=name)
    for name in _PARSED:
        if len(fields.get(name, NULL)) > SMALL_BYTES:
            raise too_complex(f"`{name}` is larger than {SMALL_BYTES} bytes.", name)


async def to_chat(
    fields: Fields, items: list[Item], earlier: int = 0, stored: bool = False
) -> tuple[Translation, Options]:
    """`items` are the whole input, with no reference left. The first `earlier` are from the store.

    `stored` says whether the response will be stored. Raises a 400 that names what is wrong.
    """
    require(fields, "model", lambda raw: string(raw, "model"))
    chat, tools = ChatMessages(), Tools()
    instructions = read(fields, "instructions", lambda raw: string(raw, "instructions"))
    if instructions is not None and instructions != EMPTY:
        chat.system(instructions)
    read(fields, "tools", tools.add)
    await add_items(items, chat, tools, earlier)
    read(fields, "tool_choice", tools.choose)
    read(fields, "metadata", split_object)

    stream = bool(read(fields, "stream", decode_flag))
    reasoning = read(fields, "reasoning", _decode_reasoning) or _Reasoning()
    format = (read(fields, "text", _decode_text) or _Text()).format or _Format("text")
    translated = {
        "messages": await chat.encode("input"),
        "max_completion_tokens": read(fields, "max_output_tokens", decode_token_limit),
        "response_format": _response_format(format),
        **tools.chat_fields(),
        **reasoning_fields(reasoning.effort),
    }
    translation = Translation(
        chat_fields(fields, translated, stream),
        stream,
        read(fields, "parallel_tool_calls", decode_flag) is not False,
        read(fields, "prompt_cache_key", decode_string),
    )
    echoed = _ECHOED | {name: fields[name] for name in _ECHOED if fields.get(name, NULL) != NULL}
    shown = format if format.type == "json_schema" else {"type": format.type}
    echoed.update(
        _FIXED, tools=tools.served, reasoning=reasoning, text={"format": shown}, store=stored
    )
    include = read(fields, "include", decode_strings) or ()
    return translation, Options(echoed, tools, "reasoning.encrypted_content" in include)


def _response_format(format: _Format) -> Fields | None:
    if format.type != "json_schema":
        return None if format.type == "text" else {"type": format.type}
    optional = {"description": format.description, "strict": format.strict}
    schema: Fields = {"name": format.name, "schema": format.schema}
    schema.update((name, item) for name, item in optional.items() if item is not None)
    return {"type": "json_schema", "json_schema": schema}
