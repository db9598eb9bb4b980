"""SubscribeKvEvents, from an engine with room for 50,000 tokens in blocks of 32."""

from contextlib import aclosing
from types import SimpleNamespace

from smg_grpc_proto.generated.common_pb2 import SubscribeKvEventsRequest

from disagg_server.worker.cache_events import BlocksRemoved, BlocksStored, CacheEvent
from disagg_server.worker.frontends.grpc import kv_events
from tests.worker.frontends.grpc.client import SECONDS, Client


def subscribe(client, after):
    request = SubscribeKvEventsRequest(start_sequence_number=after)
    return client.stub.SubscribeKvEvents(request, timeout=SECONDS)


def events(stream, after):
    for number, batch in enumerate(stream, after + 1):
        assert batch.sequence_number == number
        yield from batch.events


def test_every_subscriber_sees_blocks_come_and_go(plain):
    prompt = list(range(1000, 1070))
    with Client(plain.worker) as other:
        streams = [events(subscribe(plain, 0), 0), events(subscribe(other, 41), 41)]
        assert [next(stream).WhichOneof("data") for stream in streams] == ["cleared"] * 2
        plain.ask(prompt, cache_salt_id=-5)
        plain.ask([9] * 49_990, max_tokens=1)
        for stream in streams:
            stored = next(e.stored for e in stream if e.stored.cache_salt == "-5")
            assert [id for block in stored.blocks for id in block.token_ids] == prompt[:64]
            assert {block.block_size for block in stored.blocks} == {32}
            assert not stored.HasField("parent_block_hash")
            held = {block.block_hash for block in stored.blocks}
            while held:
                held -= set(next(stream).removed.block_hashes)


async def test_a_gap_clears_and_a_long_event_is_cut(monkeypatch):
    monkeypatch.setattr(kv_events, "MAX_BATCH_TOKENS", 4)
    stored = BlocksStored(7, [1, 2**64 - 2, 3], range(6), None)
    waiting = [CacheEvent(5, stored), CacheEvent(7, BlocksRemoved([2**63]))]
    engine = SimpleNamespace(info=SimpleNamespace(tokens_per_block=2), take_events=lambda: waiting)
    async with aclosing(kv_events.KvEvents(engine).batches(0)) as batches:
        _, first, second, gap, last = [(await anext(batches)).events[0] for _ in range(5)]
    assert [block.block_hash for block in first.stored.blocks] == [1, -2]
    assert (first.stored.parent_block_hash, second.stored.parent_block_hash) == (7, -2)
    assert second.stored.blocks[0].token_ids == [4, 5]
    assert gap.WhichOneof("data") == "cleared"
    assert last.removed.block_hashes == [-(2**63)]
