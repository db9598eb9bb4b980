"""Replicas as programs, with the real timeouts. They are slow to start, so one run shows all."""

import asyncio
import sys
from collections import Counter

import pytest

from tests.proxy.multiprocess.shared_state.replicas import at, is_leader
from tests.proxy.multiprocess.shared_state.test_quotas import status
from tests.proxy.multiprocess.shared_state.test_responses import create, questions
from tests.proxy.tenants.callers import OPERATOR, key, tenants
from tests.support.harness import PROMPT
from tests.support.streams import held_stream
from tests.support.waiting import until
from tests.support.wire import hold


async def sees_the_others_load(all, one, two):
    busy, _ = all.fleet.generation
    post, go = await held_stream(at(one), busy)

    async def avoids_the_busy_worker():
        """Blind to that stream, each process would take the workers in turn."""
        before = len(busy.calls)
        for _ in range(8):
            (await two.post(PROMPT)).ok()
            await two.synced()
        return len(busy.calls) == before

    await until(avoids_the_busy_worker)
    go.set()
    (await post).ok()


async def continues_a_response(all, *proxies):
    async def continues():
        """An answer waits only a second for the store, which a busy machine may overrun."""
        previous = None
        for text, proxy in zip("123", proxies, strict=True):
            reply = await create(proxy, text, previous, key(OPERATOR))
            if not reply.is_success:
                return False
            previous = reply.json()["id"]
        return True

    await until(continues)
    assert questions(all) == ["1", "2", "3"]


async def shares_five_slots(all):
    async def admits_five():
        """After 0.25 s without the store a replica takes its share instead, which is 3."""
        worker, release = all.fleet.p, hold(all.fleet.p, 30)
        tasks = [asyncio.create_task(status(proxy)) for _ in range(15) for proxy in all]
        await until(lambda: sum(task.done() for task in tasks) + worker.open == 30)
        release.set()
        worker.script.clear()
        return Counter(await asyncio.gather(*tasks)) == {200: 5, 429: 25}

    await until(admits_five)


@pytest.mark.skipif(sys.platform != "linux", reason="it looks for processes in /proc")
@pytest.mark.timeout(300)
async def test_they_share_with_several_processes_and_outlive_their_leader_and_store(
    replicas, store
):
    quota = tenants(a={"max_concurrent_requests": 5})
    settings = {"api_keys": [OPERATOR], "hold_prefills": False, **quota}
    all = await replicas(
        0, generation=2, router="load_balancing", proxy=settings, headers=key(OPERATOR)
    )
    leader = await all.add_program()
    await all.connected()
    other = await all.add_program(processes=2)
    await all.connected()

    await sees_the_others_load(all, leader, other)
    await continues_a_response(all, leader, other, leader)
    await shares_five_slots(all)

    async with all.load([other]) as more:
        assert await is_leader(leader)
        leader.process.kill()
        all.remove(leader)
        await all.connected()
        assert "has gone silent, which leaves 1" in other.log()
        store.kill()
        await all.away()
        await more()
        await store.start()
        await all.connected()
