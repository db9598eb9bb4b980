"""What a request's fields say about resuming it."""

from collections.abc import Collection
from typing import Any

from disagg_server.common.core.bounded import small_value
from disagg_server.common.core.fields import is_set
from disagg_server.common.core.request import Request
from disagg_server.proxy.dialects.continuing import has_token_prompt

# An engine applies these to the tokens that it generated itself, and not to its prompt. Each has
# the value that asks for nothing.
_DEPEND_ON_OUTPUT: dict[str, Any] = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "bad_words": [],
}

# Fields that are known not to spoil a continuation. Any other may, so it rules resuming out.
_SAFE = frozenset(
    {
        # The prompt.
        *("model", "prompt", "messages", "prompt_token_ids", "documents", "tools", "functions"),
        *("chat_template", "chat_template_kwargs", "add_generation_prompt", "add_special_tokens"),
        *("continue_final_message", "reasoning_effort", "reasoning", "thinking", "enable_thinking"),
        *("verbosity", "mm_processor_kwargs", "media_io_kwargs", "lora_request", "lora_path"),
        # Sampling.
        *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "allowed_token_ids"),
        *("n", "best_of", "use_beam_search", "length_penalty", "early_stopping"),
        *_DEPEND_ON_OUTPUT,
        # Where the answer ends.
        *("max_tokens", "max_completion_tokens", "min_tokens", "ignore_eos", "stop"),
        *("stop_token_ids", "include_stop_str_in_output", "no_stop_trim"),
        # The form of the answer.
        *("stream", "stream_options", "echo", "logprobs", "top_logprobs", "parallel_tool_calls"),
        *("return_token_ids", "return_tokens_as_token_ids", "separate_reasoning"),
        *("skip_special_tokens", "spaces_between_special_tokens"),
        # Labels, caching and scheduling.
        *("user", "metadata", "store", "service_tier", "safety_identifier", "client_metadata"),
        *("prompt_cache_key", "prompt_cache_retention", "cache_salt", "extra_key", "priority"),
        *("rid", "request_id", "session_id", "conversation_params", "custom_labels"),
        "kv_transfer_params",  # only ever the proxy's own
    }
)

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
    "function_call": (_GUIDED, ("auto", "none")),
    "include_reasoning": ("its reasoning is hidden", (True,)),
    "stream_reasoning": ("its reasoning is held back", (True,)),
    "input_ids": ("its `input_ids` override its messages", ()),
    "stop_regex": ("its `stop_regex` could match across the cut", ("", [])),
    "prompt_embeds": ("its prompt is embeddings", ()),
    "prompt_logprobs": ("it asks for the prompt's logprobs", ()),
    "truncate_prompt_tokens": ("its prompt is truncated", ()),
    **dict.fromkeys(
        ("return_cached_tokens_details", "return_output_ids_in_sglext"),
        ("its `sglext` would describe only the rest of the answer", (False,)),
    ),
    "suffix": ("it has a suffix", ("",)),
    "detokenize": ("its answer is not text", (True,)),
    "modalities": ("its answer is not text", (["text"],)),
}
_MAX_NAME = 64
_MAX_BEGUN_STOPS = 64


def why_unsound(request: Request, also_safe: Collection[str] = ()) -> str | None:
    """Why a stream for this request is never resumed. `also_safe` are the operator's fields."""
    fields = request.fields
    if request.beam_search or request.best_of != 1 or request.prompts is not None:
        return "it searches among several answers"
    if request.echo and (request.chat or has_token_prompt(request) or is_set(fields, "logprobs")):
        return "its echo cannot be told from its answer"
    if _SAFE.issuperset(fields):
        return None
    for name in fields:
        if name in _SAFE or not is_set(fields, name):
            continue
        if name in _UNSOUND:
            why, harmless = _UNSOUND[name]
            if small_value(fields, name) not in harmless:
                return why
        elif name not in also_safe:
            return f"`{name[:_MAX_NAME]}` may change generation (see proxy.resume_safe_fields)"
    return None


def depends_on_output(request: Request) -> bool:
    """Whether sampling has state that a continuation would lose: a seed's, or a penalty's."""
    fields = request.fields
    if request.seed is not None and small_value(fields, "temperature") != 0:
        return True
    return any(
        small_value(fields, name) not in (None, off) for name, off in _DEPEND_ON_OUTPUT.items()
    )


def has_tools(request: Request) -> bool:
    """Whether a worker may be looking for tool calls in the answer."""
    return bool(small_value(request.fields, "tools") or small_value(request.fields, "functions"))


def stop_strings(request: Request) -> list[str]:
    stop = small_value(request.fields, "stop")
    given = stop if isinstance(stop, list) else [stop]
    return [each for each in given if each and isinstance(each, str)]


def begun_stops(request: Request, text: str) -> list[tuple[str, str]]:
    """Each stop string that the end of `text` may begin, as the part in `text` and the rest."""
    begun: list[tuple[str, str]] = []
    for stop in stop_strings(request):
        at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
        while at >= 0 and len(begun) < _MAX_BEGUN_STOPS:
            if stop.startswith(text[at:]):
                begun.append((text[at:], stop[len(text) - at :]))
            at = text.find(stop[0], at + 1)
    return begun
