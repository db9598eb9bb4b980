"""An SGLang scheduler that hangs behind a live HTTP server, and KV transfers that fail."""

import asyncio
from math import inf

import pytest

from disagg_server.common.core.address import Address
from disagg_server.proxy.dialects.sglang import Sglang
from tests.support.harness import PROMPT, STREAM
from tests.support.scripted.model import expected_text
from tests.support.scripted.server import hangs
from tests.support.scripted.sglang import abort
from tests.support.traffic import QUICK, served
from tests.support.waiting import until

each_role = pytest.mark.parametrize("role", ["context", "generation"])
# The proxy hangs up on /health before it gives up on the scheduler, or waits for its 503.
each_timeout = pytest.mark.parametrize("limit", [0.2, 1])


def vitals(fleet, worker):
    return fleet.proxy.pool.health.workers[Address.parse(worker.url)]


@pytest.mark.slow
@each_role
@each_timeout
async def test_a_roles_only_worker_is_ejected_with_no_traffic_and_returns(start, role, limit):
    fleet = await start("sglang", proxy=QUICK | {"health_timeout": limit})
    [worker] = getattr(fleet, role)
    worker.scheduler.clear()
    await until(lambda: worker.url in fleet.proxy.ejected())
    assert role in (await fleet.post(PROMPT)).refused(503)
    assert worker.calls == []
    worker.scheduler.set()
    await until(fleet.proxy.is_ready)


@pytest.mark.slow
@each_role
@each_timeout
async def test_the_requests_of_a_hung_engine_move_and_have_crashed_nothing(start, role, limit):
    """The request meets two hung workers in turn. Two crashes would have stopped it."""
    settings = QUICK | {"health_timeout": limit, "stall_timeout": 600, "request_timeout": 1200}
    fleet = await start("sglang", 3, 3, proxy=settings)
    hung = []

    async def first_two_hang(call, worker, serve):
        if len(hung) < 2:
            hung.append(worker)
            worker.scheduler.clear()
        await serve(call)

    for worker in getattr(fleet, role):
        worker.script.append(lambda call, w=worker: first_two_hang(call, w, w.serve))
    assert (await fleet.post(PROMPT | STREAM)).ok().text == expected_text(PROMPT)
    assert {worker.url for worker in hung} <= fleet.proxy.ejected().keys()
    assert [vitals(fleet, worker).died_at for worker in hung] == [-inf, -inf]


@pytest.mark.slow
async def test_the_reason_names_the_engine(start):
    fleet = await start("sglang", proxy=QUICK | {"health_timeout": 1, "unhealthy_threshold": 1})
    fleet.check_after = False
    fleet.d.pages |= {"/health": hangs, "/ready": (503, b"")}
    await until(lambda: fleet.d.url in fleet.proxy.ejected())
    assert fleet.proxy.ejected()[fleet.d.url] == "its engine has hung: /ready answered 503"


@pytest.mark.slow
@pytest.mark.parametrize("ready", [200, 404], ids=["busy", "older version"])
async def test_a_slow_health_route_alone_ejects_nobody(start, ready):
    asked = []

    async def answers(call):
        asked.append(call)
        await call.reply(b"", ready)

    fleet = await start("sglang", proxy=QUICK)
    fleet.p.pages |= {"/health": hangs, "/ready": answers}
    await until(lambda: len(asked) > 4)
    assert not fleet.proxy.ejected()


async def test_a_worker_returns_although_health_timeout_is_less_than_its_health_takes(
    start, monkeypatch
):
    fleet = await start("sglang", proxy=QUICK | {"health_timeout": 0.1})
    await fleet.d.stop()
    await until(lambda: fleet.d.url in fleet.proxy.ejected())
    fleet.d.health_seconds = 0.2
    monkeypatch.setattr(Sglang, "health_seconds", 0.2)
    await fleet.d.start()
    await until(fleet.proxy.is_ready)


async def test_a_dead_bootstrap_port_costs_no_request_and_is_not_blamed_on_decode(
    start, body, caplog
):
    fleet = await start("sglang", context=2, proxy={"health_interval": 600})
    fleet.d.dead_ports.add(fleet.p.bootstrap_port)
    await served(fleet, 16, body)
    assert [sent["bootstrap_port"] for sent in fleet.d.bodies].count(fleet.p.bootstrap_port) == 1
    assert not fleet.proxy.ejected()
    assert f"the KV transfer failed (from {fleet.p.url} to {fleet.d.url})" in caplog.text


@pytest.mark.slow
async def test_a_prefill_worker_whose_bootstrap_port_stays_dead_is_ejected(start, caplog):
    fleet = await start("sglang", context=2, proxy={"health_interval": 0.05})
    fleet.d.dead_ports.add(fleet.p.bootstrap_port)
    async with asyncio.timeout(60):
        while f"{fleet.p.url} is ejected" not in caplog.text:
            await served(fleet, 1)
    assert f"{fleet.d.url} is ejected" not in caplog.text


@pytest.mark.parametrize("form", [{}, STREAM], ids=["whole", "stream"])
@pytest.mark.parametrize(
    ("message", "status", "seen"),
    [
        ("Decode handshake failed for request rank=0", 500, 502),
        ("Decode transfer failed for request rank=0", 500, 502),
        ("Prefill bootstrap failed for request rank=0", 500, 502),
        ("Prefill transfer failed for request rank=0", 500, 502),
        ("Decode ran out of memory", 500, 500),
        ("Decode transfer failed is no valid regex", 400, 400),
    ],
)
async def test_which_errors_are_failed_transfers(start, form, message, status, seen):
    fleet = await start("sglang", max_retries=0)
    worker = fleet.d if message.startswith("Decode") else fleet.p
    worker.script.append(lambda call: abort(call, message, status))
    result = await fleet.post(PROMPT | form)
    assert (result.refused(seen) == message) == (seen != 502)  # its internal ids stay inside
    assert result.error["code"] == ("kv_transfer_failed" if seen == 502 else status)
