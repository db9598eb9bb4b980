"""What every frontend checks before a request reaches an engine."""

import math
from collections.abc import Collection, Iterator
from dataclasses import fields, replace

import msgspec

from disagg_server.worker.engine import EngineInfo, Request, RequestError, Sampling

# The fields of `Sampling` that an engine may not support, each with the values that have no effect.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "beam_width": (1,),
    "beam_width_array": ((),),
    "beam_search_diversity_rate": (0,),
    "length_penalty": (),
    "early_stopping": (),
    "top_p_min": (0,),
    "top_p_reset_ids": (),
    "top_p_decay": (1,),
    "prompt_ignore_length": (0,),
    "no_repeat_ngram_size": (0,),
    "bad_token_ids": (frozenset(),),
    "bad_words": ((),),
    "embedding_bias": ((),),
    "guided_decoding": (),
    "lookahead": (),
    "prompt_logprobs": (),
    "return_context_logits": (False,),
    "return_generation_logits": (False,),
    "return_encoder_output": (False,),
    "return_perf_metrics": (False,),
}
_OF_BEAMS = ("length_penalty", "early_stopping")  # no effect without beam search
FEATURES = frozenset([*_NEUTRAL, "lora", "images"])
_NO_PENALTY = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}


def features_of(request: Request) -> Iterator[str]:
    """The names in FEATURES that the request needs."""
    sampling = request.sampling
    for name, neutral in _NEUTRAL.items():
        value = getattr(sampling, name)
        idle = name in _OF_BEAMS and sampling.beam_width == 1
        if value is not None and value not in neutral and not idle:
            yield name
    if request.lora_id is not None:
        yield "lora"
    if request.images:
        yield "images"


def with_positive_top_p(sampling: Sampling) -> Sampling:
    """Turn `top_p=0` into the equivalent `top_k=1`, since some TensorRT-LLM versions reject 0."""
    return sampling if sampling.top_p else replace(sampling, top_p=1.0, top_k=1)


def check_request(request: Request, info: EngineInfo, *, prompt_name: str = "prompt") -> None:
    """Raise RequestError unless the engine supports everything in the request.

    The checks ignore the request's type: a context worker must reject whatever the generation
    worker would, or it would hold KV cache that is never claimed.
    """
    sampling = request.sampling
    _check_prompt(request, info, prompt_name)
    _check_ranges(sampling)
    lacking = [name for name in features_of(request) if name not in info.features]
    if not info.has_penalties:
        lacking += [name for name, off in _NO_PENALTY.items() if getattr(sampling, name) != off]
    if lacking:
        message = f"the {info.name} engine does not support {', '.join(lacking)}"
        raise RequestError(message, param=lacking[0])
    check_ids(sampling.stop_token_ids, info, "stop_token_ids")
    check_ids(sampling.bad_token_ids, info, "bad_token_ids")
    check_ids([id for word in sampling.bad_words for id in word.ids], info, "bad")
    check_ids(request.handoff.first_tokens, info, "first_gen_tokens")
    _check_beams(sampling, info)
    _check_bias(sampling.embedding_bias, info)


def _check_prompt(request: Request, info: EngineInfo, name: str) -> None:
    length = len(request.prompt)
    if not length:
        raise RequestError("the prompt is empty", param=name)
    if length >= info.max_seq_len:
        problem = f"which leaves no room for an answer within max_seq_len ({info.max_seq_len})"
    elif length > (info.max_input_len or length):
        problem = f"which is more than max_input_len ({info.max_input_len})"
    else:
        check_ids(request.prompt, info, name)
        return
    message = f"the prompt has {length} tokens, {problem}"
    raise RequestError(message, param=name, code="context_length_exceeded")


def check_ids(ids: Collection[int], info: EngineInfo, name: str) -> None:
    if ids and (min(ids) < 0 or max(ids) >= info.vocab_size):
        raise RequestError(f"{name} has a token id outside 0 to {info.vocab_size - 1}", param=name)


def _check_ranges(sampling: Sampling) -> None:
    values = {field.name: getattr(sampling, field.name) for field in fields(sampling)}
    if sampling.lookahead:  # msgspec does not validate a value that is already an instance
        values["lookahead"] = msgspec.to_builtins(sampling.lookahead)
    try:
        msgspec.convert(values, Sampling)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$.")
        name = where.rstrip("`")
        raise RequestError(f"{name} is out of range: {problem}", param=name) from None
    if not math.isfinite(sampling.length_penalty or 0):
        raise RequestError("length_penalty must be a finite number", param="length_penalty")


def _check_beams(sampling: Sampling, info: EngineInfo) -> None:
    if max((sampling.beam_width, *sampling.beam_width_array)) > info.max_beam_width:
        message = f"beam_width is more than the engine's max_beam_width ({info.max_beam_width})"
        raise RequestError(message, param="beam_width")
    if sampling.num_beams_returned > sampling.beam_width:
        message = f"beam_width ({sampling.beam_width}) is less than the sequences to return"
        raise RequestError(message, param="beam_width")


def _check_bias(bias: Collection[float], info: EngineInfo) -> None:
    name = "embedding_bias"
    if bias and len(bias) != info.vocab_size:
        message = f"{name} has {len(bias)} values, and the vocabulary {info.vocab_size} tokens"
        raise RequestError(message, param=name)
    # Minus infinity is the usual way to rule a token out.
    if bias and not (all(value < math.inf for value in bias) and max(bias) > -math.inf):
        raise RequestError(f"{name} has NaN or infinity, or rules out every token", param=name)
