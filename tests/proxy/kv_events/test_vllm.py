"""The vLLM reader, against publishers on real ZMQ sockets."""

import json
import socket
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import zmq.asyncio

from disagg_server.proxy.kv_events.endpoints import Endpoint, UnusableEndpoint, locate
from tests.proxy.kv_events.mirror import FAST
from tests.proxy.kv_events.publisher import Publisher, removed, stored
from tests.support.scripted.server import Server
from tests.support.waiting import until

NO_IDLE_CHECKS = replace(FAST, quiet=30, rare=30)


class Worker(Server):
    def __init__(self, context):
        super().__init__()
        self._context = context
        self.publishers = []

    def publisher(self, *args, **options):
        self.publishers.append(Publisher(self._context, *args, **options))
        return self.publishers[-1]

    def names(self, *sources):
        self.pages["/kv_event_sources"] = (200, dict(enumerate(sources)))


@pytest.fixture
async def worker():
    with zmq.asyncio.Context() as context:
        server = await Worker(context).start()
        yield server
        await server.close()
        for publisher in server.publishers:
            publisher.close()


@pytest.fixture
def subscribe(worker, following):
    async def subscribe(*publishers, intervals=NO_IDLE_CHECKS):
        worker.names(*(publisher.source for publisher in publishers))
        mirror = following("vllm", worker.url, intervals)
        for publisher in publishers:
            await publisher.subscribed()
            if publisher.source["replay_endpoint"]:
                await until(lambda publisher=publisher: publisher.replays)
        await until(lambda: mirror.states)
        return mirror

    return subscribe


@pytest.fixture
async def pair(worker, subscribe):
    publisher = worker.publisher()
    return publisher, await subscribe(publisher)


async def test_a_batch_recorded_from_vllm(worker, subscribe):
    capture = json.loads(Path(__file__).with_name("vllm_capture.json").read_text())
    (message,) = capture["messages"]
    publisher = worker.publisher()
    recorded = capture["kv_event_sources"]["response"]["body"]["0"]
    publisher.source = recorded | publisher.source
    mirror = await subscribe(publisher)
    publisher.next = int(message["frames"]["seq_hex"], 16)
    await publisher.publish(payload=bytes.fromhex(message["frames"]["payload_msgpack_hex"]))
    (event,) = message["payload_decoded"][1]
    await mirror.holds(*event["block_hashes"])
    assert mirror.match(event["token_ids"]) == 256
    assert mirror.match(event["token_ids"][:-1]) == 128


@pytest.mark.parametrize(
    ("options", "left", "clears"),
    [({}, {2, 4, 5}, 0), ({"buffer": 3}, {4, 5}, 1), ({"replay": False}, {5}, 1)],
    ids=["replayed", "too-old-to-replay", "no-replay"],
)
async def test_a_gap_is_counted_once_and_replayed_or_dropped(
    worker, subscribe, options, left, clears
):
    publisher = worker.publisher(**options)
    mirror = await subscribe(publisher)
    await publisher.publish(stored(1))
    await publisher.publish(stored(2))
    await mirror.holds(1, 2)
    await publisher.publish(removed(1), lost=True)
    await publisher.publish(stored(4), lost=True)
    await publisher.publish(stored(5))
    await publisher.publish(stored(6))
    await mirror.holds(*left, 6)
    assert (mirror.gaps, mirror.clears) == (1, clears)


@pytest.mark.slow
@pytest.mark.parametrize("kept", [0, 2], ids=["silent", "stops-half-way"])
async def test_a_replay_that_fails_means_a_clear(pair, kept):
    publisher, mirror = pair
    await publisher.publish(stored(1))
    await mirror.holds(1)
    await publisher.publish(stored(2), lost=True)
    await publisher.publish(removed(1, 2), lost=True)
    spoilt = iter([kept])
    publisher.spoil = lambda messages: messages[: next(spoilt, 0)]
    await publisher.publish(stored(4))
    await mirror.holds(4)
    assert mirror.gaps == 1


async def test_a_replay_has_a_time_limit(worker, subscribe):
    publisher = worker.publisher()
    mirror = await subscribe(publisher, intervals=replace(NO_IDLE_CHECKS, replay=0))
    await publisher.publish(stored(1))
    await mirror.holds(1)
    await publisher.publish(stored(2), lost=True)
    await publisher.publish(stored(3))
    await mirror.holds(3)


async def test_history_is_replayed_at_the_start_even_if_parts_of_it_drop(worker, subscribe):
    publisher = worker.publisher()
    history = [await publisher.publish(stored(label)) for label in range(300)]
    publisher.spoil = lambda all: all if publisher.replays else all[:100] + all[110:]
    mirror = await subscribe(publisher)
    await mirror.holds(*range(300))
    for message in history:  # as when they were queued during the replay
        await publisher.send(message)
    await publisher.publish(removed(0))
    await mirror.holds(*range(1, 300))
    assert (len(mirror.events), mirror.gaps) == (301, 0)


@pytest.mark.parametrize("replay", [True, False])
async def test_duplicates_and_a_late_start_are_harmless(worker, subscribe, replay):
    publisher = worker.publisher(replay=replay)
    mirror = await subscribe(publisher)
    publisher.next = 900
    first = await publisher.publish(stored(1))
    await publisher.publish(stored(2), removed(1))
    await publisher.send(first)
    await publisher.publish(stored(3))
    await mirror.holds(2, 3)
    assert (mirror.gaps, mirror.clears) == (0, 0)


@pytest.mark.parametrize("missed", [0, 1])
async def test_a_sequence_that_goes_back_clears(pair, missed):
    publisher, mirror = pair
    for label in (1, 2, 3):
        await publisher.publish(stored(label))
    await mirror.holds(1, 2, 3)
    publisher.buffer.clear()
    publisher.next = 0
    await publisher.publish(stored(7), lost=missed)
    await publisher.publish(stored(8))
    await mirror.holds(7, 8)
    assert (mirror.gaps, mirror.clears) == (0, 1)


async def test_a_lost_tail_and_a_reset_are_noticed_while_idle(worker, subscribe):
    publisher = worker.publisher()
    mirror = await subscribe(publisher, intervals=FAST)
    await publisher.publish(stored(1), stored(2))
    await mirror.holds(1, 2)
    await publisher.publish(removed(1), lost=True)
    await mirror.holds(2)
    checks = publisher.replays + 2
    await until(lambda: publisher.replays >= checks)
    assert (mirror.gaps, mirror.clears) == (1, 0)
    publisher.buffer.clear()
    await mirror.holds()


async def test_a_worker_that_restarts_on_other_ports_is_found_again(worker, subscribe):
    old, new = worker.publisher(replay=False), worker.publisher()
    mirror = await subscribe(old)
    await old.publish(stored(1))
    await mirror.holds(1)
    await new.publish(stored(2))
    worker.names(new.source)
    old.close()
    await mirror.holds(2)
    assert mirror.states == [True, False, True]


async def test_ranks_have_their_own_sequences_and_copies(worker, subscribe):
    a, b = worker.publisher(), worker.publisher()
    mirror = await subscribe(a, b)
    await a.publish(stored(1), stored(10))
    await b.publish(stored(1), stored(20))
    await mirror.holds(1, 10, 20)
    await a.publish(removed(1, 10))
    await mirror.holds(1, 20)
    await b.publish(removed(1))
    await mirror.holds(20)
    assert (mirror.gaps, mirror.clears) == (0, 0)


async def test_a_rank_that_is_added_later(worker, subscribe):
    a, b = worker.publisher(), worker.publisher()
    mirror = await subscribe(a, intervals=FAST)
    await a.publish(stored(1))
    await b.publish(stored(2))
    worker.names(a.source, b.source)
    await mirror.holds(1, 2)


async def test_only_the_widest_group_counts(pair):
    publisher, mirror = pair
    narrow = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 128}
    await publisher.publish(stored(1, 9, **narrow), stored(1, 2, group_idx=1))
    await publisher.publish(removed(1), removed(2, group_idx=1))
    await mirror.holds(1)
    assert mirror.clears == 0


async def test_an_offloaded_block_is_held_until_its_last_copy_goes(pair):
    publisher, mirror = pair
    offload = {"medium": "CPU", "tokens": [], "block_size": 0, "kv_cache_spec_kind": None}
    await publisher.publish(stored(1), stored(1, **offload), stored(2), stored(2, **offload))
    await publisher.publish(stored(8, medium="STORAGE"), stored(9, locality="REMOTE"))
    await publisher.publish(removed(1, 2), removed(2, medium="CPU"))
    await mirror.holds(1)
    await publisher.publish({"type": "Novel"}, {"type": "AllBlocksCleared"})
    await mirror.holds()
    assert mirror.clears == 1


async def test_extra_keys(pair):
    publisher, mirror = pair
    await publisher.publish(
        stored(1, 2, extra_keys=[["pepper"], None]),
        stored(3, 4, lora_id=1, lora_name="sql", extra_keys=[["sql", "sql"], ["sql"]]),
        stored(5, 6, 7, extra_keys=[None, [["image", 0]], None]),
        stored(8, extra_keys=[[b"embedding"]]),
        stored(9, extra_keys=[[["image", 0], "pepper"]]),
        stored(10, tokens=[1, 2, 3, 4]),  # one of two blocks, and nothing says which
        stored(b"\x00" * 32, tokens=[5, 6]),
    )
    await mirror.holds(1, 2, 3, 4, 5, b"\x00" * 32)
    prompt = [1, 2] * 3
    assert mirror.match(prompt) == 2
    assert mirror.match(prompt, salt="pepper") == mirror.match(prompt, "sql", "sql") == 4


async def test_older_arrays_and_replay_frames(worker, subscribe):
    publisher = worker.publisher()
    publisher.topic_in_replays = False
    await publisher.publish(["BlockStored", [-1, 2], None, [1, 2, 3, 4], 2, None])
    await publisher.publish(["BlockRemoved", [2], "GPU"])
    mirror = await subscribe(publisher)
    await mirror.holds(-1)
    assert mirror.match([1, 2, 3, 4]) == 2
    await publisher.publish(["AllBlocksCleared"])
    await mirror.holds()


@pytest.mark.parametrize("payload", [b"\xc1", b"\x92\x00\x91\x90", b"\x92\x00\x91\x07"])
async def test_a_malformed_batch_may_have_held_a_removal(pair, payload):
    publisher, mirror = pair
    await publisher.publish(stored(1))
    await publisher.send([b"no sequence number"])
    await publisher.publish(payload=payload)
    await publisher.publish(stored(2))
    await mirror.holds(2)
    assert (mirror.gaps, mirror.states) == (0, [True])


async def test_wildcard_and_ipc_endpoints(worker, subscribe):
    with tempfile.TemporaryDirectory() as folder:  # short enough for a socket's path
        a, b = worker.publisher(), worker.publisher(f"ipc://{folder}/kv")
        for key in ("endpoint", "replay_endpoint"):
            a.source[key] = a.source[key].replace("127.0.0.1", "*")
        mirror = await subscribe(a, b)
        await a.publish(stored(1))
        await b.publish(stored(2))
        await mirror.holds(1, 2)


async def test_a_publisher_that_connects_must_be_the_only_one(worker, following, caplog):
    # Bound but not listening: the port stays ours, and the reader can bind it too.
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        endpoint = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        publisher = worker.publisher(endpoint, connect=True)
        worker.names(publisher.source)
        mirror = following("vllm", worker.url)
        await publisher.subscribed()
        await publisher.publish(stored(1))
        await mirror.holds(1)
        worker.publisher(endpoint, connect=True)
        await mirror.holds()
        assert "several workers publish" in caplog.text


async def test_endpoints_of_a_worker_on_another_machine():
    # An address kept for documentation. Nothing is sent to it.
    url = "http://192.0.2.1:8000"
    assert await locate("tcp://*:5557", url) == Endpoint("tcp://192.0.2.1:5557")
    assert await locate("tcp://192.0.2.1:7", url) == Endpoint("tcp://192.0.2.1:7")
    assert await locate("tcp://[::]:7", "http://[2001:db8::1]:1") == Endpoint(
        "tcp://[2001:db8::1]:7"
    )
    for endpoint in ("tcp://127.0.0.1:5557", "ipc://kv"):
        with pytest.raises(UnusableEndpoint, match="only from the worker's machine"):
            await locate(endpoint, url)


@pytest.mark.parametrize(
    ("page", "said"),
    [
        ((404, {}), "answered 404"),
        ((200, {}), "publishes none"),
        ((200, b"<html>"), "malformed"),
        ((200, {"0": {"endpoint": "inproc://kv"}}), "neither tcp"),
        ((200, {"0": {"endpoint": "tcp://*:*"}}), "neither tcp"),
        ((200, {"0": {"endpoint": "ipc://" + "x" * 200}}), "cannot use ipc"),
    ],
)
async def test_a_worker_that_cannot_be_read_is_logged_once(
    worker, following, caplog, pauses, page, said
):
    worker.pages["/kv_event_sources"] = page
    mirror = following("vllm", worker.url, replace(FAST, rare=0.01))
    await until(lambda: len(pauses) > 3)
    assert said in caplog.text
    assert (caplog.text.count("KV events"), mirror.events, mirror.states) == (1, [], [])


async def test_pyzmq_is_missed_only_if_the_worker_publishes(
    worker, following, caplog, pauses, monkeypatch
):
    monkeypatch.setitem(sys.modules, "zmq.asyncio", None)
    worker.names()
    following("vllm", worker.url, replace(FAST, rare=0.01))
    await until(lambda: "publishes none" in caplog.text)
    assert "pyzmq" not in caplog.text
    worker.names(worker.publisher().source)
    await until(lambda: "pyzmq" in caplog.text)
    pauses.clear()
    await until(lambda: len(pauses) > 3)
    assert caplog.text.count("pip install '.[routing]'") == 1
