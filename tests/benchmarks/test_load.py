import asyncio

import httpx
import pytest

from benchmarks import workloads
from benchmarks.failures import Failed, Refused
from benchmarks.load import Load
from benchmarks.scripted.workers import Workers
from tests.support.waiting import loop_turns

STREAM = workloads.chat(100, num_tokens=5, stream=True)


@pytest.fixture
async def workers():
    async with Workers("vllm").serving() as workers:
        yield workers


def port_of(url):
    return httpx.URL(url).port


async def test_both_loops_count_what_the_worker_served(workers):
    with Load(port_of(workers.generation_urls[0]), STREAM) as load:
        assert len(await load.closed_loop(at_once=4, seconds=0)) == 4
        assert len(await load.open_loop(rate=2000, seconds=0.01, lanes=3)) == 20
    assert load.num_answered == 24
    workers.ledger.audit(24, single_hop=True)


async def test_a_bad_reply_stops_the_load(workers):
    with Load(port_of(workers.context_urls[0]), STREAM) as load, pytest.raises(Failed, match="400"):
        await load.closed_loop(at_once=4, seconds=60)


@pytest.mark.parametrize("interval", [0, 0.001])
async def test_held_streams_finish_only_when_released(workers, interval):
    with Load(port_of(workers.generation_urls[0]), STREAM) as load:
        workers.hold_streams(after_tokens=2)
        await load.open_streams(70, num_events=3)
        finishing = asyncio.ensure_future(load.finish_streams())
        await loop_turns()
        assert (load.num_open_streams, load.num_answered) == (70, 0)
        workers.release_streams(interval)
        await finishing
        assert (load.num_open_streams, load.num_answered) == (0, 70)


async def test_a_stream_that_breaks_off_is_a_failure():
    async with Workers("vllm").serving() as workers:
        workers.hold_streams(after_tokens=1)
        load = Load(port_of(workers.generation_urls[0]), STREAM)
        await load.open_streams(1, num_events=2)
    with load, pytest.raises(Failed, match="connection closed"):
        await load.finish_streams()


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda events: events[:-1], "did not end with"),
        (lambda events: events[:-2] + events[-1:], "wrong usage"),
        (lambda events: events[:2] + events[3:], "wrong text"),
        (lambda events: events[:2] + events[1:], "wrong text"),
        (lambda events: [each.replace(b'"7"', b'"8"') for each in events], "wrong text"),
        (lambda events: [each.replace(b'"length"', b"null") for each in events], "finish reason"),
        (lambda events: [b'data: {"error": {}}', *events], "not a completion"),
    ],
)
async def test_a_damaged_stream_fails_the_check(workers, damage, complaint):
    async with httpx.AsyncClient(base_url=workers.generation_urls[0], trust_env=False) as client:
        reply = await client.post(STREAM.path.decode(), content=STREAM.body(7))
    events = reply.content.strip().split(b"\n\n")
    STREAM.check(7, 200, b"\n\n".join([b": keep-alive", *events]))
    with pytest.raises(Failed, match=complaint):
        STREAM.check(7, 200, b"\n\n".join(damage(events)))


def test_a_proxys_own_4xx_is_a_refusal():
    with pytest.raises(Refused, match="status 413: too large"):
        STREAM.check(7, 413, b"too large")
