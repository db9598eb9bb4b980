import asyncio
import logging
import ssl

import httpx
import pytest

from disagg_server.common.net.upstream.fast import FastTransport
from disagg_server.proxy.kv_events import intervals, trtllm, zmq_reader
from disagg_server.proxy.kv_events.follow import follow
from tests.proxy.kv_events.mirror import FAST, Mirror


@pytest.fixture
def pauses(monkeypatch):
    """The seconds for which readers have paused: one entry after each attempt to read."""
    pauses = []

    async def recorded(seconds):
        pauses.append(seconds)
        await intervals.pause(seconds)

    for reader in (trtllm, zmq_reader):
        monkeypatch.setattr(reader, "pause", recorded)
    return pauses


@pytest.fixture
async def following(caplog):
    """Starts readers. Afterwards each must still be running, and must end when cancelled."""
    caplog.set_level(logging.INFO, "disagg_server")
    tasks, transport = [], FastTransport(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), (), 1 << 28)
    async with httpx.AsyncClient(trust_env=False, verify=False) as http:

        def start(dialect, url, intervals=FAST):
            mirror = Mirror()
            tasks.append(
                asyncio.create_task(
                    follow(dialect, url, http, transport, mirror, intervals=intervals)
                )
            )
            return mirror

        yield start
        for task in tasks:
            task.cancel()
        for task in tasks:
            with pytest.raises(asyncio.CancelledError):
                await task
        await transport.close()
