"""A client that dawdles loses its connection, and one that is merely slow or idle does not."""

import asyncio
import socket
import time
from contextlib import suppress

import pytest

from tests.support.harness import PROMPT, STREAM
from tests.support.scripted.server import replies
from tests.support.waiting import TIMEOUT_SECONDS, until
from tests.support.wire import (
    as_bytes,
    both_fronts,
    chunked,
    connect,
    head,
    hold,
    refusals,
    request,
)

QUICK = {"receive_timeout": 1, "send_timeout": 1}


@pytest.fixture
def elapse(clock, monkeypatch):
    """Lets time pass for a proxy's connections, for which it otherwise stands still."""
    for module in ("connection", "server"):
        monkeypatch.setattr(f"disagg_server.proxy.http.server.{module}.monotonic", clock.time)

    async def elapse(fleet, seconds):
        for _ in range(2):  # a limit starts at one sweep, and is enforced by a later one
            await clock.advance(seconds / 2)
            for connection in list(fleet.proxy.server.connections):
                connection.sweep(clock.time())

    return elapse


@pytest.mark.slow
async def test_senders_that_stop_or_trickle(start):
    async def dawdle(first, drip):
        async with connect(fleet.proxy.port) as wire:
            wire.send(first)
            answer = asyncio.create_task(wire.answer())
            while not answer.done():
                wire.send(drip)
                await asyncio.sleep(0.02)
            answer.result().refused(408)
            assert await wire.ended()

    fleet = await start(proxy=QUICK)
    ways = [
        (b"POST /v1/comp", b""),
        (head()[:-2], b"x: y\r\n"),
        (request(PROMPT)[:-1], b""),
        (chunked(PROMPT)[:-5], b"1\r\n \r\n"),
        (head("content-length: 100000", path="/tokenize"), b" "),
    ]
    await asyncio.gather(*(dawdle(*way) for way in ways))
    assert await refusals(fleet.proxy) == {"slow_sender": len(ways)}
    assert (await fleet.proxy.info())["buffered_bytes"] == 0
    assert fleet.p.calls == []


async def test_a_steady_upload_and_a_slow_answer_may_outlast_the_limit(start, elapse):
    fleet = await start(proxy=QUICK)
    release, data = hold(fleet.d), request(as_bytes(PROMPT).ljust(30_000))
    async with connect(fleet.proxy.port) as wire:
        for at in range(0, len(data), 1000):
            wire.send(data[at : at + 1000])
            await elapse(fleet, 0.06)
        await elapse(fleet, 10)
        release.set()
        (await wire.answer()).ok()


@pytest.mark.slow
async def test_a_refused_client_cannot_keep_its_connection_by_sending_on(start):
    fleet = await start(proxy=QUICK)
    async with connect(fleet.proxy.port) as wire:
        wire.send(head(f"content-length: {1 << 40}"))
        (await wire.answer()).refused(413)
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while fleet.proxy.server.connections:
                wire.send(b" " * 10_000)
                await asyncio.sleep(0.02)


async def test_an_idle_connection_is_no_slow_sender(start, elapse):
    fleet = await start(server_keep_alive_timeout=3, proxy=QUICK)
    port = fleet.proxy.port
    async with connect(port) as used, connect(port) as unused, connect(port) as never_used:
        used.send(request(PROMPT))
        (await used.answer()).ok()
        used.send(b"\r\n")
        await elapse(fleet, 2.8)
        for wire in (used, unused):
            wire.send(request(PROMPT))
            (await wire.answer()).ok()
        await elapse(fleet, 3.2)
        assert [await wire.ended() for wire in (never_used, used, unused)] == [True] * 3


async def test_by_default_an_idle_connection_outlasts_a_load_balancers(start):
    fleet = await start()
    (await fleet.post(PROMPT)).ok()
    (connection,) = fleet.proxy.server.connections
    connection.sweep(time.monotonic() + 61)
    assert not connection.transport.is_closing()
    connection.sweep(time.monotonic() + 75)
    assert connection.transport.is_closing()


def streams_without_end(worker):
    async def handler(call):
        answer = await worker.collect(call)
        await call.start_stream()
        with suppress(ConnectionError):
            while not call.left.is_set():
                await call.event(answer.token("x" * 50_000))
                await asyncio.sleep(0)

    worker.script.append(handler)


@pytest.mark.slow
@both_fronts
async def test_a_reader_that_stops_is_dropped_and_frees_its_worker(start):
    fleet = await start(proxy=QUICK)
    streams_without_end(fleet.d)
    async with connect(fleet.proxy.port) as wire:
        wire.send(request(PROMPT | STREAM))
        await until(lambda: fleet.d.calls and fleet.d.calls[0].left.is_set())
        with pytest.raises(ConnectionResetError):
            await wire.reader.read()
    assert await refusals(fleet.proxy) == {"slow_reader": 1}


@pytest.mark.slow
async def test_a_whole_reply_that_is_not_read_is_dropped_too(start):
    fleet = await start("vllm", proxy=QUICK)
    fleet.p.script.append(replies(b" " * (16 << 20)))
    async with connect(fleet.proxy.port) as wire:
        wire.send(request({}, path="/tokenize"))
        await until(lambda: fleet.p.calls and not fleet.proxy.server.connections)
    assert await refusals(fleet.proxy) == {"slow_reader": 1}


async def test_a_slow_reader_keeps_its_stream(start, elapse):
    fleet = await start(proxy={"send_timeout": 1.5, "request_timeout": 2})
    streams_without_end(fleet.d)
    loop = asyncio.get_running_loop()
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        client.setblocking(False)
        await loop.sock_connect(client, ("127.0.0.1", fleet.proxy.port))
        await loop.sock_sendall(client, request(PROMPT | STREAM))
        for _ in range(200):
            assert await loop.sock_recv(client, 4096)
            await elapse(fleet, 0.02)
        assert fleet.d.open == 1
