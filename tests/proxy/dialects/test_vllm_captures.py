"""Exchanges recorded from vLLM 0.32.0 (`vllm_captures/`), replayed through the proxy."""

import json
from pathlib import Path

import pytest

from tests.support.harness import Result
from tests.support.scripted.server import replies
from tests.support.waiting import until

CAPTURES = Path(__file__).with_name("vllm_captures")
PARAMS = "kv_transfer_params"


def capture(name):
    return json.loads((CAPTURES / f"{name}.json").read_text())


def client_body(exchange):
    return {name: item for name, item in exchange["request"]["body"].items() if name != PARAMS}


def replay(worker, exchange):
    response = exchange["response"]
    body = response["body"]
    if isinstance(body, dict):
        worker.script.append(replies(body, response["status"]))
        return
    events = (CAPTURES / body[4:]).read_bytes() if body.startswith("see ") else body.encode()

    async def stream(call):
        await call.start_stream()
        for start in range(0, len(events), 100):
            await call.send(events[start : start + 100])
        await call.end_stream()

    worker.script.append(stream)


@pytest.fixture
async def fleet(start):
    fleet = await start("vllm", run=False)
    for worker in fleet.workers:
        worker.pages["/v1/models"] = (200, capture("models")["response"]["body"])
        await worker.start()
    await fleet.launch().ready()
    return fleet


@pytest.mark.parametrize(
    "name",
    ["completions", "completions_stream", "chat", "chat_stream", "prefill_stops_on_first_token"],
)
async def test_we_send_what_vllm_accepted_and_relay_what_it_said(fleet, name):
    recorded = capture(name)
    replay(fleet.p, recorded["prefill"])
    replay(fleet.d, recorded["decode"])
    result = (await fleet.post(client_body(recorded["decode"]))).ok()

    prefill = recorded["prefill"]["request"]["body"]
    prefill[PARAMS] = {name: item for name, item in prefill[PARAMS].items() if item is not None}
    assert fleet.p.bodies[0][PARAMS].pop("transfer_id")
    assert fleet.p.bodies == [prefill]
    assert fleet.d.bodies[0].pop("return_token_ids", False) == result.streamed  # for resuming
    assert fleet.d.bodies == [recorded["decode"]["request"]["body"]]
    assert result.text == recorded.get("plain_server_text", "")
    if result.streamed:
        assert result.response.content == (CAPTURES / f"{name}.decode.sse").read_bytes()
    else:
        reply = recorded["decode"]["response"]["body"]
        assert result.parts == [{k: v for k, v in reply.items() if "_transfer_params" not in k}]


@pytest.mark.parametrize("name", ["unknown_model", "context_too_long", "bad_value"])
async def test_a_refusal_is_relayed_exactly(fleet, name):
    exchange = capture("errors")[name]
    replay(fleet.p, exchange)
    result = await fleet.post(client_body(exchange))
    assert (result.status, result.parts) == (
        exchange["response"]["status"],
        [exchange["response"]["body"]],
    )


@pytest.mark.parametrize("form", ["non_streaming", "streaming"])
async def test_a_dead_prefill_server_is_a_500_even_though_the_stream_said_200(fleet, form):
    exchange = capture("error_prefill_gone")[form]
    replay(fleet.p, capture("completions")["prefill"])
    replay(fleet.d, exchange)
    assert (await fleet.post(client_body(exchange))).refused(500) == "Internal server error"


async def test_parameters_that_killed_a_decode_server_are_not_forwarded(fleet):
    fatal = capture("pitfall_incomplete_params")["decode"]["request"]["body"]
    reply = capture("completions")["prefill"]["response"]["body"] | {PARAMS: fatal[PARAMS]}
    fleet.p.script.append(replies(reply))
    assert "remote_block_ids" in (await fleet.post(fatal)).refused(502)
    assert fleet.p.bodies[0][PARAMS].keys() == {
        "do_remote_decode",
        "do_remote_prefill",
        "transfer_id",
    }
    assert fleet.d.calls == []


async def test_a_push_handoff_goes_on_with_the_transfer_id_that_prefill_got(fleet):
    reply, decode = capture("push_prefill")["body"], capture("completions")["decode"]
    fleet.p.script.append(replies(reply))
    replay(fleet.d, decode)
    (await fleet.post(client_body(decode))).ok()
    transfer_id = fleet.p.bodies[0][PARAMS]["transfer_id"]
    assert fleet.d.bodies[0][PARAMS] == reply[PARAMS] | {"transfer_id": transfer_id}


async def test_the_prompt_list_that_mixed_up_answers_gets_a_handoff_for_each(fleet):
    body = client_body(capture("pitfall_prompt_list")["decode"])
    (await fleet.post(body)).ok()
    assert sorted(sent["prompt"] for sent in fleet.d.bodies) == sorted(body["prompt"])
    assert (len(fleet.kv.claimed), fleet.kv.misuses) == (2, [])


async def test_a_release_is_the_request_that_freed_the_kv(fleet):
    recorded = capture("release_by_rejected_decode")

    async def answers_too_late(call):
        await call.left.wait()
        await call.reply(recorded["prefill"]["response"]["body"])

    fleet.p.script.append(answers_too_late)
    replay(fleet.d, recorded["decode"])
    async with fleet.proxy.leaving(client_body(recorded["decode"]) | {"max_tokens": 12}):
        await until(lambda: fleet.p.open)
    await until(lambda: fleet.d.calls)
    [sent], accepted = fleet.d.bodies, recorded["decode"]["request"]["body"]
    assert sent.pop("max_tokens") >= accepted.pop("max_tokens")
    assert sent == accepted | {"stream": False}


@pytest.mark.parametrize("name", ["prompt", "messages", "detokenize"])
async def test_tokenising(fleet, name):
    exchange = capture("tokenize")[name]
    replay(fleet.p, exchange)
    request = exchange["request"]
    result = Result(await fleet.proxy.http.post(request["path"], json=request["body"]))
    assert result.parts == [exchange["response"]["body"]]
    assert fleet.p.bodies == [request["body"]]
