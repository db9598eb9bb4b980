"""The cap on requests in flight, and the queue in front of it."""

import asyncio

import pytest

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.tenant import NO_TENANT
from disagg_server.proxy.admission.queue import Admission
from disagg_server.proxy.admission.refusals import Refusals
from tests.support.harness import PROMPT, STREAM, Result
from tests.support.scripted.server import replies
from tests.support.scripted.trtllm import engine_error
from tests.support.waiting import TIMEOUT_SECONDS, until
from tests.support.wire import both_fronts, hold, refusals

ONE_AT_A_TIME = {"max_concurrent_requests": 1, "max_queued_requests": 2}


async def arrive(fleet, *prompts):
    """Requests that reach the proxy in this order."""
    admission, posts = fleet.proxy.app.handler.admission, []
    for prompt in prompts:
        count = admission.in_flight + admission.queued
        posts.append(asyncio.create_task(fleet.post(PROMPT | STREAM | {"prompt": prompt})))
        await until(lambda count=count: admission.in_flight + admission.queued > count)
    return posts


@both_fronts
async def test_requests_run_then_queue_then_get_429(start):
    fleet = await start(proxy=ONE_AT_A_TIME)
    release, http = hold(fleet.d), fleet.proxy.http
    posts = await arrive(fleet, "a", "b", "c")
    for refused in (await fleet.post(PROMPT | STREAM), Result(await http.get("/v1/models"))):
        refused.refused(429)
        assert refused.response.headers["retry-after"] == "1"
        assert refused.error["type"] == "rate_limit_error"
    assert (await http.get("/health")).status_code == 200
    info = await fleet.proxy.info()
    assert (info["admitted_requests"], info["queued_requests"]) == (1, 2)
    assert len(fleet.p.calls) == 1

    release.set()
    for post in posts:
        (await post).ok()
    assert [body["prompt"] for body in fleet.p.bodies] == ["a", "b", "c"]
    assert await refusals(fleet.proxy) == {"queue_full": 2}


async def test_a_request_waits_in_the_queue_only_so_long(start):
    fleet = await start(proxy=ONE_AT_A_TIME | {"queue_timeout": 0.1})
    release = hold(fleet.d)
    (first,) = await arrive(fleet, "a")
    (await fleet.post(PROMPT)).refused(429)
    release.set()
    (await first).ok()
    assert await refusals(fleet.proxy) == {"queue_timeout": 1}


@both_fronts
async def test_every_ending_gives_its_place_back(start):
    fleet = await start(proxy=ONE_AT_A_TIME)
    handler, release = fleet.proxy.app.handler, hold(fleet.d)
    async with fleet.proxy.leaving(PROMPT):
        await until(lambda: fleet.d.open)
        async with fleet.proxy.leaving(PROMPT):
            await until(lambda: handler.admission.queued == 1)
        await until(lambda: handler.admission.queued == 0)
    await until(lambda: handler.admission.in_flight == 0)
    release.set()
    assert len(fleet.p.calls) == 1

    (await fleet.post({"prompt": []})).refused(400)
    fleet.p.script.append(replies(engine_error("no"), 400))
    (await fleet.post(PROMPT)).refused(400)
    await until(lambda: (handler.admission.in_flight, handler.bodies.buffered) == (0, 0))


@pytest.mark.parametrize("cancel_first", [True, False])
async def test_a_place_that_comes_as_its_client_leaves_goes_to_the_next(cancel_first):
    admission = Admission(ProxySettings(**ONE_AT_A_TIME), Refusals())
    assert admission.enter()
    leaving, staying = (asyncio.create_task(admission.wait(NO_TENANT, 0)) for _ in range(2))
    await asyncio.sleep(0)
    steps = [leaving.cancel, admission.leave]
    for step in steps if cancel_first else reversed(steps):
        step()
    await asyncio.wait_for(staying, TIMEOUT_SECONDS)
    assert leaving.cancelled()
    assert (admission.in_flight, admission.queued) == (1, 0)


@pytest.mark.parametrize("extra", [{"n": 64}, {"prompt": ["a"] * 64, "stream": True}])
async def test_samples_count_towards_the_limit(start, extra):
    fleet = await start(proxy={"max_concurrent_requests": 4})
    go, most = asyncio.Event(), []

    async def serve(call, well=fleet.d.serve):
        most.append(fleet.proxy.in_flight())
        await go.wait()
        await well(call)

    fleet.d.serve = serve
    many = asyncio.ensure_future(fleet.post(PROMPT | extra))
    await until(lambda: fleet.d.open == 4)
    one = asyncio.ensure_future(fleet.post(PROMPT | {"prompt": [1, 2, 3]}))
    await until(lambda: fleet.proxy.app.handler.admission.queued)
    go.set()
    assert len((await many).ok().texts) == 64
    assert (await one).ok()
    assert max(most) == 4
    # The queue gets the first slot that a sample gives up.
    assert [body["prompt"] for body in fleet.p.bodies].index([1, 2, 3]) < 10
    assert fleet.proxy.app.handler.admission.in_flight == 0
