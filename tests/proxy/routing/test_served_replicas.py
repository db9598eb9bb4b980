"""Two proxies that share their workers and nothing else."""

from contextlib import asynccontextmanager

import pytest

from disagg_server.proxy.routing.replicas.branch_points import MIN_BRANCHES
from tests.support.harness import MESSAGES, Proxy
from tests.support.waiting import until

SYSTEM = {"role": "system", "content": "Be brief. " * 50}
TWO = {"replicas": 2}


@asynccontextmanager
async def second_proxy(fleet, router):
    """It lists the workers in the opposite order."""
    config = fleet.config({"router": router, "proxy": TWO})
    for section in ("context_servers", "generation_servers"):
        config[section]["urls"].reverse()
    proxy = Proxy(config)
    try:
        yield await proxy.ready()
    finally:
        await proxy.close()


def chat(name, *later):
    """Of one length: a short prompt may move if long ones seem to be queued at its target."""
    turns = zip(("user", "assistant", "user"), (f"{name:<8}" * 500, *later), strict=False)
    return MESSAGES | {"messages": [SYSTEM, *({"role": r, "content": c} for r, c in turns)]}


async def served_by(fleet, proxy, body, **options):
    """The urls of the context worker and the generation worker."""
    before = {worker: len(worker.calls) for worker in fleet.workers}
    (await proxy.post(body, **options)).ok()
    await until(lambda: not proxy.in_flight())
    return [worker.url for worker, calls in before.items() if len(worker.calls) > calls]


@pytest.mark.parametrize("engine", ["trtllm", "vllm"])
@pytest.mark.parametrize("router", ["kv_cache_aware", "conversation"])
async def test_a_follow_up_through_the_other_proxy_goes_where_its_prefix_is(start, engine, router):
    fleet = await start(engine, 3, 3, router=router, proxy=TWO)
    async with second_proxy(fleet, router) as other:
        for number, proxy in enumerate([fleet.proxy, other] * (MIN_BRANCHES + 1)):
            await served_by(fleet, proxy, chat(f"{number}warm"))
        firsts = [await served_by(fleet, fleet.proxy, chat(name)) for name in range(16)]
        seconds = [await served_by(fleet, other, chat(name, "Yes.", "And?")) for name in range(16)]
    assert seconds == firsts
    # The system prompt has not drawn them all to one worker.
    assert all(len(set(urls)) > 1 for urls in zip(*firsts, strict=True))


async def test_a_conversation_id_has_the_same_workers_through_either_proxy(start):
    fleet = await start("trtllm", 3, 3, router="conversation", proxy=TWO)

    async def places(proxy, text):
        ids = ({"x-session-id": str(number)} for number in range(16))
        return [await served_by(fleet, proxy, chat(text), headers=headers) for headers in ids]

    async with second_proxy(fleet, "conversation") as other:
        firsts = await places(fleet.proxy, "one")
        assert await places(other, "two") == firsts
    assert all(len(set(urls)) > 1 for urls in zip(*firsts, strict=True))


@pytest.mark.parametrize(("replicas", "feeds"), [(1, 2), (2, 0)])
async def test_replicas_leave_tensorrt_llms_events_unread(start, replicas, feeds):
    fleet = await start(router="kv_cache_aware", proxy={"replicas": replicas})
    assert len((await fleet.proxy.info())["kv_events"]) == feeds
