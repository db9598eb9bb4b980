"""Legs that run at once: SGLang, and TensorRT-LLM's generation-first schedule."""

import asyncio

import pytest

from disagg_server.common.core.address import Address
from disagg_server.proxy.dialects.sglang import Sglang
from disagg_server.proxy.routing.worker import Worker
from tests.support.harness import COMPLETIONS, MESSAGES, PROMPT, STREAM, every_stack
from tests.support.parsing import parse_request
from tests.support.scripted.model import Answer, expected_text
from tests.support.scripted.server import hangs
from tests.support.scripted.sglang import error
from tests.support.waiting import loop_turns, until

both_engines = pytest.mark.parametrize("engine", ["sglang", "generation_first"])


def handoff_id(body):
    return body.get("bootstrap_room") or body["disaggregated_params"]["disagg_request_id"]


async def test_sglang_workers_get_the_same_body_under_a_fresh_room(start, body):
    fleet = await start("sglang")
    for _ in range(2):
        (await fleet.post(body)).ok()
    await fleet.settled()
    assert fleet.p.bodies == fleet.d.bodies
    rooms = {sent.pop("bootstrap_room") for sent in fleet.p.bodies}
    assert len(rooms) == 2
    assert all(0 < room < 2**63 for room in rooms)
    where = {"bootstrap_host": "127.0.0.1", "bootstrap_port": fleet.p.bootstrap_port}
    assert fleet.p.bodies == [body | where] * 2


def test_an_ipv6_bootstrap_host_has_brackets_and_the_port_a_default():
    request = parse_request(COMPLETIONS, b'{"prompt": "x"}')
    leg, _ = Sglang().requests(request, Worker(Address.parse("http://[::1]:30000"), "context"))
    assert (leg.fields["bootstrap_host"], leg.fields["bootstrap_port"]) == ("[::1]", 8998)


async def test_what_generation_first_sends(start):
    fleet = await start(
        "generation_first", workers={"decode": {"key": "k"}}, internal_request_auth_key="k"
    )
    (await fleet.post(PROMPT | STREAM)).ok()
    shared = {"disagg_request_id": handoff_id(fleet.p.bodies[0]), "schedule_style": 1}
    context = {"request_type": "context_only", **shared}
    generation = {
        "request_type": "generation_only",
        "ctx_request_id": shared["disagg_request_id"],
        "ctx_dp_rank": 0,
        "ctx_info_endpoint": fleet.p.endpoint,
        **shared,
    }
    assert fleet.p.bodies == [PROMPT | {"stream": False, "disaggregated_params": context}]
    assert fleet.d.bodies == [PROMPT | STREAM | {"disaggregated_params": generation}]


async def test_a_restarted_context_worker_is_found_at_its_new_endpoint(start, monkeypatch):
    monkeypatch.setattr("disagg_server.proxy.membership.coordinator._REFRESH_SECONDS", 0.02)
    fleet = await start("generation_first")
    info = {"disaggregated_params": {"ctx_info_endpoint": ["tcp://127.0.0.1:2"]}}
    fleet.p.pages["/server_info"] = (200, info)
    await until(lambda: fleet.proxy.pool.router.context.workers[0].server_info == info)
    (await fleet.post(PROMPT)).ok()
    assert fleet.d.bodies[0]["disaggregated_params"]["ctx_info_endpoint"] == "tcp://127.0.0.1:2"


async def test_generation_first_answers_from_a_context_reply_that_ended(start, body):
    async def ends(call):
        await until(lambda: fleet.d.open)
        await call.reply(fleet.p.prefill(call.body, "stop"))

    fleet = await start("generation_first")
    fleet.p.script.append(ends)
    result = (await fleet.post(body)).ok()
    assert (result.text, result.finish) == (expected_text(body | {"max_tokens": 1}), "stop")
    assert "disaggregated_params" not in result.response.text


async def test_generation_first_gives_one_token_when_asked_for_one(start, body):
    async def one_too_many(call):
        answer = await fleet.d.collect(call)
        await Answer(call.body, [*answer.tokens, " extra"]).send(call)

    fleet = await start("generation_first")
    fleet.d.script.append(one_too_many)
    body = body | {"max_tokens": 1}
    assert (await fleet.post(body)).ok().text == expected_text(body)


@every_stack
async def test_the_answer_does_not_wait_for_prefill_which_is_still_read(start, body):
    may_answer = asyncio.Event()

    async def late(call):
        answer = await fleet.p.transfer(call)
        await may_answer.wait()
        await answer.send(call)

    fleet = await start("sglang")
    fleet.p.script.append(late)
    assert (await fleet.post(body)).ok().text == expected_text(body)
    assert fleet.proxy.in_flight() == 1
    may_answer.set()
    await fleet.settled()
    assert not fleet.p.calls[0].left.is_set()


@pytest.mark.parametrize("decode_says", ["nothing", "a finish reason", "the token"])
async def test_the_only_token_is_not_lost_or_doubled(start, body, decode_says):
    async def decode(call):
        answer = await fleet.d.collect(call)
        if decode_says == "the token":
            return await answer.send(call)
        finish = None if decode_says == "nothing" else "length"
        if not body.get("stream"):
            return await call.reply(Answer(body, [], finish=finish).whole())
        chunks = [answer.role()] if answer.chat else []
        return await call.stream(chunks + [answer.token("", finish)] * bool(finish), gap=0.01)

    fleet = await start("sglang")
    fleet.d.script.append(decode)
    body = body | {"max_tokens": 1}
    result = (await fleet.post(body)).ok()
    assert (result.text, result.finish) == (expected_text(body), "length")
    assert result.usage["completion_tokens"] == 1
    assert result.response.text.count('"role"') == ("messages" in body)


async def test_an_answer_that_a_stop_string_emptied_stays_empty(start, body):
    async def stopped(call):
        await fleet.d.collect(call)
        await Answer(body, [""], finish="stop").send(call)

    fleet = await start("sglang")
    fleet.d.script.append(stopped)
    result = (await fleet.post(body)).ok()
    assert (result.text, result.finish) == ("", "stop")


async def test_a_broken_decode_is_an_error_and_not_prefills_token(start):
    async def breaks(call):
        answer = await fleet.d.collect(call)
        await call.start_stream()
        await call.event(answer.role())
        await loop_turns()
        call.reset()

    fleet = await start("sglang", max_retries=0)
    fleet.d.script.append(breaks)
    result = await fleet.post(MESSAGES | STREAM | {"max_tokens": 1})
    assert result.cut()
    assert result.text == ""


async def test_the_prompts_logprobs_come_from_prefill(start):
    async def with_prompt(call):
        answer = await fleet.p.transfer(call)
        await asyncio.sleep(0.4)
        await call.reply(Answer(call.body, [*"Hi there", *answer.tokens]).whole())

    fleet = await start("sglang")
    fleet.p.script.append(with_prompt)
    result = (await fleet.post(PROMPT | {"echo": True, "logprobs": 1})).ok()
    logprobs = result.choices[0]["logprobs"]
    assert "".join(logprobs["tokens"]) == "Hi there" + expected_text(PROMPT)
    assert len(logprobs["token_logprobs"]) == 12


@every_stack
@both_engines
@pytest.mark.parametrize("in_stream", [False, True])
async def test_a_refusal_from_prefill_ends_decode(start, engine, in_stream):
    async def refuses(call):
        await until(lambda: fleet.d.open)
        await (call.stream([{"error": error("no")}]) if in_stream else call.reply(error("no"), 400))

    fleet = await start(engine)
    fleet.p.script.append(refuses)
    assert (await fleet.post(PROMPT | STREAM)).refused(400) == "no"
    await until(fleet.d.calls[0].left.is_set)


@every_stack
@both_engines
async def test_a_broken_decode_ends_prefill_and_the_retry_has_a_new_id(start, engine):
    async def resets(call):
        await until(lambda: fleet.p.open)
        call.reset()

    fleet = await start(engine)
    fleet.p.script.append(hangs)
    fleet.d.script.append(resets)
    assert (await fleet.post(PROMPT)).ok().text == expected_text(PROMPT)
    await until(fleet.p.calls[0].left.is_set)
    first, second = map(handoff_id, fleet.p.bodies)
    assert first != second
    assert list(map(handoff_id, fleet.d.bodies)) == [first, second]


@both_engines
async def test_an_unreachable_prefill_worker_is_passed_over(start, engine):
    fleet = await start(engine, context=2, max_retries=0)
    await fleet.p.stop()
    assert (await fleet.post(PROMPT | STREAM)).ok().text == expected_text(PROMPT)


async def test_prefill_failing_after_output_does_not_end_the_stream(start):
    flowing = asyncio.Event()

    async def prefill(call):
        await fleet.p.transfer(call)
        await flowing.wait()
        call.reset()

    async def decode(call):
        first, *rest = (await fleet.d.collect(call)).chunks()
        await call.start_stream()
        await call.event(first)
        await loop_turns()
        flowing.set()
        await until(lambda: fleet.proxy.in_flight() == 1)
        for chunk in [*rest, "[DONE]"]:
            await call.event(chunk)
        await call.end_stream()

    fleet = await start("sglang")
    fleet.p.script.append(prefill)
    fleet.d.script.append(decode)
    assert (await fleet.post(PROMPT | STREAM)).ok().text == expected_text(PROMPT)


@both_engines
async def test_a_client_that_leaves_ends_both_legs(start, engine):
    fleet = await start(engine)
    fleet.p.script.append(hangs)
    async with fleet.proxy.leaving(PROMPT):
        await until(lambda: fleet.p.open and fleet.d.open)
    await until(lambda: not fleet.p.open and not fleet.d.open)


async def test_an_aborted_prefill_ends_decode(start, body):
    async def aborted(call):
        await Answer(call.body, [""], finish="abort").send(call)

    fleet = await start("sglang")
    fleet.p.script.append(aborted)
    assert "aborted" in (await fleet.post(body)).refused(502)


@both_engines
@pytest.mark.parametrize(
    "reply", [b"<html>Welcome</html>", b"", b"[]", b": ping\n\n", b"{}", b'{"choices": []}']
)
async def test_a_200_from_prefill_that_is_no_completion_ends_decode(start, engine, reply):
    async def answers(call):
        await until(lambda: fleet.d.open)
        await call.reply(reply)

    fleet = await start(engine)
    fleet.p.script.append(answers)
    assert "context worker" in (await fleet.post(PROMPT | STREAM)).refused(502)
    await until(fleet.d.calls[0].left.is_set)
