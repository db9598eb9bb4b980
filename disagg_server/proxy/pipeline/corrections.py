"""What only the context worker knows, put into the generation worker's answer."""

from typing import Any

from msgspec import Raw, Struct, json

from disagg_server.common.core.fields import BAD_JSON, NULL, Fields, is_set, value
from disagg_server.common.core.reply import usage_of
from disagg_server.common.core.request import Request


class _Usage(Struct, gc=False):
    prompt_tokens_details: Raw = NULL


_decode_usage = json.Decoder(_Usage).decode


def _details(reply: Fields) -> object:
    """Unparsed, to see cheaply that two replies agree. Anything odd equals nothing."""
    try:
        return _decode_usage(reply["usage"]).prompt_tokens_details
    except (KeyError, TypeError, *BAD_JSON):
        return object()


def correct_usage(reply: Fields, context: Fields, *, chunk: bool = False) -> bool:
    """A generation worker may count the KV that it was sent as a cache hit. True if edited."""
    if _details(reply) == _details(context):
        return False
    usage, context_usage = usage_of(reply), usage_of(context)
    if usage is None or context_usage is None:
        return False
    details = context_usage.get("prompt_tokens_details")
    if chunk and isinstance(details, dict):  # streams leave out what is unset
        details = {name: count for name, count in details.items() if count is not None}
    if usage.get("prompt_tokens_details") == details:
        return False
    usage["prompt_tokens_details"] = details
    reply["usage"] = usage
    return True


def add_prompt_logprobs(reply: Fields, context: Fields) -> bool:
    """They sit beside the choices in a chat, and inside each in a completion."""
    added = False
    targets = (reply, *reply.get("choices", ()))
    for at, source in enumerate((context, *context.get("choices", ()))):
        found = source.get("prompt_logprobs", NULL)
        if found != NULL and at < len(targets) and not is_set(targets[at], "prompt_logprobs"):
            targets[at]["prompt_logprobs"] = found
            added = True
    return added


def echoes_logprobs(request: Request) -> bool:
    return request.echo and not request.chat and is_set(request.fields, "logprobs")


def add_echoed_logprobs(reply: Fields, context: Fields) -> None:
    """With `echo`, a completion's logprobs start with the prompt's."""
    usage = usage_of(reply) or {}
    prompt_tokens, generated = usage.get("prompt_tokens"), usage.get("completion_tokens")
    if not isinstance(prompt_tokens, int) or not isinstance(generated, int):
        return
    for choice, source in zip(reply.get("choices", ()), context.get("choices", ()), strict=False):
        own, echoed = value(choice, "logprobs"), value(source, "logprobs")
        if _count(own) <= generated and _count(echoed) >= prompt_tokens > 0:
            choice["logprobs"] = _joined(echoed, prompt_tokens, own)


def add_echoed_logprobs_to_chunk(first: Fields, context: Fields) -> None:
    """The same for a stream's first chunk, which has no usage to count the prompt by."""
    for choice, source in zip(first.get("choices", ()), context.get("choices", ()), strict=False):
        own, echoed = value(choice, "logprobs"), value(source, "logprobs")
        if _starts_with_prompt(echoed) and not _starts_with_prompt(own):
            # Both workers report the first generated token, if there is one.
            choice["logprobs"] = _joined(echoed, _count(echoed) - min(_count(own), 1), own)


def correct_reply(request: Request, reply: Fields, context: Fields) -> None:
    correct_usage(reply, context)
    add_prompt_logprobs(reply, context)
    if request.echo and echoes_logprobs(request):
        add_echoed_logprobs(reply, context)


def _joined(echoed: Fields, prompt_tokens: int, own: Fields | None) -> Fields:
    return {
        name: items[:prompt_tokens] + ((own or {}).get(name) or [])
        if isinstance(items, list)
        else items
        for name, items in echoed.items()
    }


def _starts_with_prompt(logprobs: Any) -> bool:
    """Only a prompt's first token has no logprob."""
    return _count(logprobs) > 0 and logprobs["token_logprobs"][0] is None


def _count(logprobs: object) -> int:
    return len(logprobs.get("token_logprobs") or ()) if isinstance(logprobs, dict) else 0
