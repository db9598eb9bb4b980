"""A client's request: split into fields, with the few that steer the proxy checked and parsed."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta, Raw

from disagg_server.common.core.bounded import (
    MAX_KEYS,
    SMALL_BYTES,
    split_items,
    split_keys,
    too_complex,
)
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import (
    BAD_JSON,
    LONG_BYTES,
    NULL,
    Fields,
    encode,
    is_set,
    split_long,
    value,
)
from disagg_server.common.core.scanner import MAX_PARTS, Scanner, needs_scan, too_deep

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
MODELS = "/v1/models"

TOO_MANY_HANDOFFS = "too_many_handoffs"
MAX_PROMPTS = 1024  # unless `proxy.max_handoffs` is higher
_GZIP_MAGIC = b"\x1f\x8b"

# These tell a worker which memory to read and which host to call, so only the proxy sets them.
# Every dialect's names are here, because a request may be aimed at any engine.
HANDOFF_FIELDS = frozenset(
    {
        "disaggregated_params",
        "prompt_token_ids_b64",
        "kv_transfer_params",
        "ec_transfer_params",
        "bootstrap_host",
        "bootstrap_port",
        "bootstrap_room",
        "disagg_prefill_dp_rank",
    }
)
# These pick a data-parallel rank in SGLang, the second in its older versions. One value cannot
# suit both legs, and on the context leg it contradicts the rank that the hand-off implies.
_RANK_FIELDS = frozenset({"routed_dp_rank", "data_parallel_rank"})
_PROXY_FIELDS = HANDOFF_FIELDS | _RANK_FIELDS
# The objects from which vLLM's connector reads a hand-off too. `sampling_params` belongs to its
# token-in, token-out route, which `relay_paths` may list.
_EXTRAS: dict[str, Any] = {"vllm_xargs": {}, "sampling_params": {"extra_args": {}}}
_SUSPECT = _PROXY_FIELDS.union(_EXTRAS)
_CLAUDE_CODE_SESSION, _CLAUDE_CODE_AGENT = b"x-claude-code-session-id", b"x-claude-code-agent-id"
_CONVERSATION_HEADERS = (
    b"x-session-id",
    b"x-correlation-id",
    b"x-session-affinity",
    b"x-multi-turn-session-id",
    _CLAUDE_CODE_SESSION,
    *(b"session-id", b"session_id"),  # Codex's
)


class Request(msgspec.Struct, frozen=True, gc=False):
    """A client's parsed request. It is immutable, since every leg and retry starts from it."""

    path: str
    fields: Mapping[str, Any]
    size: int
    stream: bool
    include_usage: bool
    continuous_usage: bool
    max_tokens: int | None
    n: int
    best_of: int
    beam_search: bool
    echo: bool
    seed: int | None
    prompts: list[Raw] | None  # the items of a list of prompts; None for a single prompt
    conversation: str | None  # its id, if the client gave one and a router wants it
    model: str | None = None
    headers: Mapping[str, str] | None = None  # only those that a routing plugin asks for
    required_model: str | None = None  # a name, such as an adapter's, that its workers must list

    @property
    def chat(self) -> bool:
        return self.path == CHAT


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


_Flag = Annotated[bool, Meta(description="true or false")]
_Number = Annotated[float, Meta(description="a number")]
_Count = Annotated[int, Meta(ge=0, description="a whole number, 0 or more")]
_Positive = Annotated[int, Meta(ge=1, description="a whole number, 1 or more")]
_Options = Annotated[_StreamOptions, Meta(description='an object such as {"include_usage": true}')]


class _Known(msgspec.Struct, gc=False):
    """The fields that are checked here. Each description ends the message for a bad value."""

    model: Annotated[str, Meta(description="a string")] | None = None
    stream: _Flag | None = None
    stream_options: _Options | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    min_tokens: _Count | None = None
    n: _Positive | None = None
    best_of: _Positive | None = None
    use_beam_search: _Flag | None = None
    echo: _Flag | None = None
    seed: Annotated[int, Meta(description="a whole number")] | None = None
    temperature: _Number | None = None
    top_p: _Number | None = None


_KNOWN = frozenset(_Known.__struct_fields__)
# The fields that may be no larger than `SMALL_BYTES`, so that `value` is safe to call on them.
# Add any other field of a client's that the proxy parses, or check its length first.
SMALL_FIELDS = _KNOWN | {
    *("stop", "logprobs", "return_token_ids", "conversation_params"),
    *("add_generation_prompt", "continue_final_message"),
}
# Not strict, because the workers also accept "16" and 16.0 for 16.
_decode_known = msgspec.json.Decoder(_Known, strict=False).decode

# Only the first bytes of a long value are looked at; the worker validates the rest.
_is_prompt = re.compile(rb'"|\[\s*+\d').match
_is_prompt_list = re.compile(rb'\[\s*+["\[]').match
_is_object_list = re.compile(rb"\[\s*+\{").match
# Finds a media part in a chat's raw messages. Text cannot match, because quotes inside a JSON
# string are escaped. The search starts at the underscore for speed: quotes are far more common.
has_media = re.compile(
    rb'_(?:url"(?<="(?:image|video|audio)_url")'
    rb'|embeds"(?<="(?:image|video|audio)_embeds")'
    rb'|audio"(?<="input_audio"))'
).search


def client_fields(body: bytes) -> Fields:
    """Split a client's JSON body, leaving out anything that names a hand-off or a rank.

    This is for a body that does not `needs_scan`. `read_fields` takes any.
    """
    try:
        fields = split_long(body, split_keys) if len(body) > LONG_BYTES else split_keys(body)
    except BAD_JSON as error:
        raise _not_an_object(body, error) from None
    return _for_workers(fields)


async def read_fields(body: bytes, max_depth: int, max_parts: int = MAX_PARTS) -> Fields:
    """As `client_fields`, within these limits, and without holding up other requests."""
    if not needs_scan(body, max_depth):
        return client_fields(body)
    try:
        fields = await Scanner(body, max_depth, max_parts).fields()
    except BAD_JSON as error:
        raise _not_an_object(body, error) from None
    return _for_workers(fields)


def request_of(
    path: str,
    fields: Fields,
    size: int,
    headers: Iterable[tuple[bytes, bytes]] | None = None,
    max_prompts: int = MAX_PROMPTS,
) -> Request:
    """Check the fields of a body of `size` bytes. `headers` only give a conversation id."""
    if size > SMALL_BYTES:
        for name in SMALL_FIELDS.intersection(fields):
            if len(fields[name]) > SMALL_BYTES:
                raise too_complex(f"`{name}` is larger than {SMALL_BYTES} bytes.", name)
    try:
        known = _decode_known(encode({name: fields[name] for name in _KNOWN.intersection(fields)}))
    except BAD_JSON:
        raise _first_invalid(fields) from None

    prompts, max_tokens = None, known.max_tokens
    if path == CHAT:
        if not _is_object_list(fields.get("messages", NULL)):
            raise _invalid("messages", "a list of one or more message objects")
        if known.max_completion_tokens is not None:
            max_tokens = known.max_completion_tokens
    elif not _is_prompt(fields.get("prompt", NULL)):
        prompts = _prompt_list(fields, max_prompts)

    options, n = known.stream_options, known.n or 1
    return Request(
        path=path,
        fields=fields,
        size=size,
        stream=known.stream is True,
        # TensorRT-LLM takes a bare `stream_options: {}` as asking for usage.
        include_usage=options is not None and options.include_usage is not False,
        continuous_usage=options is not None and options.continuous_usage_stats is True,
        max_tokens=max_tokens,
        n=n,
        best_of=known.best_of or n,
        beam_search=known.use_beam_search is True,
        echo=known.echo is True,
        seed=known.seed,
        prompts=prompts,
        conversation=None if headers is None else conversation_id(fields, dict(headers)),
        model=known.model,
    )


def check_chat_template(fields: Mapping[str, Any]) -> None:
    """Refuse a client's own template, which is a program that the worker would run."""
    name, variables = "chat_template", "chat_template_kwargs"
    if name not in fields and variables not in fields:
        return
    if is_set(fields, variables):
        check_chat_template({name: _object(variables, fields[variables]).get(name)})
    if is_set(fields, name):
        raise ApiError(
            400,
            f"`{name}` is not allowed in a request unless the proxy's config sets "
            "`allow_request_chat_template: true`.",
            param=name,
        )


def conversation_id(fields: Mapping[str, Any], headers: dict[bytes, bytes]) -> str | None:
    params = value(fields, "conversation_params")
    if isinstance(params, dict) and (given := params.get("conversation_id")):
        return str(given)
    named = (headers.get(name) for name in _CONVERSATION_HEADERS)
    if (found := next(filter(None, named), None)) is None:
        return None
    if agent := headers.get(_CLAUDE_CODE_AGENT):  # a subagent has a prefix of its own
        found += b"/" + agent
    return found.decode("latin-1")


def _prompt_list(fields: Fields, limit: int) -> list[Raw] | None:
    prompt = fields.get("prompt", NULL)
    if prompt == NULL and is_set(fields, "prompt_embeds"):
        return None
    if _is_prompt_list(prompt):
        try:
            prompts = split_items(prompt, limit)
        except BAD_JSON as error:
            raise ApiError(400, f"`prompt` is not valid JSON: {error}", param="prompt") from None
        if prompts is None:
            problem = f"This request has more prompts than the limit of {limit} hand-offs."
            raise ApiError(400, problem, param="prompt", code=TOO_MANY_HANDOFFS)
        if all(_is_prompt(item) for item in prompts):
            return prompts
    raise _invalid(
        "prompt", "a string, a list of token ids, or a list of either, and no empty list"
    )


def _for_workers(fields: Fields) -> Fields:
    # `casefold`, not `lower`: a sidecar written in Go would read the long s (U+017F) as an s.
    if _SUSPECT.isdisjoint(map(str.casefold, fields)):
        return fields
    return _without_handoff(fields, _EXTRAS, MAX_KEYS - len(fields))[0]


def _without_handoff(fields: Fields, extras: Mapping[str, Any], room: int) -> tuple[Fields, int]:
    """Remove the hand-off and rank fields, also from the nested objects named in `extras`.

    Keys are re-encoded, so that an escaped or duplicate key cannot hide such a field from us.
    `room` is how many more keys the nested objects may have in all. What is left is returned.
    """
    kept = {}
    for name, raw in fields.items():
        folded = name.casefold()
        if folded in extras and raw != NULL:
            inner = _object(name, raw, room)
            kept[name], room = _without_handoff(inner, extras[folded], room - len(inner))
        elif folded not in _PROXY_FIELDS:
            kept[name] = raw
    return kept, room


def _object(name: str, raw: Raw, max_keys: int = MAX_KEYS) -> Fields:
    """Split a nested object. One that we cannot parse is refused, since a worker might parse it."""
    try:
        return split_keys(raw, max_keys)
    except BAD_JSON:
        raise _invalid(name, "an object") from None


def _first_invalid(fields: Fields) -> ApiError:
    for name in filter(_KNOWN.__contains__, fields):
        try:
            _decode_known(encode({name: fields[name]}))
        except BAD_JSON:
            break
    annotated, _ = get_args(_Known.__annotations__[name])
    return _invalid(name, get_args(annotated)[1].description)


def _not_an_object(body: bytes, error: Exception) -> ApiError:
    if isinstance(error, RecursionError):
        return too_deep()
    if body.startswith(_GZIP_MAGIC):
        problem = "is gzipped, and needs the header `Content-Encoding: gzip`."
    elif isinstance(error, msgspec.ValidationError):
        problem = "must be a JSON object."
    else:
        problem = f"is not valid JSON: {error}"
    return ApiError(400, f"The request body {problem}")


def _invalid(name: str, expected: str) -> ApiError:
    return ApiError(400, f"`{name}` must be {expected}.", param=name)
