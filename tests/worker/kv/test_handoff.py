"""The hand-off between two worker processes, and what becomes of KV cache that is not claimed."""

import base64
import hmac
import json
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from disagg_server.worker.kv.signer import HandoffSigner
from tests.support.worker_legs import (
    abandoned,
    chunks,
    concurrent_legs,
    context_request,
    generation_request,
    prefilled,
    streamed_text,
    text_of,
)
from tests.support.worker_process import STATE, running, sim

HI = {"prompt": "Hi there"}
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}


def transfer_failure(response):
    assert (response.status_code, response.json()["code"]) == (400, "kv_transfer_failed")
    return response.json()["message"]


@pytest.mark.parametrize(
    "body",
    [
        HI,
        {"prompt": ["Hi"], "max_tokens": 1},
        {"prompt": "x" * 160, "seed": 3, "logprobs": 2},
        {"prompt": "Grüß dich " * 2000, "echo": True},
        CHAT | {"logprobs": True, "top_logprobs": 2},
        CHAT | {"max_tokens": None},
    ],
    ids=["plain", "one-token", "whole-blocks", "long-echo", "chat", "chat-to-eos"],
)
def test_a_split_answer_equals_an_unsplit_one(context, generation, body):
    expected = context.ask(body)
    with context.counting() as sent, generation.counting() as received:
        reply = generation.ask(prefilled(context, body))
    assert reply["choices"] == expected["choices"]
    # The workers are shared, so another test may have left this prefix in one of their caches.
    uncached = {"prompt_tokens_details": None}
    assert reply["usage"] | uncached == expected["usage"] | uncached
    assert (sent["tokens_generated"], sent["handoffs_claimed"]) == (1, 1)
    assert received["prompt_tokens_computed"] == received["prompt_tokens_cached"] == 0
    assert received["prompt_tokens_received"] == expected["usage"]["prompt_tokens"]
    assert received["tokens_generated"] == expected["usage"]["completion_tokens"] - 1
    stream = generation.post(prefilled(context, body) | {"stream": True})
    assert streamed_text(stream) == text_of(expected["choices"][0])


def test_the_context_reply_has_the_shape_that_a_proxy_expects(context):
    request = context_request({"prompt": "abc", "logprobs": 1}, disagg_request_id=2**63 - 2)
    reply = context.ask(request)
    (choice,) = reply["choices"]
    params = choice["disaggregated_params"]
    assert (reply["prompt_token_ids"], choice["finish_reason"]) == ([97, 98, 99], "length")
    assert params["ctx_request_id"] == params["disagg_request_id"] == 2**63 - 2
    assert params["ctx_usage"] is None
    (token,) = params["first_gen_tokens"]
    (logprob,) = choice["logprobs"]["token_logprobs"]
    assert params["first_gen_log_probs"] == [[{"token_id": token, "logprob": logprob, "rank": 1}]]
    assert context.stats()["handoffs_held"] == 1
    context.ask(generation_request({}, reply))  # a mixed worker claims from itself


def test_a_proxy_that_sends_no_id_gets_one(context, generation):
    reply = context.ask(HI | {"disaggregated_params": {"request_type": "context_only"}})
    assert 0 <= reply["choices"][0]["disaggregated_params"]["ctx_request_id"] < 2**40
    assert generation.ask(generation_request(HI, reply))["choices"] == context.ask(HI)["choices"]


def test_chat_ids_in_base64_stand_in_for_the_history(context, generation):
    reply = context.ask(context_request(CHAT, return_prompt_token_ids_b64=True))
    assert reply["prompt_token_ids"] is None
    ids = b"<|user|>Hello<|assistant|>"
    assert base64.b64decode(reply["prompt_token_ids_b64"]) == struct.pack(f"<{len(ids)}i", *ids)
    request = generation_request(CHAT, reply) | {
        "messages": [{"role": "user", "content": "something else"}],
        "prompt_token_ids_b64": reply["prompt_token_ids_b64"],
    }
    assert generation.ask(request)["choices"] == context.ask(CHAT)["choices"]


def test_usage_comes_from_ctx_usage(context, generation):
    usage = {"prompt_tokens": 70, "prompt_tokens_details": {"cached_tokens": 64}}
    request = prefilled(context, HI, ctx_usage=usage) | {"stream": True, "stream_options": {}}
    last = chunks(generation.post(request))[-1]
    assert last["usage"] == usage | {"completion_tokens": 16, "total_tokens": 86}


@pytest.mark.parametrize("ending", [{"stop": " "}, {"stop_token_ids": list(range(400))}])
def test_an_answer_that_ends_at_its_first_token_holds_nothing(context, ending):
    (choice,) = context.ask(context_request(HI | ending))["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")
    assert choice["disaggregated_params"]["ctx_request_id"] is None
    assert context.stats()["handoffs_held"] == 0


def test_a_handoff_is_used_once(context, generation):
    request = prefilled(context, HI)
    generation.ask(request)
    assert "already used" in transfer_failure(generation.post(request | {"stream": True}))


def test_a_handoff_fits_only_its_own_prompt_and_first_token(context, generation):
    other_prompt = prefilled(context, HI) | {"prompt": "Hi where"}
    assert "another prompt" in transfer_failure(generation.post(other_prompt))
    other_token = prefilled(context, HI, first_gen_tokens=[7])
    assert "first_gen_tokens" in transfer_failure(generation.post(other_token))


def test_another_engines_opaque_state_is_refused(context, generation):
    request = prefilled(context, HI)
    foreign = request["disaggregated_params"] | {"encoded_opaque_state": "b3BhcXVl"}
    response = generation.post(request | {"disaggregated_params": foreign})
    assert "encoded_opaque_state" in transfer_failure(response)
    generation.ask(request)


def test_one_token_releases_a_handoff_even_when_the_batch_is_full(context, slow):
    endless = {"prompt": "Hi", "max_tokens": 10_000, "ignore_eos": True, "n": 2}
    with abandoned(slow, endless):
        slow.wait_for(requests_active=2)
        slow.ask(prefilled(context, HI | {"min_tokens": 5}) | {"max_tokens": 1})
        assert context.stats()["handoffs_held"] == 0


@pytest.mark.parametrize("length", [10, 20_000])
def test_a_generation_request_that_is_dropped_at_once_still_claims(context, slow, length):
    with abandoned(slow, prefilled(context, {"prompt": "y" * length, "max_tokens": 10_000})):
        pass
    context.wait_for(handoffs_held=0)


def test_a_context_request_whose_client_left_holds_nothing(slow):
    with slow.counting() as change:
        with abandoned(slow, context_request({"prompt": "z" * 30_000})):
            slow.wait_for(requests_active=1)
        slow.wait_for(requests_active=0)
    assert change["handoffs_held"] == change["tokens_generated"] == 0


@pytest.mark.parametrize("first_to_arrive", ["context", "generation"])
@pytest.mark.parametrize(
    "body",
    [HI | {"logprobs": 1}, CHAT, HI | {"stop": " "}, HI | {"stop_token_ids": list(range(400))}],
    ids=["completion", "chat", "stop-string-first", "stop-token-first"],
)
def test_generation_first(context, generation, body, first_to_arrive):
    context_leg, generation_leg = concurrent_legs(context, body)
    with generation.counting() as change, ThreadPoolExecutor() as pool:
        if first_to_arrive == "context":
            context.ask(context_leg)
        answer = pool.submit(generation.ask, generation_leg)
        if first_to_arrive == "generation":
            generation.wait_for(requests_active=1)
            context.ask(context_leg)
    assert answer.result()["choices"] == context.ask(body)["choices"]
    assert change["prompt_tokens_computed"] == 0


def test_generation_first_fails_as_soon_as_its_context_leg_is_dropped(slow, generation):
    context_leg, generation_leg = concurrent_legs(slow, {"prompt": "w" * 30_000})
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(generation.post, generation_leg, timeout=10)
        generation.wait_for(requests_active=1)
        with abandoned(slow, context_leg):
            slow.wait_for(requests_active=1)
            assert "in use" in slow.post(context_leg).json()["message"]
        assert "cancelled" in transfer_failure(answer.result())


def test_generation_first_claims_even_after_its_client_left(context, generation):
    context_leg, generation_leg = concurrent_legs(context, HI)
    with abandoned(generation, generation_leg):
        generation.wait_for(requests_active=1)
    generation.wait_for(requests_active=0)
    context.ask(context_leg)
    context.wait_for(handoffs_held=0)


def test_a_pull_that_fails_after_its_client_left_is_not_an_error(slow, generation):
    context_leg, generation_leg = concurrent_legs(slow, {"prompt": "v" * 30_000})
    with abandoned(slow, context_leg):
        with abandoned(generation, generation_leg):
            generation.wait_for(requests_active=1)
        generation.wait_for(requests_active=0)
        slow.wait_for(requests_active=1)
    slow.wait_for(requests_active=0)
    generation.ask(prefilled(slow, HI))
    assert "Traceback" not in generation.log()


def test_the_transfer_port_hangs_up_on_other_protocols(context):
    info = context.http.get("/server_info").json()
    endpoint = urlsplit(info["disaggregated_params"]["ctx_info_endpoint"][0])
    with socket.create_connection((endpoint.hostname, endpoint.port), timeout=5) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert connection.recv(100) == b""


def test_leases_are_bounded_and_expire(tmp_path, generation):
    spec = sim(
        max_seq_len=100,
        kv_cache_config={"max_tokens": 100},
        cache_transceiver_config={"kv_transfer_timeout_ms": 400},
    )
    with running(tmp_path, spec) as (context,):
        started = time.monotonic()
        stale = prefilled(context, {"prompt": "a" * 60})
        prefilled(context, {"prompt": "b" * 60})  # has to wait for the room that the first takes
        assert time.monotonic() - started > 0.39
        assert "expired" in transfer_failure(generation.post(stale))
        context.wait_for(handoffs_held=0, handoffs_expired=2, handoffs_claimed=0)

        _, lonely = concurrent_legs(generation, HI)
        assert "within 0.4 s" in transfer_failure(context.post(lonely))


@pytest.mark.parametrize(
    "reply", [b"", b"\0\0\0\2{}", b'\0\0\0\x27{"type":"Grant","first_token":{"id":7}}x']
)
def test_a_transfer_that_breaks_off_is_an_error(context, generation, reply):
    _, request = concurrent_legs(context, HI)
    with socket.create_server(("127.0.0.1", 0)) as peer, ThreadPoolExecutor() as pool:
        port = peer.getsockname()[1]
        seal = HandoffSigner.of_this_user({"XDG_STATE_HOME": str(STATE)})
        endpoint = seal.put_on(f"tcp://127.0.0.1:{port}")
        request["disaggregated_params"]["ctx_info_endpoint"] = endpoint
        answer = pool.submit(generation.post, request)
        with peer.accept()[0] as connection:
            connection.recv(1000)
            connection.sendall(reply)
        message = transfer_failure(answer.result())
    assert "broke off" in message
    assert str(port) not in message


def test_a_worker_with_a_key_pulls_only_signed_handoffs(tmp_path, context):
    specs = sim(internal_request_auth_key="s3"), sim(env={"DISAGG_INTERNAL_REQUEST_AUTH_KEY": "s3"})
    with running(tmp_path, *specs) as workers:
        for generation in workers:
            request = prefilled(context, HI)
            state = request["disaggregated_params"]["encoded_opaque_state"]
            signed = {"ctx_info_endpoint": None, "encoded_opaque_state": state}
            message = json.dumps(signed, separators=(",", ":")).encode()

            def signature(key, message=message):
                digest = hmac.new(key, message, "sha256").hexdigest()
                return {"x-trtllm-disagg-auth": f"sha256={digest}"}

            for headers in ({}, signature(b"other"), {"x-trtllm-disagg-auth": b"\xe9"}):
                response = generation.post(request, headers=headers)
                assert response.status_code == 400
                assert "x-trtllm-disagg-auth" in response.json()["message"]
            assert context.stats()["handoffs_held"] == 1
            generation.ask(request, headers=signature(b"s3"))


def test_gen_only_benchmarks_need_no_context_worker(tmp_path, worker):
    params = {"request_type": "generation_only", "first_gen_tokens": [7], "ctx_request_id": 1}
    body = {"prompt": "g" * 70, "ignore_eos": True}
    with running(tmp_path, sim(env={"TRTLLM_DISAGG_BENCHMARK_GEN_ONLY": "1"})) as (generation,):
        reply = generation.ask(body | {"disaggregated_params": params})
        assert reply["usage"]["completion_tokens"] == 16
        assert generation.stats()["prompt_tokens_computed"] == 0
        assert "nonsense" in generation.log()
        # The made-up KV cache must not have reached the prefix cache.
        assert generation.ask(body)["choices"] == worker.ask(body)["choices"]
