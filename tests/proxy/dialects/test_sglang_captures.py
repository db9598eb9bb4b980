"""Exchanges recorded from SGLang 1.0.1 (`sglang_captures/`), replayed through the proxy."""

import asyncio
import json
from pathlib import Path

import pytest

from tests.support.harness import PROMPT
from tests.support.scripted.server import hangs, replies, streams
from tests.support.scripted.sglang import abort
from tests.support.waiting import until

CAPTURES = Path(__file__).with_name("sglang_captures")


def capture(name):
    return json.loads((CAPTURES / f"{name}.json").read_text())


def without(body, *names):
    return {name: item for name, item in body.items() if name not in names}


def client_body(recorded):
    return without(recorded["request"], "bootstrap_host", "bootstrap_port", "bootstrap_room")


def parts(response):
    return response["events"][:-1] if "events" in response else [response["body"]]


def replay(response):
    if "events" in response:
        return streams(*parts(response))
    return replies(response["body"], response["status"])


@pytest.fixture
async def fleet(start):
    fleet = await start("sglang", run=False, max_retries=1)
    for worker in fleet.workers:
        worker.pages["/v1/models"] = (200, capture("models"))
        worker.pages["/server_info"] = (200, capture(f"server_info_excerpt_{worker.mode}"))
        await worker.start()
    await fleet.launch().ready()
    return fleet


@pytest.mark.parametrize(
    "name",
    ["completion", "chat_stream", "one_token_stream", "token_ids_stream", "stop_at_only_token"],
)
async def test_we_send_what_sglang_accepted_and_relay_what_decode_said(fleet, name):
    recorded = capture(f"pair_{name}")
    fleet.p.script.append(replay(recorded["prefill"]))
    fleet.d.script.append(replay(recorded["decode"]))
    assert (await fleet.post(client_body(recorded))).ok().parts == parts(recorded["decode"])
    await until(lambda: fleet.p.calls)
    [prefill], [decode] = fleet.p.bodies, fleet.d.bodies
    # The captured prefill server has two ranks.
    assert prefill == decode | {"routed_dp_rank": decode["disagg_prefill_dp_rank"]}
    assert without(decode, "bootstrap_room", "disagg_prefill_dp_rank") == without(
        recorded["request"], "bootstrap_room"
    )


ECHO = capture("pair_echo_logprobs")
[PREFILL], [DECODE] = (ECHO[leg]["body"]["choices"] for leg in ("prefill", "decode"))
# Prefill has the prompt and the first token, and decode starts at that token.
LOGPROBS = {
    name: items[:-1] + DECODE["logprobs"][name] for name, items in PREFILL["logprobs"].items()
}


def echo_chunk(choice):
    return without(ECHO["decode"]["body"], "metadata") | {"choices": [choice], "usage": None}


def decode_chunks():
    """The recorded reply, as a chunk for each of its two tokens."""
    logprobs = [{name: [items[i]] for name, items in DECODE["logprobs"].items()} for i in range(2)]
    first = {"text": PREFILL["text"], "logprobs": logprobs[0], "finish_reason": None}
    return [echo_chunk(DECODE | first), echo_chunk(DECODE | {"text": ".", "logprobs": logprobs[1]})]


def all_logprobs(result):
    return {
        name: [item for choice in result.choices for item in choice["logprobs"][name]]
        for name in LOGPROBS
    }


def decode_has_output(fleet):
    vitals = fleet.proxy.pool.health.workers.values()
    return any(call.owner.relay.produced for each in vitals for call in each.traffic.calls)


async def test_an_echo_has_the_prompts_logprobs(fleet):
    fleet.p.script.append(replay(ECHO["prefill"]))
    fleet.d.script.append(replay(ECHO["decode"]))
    assert all_logprobs((await fleet.post(client_body(ECHO))).ok()) == LOGPROBS


@pytest.mark.parametrize("prefill_comes", ["first", "between the tokens", "last"])
async def test_so_does_a_streamed_one(fleet, prefill_comes):
    decoded = asyncio.Event()

    def one_leg_left():
        return fleet.p.calls and fleet.d.calls and fleet.proxy.in_flight() == 1

    async def prefill(call):
        if prefill_comes == "last":
            await decoded.wait()
            await until(one_leg_left)
        elif prefill_comes != "first":
            await until(lambda: decode_has_output(fleet))
        await call.stream([echo_chunk(PREFILL)])

    async def decode(call):
        await call.start_stream()
        for chunk, after in zip(decode_chunks(), ["first", "between the tokens"], strict=True):
            if prefill_comes == after:
                await until(one_leg_left)
            await call.event(chunk)
        await call.event("[DONE]")
        decoded.set()
        await call.end_stream()

    fleet.p.script.append(prefill)
    fleet.d.script.append(decode)
    result = (await fleet.post(client_body(ECHO) | {"stream": True})).ok()
    assert (result.text, result.finish) == (DECODE["text"], "length")
    assert all_logprobs(result) == LOGPROBS


async def test_a_stream_whose_prompt_logprobs_are_lost_starts_again(fleet):
    async def fails(call):
        await until(lambda: decode_has_output(fleet))
        await abort(call, "Prefill transfer failed", 500)

    async def begins(call):
        await call.start_stream()
        await call.event(decode_chunks()[0])
        await hangs(call)

    fleet.p.script.extend([fails, streams(echo_chunk(PREFILL))])
    fleet.d.script.extend([begins, streams(*decode_chunks())])
    result = (await fleet.post(client_body(ECHO) | {"stream": True})).ok()
    assert (result.text, all_logprobs(result)) == (DECODE["text"], LOGPROBS)


@pytest.mark.parametrize("name", ["decode_without_room", "decode_without_room_streamed"])
async def test_a_refusal_keeps_its_status_and_message(fleet, name):
    response = capture("errors")[name]
    fleet.p.script.append(hangs)
    fleet.d.script.append(replay(response))
    result = await fleet.post(PROMPT | {"stream": "events" in response})
    [error] = parts(response)
    assert result.refused(400) == error.get("error", error)["message"]


async def test_a_failed_bootstrap_is_retried_and_its_ids_are_not_shown(fleet):
    fleet.p.script.extend([replay(capture("errors")["rank_conflict"]["prefill"])] * 2)
    result = await fleet.post(PROMPT)
    assert "bootstrap_room" not in result.refused(502)
    assert (result.error["code"], len(fleet.p.calls)) == ("kv_transfer_failed", 2)
