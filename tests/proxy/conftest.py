import logging

import pytest

from tests.proxy.harness import EVERY_FORM, PROMPT, Fleet, Proxy
from tests.scripted.model import expected_text


@pytest.fixture
def stack():
    """The transport to workers, and the way to the client. See `every_stack`."""
    return "fast"


@pytest.fixture(params=EVERY_FORM)
def body(request):
    return EVERY_FORM[request.param]


@pytest.fixture
async def start(stack, caplog):
    """Starts a fleet and its proxy. After the test, all must be as clean as it began."""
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
