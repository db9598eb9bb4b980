"""A request, as the arguments of `LLM.generate_async`. Importing this imports TensorRT-LLM."""

import io
from dataclasses import fields
from typing import Any

import tensorrt_llm
from tensorrt_llm.llmapi import GuidedDecodingParams, LoRARequest, SamplingParams

from disagg_server.worker.checks import features_of, with_positive_top_p
from disagg_server.worker.engine import Guide, Request, RequestError
from disagg_server.worker.engines.trtllm.handoffs import to_engine

# Always sent, under their names in `Sampling`. Leaving the first three unset would mean greedy.
_ALWAYS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "max_tokens",
    "min_tokens",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "ignore_eos",
)
# Sent under the same names, but only if they have an effect: TensorRT-LLM rejects 0 for some.
_IF_ASKED = (
    "beam_search_diversity_rate",
    "beam_width_array",
    "early_stopping",
    "embedding_bias",
    "length_penalty",
    "no_repeat_ngram_size",
    "prompt_ignore_length",
    "return_context_logits",
    "return_generation_logits",
    "return_perf_metrics",
    "top_p_decay",
    "top_p_min",
    "top_p_reset_ids",
)


def features(llm: Any) -> frozenset[str]:
    """The features that this version and configuration support. Requests for others are rejected.

    Two are never offered: the PyTorch backend lacks lookahead decoding, and no reply has a field
    for an encoder's output.
    """
    known = {field.name for field in fields(SamplingParams)}
    if not has_penalties(llm):
        known.discard("no_repeat_ngram_size")
    offered = {*known.intersection(_IF_ASKED), "bad_token_ids", "bad_words", "prompt_logprobs"}
    set_up = {
        "beam_width": True,  # within max_beam_width, which has a check of its own
        "guided_decoding": llm.args.guided_decoding_backend,
        "lora": lora_folders(llm),
        "images": type(llm.input_processor).__name__ != "DefaultInputProcessor",
    }
    return frozenset(offered | {name for name, is_set_up in set_up.items() if is_set_up})


def has_penalties(llm: Any) -> bool:
    """Whether penalties and `no_repeat_ngram_size` work: 1.2's default sampler ignores them."""
    sampler = getattr(llm.args, "sampler_type", None)
    return not tensorrt_llm.__version__.startswith("1.2.") or sampler == "TRTLLMSampler"


def lora_folders(llm: Any) -> list[str]:
    return list(llm.args.lora_config.lora_dir) if llm.args.lora_config else []


def call_arguments(request: Request, images: list[Any], adapters: list[str]) -> dict[str, Any]:
    """The arguments of `generate_async`, as new objects, because TensorRT-LLM mutates them."""
    inputs: dict[str, Any] = {"prompt_token_ids": list(request.prompt)}
    if images:
        inputs["multi_modal_data"] = {"image": images}
    sampling = request.sampling
    # Do not stream these: beam search revises earlier tokens, and a streamed result keeps only the
    # last step's logits.
    whole = sampling.beam_width > 1 or sampling.return_generation_logits
    return {
        "inputs": inputs,
        "sampling_params": SamplingParams(**_sampling(request)),
        "lora_request": None if request.lora_id is None else _lora(request.lora_id, adapters),
        "streaming": request.type != "context_only" and not whole,
        "disaggregated_params": to_engine(request),
        "cache_salt": request.cache_salt,
    }


def decode_images(request: Request) -> list[Any]:
    """Decode the request's images. This blocks, so call it in a thread."""
    from PIL import Image  # TensorRT-LLM depends on it

    try:
        return [Image.open(io.BytesIO(data)).convert("RGB") for data in request.images]
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise RequestError(f"an image cannot be read: {error}", param="images") from error


def _lora(id: int, folders: list[str]) -> Any:
    """The LoRARequest for an adapter. It needs the path, or the engine cannot load the weights."""
    if not 1 <= id <= len(folders):
        message = f"there is no LoRA adapter {id}: lora_config.lora_dir has {len(folders)}, from 1"
        raise RequestError(message, param="lora")
    return LoRARequest(f"lora_{id}", id, folders[id - 1])


def _sampling(request: Request) -> dict[str, Any]:
    sampling = with_positive_top_p(request.sampling)
    asked = [name for name in features_of(request) if name in _IF_ASKED]
    values = {name: getattr(sampling, name) for name in (*_ALWAYS, *asked)}
    values = {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}
    values |= {
        "detokenize": False,
        "seed": None if sampling.seed is None else sampling.seed % 2**64,
        "stop_token_ids": sorted(sampling.stop_token_ids) or None,
        "include_stop_str_in_output": True,  # the frontend decides whether a stop token is shown
        "bad_token_ids": sorted(sampling.bad_token_ids) or None,
        "bad": [word.text for word in sampling.bad_words] or None,
        "guided_decoding": sampling.guided_decoding and _guide(sampling.guided_decoding),
    }
    for name in ("logprobs", "prompt_logprobs"):
        if (count := getattr(sampling, name)) is not None:
            values[name] = max(count, 1)  # to older versions, 0 means none at all
    if sampling.beam_width > 1:
        beams = {"best_of": sampling.beam_width, "n": sampling.num_beams_returned}
        values |= {"use_beam_search": True, **beams}
    return values


def _guide(guide: Guide) -> Any:
    if guide.kind == "json_object":
        return GuidedDecodingParams(json_object=True)
    return GuidedDecodingParams(
        **{"json" if guide.kind == "json_schema" else guide.kind: guide.text}
    )
