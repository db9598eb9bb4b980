"""Connections on both sides: many at once, few in all, and what clients may do with theirs."""

import asyncio
import json
import logging
import ssl

import pytest
import trustme

from disagg_server.common.core.errors import StartupError
from disagg_server.proxy.tuning import raise_open_file_limit
from tests.support.harness import PROMPT, STREAM
from tests.support.scripted.model import expected_text
from tests.support.waiting import TIMEOUT_SECONDS, until

both_transports = pytest.mark.parametrize("stack", ["fast", "httpx"])


@pytest.mark.slow
@both_transports
async def test_no_request_waits_for_a_connection(start):
    count, everyone = 500, asyncio.Event()

    async def waits_for_everyone(call):
        await everyone.wait()
        await fleet.d.serve(call)

    raise_open_file_limit()
    fleet = await start()
    fleet.d.script.extend([waits_for_everyone] * count)
    clients = [await fleet.proxy.send(PROMPT) for _ in range(count)]
    await until(lambda: fleet.d.open == count, within=100)
    assert (await fleet.proxy.http.get("/v1/models")).status_code == 200
    assert (await fleet.proxy.info())["in_flight"]["generation"] == {fleet.d.url: count}
    everyone.set()
    for reader, writer in clients:
        assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
        writer.close()


@both_transports
async def test_requests_in_turn_share_a_few_connections(start):
    fleet = await start()
    for i in range(200):
        (await fleet.post(PROMPT | STREAM if i % 2 else PROMPT)).ok()
    assert fleet.p.connections + fleet.d.connections <= 20  # probes open some, as time passes


@both_transports
async def test_workers_behind_tls(start, clock, caplog, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)

    trusting = await start(run=False, proxy={"worker_ca_file": str(tmp_path / "ca.pem")})
    doubting = await start(run=False, proxy={"server_start_timeout": 1})
    for worker in trusting.workers + doubting.workers:
        worker.url = worker.url.replace("http:", "https:")
        await worker.start(ssl=context)

    await trusting.launch().ready()
    assert (await trusting.post(PROMPT | STREAM)).ok().text == expected_text(PROMPT)
    caplog.set_level(logging.INFO, "disagg_server")
    doubting.launch()
    await until(lambda: "CERTIFICATE_VERIFY_FAILED" in caplog.text)
    await clock.advance(2)
    with pytest.raises(StartupError, match="CERTIFICATE_VERIFY_FAILED"):
        await doubting.proxy.ready()


async def test_an_http_1_0_client_gets_no_chunked_framing(start):
    fleet = await start()
    reader, writer = await fleet.proxy.send(PROMPT | STREAM, version="1.0")
    head, _, events = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()
    assert b"transfer-encoding" not in head
    assert events.startswith(b"data: {")
    assert events.endswith(b"data: [DONE]\n\n")


async def test_pipelined_requests_are_answered_in_order(start):
    fleet = await start()
    bodies = [PROMPT | {"prompt": word} for word in ("one", "two", "three")]
    reader, writer = await asyncio.open_connection("127.0.0.1", fleet.proxy.port)
    for data in (json.dumps(body).encode() for body in bodies):
        writer.write(
            b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (len(data), data)
        )
    async with asyncio.timeout(TIMEOUT_SECONDS):
        for body in bodies:
            await reader.readuntil(expected_text(body).encode())
    writer.close()
    assert [sent["prompt"] for sent in fleet.p.bodies] == ["one", "two", "three"]


@pytest.mark.slow
async def test_an_idle_client_is_closed_after_the_configured_time(start):
    fleet = await start(server_keep_alive_timeout=1)
    reader, writer = await fleet.proxy.send(PROMPT)
    assert (await asyncio.wait_for(reader.read(), TIMEOUT_SECONDS)).startswith(b"HTTP/1.1 200")
    writer.close()
