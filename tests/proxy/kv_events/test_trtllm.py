"""The TensorRT-LLM reader, against a worker whose every reply a test decides."""

import asyncio
import json
import ssl
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from disagg_server.common.kv_events.trtllm_wire import Splitter
from disagg_server.common.net.upstream.fast import FastTransport
from disagg_server.proxy.kv_events.follow import follow
from disagg_server.proxy.kv_events.intervals import Intervals
from tests.proxy.kv_events.mirror import FAST, Mirror
from tests.support.scripted import trtllm
from tests.support.scripted.kv import Kv
from tests.support.scripted.server import Server, hangs, replies, resets
from tests.support.waiting import TIMEOUT_SECONDS, until


class Worker(Server):
    async def serve(self, call):
        await call.reply([])

    async def gives(self, *handlers):
        """Returns once the reader has dealt with these replies, and asked again."""
        self.script.extend(handlers)
        wanted = len(self.calls) + len(self.script) + 1
        await until(lambda: len(self.calls) >= wanted)

    async def emits(self, *events):
        await self.gives(replies(list(events)))


@pytest.fixture
async def worker():
    server = await Worker().start()
    yield server
    await server.close()


@pytest.fixture
async def mirror(worker, following):
    return following("trtllm", worker.url)


def event(id, data, **extra):
    return {"event_id": id, "data": data, "window_size": 4096, **extra}


def created(id=0, **extra):
    return event(id, {"type": "created", "num_blocks_per_cache_level": [8, 0]}, **extra)


def block(label, tokens=(1, 2), extra_id=0, **extra):
    ids = [{"type": "unique_token", "token_id": t, "token_extra_id": extra_id} for t in tokens]
    return {"type": "stored_block", "block_hash": label, "tokens": ids, "cache_level": 0, **extra}


def stored(id, *blocks, parent=None, **extra):
    blocks = [item if isinstance(item, dict) else block(item) for item in blocks]
    return event(id, {"type": "stored", "parent_hash": parent, "blocks": blocks}, **extra)


def removed(id, *labels, **extra):
    return event(id, {"type": "removed", "block_hashes": labels}, **extra)


async def test_blocks_come_and_go_under_any_kind_of_hash(worker, mirror):
    await worker.emits(created(), stored(1, block(2**64 - 1, [5, 6]), block("ab12", [7, 8])))
    await worker.emits(stored(2, block(3, [9]), parent="ab12"))
    assert mirror.match([5, 6, 7, 8, 9, 10]) == 5
    diff = {"type": "event_diff", "old_value": 0, "new_value": 1}
    updated = event(3, {"type": "updated", "block_hash": 2**64 - 1, "cache_level": diff})
    await worker.emits(updated, event(4, {"type": "novel", "x": [1]}), removed(5, 3, "ab12"))
    assert mirror.labels == {2**64 - 1}
    assert (mirror.gaps, mirror.clears, mirror.states) == (0, 0, [True])
    assert {(call.method, call.path) for call in worker.calls} == {("POST", "/kv_cache_events")}


async def test_a_gap_is_counted_once_and_drops_what_it_may_have_removed(worker, mirror):
    await worker.emits(stored(1, "X"), stored(2, "Y"), stored(5, "Z"), stored(6, "W"))
    assert (mirror.labels, mirror.gaps, mirror.clears) == ({"Z", "W"}, 1, 1)


async def test_duplicates_and_a_late_start_are_harmless(worker, mirror):
    await worker.emits(stored(900, "X"), stored(900, "X"), stored(901, "Y"), removed(902, "X"))
    await worker.emits(stored(900, "X"), stored(903, "Z"))
    assert (mirror.labels, mirror.gaps, mirror.clears) == ({"Y", "Z"}, 0, 0)


@pytest.mark.parametrize(
    "after",
    [[created(), stored(1, "new")], [stored(1, "new")], [created(3), stored(4, "new")]],
    ids=["from-0", "its-created-was-dropped", "a-new-cache"],
)
async def test_a_restart_clears(worker, mirror, after):
    await worker.emits(created(), stored(1, "X"), stored(2, "Y"))
    await worker.emits(*after)
    assert (mirror.labels, mirror.gaps, mirror.clears) == ({"new"}, 0, 1)


async def test_ranks_have_their_own_sequences_and_copies(worker, mirror):
    a, b = {"attention_dp_rank": 0}, {"attention_dp_rank": 1}
    await worker.emits(created(**a), stored(1, "A", **a), created(**b), stored(1, "X", **b))
    await worker.emits(stored(2, "X", **a), removed(2, "X", **b))
    assert mirror.labels == {"A", "X"}
    await worker.emits(removed(3, "X", **a))
    assert (mirror.labels, mirror.clears) == ({"A"}, 0)
    await worker.emits(created(**a), stored(1, "B", **a), created(**b), stored(1, "C", **b))
    assert (mirror.labels, mirror.gaps, mirror.clears) == ({"B", "C"}, 0, 1)


@pytest.mark.parametrize("from_the_start", [True, False])
async def test_a_sliding_window_does_not_remove_what_full_attention_holds(
    worker, mirror, from_the_start
):
    narrow, full = {"window_size": 128, "layer_group_id": 0}, {"layer_group_id": 1}
    if from_the_start:
        await worker.emits(created(0, **narrow), created(1, **full))
    await worker.emits(stored(2, "X", "N", **narrow), stored(3, "X", **full))
    await worker.emits(removed(4, "X", "N", **narrow))
    assert (mirror.labels, mirror.clears) == ({"X"}, 0 if from_the_start else 1)
    await worker.emits(removed(5, "X", **full))
    assert mirror.labels == set()


async def test_salts_and_adapters_are_kept_apart(worker, mirror):
    await worker.emits(stored(0, block(1, cache_salt="s")), stored(1, block(2, lora_id=7)))
    assert mirror.match([1, 2]) == 0
    assert mirror.match([1, 2], salt="s") == mirror.match([1, 2], adapter="7") == 2


@pytest.mark.parametrize(
    "image",
    [
        block(2, mm_keys=[{"type": "mm_key", "hash": "ff", "start_offset": 0}]),
        block(2, extra_id=9),
        block(2, [1, "ff"]),
        block(2, [1, -200]),
    ],
)
async def test_an_image_ends_what_is_claimed(worker, mirror, image):
    await worker.emits(stored(0, block(1, mm_keys=[]), image, 3), stored(1, 4, parent=3))
    assert (mirror.labels, mirror.clears) == ({1}, 0)


async def cut_short(call):
    await call.start_stream()
    await call.send(b'[{"event_id":1,')


@pytest.mark.parametrize(
    "failure",
    [
        resets,
        hangs,
        cut_short,
        replies({}, 500),
        replies({}, 404),
        replies(b""),
        replies(b'["\xff"]'),
        replies(b'[{"event_id":1,"data":{"type":"x","y":' + b"[" * 100_000),
        replies({"error": "no list"}),
        replies([{"event_id": "1"}]),
        replies([stored(1, {"block_hash": None})]),
    ],
)
async def test_a_failed_read_may_have_destroyed_a_removal(worker, following, failure):
    mirror = following("trtllm", worker.url, replace(FAST, read=0.3) if failure is hangs else FAST)
    await worker.emits(stored(0, "X"))
    await worker.gives(failure)
    assert (mirror.labels, mirror.states) == (set(), [True, False])
    await worker.emits(stored(3, "Y"))
    assert (mirror.labels, mirror.gaps, mirror.states) == ({"Y"}, 1, [True, False, True])


async def test_an_outage_clears_once_and_is_logged_once(worker, mirror, caplog, pauses):
    await worker.emits(stored(0, "X"))
    await worker.stop()
    await mirror.holds()
    pauses.clear()
    await until(lambda: len(pauses) > 3)
    await worker.start()
    await worker.emits(stored(1, "Y"))
    assert (mirror.labels, mirror.gaps, mirror.clears) == ({"Y"}, 0, 1)
    assert caplog.text.count("does not answer") == 1


async def test_a_worker_that_emits_nothing_is_not_taken_at_its_word(worker, mirror):
    await worker.gives(replies([]), replies([]))
    assert (mirror.events, mirror.states) == ([], [])


@pytest.mark.parametrize("status", [400, 404])
async def test_a_worker_without_the_route_is_left_alone(worker, following, status, pauses):
    worker.script.append(replies({}, status))
    mirror = following("trtllm", worker.url, replace(FAST, rare=30))
    assert await until(lambda: pauses) == [30]
    assert (len(worker.calls), mirror.events, mirror.states) == (1, [], [])


def test_polls_slow_down_with_silence():
    intervals = Intervals()
    assert [intervals.after_silence(seconds) for seconds in (0, 2, 20, 3600)] == [0.1, 0.1, 1, 5]


async def test_long_runs_are_handed_over_in_parts(worker, mirror):
    prompt = list(range(3000))
    blocks = [block(at, prompt[at : at + 2]) for at in range(0, 3000, 2)]
    await worker.emits(stored(0, *blocks))
    assert mirror.match(prompt) == 3000
    await worker.emits(removed(1, *range(2, 3000, 2)))
    assert mirror.labels == {0}
    assert max(len(item.labels) for item in mirror.events) == 512


@given(size=st.integers(1, 400), indent=st.sampled_from([None, 1]), sort=st.booleans())
def test_a_reply_may_be_cut_anywhere_and_laid_out_in_any_way(size, indent, sort):
    events = [created(), stored(1, block(1, cache_salt=',{"event_id"')), removed(2, 1)]
    data = json.dumps(events, indent=indent, sort_keys=sort).encode()
    splitter = Splitter()
    found = [item for at in range(0, len(data), size) for item in splitter.add(data[at:][:size])]
    found += splitter.end()
    assert [item.data.type for item in found] == ["created", "stored", "removed"]
    assert json.loads(bytes(found[1].data.blocks[0])) == events[1]["data"]["blocks"][0]


async def test_a_worker_that_blocks_in_a_poll_is_left_alone(caplog):
    worker, mirror = await trtllm.Worker(Kv()).start(), Mirror()
    worker.events, worker.poll_seconds = [created(), stored(1, 7)], 0.02
    transport = FastTransport(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), (), 1 << 20)
    await follow(
        "trtllm", worker.url, None, transport, mirror, intervals=replace(FAST, blocking=0.01)
    )
    await transport.close()
    await worker.close()
    assert worker.polls == 3
    assert (mirror.states, mirror.labels) == ([True, False], set())
    assert "a poll blocks" in caplog.text


async def test_a_busy_worker_that_blocks_until_each_event_is_left_alone(worker, monkeypatch):
    async def waits_for_an_event(call):
        clock.now += 0.5
        await call.reply([stored(len(worker.calls), len(worker.calls))])

    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("disagg_server.proxy.kv_events.trtllm.time", clock)
    worker.script += [waits_for_an_event] * 8
    transport = FastTransport(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), (), 1 << 20)
    intervals = replace(FAST, blocking=1)
    async with asyncio.timeout(TIMEOUT_SECONDS):
        await follow("trtllm", worker.url, None, transport, Mirror(), intervals=intervals)
    await transport.close()
    assert len(worker.calls) == 8


async def test_slow_polls_among_quick_ones_do_not_count(worker, following, monkeypatch):
    async def slow(call):
        clock.now += 2
        await call.reply([])

    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("disagg_server.proxy.kv_events.trtllm.time", clock)
    mirror = following("trtllm", worker.url)
    await worker.gives(slow, replies([]), slow, replies([]), slow)
    await worker.emits(created(), stored(1, 7))
    await mirror.holds(7)
