"""Request bodies. As on TensorRT-LLM's workers, a field that is not listed here is an error."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from disagg_server.worker.engine import (
    Count,
    Factor,
    Fraction,
    NotNegative,
    NumLogprobs,
    Penalty,
    Positive,
)
from disagg_server.worker.frontends.text import MAX_STOP_STRINGS
from disagg_server.worker.kv.handoff import DisaggregatedParams

# Fields that we recognise but do not implement, each with the values that have no effect and so are
# accepted. Null is always accepted.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "bad": ([],),
    "detokenize": (True,),
    "documents": ([],),
    "early_stopping": (False,),
    "length_penalty": (1,),
    "logit_bias": ({},),
    "lora_request": (),
    "modalities": (["text"],),
    "return_context_logits": (False,),
    "spaces_between_special_tokens": (True,),
    "suffix": ("",),
    "top_p_min": (0,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}


class Strict(Struct, forbid_unknown_fields=True, kw_only=True):
    """Base class for JSON objects that reject unknown fields."""


class StreamOptions(Strict):
    """A request's `stream_options`."""

    include_usage: bool | None = True
    continuous_usage_stats: bool | None = False
    include_obfuscation: Any = None


class ResponseFormat(Struct):
    """A request's `response_format`. The types after `json_schema` are TensorRT-LLM's."""

    type: Literal["text", "json_object", "json_schema", "json", "regex", "ebnf"]
    json_schema: dict[str, Any] | None = None
    schema: dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None


class Function(Struct, omit_defaults=True):
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Struct):
    """One of a request's `tools`."""

    type: Literal["function"]
    function: Function


class NamedTool(Tool):
    """A `tool_choice` that forces a call to one function."""


class Body(Strict, kw_only=True):
    """The fields that completion and chat requests share."""

    model: str | None = None
    user: str | None = None
    n: Positive | None = None
    best_of: Positive | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    min_tokens: Count | None = None
    temperature: NotNegative | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Fraction | None = None
    seed: int | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Factor | None = None
    stop: str | Annotated[list[str], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    stop_token_ids: list[int] | None = None
    bad_token_ids: list[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    cache_salt: str | None = None
    return_prompt_token_ids: bool | None = None  # ours: a proxy needs them to resume a chat
    conversation_params: dict[str, Any] | None = None  # a hint for routers
    disaggregated_params: DisaggregatedParams | None = None
    response_format: ResponseFormat | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    reasoning_effort: str | None = None  # for the chat template

    # OpenAI's fields for storage, billing and speed, and its hints on style. They have no effect.
    metadata: Any = None
    parallel_tool_calls: Any = None
    prediction: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    store: Any = None
    verbosity: Any = None

    # The keys of UNSUPPORTED.
    bad: Any = None
    detokenize: Any = None
    documents: Any = None
    early_stopping: Any = None
    length_penalty: Any = None
    logit_bias: Any = None
    lora_request: Any = None
    modalities: Any = None
    return_context_logits: Any = None
    spaces_between_special_tokens: Any = None
    suffix: Any = None
    top_p_min: Any = None
    truncate_prompt_tokens: Any = None
    use_beam_search: Any = None


class CompletionBody(Body, kw_only=True):
    """The body of a `/v1/completions` request."""

    prompt: str | list[int | str | list[int]]
    logprobs: NumLogprobs | None = None


class ContentPart(Struct):
    """One part of a chat message's content. Only text is supported."""

    type: str
    text: str = ""


class CalledFunction(Struct):
    """The function and the arguments of an earlier tool call."""

    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct):
    """A tool call in an earlier assistant message."""

    function: CalledFunction
    id: str = ""


class Message(Struct):
    """One message of a chat."""

    role: str
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class ChatBody(Body, kw_only=True):
    """The body of a `/v1/chat/completions` request."""

    messages: list[Message]
    logprobs: bool | None = None
    top_logprobs: NumLogprobs | None = None
    add_generation_prompt: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_token_ids_b64: bytes | None = None
