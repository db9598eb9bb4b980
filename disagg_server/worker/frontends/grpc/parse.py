"""Validates a GenerateRequest and translates it into engine requests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from disagg_server.worker.checks import check_request
from disagg_server.worker.engine import (
    BadWord,
    EngineInfo,
    Guide,
    GuideKind,
    Handoff,
    Lookahead,
    Request,
    RequestError,
    RequestType,
    Sampling,
    Tokenizer,
)
from disagg_server.worker.frontends.choices import requests_for
from disagg_server.worker.frontends.text import MAX_STOP_STRINGS, TextOptions

Message = Any  # the generated classes have no types

# Copied to `Sampling` under the same name if they are set. An explicit 0 counts as set.
_SAMPLING_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "min_tokens"),
    *("top_p_min", "top_p_reset_ids", "top_p_decay", "no_repeat_ngram_size"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "prompt_ignore_length"),
    *("beam_search_diversity_rate", "length_penalty", "early_stopping"),
)
# Keyed by the proto's enum values.
_GUIDES: dict[int, GuideKind] = {
    1: "json_object",
    2: "json_schema",
    3: "regex",
    4: "grammar",
    5: "structural_tag",
}
_TYPES: dict[int, RequestType] = {
    0: "context_and_generation",
    1: "context_only",
    2: "generation_only",
}


@dataclass(frozen=True, slots=True)
class ParsedRequest:
    """A validated GenerateRequest: its engine requests and text options."""

    requests: Sequence[Request]
    text: TextOptions


def parse_request(message: Message, info: EngineInfo, tokenizer: Tokenizer) -> ParsedRequest:
    if not message.HasField("tokenized"):
        raise RequestError("tokenized is missing")
    if not message.max_tokens:
        raise RequestError("max_tokens must be at least 1")
    if max(len(message.stop), len(message.bad)) > MAX_STOP_STRINGS:
        raise RequestError(f"stop and bad take at most {MAX_STOP_STRINGS} strings each")
    _refuse_undefined(message)
    type, handoff = _handoff(message.disaggregated_params)
    request = Request(
        list(message.tokenized.input_token_ids),
        _sampling(message, tokenizer),
        type,
        handoff,
        cache_salt=str(message.cache_salt_id) if message.HasField("cache_salt_id") else None,
        lora_id=message.lora_config.task_id or None,
        images=tuple(message.multimodal_input.image_data),
    )
    n = message.sampling_config.num_return_sequences or 1
    requests = requests_for(request, n, name="num_return_sequences")
    check_request(requests[0], info, prompt_name="input_token_ids")  # the rest differ in seed only
    stop, include_stop = tuple(filter(None, message.stop)), message.include_stop_token_in_output
    return ParsedRequest(requests, TextOptions(stop, include_stop, tokens_only=True))


def _refuse_undefined(message: Message) -> None:
    """Reject fields that TensorRT-LLM's API lacks. The proto defines no format for most of them."""
    retention = message.kv_cache_retention
    given = {
        "tokenized.query_token_ids": message.tokenized.query_token_ids,
        "lora_config.weights": message.lora_config.weights,
        "lora_config.config_json": message.lora_config.config_json,
        "prompt_tuning_config": message.prompt_tuning_config.embedding_table,
        "kv_cache_retention": retention.policy or retention.config_json,
    }
    if names := [name for name, value in given.items() if value]:
        raise RequestError(f"this worker does not support {', '.join(names)}")


def _sampling(message: Message, tokenizer: Tokenizer) -> Sampling:
    config, output = message.sampling_config, message.output_config
    values = _present(config, _SAMPLING_FIELDS) | _present(output, ("logprobs", "prompt_logprobs"))
    if values.get("top_k") == -1:  # how OpenAI-style clients say "every token"
        values["top_k"] = 0
    if message.HasField("lookahead_config"):
        ahead = message.lookahead_config
        sizes = ahead.max_window_size, ahead.max_ngram_size, ahead.max_verification_set_size
        values["lookahead"] = Lookahead(*sizes)
    return Sampling(
        **values,
        max_tokens=message.max_tokens,
        ignore_eos=message.ignore_eos,
        stop_token_ids=frozenset(message.stop_token_ids),
        beam_width=config.beam_width or 1,
        beam_width_array=tuple(config.beam_width_array),
        bad_token_ids=frozenset(message.bad_token_ids),
        bad_words=tuple(_bad_word(text, tokenizer) for text in message.bad),
        embedding_bias=tuple(message.embedding_bias),
        guided_decoding=_guide(message.guided_decoding),
        return_context_logits=output.return_context_logits,
        return_generation_logits=output.return_generation_logits,
        return_encoder_output=output.return_encoder_output,
        return_perf_metrics=output.return_perf_metrics,
    )


def _present(message: Message, names: Sequence[str]) -> dict[str, Any]:
    values = {name: getattr(message, name) for name in names if message.HasField(name)}
    # A float32 0.7 reads as 0.699999988. Rounding to seven digits recovers the client's value, so
    # that range checks and seeded outputs match those over HTTP.
    return {k: float(f"{v:.7g}") if isinstance(v, float) else v for k, v in values.items()}


def _bad_word(text: str, tokenizer: Tokenizer) -> BadWord:
    if not (ids := tokenizer.encode(text, add_special_tokens=False)):
        raise RequestError("bad has a word of no tokens")
    return BadWord(text, tuple(ids))


def _guide(params: Message) -> Guide | None:
    if not params.guide_type and not params.guide:
        return None
    if (kind := _GUIDES.get(params.guide_type)) is None:
        raise RequestError("guided_decoding has no guide_type that this worker knows")
    if kind == "json_object":
        return Guide(kind)
    if not params.guide:
        raise RequestError(f"guided_decoding of type {kind} needs a guide")
    return Guide(kind, params.guide)


def _handoff(params: Message) -> tuple[RequestType, Handoff]:
    if (type := _TYPES.get(params.request_type)) is None:
        raise RequestError("disaggregated_params has no request_type that this worker knows")
    if type == "context_and_generation":
        return type, Handoff()
    text = params.ctx_request_id
    if text and not (text.isascii() and text.isdigit() and len(text) <= 20 and int(text) < 2**64):
        raise RequestError("ctx_request_id must be a whole number below 2^64")
    request_id = int(text) if text else None
    if type == "context_only":
        return type, Handoff(request_id)
    if request_id is None or not params.HasField("context_phase_params"):
        raise RequestError(f"a {type} request needs ctx_request_id and context_phase_params")
    phase = params.context_phase_params
    return type, Handoff(request_id, (phase.first_gen_token_id,), phase.kv_cache_blocks or None)
