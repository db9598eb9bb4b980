"""From listening to ready, and the routes that describe the cluster."""

import logging

import pytest

from disagg_server import __version__
from disagg_server.common.core.errors import StartupError
from tests.support.harness import PROMPT, Proxy, Result
from tests.support.membership import ADMIN, states, status_of, usable
from tests.support.scripted import sglang, vllm
from tests.support.scripted.server import hangs
from tests.support.waiting import until


@pytest.fixture
def short_wait(monkeypatch):
    monkeypatch.setattr("disagg_server.proxy.membership.startup._WAIT_FOR_REST_SECONDS", 0)


async def test_it_listens_at_once_and_is_ready_when_every_worker_is(start, caplog):
    caplog.set_level(logging.INFO, "disagg_server")
    fleet = await start(run=False, generation=2)
    absent = fleet.generation[1]
    fleet.d.pages["/health"] = (503, b"loading")
    await fleet.p.start()
    await fleet.d.start()
    proxy = fleet.launch()

    assert "not ready" in Result(await proxy.http.get("/health")).refused(503)
    assert "not ready" in (await proxy.post(PROMPT)).refused(503)
    assert (await proxy.info())["is_ready"] is False
    await until(lambda: f"{fleet.d.url} (/health answered 503), {absent.url}" in caplog.text)

    fleet.d.pages["/health"] = (200, b"")
    await absent.start()
    await proxy.ready()
    assert (await proxy.http.get("/health")).status_code == 200
    (await proxy.post(PROMPT)).ok()


async def test_missing_workers_are_named(start, clock):
    fleet = await start(run=False, proxy={"server_start_timeout": 9})
    await fleet.p.start()
    fleet.launch()
    await until(lambda: fleet.p.fetched["/server_info"])
    await clock.advance(10)
    with pytest.raises(StartupError, match="missing after 9 s") as caught:
        await fleet.proxy.ready()
    assert fleet.d.url in str(caught.value)
    assert fleet.p.url not in str(caught.value)


@pytest.mark.parametrize("fault", ["refuses", "silent", "loading"])
async def test_it_serves_without_a_missing_worker_which_joins_later(
    start, short_wait, caplog, fault
):
    fleet = await start(run=False, generation=2, proxy=ADMIN)
    late = fleet.d
    for worker in fleet.workers:
        if worker is not late or fault != "refuses":
            await worker.start()
    if fault == "silent":
        late.thawed.clear()
    late.pages["/health"] = (503, b"")
    await fleet.launch().ready()
    for _ in range(2):
        (await fleet.post(PROMPT)).ok()
    assert late.calls == []
    [warning] = [one.message for one in caplog.records if one.levelno == logging.WARNING]
    assert f"without 1 of 3 workers, which join once healthy: {late.url} (" in warning
    assert list((await fleet.proxy.info())["joining"]) == [late.url]
    assert await states(fleet, late) == [("generation", "joining")]

    late.pages["/health"] = (200, b"")
    late.thawed.set()
    if fault == "refuses":
        await late.start()
    await until(lambda: late.url in usable(fleet))
    for _ in range(2):
        (await fleet.post(PROMPT)).ok()
    assert len(late.calls) == 1


MISFITS = pytest.mark.parametrize(
    ("make", "at_start", "later"),
    [
        (vllm.Worker, "the fleet is mixed", "answers like vllm"),
        (lambda kv: sglang.Worker(kv, "prefill"), "mode decode", "mode decode"),
    ],
    ids=["engine", "role"],
)


@MISFITS
async def test_an_incompatible_first_worker_is_fatal_although_another_is_missing(
    start, short_wait, make, at_start, later
):
    fleet = await start("sglang", run=False)
    incompatible = await make(fleet.kv).start()
    fleet.generation.append(incompatible)
    fleet.workers.append(incompatible)
    await fleet.p.start()
    with pytest.raises(StartupError, match=at_start):
        await fleet.launch().ready()


@MISFITS
async def test_an_incompatible_late_worker_is_warned_of(
    start, short_wait, caplog, make, at_start, later
):
    fleet = await start("sglang", run=False)
    for worker in fleet.workers:
        await worker.start()
    incompatible = make(fleet.kv)
    fleet.generation.append(incompatible)
    fleet.workers.append(incompatible)
    await fleet.launch().ready()
    await incompatible.start()
    await until(lambda: later in status_of(fleet, incompatible).problem)
    assert [one.levelno for one in caplog.records if later in one.message] == [logging.WARNING]
    assert incompatible.url not in usable(fleet)


async def test_a_role_without_urls_cannot_start():
    with pytest.raises(StartupError, match="context_servers has no urls"):
        Proxy({"context_servers": {"num_instances": 1}, "generation_servers": {"num_instances": 1}})


async def test_the_descriptive_routes(start):
    fleet = await start()
    get = fleet.proxy.http.get
    assert (await get("/version")).json() == {"version": __version__}
    assert (await fleet.proxy.info())["server_lists"] == {
        "context": [f"127.0.0.1:{fleet.p.port}"],
        "generation": [f"127.0.0.1:{fleet.d.port}"],
    }
    assert "openapi.json" in (await get("/docs")).text
    paths = (await get("/openapi.json")).json()["paths"]
    for path, required in [("/v1/completions", "prompt"), ("/v1/chat/completions", "messages")]:
        content = paths[path]["post"]["requestBody"]["content"]
        assert content["application/json"]["schema"]["required"] == [required]


async def test_models_come_from_any_worker_that_answers(start):
    fleet = await start()
    await fleet.p.stop()
    assert (await fleet.proxy.http.get("/v1/models")).json()["data"][0]["id"] == "m"
    await fleet.p.start()


async def test_round_robin_takes_turns(start):
    fleet = await start(context=3, generation=2)
    for _ in range(6):
        (await fleet.post(PROMPT)).ok()
    assert [len(worker.calls) for worker in fleet.workers] == [2, 2, 2, 3, 3]


async def test_load_balancing_avoids_a_busy_worker(start):
    fleet = await start(context=3, router={"type": "load_balancing"})
    fleet.p.script.append(hangs)
    async with fleet.proxy.leaving(PROMPT):
        await until(lambda: fleet.p.open)
        for _ in range(6):
            (await fleet.post(PROMPT)).ok()
    assert [len(worker.calls) for worker in fleet.context] == [1, 3, 3]
