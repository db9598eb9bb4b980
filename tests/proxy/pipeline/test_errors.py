"""Bad requests, refusals and broken workers, as the client sees them."""

import gc
import json

import pytest

from disagg_server.proxy.pipeline.state import RequestState
from tests.support.harness import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    PROMPT,
    STREAM,
    Result,
    every_engine,
    every_stack,
)
from tests.support.scripted.model import expected_text
from tests.support.scripted.server import closes, hangs, replies, resets, streams
from tests.support.scripted.trtllm import engine_error
from tests.support.waiting import until

LONG = "prompt too long"


async def test_malformed_input_names_its_field_and_reaches_no_worker(start):
    fleet = await start()
    wrong = {
        "model": [5],
        "prompt": [None, 5, {}, [], [[]], ["a", 1], [None]],
        "stream": ["maybe", []],
        "stream_options": [True, {"include_usage": "x"}],
        "max_tokens": [-1, "many", 1.5],
        "n": [0, "x"],
        "seed": [0.5],
        "temperature": ["hot"],
    }
    cases = [(COMPLETIONS, PROMPT, name, item) for name, items in wrong.items() for item in items]
    cases += [(CHAT, MESSAGES, "messages", item) for item in (None, "hi", [], ["hi"], {})]
    for path, body, name, item in cases:
        result = Result(await fleet.proxy.http.post(path, json=body | {name: item}))
        assert f"`{name}`" in result.refused(400)
        assert result.error["param"] == name

    for content, said in [
        (b"", "not valid JSON"),
        (b"{oops", "not valid JSON"),
        (b'{"\xff": 1}', "not valid JSON"),
        (b"[1]", "JSON object"),
        (b"{}", "`prompt`"),
        (b'{"x": ' + b"[" * 200_000, "nested too deeply"),
    ]:
        assert said in Result(await fleet.proxy.http.post(COMPLETIONS, content=content)).refused(
            400
        )
    assert fleet.p.calls == []


async def test_a_clients_chat_template_needs_permission(start):
    closed, opened = await start(), await start(allow_request_chat_template=True)
    for extra in ({"chat_template": "x"}, {"chat_template_kwargs": {"chat_template": "x"}}):
        assert "allow_request_chat_template" in (await closed.post(MESSAGES | extra)).refused(400)
        (await opened.post(MESSAGES | extra)).ok()
    (await closed.post(MESSAGES | {"chat_template": None})).ok()


@every_engine
async def test_a_number_too_large_for_python_is_left_to_the_workers(start, engine):
    fleet = await start(engine)
    extra = '"logprobs": 1e999, "echo": true, "tool_choice": {"a": 1e999}'
    content = f"{json.dumps(MESSAGES | STREAM)[:-1]}, {extra}}}"
    Result(await fleet.proxy.http.post(CHAT, content=content)).ok()


@pytest.mark.parametrize("reply", [{}, {"choices": []}, {"detail": "oops"}])
@pytest.mark.parametrize("n", [1, 2])
async def test_a_reply_with_no_choices_is_no_answer(start, reply, n):
    async def empty(call):
        await fleet.d.collect(call)
        await call.reply(reply)

    fleet = await start()
    fleet.d.script.append(empty)
    assert "no choices" in (await fleet.post(PROMPT | {"n": n})).refused(502)


@every_engine
@pytest.mark.parametrize("extra", [{}, STREAM, {"n": 2}], ids=["whole", "stream", "fanned out"])
@pytest.mark.parametrize("fault", ["refusal", "error event", "reset", "timeout", "leaving"])
@pytest.mark.parametrize("leg", ["p", "d"])
async def test_a_failed_request_is_freed_without_the_collector(
    start, clock, engine, extra, fault, leg
):
    """The proxy seldom collects cycles, so one that held a request's body would pile them up."""
    fleet = await start(engine, max_retries=0, proxy={"heartbeat_interval": 600})
    fleet.may_strand, fleet.check_after = True, False
    handlers = {"refusal": replies(engine_error("no"), 400), "reset": resets}
    handlers["error event"] = streams({"error": {"message": "no"}})
    handlers |= {"timeout": clock.hangs_for(200), "leaving": hangs}
    worker = getattr(fleet, leg)
    worker.serve = handlers[fault]
    gc.disable()
    try:
        before = request_states()
        if fault == "leaving":
            async with fleet.proxy.leaving(PROMPT | extra):
                await until(lambda: worker.open)
        else:
            assert (await fleet.post(PROMPT | extra)).status >= 400
        assert worker.calls
        await until(lambda: request_states() <= before)
    finally:
        gc.enable()


def request_states():
    """With the collector off, all that was made since is in its youngest generation."""
    return {id(found) for found in gc.get_objects(0) if type(found) is RequestState}


async def test_unknown_routes_and_methods(start):
    fleet = await start()
    assert "/nope" in Result(await fleet.proxy.http.get("/nope")).refused(404)
    assert "GET" in Result(await fleet.proxy.http.get(COMPLETIONS)).refused(405)


@pytest.mark.parametrize("stack", ["fast", "httpx"])
@pytest.mark.parametrize(
    ("status", "reply", "headers"),
    [
        (400, engine_error(LONG), {}),
        (400, {"error": LONG}, {}),
        (404, {"detail": LONG}, {}),
        (422, {"error": {"message": LONG, "type": "x", "param": "prompt", "code": 422}}, {}),
        (502, LONG.encode(), {"Content-Type": "text/html"}),
        (429, engine_error(LONG), {"Retry-After": "7"}),
    ],
)
async def test_a_refusal_keeps_its_status_and_message(start, status, reply, headers):
    fleet = await start()
    for attempts, body in enumerate([PROMPT, MESSAGES | STREAM], 1):
        fleet.p.script.append(replies(reply, status, headers))
        result = await fleet.post(body)
        assert result.refused(status) == LONG
        assert result.response.headers.get("retry-after") == headers.get("Retry-After")
        assert len(fleet.p.calls) == attempts
    assert fleet.d.calls == []


@pytest.mark.parametrize(("status", "retried"), [(400, False), (429, True), (503, True)])
async def test_only_a_workers_own_trouble_is_retried_elsewhere(start, status, retried):
    fleet = await start(context=2)
    fleet.p.script.append(replies(engine_error("prompt too long"), status))
    assert (await fleet.post(PROMPT)).status == (200 if retried else status)
    assert len(fleet.context[1].calls) == retried


@every_stack
async def test_a_silent_worker_is_a_504(start, clock, body):
    fleet = await start(proxy={"request_timeout": 10})
    fleet.p.script.append(clock.hangs_for(12))
    assert "for 10 s" in (await fleet.post(body)).refused(504)


@pytest.mark.parametrize("stack", ["fast", "httpx"])
@pytest.mark.parametrize("engine", ["trtllm", "vllm"])
class TestBrokenConnections:
    async def test_an_undelivered_handoff_goes_to_another_worker(self, start, engine):
        fleet = await start(engine, generation=2, max_retries=0)
        await fleet.d.stop()
        assert (await fleet.post(PROMPT)).ok().text == expected_text(PROMPT)
        assert len(fleet.p.calls) == 1

    async def test_a_handoff_that_may_have_arrived_is_never_sent_again(self, start, engine):
        fleet = await start(engine, generation=2)
        fleet.may_strand = True
        fleet.d.script.append(resets)
        assert (await fleet.post(PROMPT)).ok().text == expected_text(PROMPT)
        assert len(fleet.p.calls) == 2
        assert fleet.d.calls[0].raw != fleet.generation[1].calls[0].raw

    async def test_retries_are_bounded_and_name_no_address(self, start, engine):
        async def breaks_off(call):
            await call.start_stream()

        fleet = await start(engine, max_retries=2, proxy={"unhealthy_threshold": 9})
        fleet.p.script.extend([breaks_off] * 3)
        result = await fleet.post(PROMPT)
        assert "context worker" in result.refused(502)
        assert str(fleet.p.port) not in json.dumps(result.error)
        assert len(fleet.p.calls) == 3

    async def test_no_worker_to_reach_is_a_503(self, start, engine):
        fleet = await start(engine)
        await fleet.p.stop()
        assert "No context worker" in (await fleet.post(PROMPT)).refused(503)
        await until(lambda: not fleet.proxy.is_ready())
        await fleet.p.start()
        await fleet.proxy.ready()

    async def test_a_stale_connection_costs_no_retry(self, start, engine):
        fleet = await start(engine, max_retries=0)
        (await fleet.post(PROMPT)).ok()
        fleet.p.script.append(closes)
        (await fleet.post(PROMPT)).ok()
        assert (len(fleet.p.calls), fleet.p.connections) == (3, 2)
