"""Which workers get traffic: ejection, readmission, and the proxy's own readiness."""

import asyncio
import logging

import pytest

from tests.support.harness import MESSAGES, PROMPT, STREAM, every_engine, every_stack
from tests.support.scripted.model import expected_text
from tests.support.scripted.server import hangs, replies, resets
from tests.support.traffic import QUICK, served
from tests.support.waiting import until


def handoffs(worker):
    return [body for body in worker.bodies if body.get("prompt") != "Hello"]  # not the canaries


@every_stack
@pytest.mark.parametrize("role", ["context", "generation"])
async def test_a_dead_worker_is_ejected_with_no_traffic_and_comes_back(start, role):
    # With the usual timeout, so that a late probe on a busy machine cannot shift the traffic.
    fleet = await start(context=2, generation=2, proxy=QUICK | {"health_timeout": 3})
    worker = getattr(fleet, role)[0]
    await worker.stop()
    await until(lambda: fleet.proxy.ejected() == {worker.url: "it refuses connections"})
    assert (await fleet.proxy.http.get("/health")).status_code == 200
    await served(fleet, 2)
    await worker.start()
    await until(lambda: not fleet.proxy.ejected())
    await served(fleet, 2)
    assert len(worker.calls) == 1


async def test_one_bad_probe_ejects_nobody_and_three_do(start):
    statuses, seen = [503, 503, 200, 503, 503, 200, 503, 503, 503], []

    async def health(call):
        seen.append(bool(fleet.proxy.ejected()))
        await call.reply(b"", statuses.pop(0) if statuses else 503)

    fleet = await start(generation=2, proxy=QUICK)
    fleet.d.pages["/health"] = health
    await until(lambda: len(seen) >= 10)
    assert seen[:10] == [False] * 9 + [True]


async def test_a_worker_in_doubt_gets_nothing_new_until_a_probe_passes(start):
    probes = []

    async def unwell(call):
        probes.append(call)
        await call.reply(b"", 503)

    fleet = await start(context=2, proxy=QUICK | {"unhealthy_threshold": 9999})
    fleet.p.pages["/health"] = unwell
    await until(lambda: len(probes) > 1)
    await served(fleet, 4)
    assert fleet.p.calls == []
    fleet.p.pages["/health"] = (200, b"")
    while not fleet.p.calls:
        await served(fleet, 1)


@pytest.mark.slow
async def test_a_busy_worker_is_not_a_dead_one(start):
    probes = []

    async def held_up(call):
        probes.append(call)
        await call.left.wait()

    fleet = await start(proxy=QUICK)
    fleet.p.pages["/health"] = held_up
    await until(lambda: len(probes) > 4)
    await served(fleet, 1)
    assert not fleet.proxy.ejected()


@pytest.mark.slow
async def test_nor_is_one_that_answers_only_requests(start):
    probes = []

    async def held_up(call):
        probes.append(call)
        await call.left.wait()

    fleet = await start(proxy=QUICK)
    fleet.p.pages = dict.fromkeys(["/health", "/v1/models"], held_up)
    while len(probes) < 10:
        await served(fleet, 1)


@pytest.mark.slow
@every_engine
@pytest.mark.parametrize("role", ["context", "generation"])
async def test_the_requests_of_a_frozen_worker_move(start, engine, role):
    fleet = await start(engine, 2, 2, proxy=QUICK)
    worker = getattr(fleet, role)[0]
    fleet.may_strand = True
    worker.thawed.clear()
    results = await asyncio.gather(*(fleet.post(body) for body in (PROMPT, PROMPT | STREAM) * 2))
    assert {result.ok().text for result in results} == {expected_text(PROMPT)}
    assert list(fleet.proxy.ejected()) == [worker.url]


@pytest.mark.parametrize("engine", ["trtllm", "vllm"])
async def test_a_worker_that_fails_behind_a_good_health_route(start, engine):
    fleet = await start(engine, context=2, proxy=QUICK)
    serve, fleet.p.serve = fleet.p.serve, replies({"error": "CUDA error"}, 500)
    while not fleet.proxy.ejected():
        await served(fleet, 1)
    assert list(fleet.proxy.ejected()) == [fleet.p.url]
    sent, tested = len(handoffs(fleet.p)), len(fleet.p.calls)
    await until(lambda: len(fleet.p.calls) > tested)
    await served(fleet, 4)
    assert len(handoffs(fleet.p)) == sent

    fleet.p.serve = serve
    await until(lambda: not fleet.proxy.ejected())
    await served(fleet, 2)
    assert len(handoffs(fleet.p)) == sent + 1


async def test_sglang_takes_no_canary_so_failures_that_others_serve_eject(start):
    fleet = await start("sglang", context=2, proxy={"health_interval": 60})
    fleet.p.serve = replies({"error": "CUDA error"}, 500)
    await served(fleet, 8)
    assert fleet.proxy.ejected() == {fleet.p.url: "it fails requests that other workers serve"}
    assert len(fleet.p.calls) == 3


@pytest.mark.slow
@every_engine
@pytest.mark.parametrize("fails", [replies({"error": "boom"}, 500), resets, hangs])
async def test_a_request_that_fails_everywhere_ejects_nobody(start, engine, fails, caplog):
    limit = 1 if fails is hangs else 30
    fleet = await start(engine, 2, 2, proxy=QUICK | {"request_timeout": limit})
    for worker in fleet.context:

        async def serve(call, well=worker.serve):
            await (fails if "messages" in call.body else well)(call)

        worker.serve = serve
    for _ in range(3):
        results = await asyncio.gather(*(fleet.post(MESSAGES) for _ in range(4)))
        assert all(result.status >= 500 for result in results)
    await served(fleet, 2)
    assert "ejected" not in caplog.text


@pytest.mark.slow
async def test_nor_does_a_queue_of_requests_that_all_time_out(start, caplog):
    fleet = await start(generation=2, proxy=QUICK | {"request_timeout": 1})
    for worker in fleet.generation:

        async def one_at_a_time(call, worker=worker, well=worker.serve, engine=asyncio.Lock()):  # noqa: B008
            endless = "messages" in call.body and await worker.collect(call)
            async with engine:
                await (hangs if endless else well)(call)

        worker.serve = one_at_a_time
    posts = []
    for _ in range(12):
        posts.append(asyncio.ensure_future(fleet.post(MESSAGES)))
        await asyncio.sleep(0.1)
    assert {result.status for result in await asyncio.gather(*posts)} == {504}
    assert "ejected" not in caplog.text
    assert len(handoffs(fleet.d)) < len(fleet.d.calls)


@pytest.mark.parametrize("role", ["context", "generation"])
async def test_with_a_role_down_nothing_is_sent_and_the_client_learns_why(start, role):
    fleet = await start(proxy=QUICK)
    [worker] = getattr(fleet, role)
    await worker.stop()
    await until(lambda: fleet.proxy.ejected())
    result = await fleet.post(PROMPT)
    assert f"0 {role} workers are healthy" in result.refused(503)
    assert result.response.headers["retry-after"] == "1"
    assert (await fleet.proxy.http.get("/health")).status_code == 503
    assert fleet.p.calls == []
    await worker.start()
    await fleet.proxy.ready()


async def test_minimal_instances(start):
    least = {"cluster_uri": "http://127.0.0.1:1", "minimal_instances": {"generation_servers": 2}}
    fleet = await start(generation=2, proxy=QUICK, disagg_cluster=least)
    await fleet.d.stop()
    await until(lambda: fleet.proxy.ejected())
    assert "1 generation workers are healthy, and it needs 2" in (await fleet.post(PROMPT)).refused(
        503
    )
    await fleet.d.start()
    await fleet.proxy.ready()


async def test_a_worker_that_returns_gets_little_at_first(start):
    """Least load alone would send it everything."""
    settings = QUICK | {"readmission_time": 600}
    fleet = await start(context=2, router="load_balancing", proxy=settings)
    await fleet.p.stop()
    await until(lambda: fleet.proxy.ejected())
    await fleet.p.start()
    await until(lambda: not fleet.proxy.ejected())
    go = asyncio.Event()
    for worker in fleet.context:

        async def serve(call, well=worker.serve):
            await go.wait()
            await well(call)

        worker.serve = serve
    posts = asyncio.gather(*(fleet.post(PROMPT) for _ in range(10)))
    await until(lambda: sum(worker.open for worker in fleet.context) == 10)
    assert fleet.p.open == 1
    go.set()
    assert all(result.ok() for result in await posts)


@every_stack
async def test_the_worker_key_goes_with_requests_and_probes_and_into_no_log(start, caplog):
    caplog.set_level(logging.DEBUG, "disagg_server")
    fleet = await start(run=False, proxy=QUICK | {"worker_api_key": "sk-worker"})
    probes = []

    async def health(call):
        probes.append(call)
        await call.reply(b"")

    for worker in fleet.workers:
        worker.bearer, worker.pages["/health"] = "sk-worker", health
        await worker.start()
    await fleet.launch().ready()
    await until(lambda: len(probes) > 8)
    (await fleet.post(PROMPT, headers={"authorization": "Bearer sk-client"})).ok()
    assert (await fleet.proxy.http.get("/v1/models")).status_code == 200
    fleet.p.script.append(replies({"error": "sk-worker is wrong"}, 403))
    assert (await fleet.post(PROMPT)).refused(403) == "[hidden] is wrong"
    assert "sk-worker" not in caplog.text
