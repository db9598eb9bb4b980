"""Translates Dynamo's token-level requests and chunks. It does not import Dynamo's runtime."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from disagg_server.worker.engine import (
    Guide,
    GuideKind,
    Handoff,
    Request,
    RequestError,
    RequestType,
    Sampling,
    Token,
    Tokenizer,
)
from disagg_server.worker.frontends.text import MAX_STOP_STRINGS, TextDelta, TextOptions
from disagg_server.worker.kv.handoff import decode_handoff, encode_handoff

Chunk = dict[str, Any]

_ANY_OBJECT = {"type": "object"}  # the schema that Dynamo's frontend sends for JSON mode
# Dynamo and `Sampling` have the same names for these.
_SAME_NAMES = (
    *("temperature", "top_p", "min_p", "seed", "length_penalty"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


class _Stops(Struct):
    max_tokens: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop: Annotated[list[str], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    stop_token_ids: list[int] | None = None
    stop_token_ids_visible: list[int] | None = None
    stop_token_ids_hidden: list[int] | None = None
    max_thinking_tokens: int | None = None


class _Guided(Struct):
    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None


class _Options(Struct):
    n: int | None = None
    best_of: int | None = None
    use_beam_search: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    length_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    guided_decoding: _Guided | None = None


class _Output(Struct):
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None


class _Salted(Struct):
    cache_salt: str | None = None


class _Extra(Struct):
    nvext: _Salted | None = None


class _Body(Struct):
    token_ids: list[int]
    stop_conditions: _Stops = field(default_factory=_Stops)
    sampling_options: _Options = field(default_factory=_Options)
    output_options: _Output = field(default_factory=_Output)
    routing: _Salted | None = None
    extra_args: _Extra | None = None
    disaggregated_params: Any = None
    multi_modal_data: Any = None
    prompt_embeds: Any = None


@dataclass(frozen=True, slots=True)
class ParsedRequest:
    """A decoded Dynamo request: the engine request, its number of choices, and text options."""

    request: Request
    n: int
    text: TextOptions


def read_request(values: object, default_type: RequestType) -> ParsedRequest:
    try:
        body = msgspec.convert(values, _Body)
    except msgspec.ValidationError as error:
        raise RequestError(f"not a token-level request: {error}") from None
    n = 1 if body.sampling_options.n is None else body.sampling_options.n
    _refuse_unsupported(body, n)
    handoff, type = Handoff(), default_type
    if body.disaggregated_params is not None:
        handoff, type = decode_handoff(body.disaggregated_params)
    holders = (body.routing, body.extra_args.nvext if body.extra_args else None)
    salt = next((each.cache_salt for each in holders if each and each.cache_salt), None)
    text = TextOptions(
        stop=tuple(filter(None, body.stop_conditions.stop or ())),
        skip_special_tokens=body.output_options.skip_special_tokens is not False,
        tokens_only=True,
    )
    return ParsedRequest(Request(body.token_ids, _sampling(body, n), type, handoff, salt), n, text)


def _refuse_unsupported(body: _Body, n: int) -> None:
    options = body.sampling_options
    asked = {
        "best_of other than n": options.best_of not in (None, n) and not options.use_beam_search,
        "max_thinking_tokens": body.stop_conditions.max_thinking_tokens is not None,
        "prompt_logprobs": body.output_options.prompt_logprobs is not None,
        "prompt_embeds": body.prompt_embeds,
        "images, audio or video": body.multi_modal_data,
    }
    if names := [name for name, wanted in asked.items() if wanted]:
        raise RequestError(f"this worker does not support {', '.join(names)}")


def _sampling(body: _Body, n: int) -> Sampling:
    stops, options = body.stop_conditions, body.sampling_options
    lists = (stops.stop_token_ids, stops.stop_token_ids_visible, stops.stop_token_ids_hidden)
    given = {name: getattr(options, name) for name in _SAME_NAMES}
    return Sampling(
        max_tokens=stops.max_tokens,
        min_tokens=stops.min_tokens or 0,
        ignore_eos=bool(stops.ignore_eos),
        stop_token_ids=frozenset(id for ids in lists for id in ids or ()),
        top_k=max(0, options.top_k or 0),
        logprobs=body.output_options.logprobs,
        beam_width=(options.best_of or n) if options.use_beam_search else 1,
        guided_decoding=_guide(options.guided_decoding or _Guided()),
        **{name: value for name, value in given.items() if value is not None},
    )


def _guide(guided: _Guided) -> Guide | None:
    if guided.json == _ANY_OBJECT:
        return Guide("json_object")
    choices = "|".join(map(re.escape, guided.choice or ()))
    guides: dict[GuideKind, object] = {
        "json_schema": guided.json,
        "regex": guided.regex or choices or None,
        "grammar": guided.grammar,
        "structural_tag": guided.structural_tag,
    }
    for kind, guide in guides.items():
        if guide is not None:
            return Guide(kind, guide if isinstance(guide, str) else json.dumps(guide))
    return None


def write_context_request(request: Request) -> dict[str, Any]:
    """Encode a request for a prefill worker: the inverse of `read_request`, with `max_tokens=1`."""
    sampling = request.sampling
    options = {name: getattr(sampling, name) for name in (*_SAME_NAMES, "top_k")}
    if guide := sampling.guided_decoding:
        key = "json" if guide.kind in ("json_object", "json_schema") else guide.kind
        options["guided_decoding"] = {
            key: _ANY_OBJECT if guide.kind == "json_object" else guide.text
        }
    return {
        "token_ids": list(request.prompt),
        "stop_conditions": {
            "max_tokens": 1,
            "min_tokens": sampling.min_tokens,
            "ignore_eos": sampling.ignore_eos,
            "stop_token_ids": sorted(sampling.stop_token_ids),
        },
        "sampling_options": options,
        "output_options": {"logprobs": sampling.logprobs},
        "routing": {"cache_salt": request.cache_salt},
        "disaggregated_params": encode_handoff(request.handoff, request.type),
    }


def write_chunk(
    index: int, delta: TextDelta, tokenizer: Tokenizer, prompt_tokens: int, completion_tokens: int
) -> Chunk:
    token = delta.token
    chunk: Chunk = {"index": index, "token_ids": [token.id] if token else []}
    if token:
        chunk |= _logprobs(token, tokenizer)
    if delta.finish_reason:
        chunk["finish_reason"] = delta.finish_reason
        chunk["completion_usage"] = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": delta.cached_tokens},
        }
    if delta.stop_reason is not None:
        chunk["stop_reason"] = delta.stop_reason
    if delta.handoff:
        chunk["disaggregated_params"] = encode_handoff(delta.handoff, "context_only")
    return chunk


def _logprobs(token: Token, tokenizer: Tokenizer) -> Chunk:
    if token.logprobs is None:
        return {}
    top = [
        {
            "rank": rank,
            "token_id": id,
            "token": tokenizer.decode([id], skip_special_tokens=False),
            "logprob": logprob,
        }
        for rank, (id, logprob) in enumerate(token.logprobs.top, 1)
    ]
    return {"log_probs": [token.logprobs.logprob], "top_logprobs": [top]}
