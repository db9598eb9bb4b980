"""What a worker will not do, it refuses by name and in TensorRT-LLM's two error shapes."""

import pytest

from tests.support.worker_legs import context_request

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
HI = {"prompt": "Hi"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TOOL = {"type": "function", "function": {"name": "f"}}
CUT_CALL = {"id": "c", "function": {"name": "f", "arguments": "{"}}
GENERATION = {"request_type": "generation_only", "ctx_request_id": 1, "first_gen_tokens": [7]}


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (HI | {"tools": [TOOL]}, "tools"),
        (HELLO | {"tools": [TOOL], "tool_choice": TOOL | {"function": {"name": "g"}}}, "for g"),
        (HELLO | {"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        (HELLO | {"modalities": ["audio"]}, "modalities"),
        (HELLO | {"tool_choice": "required"}, "tool_choice"),
        (HELLO | {"response_format": {"type": "json_object"}}, "sim engine"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "image_url"),
        ({"messages": [{"role": "assistant", "tool_calls": [CUT_CALL]}]}, "not JSON"),
        ({"messages": []}, "messages"),
        (HELLO | {"chat_template": "{{ 1 }}"}, "allow_request_chat_template"),
        (HELLO | {"top_logprobs": 2}, "top_logprobs"),
        (HELLO | {"prompt_token_ids_b64": "AAA="}, "prompt_token_ids_b64"),
        (HI | {"use_beam_search": True}, "use_beam_search"),
        (HI | {"best_of": 3}, "best_of"),
        (HI | {"logit_bias": {"5": 1}}, "logit_bias"),
        (HI | {"suffix": "end"}, "suffix"),
        (HI | {"echo": True, "logprobs": 1}, "echo"),
        (HI | {"n": 1025}, "1024"),
        (HI | {"stop_token_ids": [-1]}, "stop_token_ids"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [2**31]}, "token id"),
        ({"prompt": "x" * 50_000}, "max_seq_len"),
    ],
)
def test_the_refusal_is_the_same_for_every_type_of_request(worker, body, named):
    variants = [
        body,
        body | {"stream": True},
        context_request(body),
        body | {"disaggregated_params": GENERATION},
    ]
    responses = [worker.post(variant) for variant in variants]
    assert {response.status_code for response in responses} == {400}
    assert len({response.text for response in responses}) == 1
    error = responses[0].json()
    assert (error["object"], error["type"]) == ("error", "BadRequestError")
    assert named in error["message"]


def test_values_that_ask_for_nothing_are_accepted(worker):
    neutral = {"tools": [], "response_format": {"type": "text"}, "logit_bias": {}, "best_of": 1}
    neutral |= {"store": True, "metadata": {"a": "b"}, "service_tier": "auto"}
    neutral |= {"prompt_cache_key": "k", "parallel_tool_calls": False, "modalities": ["text"]}
    nulls = dict.fromkeys(["n", "stop", "temperature", "stream", "seed", "disaggregated_params"])
    body = HELLO | {"max_tokens": 4}
    assert worker.ask(body | neutral | nulls)["choices"] == worker.ask(body)["choices"]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (HI | {"kv_transfer_params": {}}, "kv_transfer_params"),
        (HI | {"prompt_token_ids": [1]}, "prompt_token_ids"),
        (HI | {"disaggregated_params": {"request_type": "context_only", "extra": 1}}, "extra"),
        (HI | {"disaggregated_params": {"request_type": "both"}}, "request_type"),
        (HI | {"max_tokens": 0}, "max_tokens"),
        (HI | {"temperature": "hot"}, "temperature"),
        ({"model": "m"}, "prompt"),
    ],
)
def test_a_field_that_is_unknown_or_invalid_is_named(worker, body, named):
    response = worker.post(body)
    assert response.status_code == 400
    assert list(response.json()) == ["error"]
    assert named in response.json()["error"]


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"tools":' + b"[" * 9999],
    ids=["empty", "cut", "list", "not-utf8", "surrogate", "deep"],
)
def test_a_body_that_is_not_a_json_object(worker, content):
    response = worker.http.post("/v1/completions", content=content)
    assert response.status_code == 400
    assert response.json()["error"]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (context_request(HI | {"n": 2}), "n"),
        (context_request({"prompt": ["a", "b"]}), "prompt"),
        (context_request(HI) | {"stream": True}, "stream"),
        (context_request(HI) | {"stream_options": {}}, "stream_options"),
        (context_request(HI, schedule_style=1, disagg_request_id=None), "disagg_request_id"),
        (HI | {"disaggregated_params": GENERATION}, "encoded_opaque_state"),
        (HI | {"disaggregated_params": GENERATION | {"ctx_request_id": None}}, "ctx_request_id"),
        (HI | {"disaggregated_params": GENERATION | {"first_gen_tokens": []}}, "first_gen_tokens"),
        (HI | {"disaggregated_params": GENERATION | {"schedule_style": 1}}, "ctx_info_endpoint"),
        (
            HI | {"disaggregated_params": GENERATION | {"encoded_opaque_state": "é!"}},
            "encoded_opaque_state",
        ),
    ],
)
def test_a_leg_that_breaks_the_protocol(worker, body, param):
    response = worker.post(body)
    assert (response.status_code, response.json()["param"]) == (400, param)
