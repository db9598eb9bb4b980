"""SGLang's KV events, from a capture of a real server with two ranks."""

import json
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
import zmq
import zmq.asyncio

from disagg_server.proxy.kv_events.aggregator import KvEventAggregator
from disagg_server.proxy.kv_events.zmq_wire import BatchDecoder
from tests.proxy.kv_events.mirror import Mirror
from tests.proxy.kv_events.publisher import Publisher
from tests.support.harness import PROMPT
from tests.support.waiting import until

CAPTURE = json.loads((Path(__file__).parent / "sglang_capture.json").read_text())
SALTED, PLAIN, OF_RANK_1 = (each["batch"][1][0] for each in CAPTURE)


async def cache_after(*events):
    mirror = Mirror()
    decoder = BatchDecoder(0, KvEventAggregator("worker", mirror))
    await decoder.apply(msgspec.msgpack.encode([0.0, events, 0]))
    return mirror


async def test_a_salt_keeps_blocks_apart():
    cache = await cache_after(SALTED, PLAIN)
    assert [cache.match(SALTED["token_ids"], salt=salt) for salt in ("s1", None)] == [5, 0]
    assert cache.match(PLAIN["token_ids"]) == 3


@pytest.mark.parametrize(
    ("change", "matched"),
    [
        ({"medium": "CPU_PINNED"}, 3),
        ({"medium": "EXTERNAL"}, 0),
        ({"ownership": "peer"}, 0),
        ({"token_ids": [[12615, 36411], [36411, 418], [418, 7]]}, 3),
        ({"cache_salt": "engine's own", "request_cache_salt": None}, 3),
    ],
)
async def test_the_forms_of_a_stored_block(change, matched):
    assert (await cache_after(PLAIN | change)).match(PLAIN["token_ids"]) == matched


@pytest.fixture
async def publishers():
    """Two, on neighbouring ports."""
    context, made = zmq.asyncio.Context(), []
    while len(made) < 2:
        made = [Publisher(context)]
        port = int(made[0].source["endpoint"].rpartition(":")[2])
        with suppress(zmq.ZMQError):
            made.append(Publisher(context, f"tcp://127.0.0.1:{port + 1}"))
        if len(made) < 2:
            made[0].close()
    yield port, made
    for publisher in made:
        publisher.close()
    context.destroy(linger=0)


async def test_events_steer_a_prompt_to_the_rank_that_announced_it(start, publishers):
    port, ranks = publishers
    router = {"type": "kv_cache_aware", "track_routed_blocks": False}
    fleet = await start("sglang", run=False)
    events = {"endpoint_host": "*", "endpoint_port_base": port, "topic": "kv", "dp_size": 2}
    fleet.p.pages["/server_info"][1].update(dp_size=2, kv_events=events)
    config = fleet.config
    fleet.config = lambda given: config(
        given | {"context_servers": {"urls": [fleet.p.url], "router": router}}
    )
    for worker in fleet.workers:
        await worker.start()
    await fleet.launch().ready()

    prompts = [list(range(first, first + 100)) for first in (1000, 2000)]
    for publisher, ids in zip(ranks, prompts, strict=True):
        await publisher.subscribed()
        await publisher.publish(PLAIN | {"block_hashes": ids, "token_ids": ids})
    await until(lambda: len(fleet.proxy.pool.router.context.index) == 200)
    for rank in (1, 1, 0, 0, 1):
        (await fleet.post(PROMPT | {"prompt": prompts[rank]})).ok()
        assert fleet.p.bodies[-1]["routed_dp_rank"] == rank
