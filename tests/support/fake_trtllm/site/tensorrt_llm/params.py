"""A request's classes. They have slots, so a wrong name raises whether it is given, set or read."""

import os
from dataclasses import dataclass, field, make_dataclass
from enum import IntEnum

from tensorrt_llm._fake import OLD


def _slotted(name, unset, defaults, check):
    fields = dict.fromkeys(unset.split()) | defaults
    fields = [(key, object, field(default=value)) for key, value in fields.items()]
    namespace = {"__post_init__": check}
    return make_dataclass(name, fields, slots=True, kw_only=True, namespace=namespace)


def _require(holds, message):
    if not holds:
        raise ValueError(message)


def _check_guide(guide):
    kinds = [guide.json, guide.regex, guide.grammar, guide.json_object, guide.structural_tag]
    _require(sum(map(bool, kinds)) <= 1, "more than one guide")


def _check_sampling(params):
    params.best_of = params.best_of or params.n
    _require(params.best_of >= params.n, "best_of is less than n")
    _require(params.seed is None or 0 <= params.seed < 2**64, "seed is not unsigned")
    for name in ("top_p", "top_p_min", "top_p_decay", "no_repeat_ngram_size"):
        _require(getattr(params, name) != 0, f"{name} must be above 0")
    for name in ("stop_token_ids", "bad_token_ids", "bad", "embedding_bias", "beam_width_array"):
        if not isinstance(getattr(params, name), list | None):
            raise TypeError(f"{name} must be a list")


def _check_handoff(params):
    types = (None, "context_only", "generation_only", "context_and_generation")
    _require(params.request_type in types, "unknown request_type")
    kinds = {"ctx_request_id": int, "opaque_state": bytes, "first_gen_tokens": list}
    for name, kind in kinds.items():
        if not isinstance(getattr(params, name), kind | None):
            raise TypeError(f"{name} must be {kind.__name__}")


GuidedDecodingParams = _slotted(
    "GuidedDecodingParams",
    "json regex grammar structural_tag",
    {"json_object": False},
    _check_guide,
)

SamplingParams = _slotted(
    "SamplingParams",
    """end_id pad_id bad bad_token_ids stop stop_token_ids embedding_bias best_of top_k top_p
    top_p_min top_p_reset_ids top_p_decay seed temperature min_tokens beam_search_diversity_rate
    repetition_penalty presence_penalty frequency_penalty length_penalty early_stopping
    no_repeat_ngram_size min_p beam_width_array logprobs prompt_logprobs guided_decoding"""
    + ("" if OLD else " prompt_ignore_length"),
    {
        "max_tokens": 32,
        "n": 1,
        "use_beam_search": False,
        "include_stop_str_in_output": False,
        "return_context_logits": False,
        "return_generation_logits": False,
        "exclude_input_from_output": True,
        "return_encoder_output": False,
        "return_perf_metrics": False,
        "ignore_eos": False,
        "detokenize": True,
    },
    _check_sampling,
)

_LATER = """ first_gen_log_probs first_gen_logits disagg_request_id ctx_dp_rank ctx_info_endpoint
    schedule_style ctx_usage remote_tail_start multimodal_positions multimodal_lengths
    orig_elapsed_s"""
DisaggregatedParams = _slotted(
    "DisaggregatedParams",
    "request_type first_gen_tokens ctx_request_id opaque_state draft_tokens"
    " multimodal_embedding_handles" + ("" if OLD else _LATER),
    {},
    _check_handoff,
)


class DisaggScheduleStyle(IntEnum):
    CONTEXT_FIRST = 0
    GENERATION_FIRST = 1


@dataclass(slots=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str = ""

    def __post_init__(self):
        _require(os.path.exists(self.lora_path), "lora_path does not exist")
