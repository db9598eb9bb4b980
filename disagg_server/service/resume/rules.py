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


def stop_strings(request: Request) -> list[str]:
    stop = value(request.fields, "stop")
    return [each for each in (stop if isinstance(stop, list) else [stop]) if isinstance(each, str)]


def ids_match_text(request: Request) -> bool:
    """A worker holds back text that may start a stop string, but not the ids of that text."""
    return not request.echo and not any(stop_strings(request))
