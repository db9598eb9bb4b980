"""What the frontend will not do, it refuses by name, and before any context worker is asked."""

import pytest

NAN = float("nan")
GENERATION = {"request_type": 2, "ctx_request_id": "1", "context_phase_params": {}}

CASES = [
    ({"tokenized": None}, "tokenized"),
    ({"prompt": []}, "empty"),
    ({"prompt": [2**31]}, "input_token_ids"),
    ({"prompt": [1] * 50_000}, "max_seq_len"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"stop_token_ids": [2**31]}, "stop_token_ids"),
    ({"bad_token_ids": [2**31]}, "bad_token_ids"),
    ({"stop": ["a"] * 257}, "256"),
    ({"bad": [""]}, "bad"),
    ({"sampling": {"temperature": NAN}}, "temperature"),
    ({"sampling": {"temperature": float("inf")}}, "temperature"),
    ({"sampling": {"top_p": 1.5}}, "top_p"),
    ({"sampling": {"top_k": -2}}, "top_k"),
    ({"sampling": {"repetition_penalty": 0}}, "repetition_penalty"),
    ({"sampling": {"length_penalty": NAN}}, "length_penalty"),
    ({"sampling": {"no_repeat_ngram_size": -1}}, "no_repeat_ngram_size"),
    ({"sampling": {"beam_width": -1}}, "beam_width"),
    ({"sampling": {"num_return_sequences": 1025}}, "num_return_sequences"),
    ({"output": {"logprobs": -1}}, "logprobs"),
    ({"lookahead_config": {}}, "max_window_size"),
    ({"guided_decoding": {"guide": "a+"}}, "guide_type"),
    ({"guided_decoding": {"guide_type": 9, "guide": "a+"}}, "guide_type"),
    ({"guided_decoding": {"guide_type": 3}}, "needs a guide"),
    ({"disaggregated_params": {"request_type": 9}}, "request_type"),
    ({"disaggregated_params": {"request_type": 2}}, "ctx_request_id"),
    ({"disaggregated_params": GENERATION | {"ctx_request_id": "x"}}, "ctx_request_id"),
    ({"disaggregated_params": GENERATION}, "opaque_state"),
    (
        {"disaggregated_params": GENERATION, "sampling": {"num_return_sequences": 2}},
        "num_return_sequences",
    ),
    # No engine takes these.
    ({"tokenized": {"input_token_ids": [1], "query_token_ids": [1]}}, "query_token_ids"),
    ({"lora_config": {"task_id": 1, "weights": b"x"}}, "weights"),
    ({"lora_config": {"task_id": 1, "config_json": "{}"}}, "config_json"),
    ({"prompt_tuning_config": {"embedding_table": b"x"}}, "prompt_tuning_config"),
    ({"kv_cache_retention": {"policy": "keep"}}, "kv_cache_retention"),
    # This engine lacks these.
    ({"sampling": {"beam_width": 2}}, "support beam_width"),
    ({"sampling": {"beam_width_array": [2]}}, "support beam_width_array"),
    ({"sampling": {"beam_search_diversity_rate": 1}}, "support beam_search_diversity_rate"),
    ({"sampling": {"top_p_min": 0.1, "top_p_decay": 0.5}}, "support top_p_min, top_p_decay"),
    ({"sampling": {"top_p_reset_ids": 0}}, "support top_p_reset_ids"),
    ({"sampling": {"prompt_ignore_length": 1}}, "support prompt_ignore_length"),
    ({"output": {"prompt_logprobs": 0}}, "support prompt_logprobs"),
    ({"output": {"return_context_logits": True}}, "support return_context_logits"),
    ({"output": {"return_generation_logits": True}}, "support return_generation_logits"),
    ({"output": {"return_encoder_output": True}}, "support return_encoder_output"),
    ({"embedding_bias": [1]}, "support embedding_bias"),
    ({"guided_decoding": {"guide_type": 1}}, "support guided_decoding"),
    ({"lora_config": {"task_id": 1}}, "support lora"),
    ({"multimodal_input": {"image_data": [b"x"]}}, "support images"),
    ({"lookahead_config": {"max_window_size": 2, "max_ngram_size": 2}}, "support lookahead"),
]


@pytest.mark.parametrize(("fields", "named"), CASES, ids=[named for _, named in CASES])
def test_the_refusal_names_its_cause(split, context, fields, named):
    with context.counting() as change:
        status, details = split.refusal(**fields)
    assert change["tokens_generated"] == 0
    assert status == "INVALID_ARGUMENT"
    assert named in details


def test_values_that_ask_for_nothing_are_accepted(plain):
    sampling = {"beam_width": 1, "num_return_sequences": 1, "top_k": -1, "length_penalty": 1}
    sampling |= {"no_repeat_ngram_size": 0, "repetition_penalty": 0.01, "seed": 2**64 - 1}
    empty = ["guided_decoding", "lora_config", "multimodal_input", "disaggregated_params"]
    fields = {name: {} for name in empty} | {"stop": [""], "arrival_time": 1}
    answer = plain.ask(sampling=sampling, output={"exclude_input_from_output": True}, **fields)
    assert answer.ids == plain.ask().ids


def test_a_request_may_be_as_large_as_max_body_bytes(plain):
    def padded(megabytes):
        return {"input_token_ids": [1], "original_text": "x" * (megabytes << 20)}

    assert plain.ask(tokenized=padded(5)).ids
    assert plain.refusal(tokenized=padded(7))[0] == "RESOURCE_EXHAUSTED"
