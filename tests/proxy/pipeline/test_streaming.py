"""How a stream reaches its client: at once, whole, and at the client's pace."""

import asyncio
import json

import openai
import pytest

from tests.support.harness import MESSAGES, PROMPT, STREAM, every_stack
from tests.support.scripted.model import Answer, expected_text
from tests.support.scripted.trtllm import engine_error
from tests.support.waiting import loop_turns, until

pytestmark = every_stack


def generates(fleet, script):
    """The generation worker collects the KV and sends its headers; `script` does the rest."""

    async def handler(call):
        answer = await fleet.d.collect(call)
        await call.start_stream()
        await script(call, answer.chunks())

    fleet.d.script.append(handler)


async def test_each_event_arrives_before_the_next_is_sent(start):
    seen = asyncio.Semaphore(0)

    async def lockstep(call, chunks):
        for chunk in chunks:
            await call.event(chunk)
            await seen.acquire()
        await call.event("[DONE]")
        await call.end_stream()

    fleet = await start()
    generates(fleet, lockstep)
    body = MESSAGES | {"stream": True}
    async with fleet.proxy.http.stream(
        "POST", "/v1/chat/completions", json=body, timeout=5
    ) as reply:
        assert reply.headers["content-type"].startswith("text/event-stream")
        assert "content-length" not in reply.headers
        events = 0
        async for line in reply.aiter_lines():
            if line:
                events += 1
                seen.release()
    assert events == 6


@pytest.mark.parametrize("ending", ["\n\n", " \n\n", "\r\n\r\n"])
async def test_the_client_gets_whole_events_however_they_were_split(start, ending):
    async def in_slivers(call, chunks):
        data = "".join(f"data: {item}{ending}" for item in [*map(json.dumps, chunks), "[DONE]"])
        for i in range(0, len(data), 37):
            await call.send(data[i : i + 37].encode())
            await loop_turns()
        await call.end_stream()

    fleet = await start()
    generates(fleet, in_slivers)
    async with fleet.proxy.http.stream("POST", "/v1/completions", json=PROMPT | STREAM) as reply:
        pieces = [piece async for piece in reply.aiter_bytes()]
    assert all(piece.endswith(b"\n\n") for piece in pieces)
    assert b"".join(pieces).count(b"data:") == 6


async def test_text_that_looks_like_protocol_is_only_text(start):
    tokens = ["[DONE]", '"error": {', "data: [DONE]\n\n", '"usage": {', "kv_transfer_params", "."]

    async def handler(call):
        await fleet.d.collect(call)
        await Answer(call.body, tokens).send(call, gap=0.005)

    fleet = await start()
    fleet.d.script.append(handler)
    assert (await fleet.post(PROMPT | STREAM)).ok().text == "".join(tokens)


async def test_a_late_refusal_keeps_its_status(start, clock):
    message = 'He said "no"\nand left'

    async def refuses(call):
        await fleet.d.collect(call)
        await clock.advance(14)  # just short of the first heartbeat
        await call.reply(engine_error(message), 400)

    fleet = await start()
    fleet.d.script.append(refuses)
    assert (await fleet.post(MESSAGES | STREAM)).refused(400) == message


@pytest.mark.parametrize(("code", "status"), [(400, 400), (500, 500), (None, 502)])
async def test_an_error_as_the_first_event_becomes_the_status(start, code, status):
    async def fails(call, _):
        await call.send(b": ping\n\n")
        await loop_turns()
        await call.event({"error": {"message": "no KV", "type": "server_error", "code": code}})
        await call.event("[DONE]")
        await call.end_stream()

    fleet = await start()
    generates(fleet, fails)
    assert (await fleet.post(PROMPT | STREAM)).refused(status) == "no KV"


@pytest.mark.parametrize("how", ["error event", "reset", "clean end", "half an event", "stall"])
async def test_a_cut_stream_never_looks_finished(start, clock, how):
    async def breaks(call, chunks):
        for chunk in chunks[:2]:
            await call.event(chunk)
        await loop_turns()
        if how == "reset":
            return call.reset()
        if how == "stall":
            return await clock.hangs_for(200)(call)
        if how == "error event":
            await call.event({"error": {"message": "engine died"}})
            await call.event("[DONE]")
        elif how == "half an event":
            await call.send(b'data: {"choices": [{"te')
        return await call.end_stream()

    fleet = await start(proxy={"max_resumes": 0})
    generates(fleet, breaks)
    result = await fleet.post(PROMPT | STREAM)
    assert result.cut()
    assert result.text == expected_text(PROMPT | {"max_tokens": 2})
    assert len(fleet.p.calls) == 1


async def test_the_sdk_raises_at_a_cut_stream(start):
    async def breaks(call, chunks):
        await call.event(chunks[0])
        await call.end_stream()

    fleet = await start(proxy={"max_resumes": 0})
    generates(fleet, breaks)
    async with openai.AsyncOpenAI(base_url=fleet.proxy.url + "/v1", api_key="none") as client:
        stream = await client.completions.create(**PROMPT, stream=True)
        with pytest.raises(openai.APIError, match="before the answer was finished"):
            [chunk async for chunk in stream]


@pytest.mark.slow
async def test_nothing_follows_done_and_the_client_does_not_wait_for_the_rest(start):
    async def lingers(call, chunks):
        for chunk in [*chunks, "[DONE]", "[DONE]"]:
            await call.event(chunk)
        await call.send(b"event: trtllm.perf_metrics\ndata: {}\n\n")
        await call.left.wait()

    fleet = await start()
    generates(fleet, lingers)
    assert (await fleet.post(PROMPT | STREAM)).ok().response.text.endswith("data: [DONE]\n\n")
    assert fleet.d.open == 1


@pytest.mark.parametrize("fails", [False, True])
async def test_a_long_wait_gets_heartbeats(start, clock, fails):
    async def slow(call):
        await clock.advance(50)
        await (call.reply(engine_error("too long"), 400) if fails else fleet.p.serve(call))

    fleet = await start()
    fleet.p.script.append(slow)
    result = await fleet.post(PROMPT | STREAM)
    assert result.response.text.startswith(": keep-alive\n\n")
    if fails:
        assert result.cut() == "too long"
    else:
        assert result.ok().text == expected_text(PROMPT)


async def test_the_timeout_bounds_each_gap_and_not_a_healthy_stream(start, clock):
    async def steady(call):
        chunks = (await fleet.d.collect(call)).chunks()
        await call.start_stream()
        for chunk in [*chunks, "[DONE]"]:
            await clock.advance(20)
            await call.event(chunk)
        await call.end_stream()

    fleet = await start(proxy={"request_timeout": 60})
    fleet.d.script.append(steady)
    body = PROMPT | STREAM | {"max_tokens": 12}
    assert (await fleet.post(body)).ok().text == expected_text(body)


async def test_a_slow_client_holds_the_worker_back(start):
    sent, total = 0, 1000

    async def floods(call):
        nonlocal sent
        answer = await fleet.d.collect(call)
        await call.start_stream()
        data = json.dumps(answer.token("x" * 64_000))
        for sent in range(1, total + 1):  # noqa: B007
            await call.event(data)
        await call.event(answer.token("", "length"))
        await call.event("[DONE]")
        await call.end_stream()

    fleet = await start()
    fleet.d.script.append(floods)
    async with fleet.proxy.leaving(PROMPT | STREAM) as reader:
        await until(lambda: sent > 0)
        before = -1
        while sent != before:
            before = sent
            await loop_turns()
        assert sent < total / 2  # what the sockets' buffers hold

        received, tail = 0, b""
        while b"[DONE]" not in tail:
            data = await reader.read(1 << 20)
            assert data
            received, tail = received + len(data), tail[-20:] + data[-40:]
    assert received > total * 64_000
