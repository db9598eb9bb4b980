from disagg_server.worker.cache_events import BlocksStored
from disagg_server.worker.kv.event_buffer import EventBuffer
from tests.support.worker_legs import prefilled
from tests.support.worker_process import running, sim


def read(worker):
    return worker.http.post("/kv_cache_events").raise_for_status().json()


def tokens(event):
    return [[token["token_id"] for token in block["tokens"]] for block in event["data"]["blocks"]]


def test_events_are_read_once_and_can_be_switched_off(tmp_path):
    cache = {"tokens_per_block": 2, "max_tokens": 6, "event_buffer_max_size": 3}
    specs = sim(kv_cache_config=cache), sim(kv_cache_config=cache | {"event_buffer_max_size": 0})
    with running(tmp_path, *specs) as (worker, off):
        for each in (worker, off):
            each.ask({"prompt": [1, 2, 3, 4, 5], "max_tokens": 1, "cache_salt": "s"})
        created, first = read(worker)
        assert (created["event_id"], first["event_id"]) == (0, 1)
        assert created["data"] == {"type": "created", "num_blocks_per_cache_level": [3, 0]}
        assert (first["data"]["parent_hash"], tokens(first)) == (None, [[1, 2], [3, 4]])
        head, tail = first["data"]["blocks"]
        assert head["cache_salt"] == "s"
        assert read(worker) == read(off) == []

        worker.ask({"prompt": [1, 2, 6, 7, 8, 9], "max_tokens": 1, "cache_salt": "s"})
        branch, removed = read(worker)
        assert branch["data"]["parent_hash"] == head["block_hash"]
        assert tokens(branch) == [[6, 7], [8, 9]]
        assert removed["data"] == {"type": "removed", "block_hashes": [tail["block_hash"]]}

        for token in (10, 11):
            worker.ask({"prompt": [token] * 2, "max_tokens": 1})
        assert [event["event_id"] for event in read(worker)] == [5, 6, 7]  # 4 was dropped


def test_a_generation_worker_announces_what_it_received(context, generation):
    read(generation)
    generation.ask(prefilled(context, {"prompt": [77] * 10, "max_tokens": 2}))
    generation.wait_for(requests_active=0)
    assert [tokens(event) for event in read(generation)] == [[[77] * 5] * 2]


def test_long_prompts_that_nobody_reads_do_not_pile_up():
    buffer = EventBuffer(1024)
    for _ in range(100):
        buffer.add(BlocksStored(None, range(3125), range(100_000), None))
    kept = [event.id for event in buffer.take()]
    assert 20 < len(kept) < 50
    assert kept == list(range(100 - len(kept), 100))
