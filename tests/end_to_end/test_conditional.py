"""With the real model, a follow-up turn skips the context worker and loses nothing by it."""

import httpx
import pytest

from tests.end_to_end.proxy_process import proxy
from tests.support.waiting import until_sync
from tests.support.worker_process import cpu, reference, running


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with running(tmp_path_factory.mktemp("workers"), cpu(), cpu()) as workers:
        yield workers


@pytest.mark.parametrize("tokenizer", [False, True], ids=["by bytes", "by tokens and events"])
def test_a_follow_up_turn(tmp_path, workers, tokenizer):
    context, generation = workers
    router = {"type": "kv_cache_aware"}
    if tokenizer:  # and then only events can tell the proxy what the worker holds
        router |= {"tokenizer_dir": reference()["model"], "track_routed_blocks": False}
    settings = {"router": router, "conditional_disagg_config": {"max_local_prefill_length": 100}}
    question = (
        "I am planning a trip through Europe by train this summer. What is the capital of France?"
    )
    messages = [{"role": "user", "content": question}]
    body = {"messages": messages, "max_tokens": 12, "temperature": 0, "cache_salt": str(tokenizer)}

    with (
        proxy(tmp_path, context.url, generation.url, **settings) as url,
        httpx.Client(base_url=url, timeout=60, trust_env=False) as http,
    ):

        def ask():
            return http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]

        def info():
            return http.get("/cluster_info").json()

        messages += [ask(), {"role": "user", "content": "And of Italy?"}]
        until_sync(lambda: info()["indexed_blocks"]["generation"] > 0)
        with context.counting() as prefill, generation.counting() as decode:
            answer = ask()
        assert info()["skipped_prefills"] == {"cached": 1}

    assert prefill["tokens_generated"] == decode["prompt_tokens_received"] == 0
    assert decode["prompt_tokens_cached"] >= 32
    assert answer == context.ask(body | {"cache_salt": "cold"})["choices"][0]["message"]
