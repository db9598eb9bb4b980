import logging
from contextlib import suppress

import pytest

from disagg_server.common.clock import LoopClock
from disagg_server.proxy.dialects.sglang import Sglang
from disagg_server.proxy.health import monitor
from disagg_server.proxy.pipeline.poison import crashes
from tests.support.clock import ManualClock
from tests.support.harness import EVERY_FORM, PROMPT, Fleet, Proxy
from tests.support.program import Program
from tests.support.scripted.model import expected_text
from tests.support.scripted.sglang import HEALTH_SECONDS
from tests.support.waiting import until


@pytest.fixture
def stack():
    """The transport to workers, and the way to the client. See `every_stack`."""
    return "fast"


@pytest.fixture
def clock(monkeypatch):
    """Gives every proxy that the test starts a `ManualClock`."""
    clock = ManualClock()
    monkeypatch.setattr(LoopClock, "time", clock.time)
    monkeypatch.setattr(LoopClock, "call_at", clock.call_at)
    return clock


@pytest.fixture
def prompt_probes(monkeypatch):
    """For tests of many failures and no crash: a retry waits for probes, which are then unpaced."""
    monkeypatch.setattr(monitor, "_MIN_PROBE_GAP", 0)
    monkeypatch.setattr(crashes, "_PAUSE_SECONDS", 0)


@pytest.fixture(params=EVERY_FORM)
def body(request):
    return EVERY_FORM[request.param]


@pytest.fixture
async def start(stack, caplog, monkeypatch):
    """Starts a fleet and its proxy. After the test, all must be as clean as it began."""
    monkeypatch.setattr(Sglang, "health_seconds", HEALTH_SECONDS)
    fleets = []

    async def start(
        engine="trtllm",
        context=1,
        generation=1,
        *,
        workers=None,
        environ=None,
        run=True,
        **settings,
    ):
        fleet = Fleet(engine, context, generation, workers or {})
        fleets.append(fleet)
        transport = "httpx" if stack == "httpx" else "fast"
        settings["proxy"] = {"transport": transport, **settings.get("proxy", {})}

        def launch():
            fleet.proxy = Proxy(fleet.config(settings), environ, direct=stack != "asgi")
            return fleet.proxy

        fleet.launch, fleet.check_after = launch, run
        if run:
            for worker in fleet.workers:
                await worker.start()
            await launch().ready()
        return fleet

    yield start
    try:
        for fleet in fleets:
            if fleet.check_after:
                await fleet.settled()
                assert (await fleet.post(PROMPT)).ok().text == expected_text(PROMPT)
        logged = caplog.get_records("call") + caplog.records
        assert [record for record in logged if record.levelno >= logging.ERROR] == []
    finally:
        for fleet in fleets:
            for worker in fleet.workers:
                await worker.close()
            if fleet.proxy is not None:
                await fleet.proxy.close()


@pytest.fixture
async def run(tmp_path):
    """As `start`, but the proxy is a program with two processes."""
    fleets = []

    async def run(context=1, generation=1, *, processes=2, ready=True, **settings):
        fleet = Fleet("trtllm", context, generation, {})
        fleets.append(fleet)
        for worker in fleet.workers:
            await worker.start()
        fleet.proxy, fleet.settings = Program(tmp_path), {"num_workers": processes, **settings}
        fleet.proxy.configure(fleet.config(fleet.settings))
        await fleet.proxy.launch()
        if ready:
            await fleet.proxy.agree(
                lambda info: info["is_ready"] and info["processes"] == processes
            )
        return fleet

    yield run
    for fleet in fleets:
        with suppress(ProcessLookupError):
            fleet.proxy.process.kill()
        await fleet.proxy.process.wait()
        for worker in fleet.workers:
            await worker.close()
        await fleet.proxy.http.aclose()
        await until(lambda fleet=fleet: not fleet.proxy.children())
        assert "Traceback" not in fleet.proxy.log(), fleet.proxy.log()
