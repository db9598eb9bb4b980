"""A client that leaves: workers stop at once, and no KV is stranded."""

import asyncio

import pytest

from disagg_server.proxy.pipeline import sequential
from tests.support.harness import PROMPT, STREAM, every_engine, every_stack
from tests.support.scripted.server import hangs
from tests.support.waiting import loop_turns, until


@every_stack
@pytest.mark.parametrize("size", [1, 50_000])
async def test_during_prefill(start, size):
    fleet = await start()
    fleet.p.script.append(hangs)
    async with fleet.proxy.leaving(PROMPT | {"prompt": "word " * size}):
        await until(lambda: fleet.p.open)
    await until(fleet.p.calls[0].left.is_set)
    await fleet.settled()
    assert (len(fleet.p.calls), fleet.d.calls) == (1, [])


@every_stack
@every_engine
@pytest.mark.parametrize("stage", ["unstreamed", "before headers", "after headers", "mid-stream"])
async def test_while_generation_is_silent(start, engine, stage):
    silent = asyncio.Event()

    async def goes_silent(call):
        answer = await fleet.d.collect(call)
        if stage in ("after headers", "mid-stream"):
            await call.start_stream()
        if stage == "mid-stream":
            await call.event(answer.chunks()[0])
        silent.set()
        await call.left.wait()

    fleet = await start(engine)
    fleet.d.script.append(goes_silent)
    async with fleet.proxy.leaving(PROMPT if stage == "unstreamed" else PROMPT | STREAM):
        await silent.wait()
    await until(fleet.d.calls[0].left.is_set)
    await fleet.settled()
    assert len(fleet.d.calls) == 1


@every_stack
@pytest.mark.parametrize("engine", ["trtllm", "vllm"])
async def test_a_prefill_that_is_about_to_end_is_let_end_and_released(start, engine, monkeypatch):
    async def drops_its_reply_once_closed(call):  # as a server on uvicorn does
        await left.wait()
        await loop_turns()
        reply = fleet.p.prefill(call.body)
        if not call.left.is_set():
            await call.reply(reply)

    for name in ("_GRACE_SECONDS", "_TRANSFER_SECONDS"):
        monkeypatch.setattr(sequential, name, 60)
    fleet, left = await start(engine), asyncio.Event()
    fleet.p.script.append(drops_its_reply_once_closed)
    async with fleet.proxy.leaving(PROMPT):
        await until(lambda: fleet.p.open)
    left.set()
    await until(lambda: fleet.kv.released + fleet.kv.claimed)


@pytest.mark.parametrize("engine", ["trtllm", "vllm"])
async def test_a_handoff_that_was_only_partly_written_is_released(start, engine):
    async def stops_reading(call):
        await fleet.d.serve(call)
        call.transport.pause_reading()
        paused.append(call.transport)

    fleet, paused = await start(engine), []
    fleet.d.script.append(stops_reading)
    (await fleet.post(PROMPT)).ok()
    async with fleet.proxy.leaving(PROMPT | {"cache_salt": "x" * 30_000_000}):
        await until(lambda: fleet.proxy.pool.router.generation.workers[0].in_flight)
    await until(lambda: len(fleet.kv.released + fleet.kv.claimed) == 2)
    paused[0].resume_reading()


@pytest.mark.parametrize("engine", ["trtllm", "vllm"])
async def test_a_handoff_that_crosses_the_hang_up_is_released(start, engine, body):
    async def answers_too_late(call):
        await call.left.wait()
        await fleet.p.serve(call)

    fleet = await start(engine)
    fleet.p.script.append(answers_too_late)
    async with fleet.proxy.leaving(body | {"min_tokens": 2}):
        await until(lambda: fleet.p.open)
    await until(lambda: fleet.kv.released if engine == "vllm" else fleet.kv.claimed)
    [release] = fleet.d.bodies
    assert not release["stream"]
    assert engine == "vllm" or release["max_tokens"] == 1


@pytest.mark.parametrize("engine", ["trtllm", "vllm"])
@pytest.mark.parametrize("turns", range(12))
async def test_at_each_turn_of_the_loop_after_prefill(start, engine, turns):
    """The fixture checks that the hand-off was used just once, and that nothing is left."""
    answered = asyncio.Event()

    async def answers(call):
        answered.set()
        await fleet.p.serve(call)

    fleet = await start(engine)
    fleet.p.script.append(answers)
    async with fleet.proxy.leaving(PROMPT | STREAM):
        await answered.wait()
        for _ in range(turns):
            await asyncio.sleep(0)
    await until(lambda: len(fleet.kv.claimed + fleet.kv.released) == 1)


@every_stack
async def test_before_the_body_has_arrived(start):
    fleet = await start()
    _, writer = await asyncio.open_connection("127.0.0.1", fleet.proxy.port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 99\r\n\r\n{")
    await until(lambda: fleet.proxy.server.tasks)
    writer.close()
    await until(lambda: not fleet.proxy.server.tasks)
    assert fleet.p.calls == []
