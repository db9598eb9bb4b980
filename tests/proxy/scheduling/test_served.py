"""The scheduler in a real proxy, over sockets."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.proxy.tenants.callers import key, keyed
from tests.proxy.tenants.conftest import shared  # noqa: F401
from tests.support.harness import PROMPT, STREAM
from tests.support.scrape import scrape
from tests.support.scripted.server import hangs
from tests.support.streams import dies
from tests.support.waiting import until


def held(worker, go):
    async def handler(call):
        await go.wait()
        await worker.serve(call)

    return handler


async def waiting(fleet, count):
    await until(lambda: fleet.proxy.pool.scheduler.queued == count)


async def test_a_higher_priority_passes_the_queue_and_a_client_may_leave_it(shared):  # noqa: F811
    fleet = await shared(b={"priority": 1}, max_batch_size=1)
    go = asyncio.Event()
    fleet.d.script.append(held(fleet.d, go))

    def post(name, prompt):
        return asyncio.ensure_future(fleet.post(PROMPT | {"prompt": prompt}, headers=key(name)))

    posts = [post("a", "first")]
    await until(lambda: fleet.d.open)
    for count, (name, prompt) in enumerate([("a", "low"), ("b", "high")], 1):
        posts.append(post(name, prompt))
        await waiting(fleet, count)
    _, writer = await asyncio.open_connection("127.0.0.1", fleet.proxy.port)
    writer.write(keyed(PROMPT | {"prompt": "gone"}, "b"))
    await waiting(fleet, 3)
    assert (await scrape(fleet)).by("disagg_waiting_requests", "model") == {"m": 3}
    writer.close()
    await waiting(fleet, 2)
    go.set()
    for result in await asyncio.gather(*posts):
        result.ok()
    assert [body["prompt"] for body in fleet.p.bodies] == ["first", "high", "low"]


@pytest.mark.parametrize("form", [{}, STREAM])
@pytest.mark.parametrize("many", [{"prompt": ["low"] * 3}, {"prompt": "low", "n": 3}])
async def test_each_prompt_or_sample_takes_its_own_turn(shared, many, form):  # noqa: F811
    fleet = await shared(b={"priority": 1}, max_batch_size=1)
    go = asyncio.Event()
    fleet.d.script.append(held(fleet.d, go))
    low = asyncio.ensure_future(fleet.post(PROMPT | many | form, headers=key("a")))
    await waiting(fleet, 2)
    high = asyncio.ensure_future(fleet.post(PROMPT | {"prompt": "high"}, headers=key("b")))
    await waiting(fleet, 3)
    go.set()
    (await low).ok()
    (await high).ok()
    assert [body["prompt"] for body in fleet.p.bodies] == ["low", "high", "low", "low"]


async def test_a_client_that_leaves_takes_its_waiting_samples_along(shared):  # noqa: F811
    fleet = await shared(max_batch_size=1)
    fleet.may_strand = True  # the worker that hangs never claims its hand-off
    fleet.d.script.append(hangs)
    _, writer = await asyncio.open_connection("127.0.0.1", fleet.proxy.port)
    writer.write(keyed(PROMPT | {"n": 3}, "a"))
    await waiting(fleet, 2)
    await until(lambda: fleet.d.open)
    writer.close()
    await waiting(fleet, 0)
    (await fleet.post(PROMPT, headers=key("a"))).ok()


@pytest.mark.parametrize("body", [PROMPT, PROMPT | STREAM])
async def test_a_request_that_finds_no_room_gets_a_429(shared, clock, body):  # noqa: F811
    fleet = await shared(max_batch_size=1, proxy={"ttft_target": 30})
    go = asyncio.Event()
    fleet.d.script.append(held(fleet.d, go))
    first = asyncio.ensure_future(fleet.post(PROMPT))
    await until(lambda: fleet.d.open)
    second = asyncio.ensure_future(fleet.post(body))
    await waiting(fleet, 1)
    await clock.advance(31)  # also beyond a heartbeat, which would have sent a 200
    assert "latency target" in (await second).refused(429)
    assert int((await second).response.headers["retry-after"]) >= 1
    assert (await fleet.proxy.info())["refusals"]["latency_target"] == 1
    assert len(fleet.p.calls) == 1
    go.set()
    (await first).ok()


async def test_once_clients_give_up_the_workers_queue_is_taken_back(start, clock, caplog):
    fleet = await start("vllm")
    (await fleet.post(PROMPT)).ok()
    fleet.p.calls.clear()
    fleet.p.script += [hangs] * 14
    async with AsyncExitStack() as impatient:
        for _ in range(4):
            await impatient.enter_async_context(fleet.proxy.leaving(PROMPT))
        await until(lambda: len(fleet.p.calls) == 4)
        await clock.advance(5)
        posts = [asyncio.ensure_future(fleet.post(PROMPT)) for _ in range(10)]
        await until(lambda: len(fleet.p.calls) == 14)
        await clock.advance(5)
    await until(lambda: sum(post.done() for post in posts) == 8)
    assert {post.result().error["code"] for post in posts if post.done()} == {"overloaded"}
    assert "clients give up after 10.0 s" in caplog.text
    assert (await scrape(fleet)).by("disagg_overloaded", "model") == {"m": 1}

    for post in posts:
        post.cancel()
    await until(lambda: not fleet.proxy.in_flight())
    await clock.advance(2)
    assert (await fleet.proxy.info())["overloaded"] == {"m": 0}


async def test_a_stream_that_has_only_the_hand_offs_token_is_still_waiting(start, clock):
    fleet = await start("vllm")
    (await fleet.post(PROMPT)).ok()
    for _ in range(4):
        dies(fleet.d, 1, "stall")
    async with AsyncExitStack() as impatient:
        for _ in range(4):
            answer = await impatient.enter_async_context(fleet.proxy.leaving(PROMPT | STREAM))
            await answer.readuntil(b"data:")
        await clock.advance(10)
    await until(fleet.proxy.pool.scheduler.is_overloaded)


async def test_a_full_queue_drops_the_lowest_priority(shared):  # noqa: F811
    limits = {"max_concurrent_requests": 1, "max_queued_requests": 1}
    fleet = await shared(b={"priority": 1}, proxy=limits)
    go = asyncio.Event()
    fleet.p.script.append(held(fleet.p, go))
    running = asyncio.ensure_future(fleet.post(PROMPT, headers=key("a")))
    await until(lambda: fleet.p.open)
    low = asyncio.ensure_future(fleet.post(PROMPT, headers=key("a")))

    async def is_queued():
        return (await fleet.proxy.info())["queued_requests"]

    await until(is_queued)
    high = asyncio.ensure_future(fleet.post(PROMPT, headers=key("b")))
    assert (await low).error["code"] == "queue_full"
    go.set()
    (await running).ok()
    (await high).ok()
