"""Plain requests: a worker on its own answers as one aggregated server does."""

import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.waiting import until_sync
from tests.support.worker_legs import abandoned, chunks, context_request, streamed_text, text_of

HELLO = [{"role": "user", "content": "Hello"}]


def text(worker, **body):
    return text_of(worker.ask(body)["choices"][0])


def words(worker, **body):
    return worker.ask({**body, "logprobs": 0})["choices"][0]["logprobs"]["tokens"]


def test_describes_itself(worker):
    health = worker.http.get("/health")
    assert (health.status_code, health.content) == (200, b"")
    assert worker.http.get("/version").json()["version"]
    (card,) = worker.http.get("/v1/models").json()["data"]
    assert (card["id"], card["owned_by"], card["simulated"]) == (
        "demo/model",
        "disagg-server",
        True,
    )
    info = worker.http.get("/server_info").json()
    assert (info["server_role"], info["tokens_per_block"]) == ("context", 32)
    assert worker.stats()["engine"] == "sim"
    assert "simulated" in worker.log()


def test_the_openai_sdk_reads_every_kind_of_reply(worker):
    client = openai.OpenAI(
        base_url=f"{worker.url}/v1", api_key="none", _strict_response_validation=True
    )
    with client:
        completion = client.completions.create(model="m", prompt="Hi", logprobs=2)
        assert completion.usage.completion_tokens == 16
        assert "".join(completion.choices[0].logprobs.tokens) == completion.choices[0].text

        ask = {"model": "m", "messages": HELLO, "max_completion_tokens": 5}
        ask |= {"logprobs": True, "top_logprobs": 3}
        whole = client.chat.completions.create(**ask)
        usage = {"include_usage": True}
        *parts, last = client.chat.completions.create(**ask, stream=True, stream_options=usage)
    (choice,) = whole.choices
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [3] * 5
    assert parts[0].choices[0].delta.role == "assistant"
    assert "".join(part.choices[0].delta.content for part in parts) == choice.message.content
    assert [part.choices[0].finish_reason for part in parts] == [None] * 5 + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)


@pytest.mark.parametrize(
    ("options", "completion_tokens"),
    [
        (None, [None, None]),
        ({"include_usage": False}, [None, None]),
        ({}, [None, None, 2]),
        ({"continuous_usage_stats": True}, [1, 2, 2]),
    ],
)
def test_stream_options_decide_which_chunks_have_usage(worker, options, completion_tokens):
    body = {"prompt": "Hi", "max_tokens": 2, "stream": True, "stream_options": options}
    found = [chunk.get("usage", {}).get("completion_tokens") for chunk in chunks(worker.post(body))]
    assert found == completion_tokens


@pytest.mark.parametrize("prompts", [["ab", "cde"], [[1, 2], [3, 4, 5]]])
def test_samples_of_several_prompts_come_in_openai_order(worker, prompts):
    body = {"prompt": prompts, "n": 3, "seed": 7, "max_tokens": 6}
    expected = [
        text(worker, prompt=prompt, seed=7 + sample, max_tokens=6)
        for prompt in prompts
        for sample in range(3)
    ]
    assert len(set(expected)) == 6
    reply = worker.ask(body)
    assert [(c["index"], c["text"]) for c in reply["choices"]] == list(enumerate(expected))
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (5, 36)
    stream = worker.post({**body, "stream": True})
    assert [streamed_text(stream, index) for index in range(6)] == expected
    assert len({chunk["id"] for chunk in chunks(stream)}) == 1


def test_samples_share_the_work_on_their_prompt(worker):
    with worker.counting() as change:
        reply = worker.ask({"prompt": "s" * 65, "n": 4})
    assert change["prompt_tokens_computed"] == 65 + 3
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_echo_puts_the_prompt_first(worker):
    expected = "Grüß dich" + text(worker, prompt="Grüß dich")
    assert text(worker, prompt="Grüß dich", echo=True) == expected
    assert text(worker, prompt=list("Grüß dich".encode()), echo=True) == expected
    body = {"prompt": "Grüß dich", "echo": True, "stream": True}
    assert streamed_text(worker.post(body)) == expected


def test_a_stop_string_may_span_tokens(worker):
    first, second, third, *_ = words(worker, prompt="stop")
    stop = second[-2:] + third[:3]
    body = {"prompt": "stop", "stop": ["never", stop]}
    reply = worker.ask(body)
    (choice,) = reply["choices"]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop)
    assert (
        choice["text"] == first + second[:-2] == streamed_text(worker.post(body | {"stream": True}))
    )
    assert reply["usage"]["completion_tokens"] == 3
    assert text(worker, **body, include_stop_str_in_output=True) == choice["text"] + stop


def test_text_held_back_for_a_stop_string_arrives_in_the_end(worker):
    whole = text(worker, prompt="held")
    body = {"prompt": "held", "stop": whole[-9:] + "!", "stream": True}
    assert streamed_text(worker.post(body)) == whole


def test_min_tokens_holds_off_every_kind_of_stop(worker):
    leg = worker.ask(context_request({"prompt": "min", "stop": " "}))
    stop_ids = leg["choices"][0]["disaggregated_params"]["first_gen_tokens"]
    (choice,) = worker.ask({"prompt": "min", "stop_token_ids": stop_ids})["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")
    assert choice["stop_reason"] == stop_ids[0]
    for stop in ({"stop_token_ids": stop_ids}, {"stop": " "}):
        reply = worker.ask({"prompt": "min", "min_tokens": 4, **stop})
        assert reply["usage"]["completion_tokens"] >= 4


@pytest.mark.parametrize(
    ("extra", "finish_reason", "count"),
    [({}, "stop", 257), ({"ignore_eos": True}, "length", 300), ({"min_tokens": 270}, "stop", 271)],
)
def test_eos_ends_an_answer(worker, extra, finish_reason, count):
    reply = worker.ask({"messages": HELLO, "max_tokens": 300, **extra})
    assert reply["choices"][0]["finish_reason"] == finish_reason
    assert reply["usage"]["completion_tokens"] == count


def test_an_answer_ends_at_max_seq_len(worker):
    reply = worker.ask({"prompt": "x" * 49_997, "max_tokens": 100})
    assert reply["usage"]["total_tokens"] == 50_000
    assert reply["choices"][0]["finish_reason"] == "length"


def test_simulated_text_continues_from_any_point(worker):
    tokens = words(worker, prompt="Once ", max_tokens=40)
    assert len(set(tokens)) > 15
    for cut in (1, 17, 39):
        prompt = "Once " + "".join(tokens[:cut])
        assert text(worker, prompt=prompt, max_tokens=40 - cut) == "".join(tokens[cut:])

    whole = text(worker, messages=HELLO)
    delivered = text(worker, messages=HELLO, max_tokens=9)
    messages = [*HELLO, {"role": "assistant", "content": delivered}]
    assert delivered + text(worker, messages=messages, add_generation_prompt=False) == whole


def test_text_parts_read_as_plain_content(worker):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    plain = text(worker, messages=[{"role": "user", "content": "a\nb"}], max_tokens=8)
    assert text(worker, messages=[{"role": "user", "content": parts}], max_tokens=8) == plain


def test_the_set_speeds_are_not_exceeded(slow):
    """tests/planner/profile/test_sweep.py checks the exact times, on a simulated clock."""
    started = time.monotonic()
    slow.ask({"prompt": "p" * 300, "max_tokens": 16})
    assert time.monotonic() - started > 0.55  # 0.3 s of prefill, and as much of decode


@pytest.mark.parametrize("extra", [{}, {"stream": True}, {"n": 5}])
def test_a_client_that_leaves_aborts_its_request(slow, extra):
    with abandoned(slow, {"prompt": "Hi", "max_tokens": 10_000, "ignore_eos": True, **extra}):
        slow.wait_for(requests_active=extra.get("n", 1))
    slow.wait_for(requests_active=0)


def test_requests_interleave_up_to_max_batch_size(slow):
    endless = {"prompt": "Hi", "max_tokens": 10_000, "ignore_eos": True}
    with abandoned(slow, endless), ThreadPoolExecutor() as pool:
        slow.wait_for(requests_active=1)
        slow.ask({"prompt": "second", "max_tokens": 2})
        with abandoned(slow, endless):
            slow.wait_for(requests_active=2)
            third = pool.submit(slow.ask, {"prompt": "third", "max_tokens": 1})
            slow.wait_for(requests_active=3)
            generated = slow.stats()["tokens_generated"]
            until_sync(lambda: slow.stats()["tokens_generated"] > generated + 10)
            assert not third.done()
        assert third.result()["usage"]["completion_tokens"] == 1
