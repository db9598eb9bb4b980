"""The real model on two workers behind the proxy, against one server and transformers."""

import json
from functools import partial

import httpx
import openai
import pytest

from interop import matrix
from tests.end_to_end.proxy_process import proxy
from tests.support.worker_process import cpu, reference, running

KEY = {"internal_request_auth_key": "shared"}
# What the embedded engine cannot do, or no engine would.
REFUSED = {
    *("echo with logprobs", "prompt logprobs", "best_of", "beam search", "image", "reasoning"),
    *("prompt too long", "bad temperature"),
}


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with running(tmp_path_factory.mktemp("workers"), cpu(**KEY), cpu(**KEY)) as workers:
        yield workers


@pytest.fixture(scope="module")
def proxies(tmp_path_factory, workers):
    folder, urls = tmp_path_factory.mktemp("proxies"), [worker.url for worker in workers]
    with (
        proxy(folder, *urls, **KEY) as context_first,
        proxy(folder, *urls, "-s", "generation_first", **KEY) as generation_first,
    ):
        yield context_first, generation_first


@pytest.fixture(autouse=True)
def nothing_is_left(workers):
    yield
    for worker in workers:
        worker.wait_for(requests_active=0, handoffs_held=0, handoffs_expired=0)


@pytest.mark.parametrize("name", reference()["cases"])
def test_greedy_answers_are_those_of_transformers(workers, proxies, name):
    case, (context, generation) = reference()["cases"][name], workers
    request = case["request"] | {"model": reference()["model"], "temperature": 0, "stream": True}
    with (
        openai.OpenAI(base_url=proxies[0] + "/v1", api_key="none") as client,
        context.counting() as prefill,
        generation.counting() as decode,
    ):
        if "messages" in request:
            choices = [chunk.choices[0] for chunk in client.chat.completions.create(**request)]
            text = "".join(choice.delta.content or "" for choice in choices)
        else:
            choices = [chunk.choices[0] for chunk in client.completions.create(**request)]
            text = "".join(choice.text for choice in choices)

    assert (text, choices[-1].finish_reason) == (case["text"], case["finish_reason"])
    prompt_tokens = len(case["prompt_token_ids"])
    assert prefill["prompt_tokens_computed"] + prefill["prompt_tokens_cached"] == prompt_tokens
    assert (decode["prompt_tokens_received"], decode["prompt_tokens_computed"]) == (
        prompt_tokens,
        0,
    )


def test_an_agent_calls_a_tool_and_reads_its_result(proxies):
    schema = {"properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    tools = [{"type": "function", "name": "weather", "parameters": schema}]
    request = {"model": reference()["model"], "tools": tools, "temperature": 0}
    with openai.OpenAI(base_url=proxies[0] + "/v1", api_key="none") as client:
        ask = partial(client.responses.create, **request)
        first = ask(input="How is the weather in Rome?", tool_choice="required", store=True)
        (call,) = first.output
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Rome"})
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
        second = ask(input=[result], previous_response_id=first.id, max_output_tokens=4)
    assert second.usage.input_tokens > first.usage.input_tokens + first.usage.output_tokens
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 32


@pytest.mark.parametrize("kind", matrix.KINDS)
def test_a_client_cannot_tell_the_proxy_from_one_server(workers, proxies, kind):
    context, generation = workers
    with httpx.Client(timeout=60, trust_env=False) as http:
        for body in matrix.forms(kind, reference()["model"]):
            wanted = matrix.ask(http, context.url, body)
            assert wanted.status == (400 if kind in REFUSED else 200), wanted
            if kind in matrix.EVIDENCE and kind not in REFUSED:
                assert getattr(wanted.choices[0], matrix.EVIDENCE[kind])
            for url in proxies:
                with generation.counting() as decode:
                    assert matrix.ask(http, url, body) == wanted
                assert decode["prompt_tokens_computed"] == 0
