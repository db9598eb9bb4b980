"""What is tried again, where, and how often. See also `TestBrokenConnections`."""

import asyncio
from itertools import pairwise

import pytest

from tests.support.harness import PROMPT, STREAM, every_stack
from tests.support.scripted.model import expected_text
from tests.support.scripted.server import closes, hangs, replies, resets
from tests.support.scripted.trtllm import engine_error
from tests.support.waiting import loop_turns, until

NO_PROBES = {"health_interval": 600}


async def test_a_failed_kv_transfer_is_no_mistake_of_the_client(start, body):
    fleet = await start(context=2, generation=2)
    fleet.may_strand = True
    fleet.d.script.append(replies(engine_error("KV cache transfer timed out"), 400))
    assert (await fleet.post(body)).ok().text == expected_text(body)
    first, second = (worker.bodies[0]["disaggregated_params"] for worker in fleet.context)
    assert first["disagg_request_id"] != second["disagg_request_id"]


async def test_and_if_it_keeps_failing_it_is_a_502(start):
    fleet = await start(max_retries=1)
    fleet.may_strand = True
    fleet.d.script.extend([replies(engine_error("KV cache transfer timed out"), 400)] * 2)
    result = await fleet.post(PROMPT)
    result.refused(502)
    assert result.error["code"] == "kv_transfer_failed"


async def test_a_prompt_that_is_quoted_cannot_pass_for_one(start):
    fleet = await start(generation=2)
    fleet.d.script.append(replies({"error": "bad input: 'KV cache transfer failed'"}, 400))
    (await fleet.post(PROMPT)).refused(400)
    assert len(fleet.p.calls) == 1


@pytest.mark.parametrize("engine", ["trtllm", "vllm"])
async def test_a_stale_connection_to_generation_starts_again_at_prefill_for_free(start, engine):
    fleet = await start(engine, max_retries=0, proxy=NO_PROBES)
    fleet.may_strand = True
    (await fleet.post(PROMPT)).ok()
    fleet.d.script.append(closes)
    (await fleet.post(PROMPT)).ok()
    assert len(fleet.p.calls) == len({call.raw for call in fleet.d.calls}) == 3


async def test_stale_connections_are_bounded(start):
    """Probes keep refilling the pool with connections that look reused."""
    fleet = await start(max_retries=0, proxy={"health_interval": 0.001})
    serve, fleet.p.serve = fleet.p.serve, closes
    (await fleet.post(PROMPT)).refused(502)
    assert len([body for body in fleet.p.bodies if "disaggregated_params" in body]) <= 5
    fleet.p.serve = serve


@pytest.mark.slow
async def test_once_all_have_failed_it_still_avoids_the_latest(start):
    order = []
    fleet = await start(
        context=3, max_retries=7, router="conversation", proxy={"unhealthy_threshold": 99}
    )
    for worker in fleet.context:

        async def breaks_off(call, worker=worker):
            order.append(worker)
            await call.start_stream()

        worker.serve = breaks_off
    (await fleet.post(PROMPT, headers={"x-session-id": "sticky"})).refused(502)
    assert len(order) == 8
    assert all(one is not after for one, after in pairwise(order))
    for worker in fleet.context:
        del worker.serve


async def test_one_deadline_covers_all_attempts(start, clock):
    async def fails_late(call):
        await clock.advance(100)
        if not call.left.is_set():
            call.reset()

    fleet = await start(max_retries=50, proxy=NO_PROBES)
    fleet.p.script.extend([fails_late] * 2)
    assert "180 s" in (await fleet.post(PROMPT)).refused(504)


async def test_a_worker_that_never_answers_holds_up_no_other(start, clock):
    fleet = await start(context=2, max_retries=0)
    fleet.p.script.append(hangs)
    stuck = asyncio.ensure_future(fleet.post(PROMPT))
    await until(lambda: fleet.p.open)
    (await fleet.post(PROMPT)).ok()
    assert not stuck.done()
    await clock.advance(200)
    (await stuck).refused(504)


async def test_a_slow_prefill_outlasts_the_limits_for_probes_and_stalls(start, clock):
    async def slow(call):
        await clock.advance(60)
        probes = fleet.p.fetched["/health"]
        await until(lambda: fleet.p.fetched["/health"] > probes + 3)
        await fleet.p.serve(call)

    fleet = await start(context=2, proxy={"health_interval": 0.05})
    fleet.p.script.append(slow)
    (await fleet.post(PROMPT | STREAM)).ok()
    assert fleet.context[1].calls == []


@pytest.mark.slow
async def test_the_budget_ends_a_retry_storm(start):
    fleet = await start(context=2, max_retries=5, proxy={"retry_budget": 0.1})
    for worker in fleet.context:

        async def serve(call, well=worker.serve):
            await (resets if call.body["prompt"] == "poison" else well)(call)

        worker.serve = serve
    results = await asyncio.gather(*(fleet.post({"prompt": "poison"}) for _ in range(100)))
    assert {result.status for result in results} == {502}
    assert (await fleet.proxy.info())["retries"]["over_budget"] > 50


async def test_but_the_requests_of_a_dead_worker_are_no_storm(start):
    fleet = await start(context=2, proxy={"retry_budget": 0})
    fleet.p.serve = hangs
    posts = asyncio.gather(*(fleet.post(PROMPT) for _ in range(90)))
    await until(lambda: fleet.p.open == 45)
    await fleet.p.stop()
    assert all(result.ok() for result in await posts)


async def test_the_last_generation_worker_dies_during_prefill(start):
    async def kills_generation(call):
        await fleet.d.stop()
        await fleet.p.serve(call)

    fleet = await start(proxy={"health_interval": 0.05})
    fleet.may_strand = True
    fleet.p.script.append(kills_generation)
    (await fleet.post(PROMPT)).refused(503)
    assert len(fleet.p.calls) == 1
    await until(lambda: not fleet.proxy.is_ready())
    await fleet.d.start()
    await fleet.proxy.ready()


@every_stack
class TestSizes:
    async def test_a_reply(self, start):
        fleet = await start(context=2, proxy={"max_reply_bytes": 2000})
        fleet.p.script.append(replies({"padding": "x" * 2000}))
        assert "max_reply_bytes" in (await fleet.post(PROMPT)).refused(502)
        assert fleet.context[1].calls == []

    async def test_an_event_that_never_ends(self, start):
        async def endless(call):
            answer = await fleet.d.collect(call)
            await call.start_stream()
            await call.event(answer.chunks()[0])
            await loop_turns()
            await call.send(b"data: " + b"x" * 2000)
            await call.left.wait()

        fleet = await start(proxy={"max_event_bytes": 2000})
        fleet.d.script.append(endless)
        assert "max_event_bytes" in (await fleet.post(PROMPT | STREAM)).cut()

    async def test_a_stream_has_no_limit(self, start):
        fleet = await start(proxy={"max_reply_bytes": 2000, "max_event_bytes": 2000})
        body = PROMPT | STREAM | {"max_tokens": 200}
        assert (await fleet.post(body)).ok().text == expected_text(body)


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("cannot reach 127.0.0.1:5600", "cannot reach [hidden]"),
        ("tcp://127.0.0.1:5600 is down", "[hidden] is down"),
        ("no route to 127.0.0.1.", "no route to [hidden]."),
        ("peer 10.1.2.3:80, then [fd00::1]:80", "peer [hidden], then [hidden]"),
        ("version 1.2.3.4 takes at most 3:2", "version 1.2.3.4 takes at most 3:2"),
    ],
)
async def test_a_workers_error_shows_no_address(start, said, shown):
    fleet = await start()
    fleet.p.script.append(replies({"error": said}, 400))
    assert (await fleet.post(PROMPT)).refused(400) == shown
