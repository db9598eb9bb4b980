"""A hand-off, to and from `DisaggregatedParams`. Importing this imports TensorRT-LLM."""

from dataclasses import fields
from typing import Any

import numpy as np
import torch
from tensorrt_llm.executor.result import Logprob
from tensorrt_llm.llmapi import DisaggregatedParams

from disagg_server.worker.engine import Handoff, RankedLogprob, Request, RequestError, Tensor

# The fields of `Handoff.other` that we pass on. This is an allowlist, because DisaggregatedParams
# also has handles to GPU memory, which must never come from the network.
_NEWER = ("remote_tail_start", "multimodal_positions", "multimodal_lengths", "orig_elapsed_s")


def to_engine(request: Request) -> Any:
    if request.type == "context_and_generation":
        return None
    handoff = request.handoff
    values = {
        "request_type": request.type,
        "first_gen_tokens": list(handoff.first_tokens) or None,
        "first_gen_log_probs": [_scores(each) for each in handoff.first_logprobs or ()] or None,
        "first_gen_logits": [_tensor(each) for each in handoff.first_logits or ()] or None,
        "ctx_request_id": handoff.request_id,
        "opaque_state": handoff.opaque_state,
        "draft_tokens": None if handoff.draft_tokens is None else list(handoff.draft_tokens),
        "disagg_request_id": handoff.disagg_request_id,
        "ctx_dp_rank": handoff.context_dp_rank,
        "ctx_info_endpoint": handoff.context_endpoint,
        **{name: handoff.other.get(name) for name in _NEWER},
    }
    # Drop the fields that this version lacks: it uses them on neither leg.
    known = {field.name for field in fields(DisaggregatedParams)}
    if handoff.generation_first:
        values["schedule_style"] = _generation_first(known)
    elif request.type == "generation_only" and handoff.shared_id is None:
        raise RequestError("a generation request needs ctx_request_id", param="ctx_request_id")
    return DisaggregatedParams(**{k: v for k, v in values.items() if k in known and v is not None})


def from_engine(params: Any) -> Handoff:
    def get(name: str) -> Any:
        return getattr(params, name, None)

    return Handoff(
        request_id=params.ctx_request_id,
        first_tokens=tuple(params.first_gen_tokens or ()),
        opaque_state=params.opaque_state,
        context_endpoint=get("ctx_info_endpoint"),
        disagg_request_id=get("disagg_request_id"),
        context_dp_rank=get("ctx_dp_rank"),
        draft_tokens=None if params.draft_tokens is None else tuple(params.draft_tokens),
        first_logprobs=tuple(map(ranked, get("first_gen_log_probs") or ())) or None,
        first_logits=tuple(map(as_float32, get("first_gen_logits") or ())) or None,
        other={name: get(name) for name in _NEWER if get(name) is not None},
    )


def ranked(scores: Any) -> float | tuple[RankedLogprob, ...]:
    """One position's logprobs: a mapping from token ids, or only that of the chosen token."""
    if not isinstance(scores, dict):
        return float(scores)
    return tuple(RankedLogprob(id, score.logprob, score.rank) for id, score in scores.items())


def as_float32(tensor: Any) -> Tensor:
    array = tensor.float().cpu().numpy()  # NumPy has no bfloat16
    return Tensor(array.tobytes(), tuple(array.shape), "float32")


def _scores(entries: float | tuple[RankedLogprob, ...]) -> Any:
    if not isinstance(entries, tuple):
        return entries
    return {entry.token_id: Logprob(entry.logprob, entry.rank) for entry in entries}


def _tensor(tensor: Tensor) -> Any:
    try:
        array = np.frombuffer(tensor.data, tensor.dtype).reshape(tensor.shape)
        return torch.from_numpy(array.copy())
    except (TypeError, ValueError) as error:
        raise RequestError(f"first_gen_logits: {error}", param="first_gen_logits") from error


def _generation_first(known: set[str]) -> Any:
    if "schedule_style" not in known:
        message = "this version of TensorRT-LLM does not support schedule_style generation_first"
        raise RequestError(message, param="schedule_style")
    from tensorrt_llm.llmapi import DisaggScheduleStyle

    return DisaggScheduleStyle.GENERATION_FIRST
