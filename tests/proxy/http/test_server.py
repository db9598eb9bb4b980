"""The proxy's own HTTP server follows HTTP/1.1, as h11 reads it."""

import asyncio
import gc
import gzip
import random
import time
from email.utils import parsedate_to_datetime

import pytest

from disagg_server.proxy.http.server.connection import HttpConnection
from tests.support.harness import PROMPT, STREAM
from tests.support.scripted.model import expected_text
from tests.support.waiting import until
from tests.support.wire import as_bytes, ask, both_fronts, chunked, connect, head, request

VERSION = b"GET /version HTTP/1.1\r\n\r\n"


async def read_all(proxy, data):
    async with connect(proxy.port) as wire:
        wire.send(data)
        return await wire.reader.read()


@both_fronts
async def test_every_kind_of_response_has_one_date(start):
    fleet = await start()
    for data in (VERSION, request(PROMPT), request(PROMPT | STREAM), b"not http\r\n"):
        [date] = (await ask(fleet.proxy, data)).response.headers.get_list("date")
        assert abs(parsedate_to_datetime(date).timestamp() - time.time()) < 120


@both_fronts
async def test_requests_may_be_cut_at_any_byte(start):
    fleet = await start()
    data = chunked(PROMPT, size=7) + request(PROMPT | STREAM, "connection: upgrade", "upgrade: h2c")
    async with connect(fleet.proxy.port) as wire:
        [connection] = await until(lambda: fleet.proxy.server.connections)
        for byte in data + VERSION:
            connection.data_received(bytes([byte]))
            await asyncio.sleep(0)
        for _ in range(2):
            assert (await wire.answer()).ok().text == expected_text(PROMPT)
        assert "version" in (await wire.answer()).parts[0]


async def test_a_response_to_head_has_no_body(start):
    data = b"HEAD / HTTP/1.1\r\n\r\nGET /live HTTP/1.1\r\nconnection: close\r\n\r\n"
    page, live, rest = (await read_all((await start()).proxy, data)).split(b"\r\n\r\n")
    assert b"text/html" in page
    assert live.startswith(b"HTTP/1.1 200 OK\r\n")
    assert rest == b""


async def test_a_target_may_be_escaped_or_absolute(start):
    fleet = await start()
    for target in ("/v1/%63ompletions?a=b", "http://x/v1/completions"):
        (await ask(fleet.proxy, request(PROMPT, path=target))).ok()


async def test_a_trailer_is_a_header_of_no_request(start):
    fleet = await start()
    async with connect(fleet.proxy.port) as wire:
        wire.send(chunked(PROMPT)[:-2] + b"content-encoding: br\r\n\r\n" + request(PROMPT))
        for _ in range(2):
            (await wire.answer()).ok()


@both_fronts
async def test_a_client_that_waits_for_100_continue(start):
    fleet = await start()
    body = as_bytes(PROMPT)
    async with connect(fleet.proxy.port) as wire:
        wire.send(head(f"content-length: {len(body)}", "Expect: 100-Continue "))
        assert await wire.reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        wire.send(body)
        (await wire.answer()).ok()


@both_fronts
async def test_an_http_1_0_stream_ends_by_closing(start):
    data = request(PROMPT | STREAM).replace(b"HTTP/1.1", b"HTTP/1.0")
    response = await read_all((await start()).proxy, data)
    assert b"transfer-encoding" not in response
    assert response.endswith(b"data: [DONE]\n\n")


@both_fronts
@pytest.mark.parametrize("asked", [(), ("connection: close",)], ids=["ours", "both"])
async def test_a_response_that_says_close_says_it_once_and_closes(start, asked):
    fleet = await start(proxy={"max_body_bytes": 1000})
    async with connect(fleet.proxy.port) as wire:
        wire.send(request(gzip.compress(b" " * 2000), "content-encoding: gzip", *asked))
        result = await wire.answer()
        result.refused(413)
        assert result.response.headers.get_list("connection") == ["close"]
        assert await wire.ended()


async def test_an_app_that_raises_gives_a_500(start, monkeypatch, caplog):
    fleet = await start()
    with monkeypatch.context() as patch, caplog.at_level("CRITICAL", "disagg_server.proxy.http"):
        patch.setattr(fleet.proxy.app.handler, "serve", None)
        (await ask(fleet.proxy, request(PROMPT))).refused(500)


async def test_a_closed_connection_is_freed_without_the_garbage_collector(start):
    def alive():
        return sum(isinstance(each, HttpConnection) for each in gc.get_objects())

    fleet = await start()
    gc.collect()
    before = alive()
    gc.disable()
    try:
        (await ask(fleet.proxy, request(PROMPT | STREAM))).ok()
        await until(lambda: alive() <= before, within=20)
    finally:
        gc.enable()


@both_fronts
async def test_damaged_pipelines_and_sudden_ends_leave_nothing_behind(start):
    fleet = await start(proxy={"max_body_bytes": 1000, "max_header_bytes": 500})
    fleet.may_strand = True  # a client may leave just as a worker has prefilled
    server, rng = fleet.proxy.server, random.Random(0)
    requests = [
        VERSION,
        request(PROMPT | STREAM),
        chunked(PROMPT, "expect: 100-continue", size=9),
        chunked(PROMPT, "connection: upgrade", "upgrade: h2c"),
        chunked(b" " * 2000),
        request(PROMPT, "connection: close"),
        request(PROMPT, "x: " + "a" * 600),
        request(b" " * 100_000, path="/absent"),
        b"CONNECT /live HTTP/1.1\r\n\r\n",
    ]
    for _ in range(150):
        data = bytearray().join(rng.choices(requests, k=rng.randint(1, 4)))
        if rng.random() < 0.5:
            data[rng.randrange(data.index(b"\r\n\r\n") + 4)] = rng.randrange(256)
        async with connect(fleet.proxy.port) as wire:
            for _ in range(rng.randint(1, 40)):
                size = rng.choice([1, 20, 200, 200_000])
                if not wire.writer.is_closing():
                    wire.send(bytes(data[:size]))
                del data[:size]
                await asyncio.sleep(0)
    await until(lambda: not (server.connections or server.tasks))
    info = await fleet.proxy.info()
    assert (info["admitted_requests"], info["buffered_bytes"]) == (0, 0)
    assert info["refusals"]["malformed_http"]
