"""Reading a worker's reply or stream chunk, and converting it for the client."""

from typing import Any

import msgspec
from msgspec import Raw

from disagg_server.common.core.errors import ApiError, Headers
from disagg_server.common.core.fields import (
    BAD_JSON,
    LONG_BYTES,
    NULL,
    Fields,
    is_set,
    split_long,
    split_object,
    split_objects,
    value,
    without,
)
from disagg_server.common.core.request import HANDOFF_FIELDS

_MAX_MESSAGE = 8192
_ABORTED = (Raw(b'"abort"'), Raw(b'"error"'))
_EMPTY = (NULL, Raw(b'""'), Raw(b"[]"))


def split_reply(body: bytes) -> Fields:
    """Split a reply, and each of its choices, into fields. Raises one of `BAD_JSON`."""
    reply: Fields = split_long(body, split_object) if len(body) > LONG_BYTES else split_object(body)
    if (choices := reply.get("choices", NULL)) != NULL:
        reply["choices"] = split_objects(choices)
    else:
        reply.pop("choices", None)
    return reply


def is_error(reply: Fields) -> bool:
    return reply.get("error", NULL) != NULL or ("choices" not in reply and "message" in reply)


def was_aborted(reply: Fields) -> bool:
    """Whether the engine aborted the request, as it does when it shuts down."""
    for choice in reply.get("choices", ()):  # noqa: SIM110 (a generator costs more)
        if choice.get("finish_reason") in _ABORTED:
            return True
    return False


def drop_handoff(reply: Fields) -> bool:
    """Take a worker's hand-off fields out of its reply, and say whether there were any."""
    found = False
    for part in (reply, *reply.get("choices", ())):
        if not HANDOFF_FIELDS.isdisjoint(part):
            found = True
            for name in HANDOFF_FIELDS.intersection(part):
                del part[name]
    return found


def has_output(choice: Fields) -> bool:
    """Whether a choice holds something generated, rather than just a role or a finish reason."""
    message = choice.get("delta") or choice.get("message") or NULL
    if message == NULL:
        return choice.get("text", NULL) not in _EMPTY
    return any(raw not in _EMPTY for name, raw in split_object(message).items() if name != "role")


def usage_of(reply: Fields) -> dict[str, Any] | None:
    usage = value(reply, "usage")
    return usage if isinstance(usage, dict) else None


def prompt_counts(reply: Fields) -> tuple[int | None, int | None]:
    """The prompt's token count and cached token count, each None if not reported."""
    usage = value(reply, "usage")
    if type(usage) is not dict:
        return None, None
    tokens, details = usage.get("prompt_tokens"), usage.get("prompt_tokens_details")
    cached = details.get("cached_tokens") if type(details) is dict else None
    return (
        tokens if type(tokens) is int and 0 <= tokens < 2**32 else None,
        cached if type(cached) is int and 0 <= cached < 2**32 else None,
    )


def as_chunks(reply: Fields, *, chat: bool) -> tuple[list[Fields], Fields | None]:
    """A whole reply as the chunks that would have streamed it, and its usage chunk."""
    envelope = without(reply, "choices", "usage")
    if chat:
        envelope["object"] = "chat.completion.chunk"
    chunks = [
        envelope | {"choices": [piece]}
        for choice in reply["choices"]
        for piece in _pieces(choice, chat)
    ]
    if not is_set(reply, "usage"):
        return chunks, None
    return chunks, envelope | {"choices": [], "usage": reply["usage"]}


def _pieces(choice: Fields, chat: bool) -> tuple[Fields, Fields]:
    """Split a choice into a chunk with its content and a chunk with its finish reason."""
    ending = {
        name: choice[name]
        for name in ("finish_reason", "stop_reason", "matched_stop")
        if name in choice
    }
    content = without(choice, "message", *ending) | {"finish_reason": None}
    finish = {"index": choice.get("index", 0), "logprobs": None} | ending
    if not chat:
        return content, finish | {"text": ""}
    message = value(choice, "message") or {}
    delta = {name: item for name, item in message.items() if item not in (None, [])}
    if "tool_calls" in delta:
        delta["tool_calls"] = [{"index": i} | call for i, call in enumerate(delta["tool_calls"])]
    return content | {"delta": delta}, finish | {"delta": {}}


def read_refusal(status: int | None, body: bytes, headers: Headers = ()) -> ApiError:
    """A worker's error, in any engine's shape, as the client's.

    An error inside a stream has no HTTP status, and takes the one in its `code`.
    """
    try:
        found = msgspec.json.decode(body)
    except BAD_JSON:
        found = None
    if not isinstance(found, dict):
        found = {}
    details = found["error"] if isinstance(found.get("error"), dict) else found
    message = details.get("message") or found.get("error") or found.get("detail")
    if message is None:
        message = body.decode(errors="replace").strip() or f"The worker answered {status}."
    elif not isinstance(message, str):
        message = msgspec.json.encode(message).decode()

    kind, param, code = details.get("type"), details.get("param"), details.get("code")
    if status is None:
        status = code if isinstance(code, int) else 502
    return ApiError(
        status if 400 <= status < 600 else 502,
        message[:_MAX_MESSAGE],
        type=kind if isinstance(kind, str) else None,
        param=param if isinstance(param, str) else None,
        code=code if isinstance(code, str | int) else None,
        headers=headers,
    )
