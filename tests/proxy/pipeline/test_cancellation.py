"""The client leaves at every await of a request's life, and nothing may be left behind."""

import asyncio
import itertools
import math
import random
import types

import pytest

from disagg_server.proxy.pipeline.pipeline import RequestPipeline
from disagg_server.proxy.pipeline.retry_loop import RetryLoop
from tests.support.harness import MESSAGES, PROMPT, STREAM, every_engine
from tests.support.scripted.server import resets
from tests.support.streams import dies
from tests.support.waiting import until

BY_CACHE = {
    "router": "kv_cache_aware",
    "conditional_disagg_config": {"max_local_prefill_length": 1},
}


class Leaver:
    """Makes the client leave as the proxy starts its nth wait, or just as that wait ends."""

    def __init__(self, monkeypatch):
        self.countdown, self.at_end, self.client = -1, False, None
        complete, run = RequestPipeline.complete, RetryLoop.run

        def watched(service, request, client):
            self.client = client
            return self._counted(complete(service, request, client))

        monkeypatch.setattr(RequestPipeline, "complete", watched)
        monkeypatch.setattr(RetryLoop, "run", lambda *a, **k: self._counted(run(*a, **k)))

    async def _counted(self, coroutine):
        return await self._drive(coroutine)

    @types.coroutine
    def _drive(self, coroutine):
        step, given = coroutine.send, None
        while True:
            try:
                awaited = step(given)
            except StopIteration as stop:
                return stop.value
            self.countdown -= 1
            if self.countdown == 0 and self.at_end and awaited is not None:
                awaited.add_done_callback(lambda _, client=self.client: client.lost())
            elif self.countdown == 0:
                self.client.lost()
            try:
                step, given = coroutine.send, (yield awaited)
            except BaseException as error:
                step, given = coroutine.throw, error


def assert_idle(fleet):
    assert not any(worker.bytes_in_flight for worker in fleet.proxy.workers())
    assert (fleet.proxy.pool.router.queued, fleet.proxy.ejected()) == (0, {})


@every_engine
@pytest.mark.parametrize("at_end", [False, True], ids=["starts", "ends"])
@pytest.mark.parametrize("life", ["plain", "samples", "retried", "resumed"])
async def test_as_each_wait(start, monkeypatch, engine, life, at_end):
    settings = BY_CACHE if engine in ("trtllm", "vllm") else {}
    fleet = await start(engine, 1, 1, **settings)
    # With the legs at once, it is the engine that frees KV when a connection closes.
    fleet.may_strand = not settings
    leaver, tasks = Leaver(monkeypatch), fleet.proxy.server.tasks
    for nth in itertools.count(1):
        body = MESSAGES | STREAM | {"messages": [{"role": "user", "content": f"Hi {nth}"}]}
        if life == "retried":
            fleet.p.script.append(resets)
        elif life == "resumed":
            dies(fleet.d, 2, "clean end")
        leaver.countdown, leaver.at_end, leaver.client = nth, at_end, None
        async with fleet.proxy.leaving(body | {"n": 2} if life == "samples" else body):
            await until(lambda: leaver.client is not None and not tasks)
        stayed = leaver.countdown > 0
        if not stayed:  # it may have left before the fault
            for worker in fleet.workers:
                worker.script.clear()
        await fleet.settled()
        assert_idle(fleet)
        if stayed:
            break
    leaver.countdown = -1
    assert nth > 2


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["trtllm", "vllm"])
@pytest.mark.parametrize("seed", [1, 2])
async def test_a_crowd_that_leaves_at_random_moments(start, monkeypatch, engine, seed):
    # On a busy machine, the crowd can keep the loop from reading a reply for seconds.
    monkeypatch.setattr("disagg_server.proxy.pipeline.sequential._LINGER_SECONDS", 20)
    # After such a stall, the clients seem to have timed out, and the proxy would refuse the rest.
    monkeypatch.setattr("disagg_server.proxy.scheduling.overload._MIN_PATIENCE", math.inf)
    fleet, chance = await start(engine, 2, 2, router="kv_cache_aware"), random.Random(seed)
    for worker in fleet.workers:

        async def serve(call, worker=worker, well=worker.serve):
            await asyncio.sleep(chance.uniform(0, 0.02))
            if call.body.get("stream"):
                await (await worker.collect(call)).send(call, gap=0.005)
            else:
                await well(call)

        worker.serve = serve

    async def visit(serial):
        await asyncio.sleep(chance.uniform(0, 0.5))
        async with fleet.proxy.leaving(PROMPT | STREAM | {"prompt": f"{serial} " * 50}) as answer:
            await asyncio.sleep(chance.uniform(0, 0.08))
            if serial % 20 == 0:  # however slow the machine, some stay until there is output
                await answer.readuntil(b"data:")

    await asyncio.gather(*map(visit, range(200)))
    await fleet.settled()
    assert_idle(fleet)
    assert fleet.kv.claimed
