"""For resuming a stream: appends the answer so far to a request's prompt or messages."""

from msgspec import Raw

from disagg_server.common.core.fields import NULL, Fields, encode, split_array, value
from disagg_server.common.core.request import Request

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")


def has_token_prompt(request: Request) -> bool:
    return not request.chat and memoryview(request.fields.get("prompt", NULL))[0] == ord("[")


def join_ids(prompt: bytes, ids: list[int]) -> Raw:
    """Append `ids` to the JSON list `prompt`, without parsing it, since it may be long."""
    return Raw(b"%b,%b" % (prompt.rstrip()[:-1], encode(ids)[1:]) if ids else prompt)


def longer_prompt(request: Request, text: str) -> Fields:
    prompt = bytes(request.fields["prompt"])
    return {**request.fields, "prompt": Raw(prompt[:-1] + encode(text)[1:])}


def last_message(request: Request) -> Fields:
    last = value({"last": split_array(request.fields["messages"])[-1]}, "last")
    return last if isinstance(last, dict) else {}


def only_text(request: Request) -> bool:
    """Whether a chat has no media. Token ids cannot stand in for a chat that has some."""
    messages = value(request.fields, "messages")
    if not isinstance(messages, list):
        return False
    contents = (message.get("content") for message in messages if isinstance(message, dict))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return all(not isinstance(part, dict) or part.get("type") in _TEXT_PARTS for part in parts)


def unfinished_chat(request: Request, text: str) -> Fields | None:
    """The chat with `text` as an unfinished last message, by vLLM's and SGLang's convention."""
    fields = request.fields
    messages: list[object] = list(split_array(fields["messages"]))
    if value(fields, "continue_final_message"):
        last = last_message(request)
        if not isinstance(last.get("content"), str):
            return None
        messages[-1] = last | {"content": last["content"] + text}
    elif value(fields, "add_generation_prompt") is False:
        return None  # the answer starts no assistant message that we could continue
    else:
        messages.append({"role": "assistant", "content": text})
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    return {**fields, "messages": Raw(encode(messages)), **flags}
