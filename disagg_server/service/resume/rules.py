"""Which requests can be continued by prefilling their answer so far."""

from typing import Any

from disagg_server.core.fields import is_set, value
from disagg_server.core.request import Request
from disagg_server.dialects.continuing import has_token_prompt

_GUIDED = "guided decoding cannot restart in the middle of its grammar"
# By field: why it rules resuming out, and the values that ask for nothing.
_UNSOUND: dict[str, tuple[str, tuple[Any, ...]]] = {
    **dict.fromkeys(
        (
            *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
            *("structured_outputs", "structural_tag", "json_schema", "regex", "ebnf"),
        ),
        (_GUIDED, ()),
    ),
    "response_format": (_GUIDED, ({"type": "text"},)),
    "tool_choice": (_GUIDED, ("auto", "none")),
    "include_reasoning": ("its reasoning is hidden", (True,)),
    "prompt_embeds": ("its prompt is embeddings", ()),
    "prompt_logprobs": ("it asks for the prompt's logprobs", ()),
    "truncate_prompt_tokens": ("its prompt is truncated", ()),
    "suffix": ("it has a suffix", ("",)),
    "detokenize": ("its answer is not text", (True,)),
}


def why_unsound(request: Request) -> str | None:
    fields = request.fields
    if request.beam_search or request.best_of != 1 or request.prompts is not None:
        return "it searches among several answers"
    if request.echo and (request.chat or has_token_prompt(request) or is_set(fields, "logprobs")):
        return "its echo cannot be told from its answer"
    for name in _UNSOUND.keys() & fields.keys():
        why, harmless = _UNSOUND[name]
        if is_set(fields, name) and value(fields, name) not in harmless:
            return why
    return None


def _stop_strings(request: Request) -> list[str]:
    stop = value(request.fields, "stop")
    given = stop if isinstance(stop, list) else [stop]
    return [each for each in given if each and isinstance(each, str)]


def before_stop(request: Request, text: str) -> int:
    """How much of `text` cannot be the start of a stop string."""
    end = len(text)
    for stop in _stop_strings(request):
        start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
        while 0 <= start < end and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        end = min(end, start) if start >= 0 else end
    return end


def has_stop(request: Request) -> bool:
    return bool(_stop_strings(request))
