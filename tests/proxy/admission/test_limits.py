"""Requests that are too large, too deep or not HTTP are refused before any worker hears of them."""

import asyncio
import json

import pytest

from tests.support.harness import COMPLETIONS, PROMPT, Result
from tests.support.scripted.model import expected_text
from tests.support.scripted.server import replies
from tests.support.waiting import TIMEOUT_SECONDS, until
from tests.support.wire import (
    as_bytes,
    ask,
    both_fronts,
    chunked,
    connect,
    head,
    hold,
    refusals,
    request,
)

both_framings = pytest.mark.parametrize("framed", [request, chunked])
H2C = ("connection: Upgrade, HTTP2-Settings", "upgrade: h2c", "http2-settings: AAMAAABkAAQAAP__")


def padded(size):
    return as_bytes(PROMPT).ljust(size)


@both_framings
async def test_twenty_mebibytes_pass_by_default(start, framed):
    fleet = await start("vllm")
    image = "A" * (20 << 20)
    (await ask(fleet.proxy, framed(PROMPT | {"image": image}))).ok()
    assert fleet.p.bodies[0]["image"] == fleet.d.bodies[0]["image"] == image


async def test_a_context_reply_with_200_000_token_ids_passes(start):
    fleet = await start()
    body = PROMPT | {"prompt": "x" * 200_000}
    assert (await fleet.post(body)).ok().text == expected_text(body)
    assert len(fleet.d.bodies[0]["prompt"]) == 200_000


async def test_the_default_limit_is_64_mebibytes_and_needs_no_body_to_tell(start):
    fleet = await start()
    async with connect(fleet.proxy.port) as wire:
        wire.send(head(f"content-length: {64 << 20}", "expect: 100-continue"))
        assert await wire.reader.readline() == b"HTTP/1.1 100 Continue\r\n"
    over = await ask(fleet.proxy, head(f"content-length: {(64 << 20) + 1}", "expect: 100-continue"))
    assert "67108864 bytes" in over.refused(413)


@both_fronts
@both_framings
async def test_a_body_over_the_limit(start, framed):
    fleet = await start(proxy={"max_body_bytes": 1000})
    for path in (COMPLETIONS, "/tokenize"):
        for size in (1001, 4 << 20):
            async with connect(fleet.proxy.port) as wire:
                wire.send(framed(padded(size), path=path))
                await wire.writer.drain()  # as a client that reads nothing until it has sent all
                (await wire.answer()).refused(413)
                assert await wire.ended()
    assert fleet.p.calls == []
    assert await refusals(fleet.proxy) == {"body_too_large": 4}
    (await ask(fleet.proxy, framed(padded(1000)))).ok()


@both_framings
async def test_all_bodies_share_one_limit(start, framed):
    fleet = await start(proxy={"max_buffered_bytes": 10_000})
    bodies, release = fleet.proxy.app.handler.bodies, hold(fleet.d)
    served = asyncio.create_task(ask(fleet.proxy, framed(padded(4000))))
    await until(lambda: fleet.d.open)
    async with connect(fleet.proxy.port) as unfinished:
        unfinished.send(request(padded(5000))[:-1000])
        await until(lambda: bodies.buffered == 8000)
        refused = await ask(fleet.proxy, framed(padded(2001)))
        refused.refused(429)
        assert refused.response.headers["retry-after"] == "1"
        (await ask(fleet.proxy, framed(padded(2000)))).ok()
    release.set()
    (await served).ok()
    await until(lambda: bodies.buffered == 0)
    assert await refusals(fleet.proxy) == {"buffers_full": 1}


async def test_json_nested_too_deeply(start):
    def nested(depth):
        return f'{json.dumps(PROMPT)[:-1]}, "x": {"[" * (depth - 1)}{"]" * (depth - 1)}}}'.encode()

    fleet = await start("vllm")
    for path in (COMPLETIONS, "/tokenize"):
        for depth in (129, 100_000):
            assert "nested" in (await ask(fleet.proxy, request(nested(depth), path=path))).refused(
                400
            )
    assert fleet.p.calls == []
    assert await refusals(fleet.proxy) == {"json_too_deep": 4}
    (await ask(fleet.proxy, request(nested(128)))).ok()
    (await fleet.post(PROMPT | {"prompt": '"[{' * 1000})).ok()


@pytest.mark.parametrize(
    "data",
    [
        request(PROMPT, "x: " + "a" * 2000),
        request(PROMPT, *["x: a"] * 400),
        request(PROMPT, path=COMPLETIONS + "?" + "a" * 2000),
        head("x: " + "a" * (1 << 20))[:-4],
        chunked(PROMPT)[:-2] + b"trailer: " + b"a" * (1 << 20),
    ],
    ids=["one", "many", "url", "endless", "trailer"],
)
async def test_headers_over_the_limit(start, data):
    fleet = await start(proxy={"max_header_bytes": 2000})
    (await ask(fleet.proxy, data)).refused(431)
    assert fleet.p.calls == []
    assert await refusals(fleet.proxy) == {"headers_too_large": 1}
    (await ask(fleet.proxy, request(padded(5000), "x: " + "a" * 1800))).ok()


@both_fronts
async def test_what_is_not_http_is_refused_after_the_requests_before_it(start):
    fleet = await start()
    broken = [
        b"\x16\x03\x01\x02\x00\x01",
        b"GET /\xff HTTP/1.1\r\n\r\n",
        head("content-length: -1"),
        head("content-length: " + "9" * 30),
        request(PROMPT, "content-length: 1"),
        request(PROMPT, "transfer-encoding: chunked"),
        head("transfer-encoding: chunked") + b"zz\r\n",
    ]
    for data in broken:
        (await ask(fleet.proxy, data)).refused(400)
        async with connect(fleet.proxy.port) as wire:
            wire.send(request(PROMPT) + data)
            (await wire.answer()).ok()
            (await wire.answer()).refused(400)
            assert await wire.ended()
    assert len(fleet.p.calls) == len(broken)
    assert await refusals(fleet.proxy) == {"malformed_http": 2 * len(broken)}


async def test_a_client_cannot_pile_up_pipelined_requests(start):
    fleet = await start()
    async with connect(fleet.proxy.port) as wire:
        wire.send(b"GET /version HTTP/1.1\r\n\r\n" * 1000)
        answers = await asyncio.wait_for(wire.reader.read(), TIMEOUT_SECONDS)
    assert answers.count(b"HTTP/1.1 200") == 65
    assert answers.count(b"connection: close") == 1


async def test_a_relayed_reply_is_limited_in_size_and_time(start, clock):
    async def trickles(call):
        await call.start_stream()
        while not call.left.is_set():
            await call.send(b" ")
            await asyncio.sleep(0.02)

    fleet = await start("vllm", proxy={"max_reply_bytes": 5000})
    fleet.p.script.append(replies({"tokens": [1] * 5000}))
    assert "max_reply_bytes" in Result(await fleet.proxy.http.post("/tokenize", json={})).refused(
        502
    )
    # Only a relayed request's limit is in real time: `clock` holds the others' still.
    fleet = await start("vllm", proxy={"request_timeout": 0.3})
    fleet.p.serve = trickles
    Result(await fleet.proxy.http.post("/tokenize", json={})).refused(504)
    del fleet.p.serve


@both_fronts
@both_framings
async def test_an_offer_of_http2_is_passed_over_and_the_limits_hold(start, framed):
    fleet = await start(proxy={"max_body_bytes": 1 << 20})
    async with connect(fleet.proxy.port) as wire:
        for size in (0, 1 << 20):
            wire.send(framed(padded(size), *H2C))
            assert (await wire.answer()).ok().text == expected_text(PROMPT)
        wire.send(b"GET /version HTTP/1.1\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n")
        assert (await wire.answer()).status == 200
        wire.send(framed(padded((1 << 20) + 1), *H2C))
        (await wire.answer()).refused(413)


async def test_what_follows_a_connect_is_no_request(start):
    fleet = await start()
    async with connect(fleet.proxy.port) as wire:
        wire.send(b"CONNECT /live HTTP/1.1\r\n\r\n" + request(PROMPT))
        (await wire.answer()).refused(405)
        assert await wire.ended()
    assert fleet.p.calls == []
