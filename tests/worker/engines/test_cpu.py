"""The real model, against what transformers answered."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from disagg_server.worker.engines.checkpoint import DEFAULT_MODEL
from disagg_server.worker.engines.cpu.download import fetch_model
from tests.support.waiting import until_sync
from tests.support.worker_legs import (
    abandoned,
    chunks,
    concurrent_legs,
    context_request,
    generation_request,
    logprobs_of,
    prefilled,
    text_of,
)
from tests.support.worker_process import cpu, reference, running

CASES = reference()["cases"]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    assert reference()["model"] == DEFAULT_MODEL
    # One by name and one by folder: a model is known by its weights.
    specs = cpu(env={"HF_HUB_OFFLINE": "1"}), cpu(fetch_model(DEFAULT_MODEL))
    with running(tmp_path_factory.mktemp("cpu"), *specs) as workers:
        yield workers


def greedy(case, **extra):
    logprobs = True if "messages" in case["request"] else 0
    return case["request"] | {"temperature": 0, "logprobs": logprobs, **extra}


@pytest.mark.parametrize("name", CASES)
def test_greedy_answers_equal_those_of_transformers(pair, name):
    context, generation = pair
    case = CASES[name]
    body = greedy(case, cache_salt=name)

    handoff = context.ask(context_request(body))
    assert handoff["prompt_token_ids"] == case["prompt_token_ids"]
    with generation.counting() as change, ThreadPoolExecutor() as pool:
        alone = pool.submit(context.ask, body)  # by now from the prefix cache, if it is long
        stream = generation.post(generation_request(body, handoff) | {"stream": True})
    assert change["prompt_tokens_computed"] == change["prompt_tokens_cached"] == 0
    assert change["prompt_tokens_received"] == len(case["prompt_token_ids"])

    split = [chunk["choices"][0] for chunk in chunks(stream)]
    for choices in (split, alone.result()["choices"]):
        assert "".join(map(text_of, choices)) == case["text"]
        assert choices[-1]["finish_reason"] == case["finish_reason"]
        logprobs = [p for choice in choices if choice["logprobs"] for p in logprobs_of(choice)]
        assert logprobs == pytest.approx(case["logprobs"], abs=1e-3)


def test_the_reference_covers_the_hard_cases():
    assert CASES["chat-ends-on-eos"]["finish_reason"] == "stop"
    assert "🌍" in CASES["non-ascii"]["text"]
    assert len(CASES["long-prompt"]["prompt_token_ids"]) > 256


def test_a_seeded_answer_is_the_same_split_unsplit_or_in_a_batch(pair):
    context, generation = pair
    body = {"prompt": "My favourite", "max_tokens": 8, "seed": 11, "top_p": 0.95, "logprobs": 2}
    batch = context.ask(body | {"n": 3})["choices"]
    assert len({choice["text"] for choice in batch}) == 3
    assert generation.ask(prefilled(context, body))["choices"] == batch[:1]  # to the last bit

    context_leg, generation_leg = concurrent_legs(context, body | {"seed": 13})
    context.ask(context_leg)
    assert generation.ask(generation_leg)["choices"] == [batch[2] | {"index": 0}]


def test_a_long_prefill_blocks_neither_health_nor_decoding_and_can_be_aborted(pair):
    worker = pair[0]
    before = worker.stats()
    with abandoned(worker, {"prompt": "Hi", "max_tokens": 5000, "ignore_eos": True}):
        until_sync(lambda: worker.stats()["tokens_generated"] > before["tokens_generated"])
        with abandoned(worker, context_request({"prompt": list(range(100, 8000))})):
            worker.wait_for(requests_active=2)
            generated = worker.stats()["tokens_generated"]
            for _ in range(10):
                assert worker.http.get("/health").status_code == 200
            until_sync(lambda: worker.stats()["tokens_generated"] >= generated + 2)
    worker.wait_for(requests_active=0, handoffs_held=0)
    # Had any of that waited for the prefill, the whole prompt would have been computed.
    assert worker.stats()["prompt_tokens_computed"] - before["prompt_tokens_computed"] < 7900
    case = CASES["completion"]
    assert case["text"].startswith(worker.ask(greedy(case, max_tokens=3))["choices"][0]["text"])
