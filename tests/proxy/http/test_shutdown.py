"""Shutting down: what has started may finish, and what cannot is told so."""

import asyncio

import pytest

from tests.support.harness import PROMPT, STREAM, Result
from tests.support.scripted.server import hangs
from tests.support.waiting import TIMEOUT_SECONDS, loop_turns, until
from tests.support.wire import both_fronts, connect, hold, request


async def test_through_the_grace_period_answers_close_their_connection(start):
    fleet = await start(proxy={"shutdown_grace": 600})
    fleet.check_after, proxy, release = False, fleet.proxy, hold(fleet.d)
    async with connect(proxy.port) as busy, connect(proxy.port) as old, connect(proxy.port) as idle:
        busy.send(request(PROMPT | STREAM))
        await until(lambda: fleet.d.open)
        proxy.server.drain()
        Result(await proxy.http.get("/health")).refused(503)
        assert (await proxy.http.get("/live")).status_code == 200
        old.send(request(PROMPT))
        for result in (await old.answer(), await proxy.post(PROMPT)):
            assert result.ok().response.headers["connection"] == "close"

        proxy.server.begin_shutdown()  # as the end of the grace period does
        assert await idle.ended()
        assert not proxy.server.acceptor.listeners
        assert not proxy.serving.done()
        release.set()
        (await busy.answer()).ok()
        await asyncio.wait_for(proxy.serving, TIMEOUT_SECONDS)
    await fleet.settled()


@both_fronts
@pytest.mark.parametrize("impatient", [False, True], ids=["drain_timeout", "second_signal"])
async def test_what_cannot_finish_ends_with_an_error(start, impatient):
    async def one_token(call):
        answer = await fleet.d.collect(call)
        await call.start_stream()
        await call.event(answer.token(" w1"))
        await hangs(call)

    settings = {"max_concurrent_requests": 1, "drain_timeout": 600 if impatient else 0.1}
    fleet = await start(proxy=settings)
    fleet.check_after, port, server = False, fleet.proxy.port, fleet.proxy.server
    fleet.d.script.append(one_token)
    async with connect(port) as streaming, connect(port) as queued, connect(port) as sending:
        streaming.send(request(PROMPT | STREAM))
        await until(lambda: fleet.d.open)
        queued.send(request(PROMPT))
        sending.send(request(PROMPT)[:-1])
        await until(lambda: fleet.proxy.app.handler.admission.queued and len(server.tasks) == 3)
        await loop_turns()
        for _ in range(1 + impatient):
            server.stop()
        if impatient:  # at once, before any request has seen its error
            await server.shutdown()
        assert "shut down" in (await streaming.answer()).cut()
        for wire in (queued, sending):
            assert "shut down" in (await wire.answer()).refused(503)
    await asyncio.wait_for(fleet.proxy.serving, TIMEOUT_SECONDS)
    await fleet.settled()
    assert len(fleet.p.calls) == 1
