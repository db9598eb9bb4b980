"""KV events and load metrics."""

import asyncio
from types import SimpleNamespace

import pytest

from disagg_server.worker.cache_events import BlocksRemoved, BlocksStored, CacheEvent
from disagg_server.worker.engine import Load
from tests.support.waiting import until
from tests.worker.frontends.dynamo.standin import Context, Endpoint
from tests.worker.frontends.dynamo.workers import request

PUBLISH = {"publish_events_and_metrics": True, "kv_block_size": 4}


@pytest.mark.parametrize("off", [0, "0"])
async def test_the_router_hears_of_every_store_and_eviction(start, off):
    cache = {"max_tokens": 64, "event_buffer_max_size": off}  # which the flag overrules
    worker = await start(flags=PUBLISH, kv_cache_config=cache)
    seen = worker.endpoint
    await worker.ask(list(range(32)), max_tokens=1, routing={"cache_salt": "s"})
    await worker.ask(list(range(64)), max_tokens=1, routing={"cache_salt": "s"})
    await until(lambda: len(seen.blocks) == 16)
    assert seen.stores == [(list(range(32)), "s"), (list(range(32, 64)), "s")]
    before = set(seen.blocks)
    await worker.ask(list(range(100, 164)), max_tokens=1)
    await until(lambda: before.isdisjoint(seen.blocks))
    assert list(seen.blocks.values()) == [1] * 16


async def test_the_load_is_published_as_it_changes(start):
    worker, context = await start(flags=PUBLISH, decode=0.001), Context()
    loads = worker.endpoint.loads
    await until(lambda: loads)
    chunks = worker.endpoint.call(request(list(range(39))), context)
    await anext(chunks)
    await until(lambda: loads[-1] == 10)
    context.stop_generating()
    await until(lambda: loads[-1] == 0)
    assert loads[0] == 0


async def test_nothing_is_published_unasked_nor_by_a_prefill_worker(start, caplog):
    quiet = [await start(), await start("prefill", flags=PUBLISH)]
    assert "no effect on a prefill worker" in caplog.text
    assert not quiet[0].endpoint.model.runtime_config.kv_event_publishing_enabled
    loud = await start(flags=PUBLISH)
    await until(lambda: loud.endpoint.loads)
    assert [worker.endpoint.loads for worker in quiet] == [[], []]


async def test_a_block_that_is_stored_twice_is_told_once_and_a_gap_is_logged(caplog):
    from disagg_server.worker.frontends.dynamo.publisher import Publisher

    big = 2**64 - 1
    events = [
        CacheEvent(0, BlocksStored(None, [big], [1], None)),
        CacheEvent(1, BlocksStored(None, [big, 5], [1, 2], None)),
        CacheEvent(4, BlocksRemoved([5, 99])),
    ]
    engine = SimpleNamespace(
        info=SimpleNamespace(tokens_per_block=1),
        take_events=lambda: [events.pop(0)] if events else [],
        load=lambda: Load(0, 8, 0, 0),
    )
    seen = Endpoint(None, "a.b.c")
    running = asyncio.create_task(Publisher(engine, seen).run())
    await until(lambda: running.done() or not events)
    assert running.cancel()
    assert (seen.blocks, seen.stores) == ({-1: 1}, [([1], None), ([2], None)])
    assert "2 KV events were lost" in caplog.text
