"""A request that crashes every worker that reads it."""

import asyncio
import json

import pytest

from disagg_server.proxy.pipeline.poison.crashes import Crash
from tests.support.harness import PROMPT, STREAM, every_engine
from tests.support.program import MANY
from tests.support.scripted.model import expected_text
from tests.support.scripted.server import hangs
from tests.support.waiting import until

POISON = PROMPT | {"prompt": "poison"}
ROLES = pytest.mark.parametrize("role", ["context", "generation"])


def is_poison(call):
    """Also as the token ids that a TensorRT-LLM generation worker is sent."""
    return b"poison" in call.raw or str(list(b"poison"))[1:-1] in json.dumps(call.body)


def crashes_on_poison(workers, first=None):
    """Gives the list of those that have crashed. Each does `first` before it dies."""
    dead, stopping = [], []
    for worker in workers:

        async def serve(call, worker=worker, well=worker.serve):
            if not is_poison(call):
                return await well(call)
            if first is not None:
                await first(worker, call)
            if worker not in dead:
                dead.append(worker)
                stopping.append(asyncio.ensure_future(worker.stop()))
            return await hangs(call)

        worker.serve = serve
    return dead


def assert_stopped(result):
    assert "crashed" in result.refused(422)
    assert result.error["code"] == "poison_request"
    assert result.response.headers["x-should-retry"] == "false"


async def warmed(start, engine, size=5, **settings):
    """Every worker has a kept-alive connection, on which a crash looks like an idle close."""
    fleet = await start(engine, size, size, **settings)
    fleet.may_strand = True
    for _ in range(size):
        (await fleet.post(PROMPT)).ok()
    return fleet


@every_engine
@ROLES
@pytest.mark.parametrize("settings", [{}, {"max_retries": 50}], ids=["default", "many"])
async def test_it_gets_two_workers_and_then_its_body_is_refused(
    start, engine, role, settings, caplog
):
    fleet = await warmed(start, engine, **settings)
    dead = crashes_on_poison(getattr(fleet, role))
    assert_stopped(await fleet.post(POISON, headers={"x-request-id": "culprit"}))
    assert len(dead) == 2
    [line] = [line for line in caplog.messages if "culprit is stopped" in line]
    assert all(worker.url in line for worker in dead)

    assert_stopped(await fleet.post(POISON))
    assert len(dead) == 2
    assert (await fleet.post(POISON | {"prompt": "potion"})).ok()


@pytest.mark.parametrize("warm", [True, False])
async def test_a_clients_own_retries_share_the_allowance(start, warm):
    fleet = await (
        warmed(start, "vllm", max_retries=0) if warm else start("vllm", 5, max_retries=0)
    )
    dead = crashes_on_poison(fleet.context)
    results = [await fleet.post(POISON) for _ in range(4)]
    assert_stopped(results[-1])
    assert len(dead) == 2


@every_engine
@ROLES
@pytest.mark.parametrize(
    "extra",
    [{"n": 12}, {"n": 4, **STREAM}, {"prompt": ["fine", *(f"poison {i}" for i in range(12))]}],
    ids=["samples", "streamed", "prompts"],
)
async def test_and_so_do_its_samples_and_prompts(start, engine, role, extra):
    fleet = await warmed(start, engine)
    dead = crashes_on_poison(getattr(fleet, role))
    result = await fleet.post(POISON | extra)
    assert result.error["code"] == "poison_request"
    await fleet.settled()
    assert len(dead) == 2


@every_engine
@pytest.mark.parametrize("after", [1, 300])
async def test_and_its_resumes(start, engine, after):
    fleet = await warmed(start, engine)
    dead = []
    for worker in fleet.generation:

        async def serve(call, worker=worker, well=worker.serve):
            if not call.body.get("stream"):
                return await well(call)
            await call.start_stream()
            for chunk in (await worker.collect(call)).chunks()[:after]:
                await call.event(chunk)
            dead.append((worker, asyncio.ensure_future(worker.stop())))
            return await hangs(call)

        worker.serve = serve
    result = await fleet.post(POISON | STREAM | {"max_tokens": 1000})
    assert "crashed" in result.cut()
    assert result.error["code"] == "resume_failed"
    assert len(dead) == 2


async def test_a_worker_that_reports_an_error_as_it_dies_counts_too(start):
    async def reports(worker, call):
        worker.pages["/health"] = (503, b"")
        await call.reply({"error": "the engine is dead"}, 500)

    fleet = await warmed(start, "vllm")
    dead = crashes_on_poison(fleet.context, reports)
    assert_stopped(await fleet.post(POISON))
    assert len(dead) == 2


@pytest.mark.slow
async def test_a_stream_outlives_workers_that_die_at_different_points(start):
    fleet = await start("vllm", generation=4)
    body, dead = PROMPT | STREAM | {"max_tokens": 1000}, []
    for worker in fleet.generation:

        async def serve(call, worker=worker, well=worker.serve):
            if len(dead) == 3 or not call.body.get("stream"):
                return await well(call)
            await call.start_stream()
            for chunk in (await worker.collect(call)).chunks()[: 100 * (len(dead) + 1)]:
                await call.event(chunk)
            dead.append(asyncio.ensure_future(worker.stop()))
            return await hangs(call)

        worker.serve = serve
    assert (await fleet.post(body)).ok().text == expected_text(body)
    assert len(dead) == 3


async def test_refused_connections_do_not_count(start):
    fleet = await start(context=4, proxy={"health_interval": 600})
    for worker in fleet.context[:3]:
        await worker.stop()
    assert (await fleet.post(PROMPT)).ok()


@pytest.mark.slow
async def test_nor_do_workers_that_were_frozen_before_they_died(start):
    fleet = await start(context=3, proxy={"health_interval": 0.05, "health_timeout": 1})
    for worker in fleet.context[:2]:
        worker.thawed.clear()
    vitals = fleet.proxy.pool.health.workers
    posts = asyncio.gather(*(fleet.post(PROMPT) for _ in range(2)))
    await until(lambda: sum(each.doubtful or bool(each.down) for each in vitals.values()) >= 2)
    for worker in fleet.context[:2]:
        await worker.stop()
    assert all(result.ok() for result in await posts)
    assert not fleet.proxy.app.quarantine.sizes
    assert all(each.died_at < 0 for each in vitals.values())


@ROLES
async def test_the_other_requests_of_a_crashed_worker_are_not_stopped_with_it(start, role):
    fleet = await start("vllm", 3, 3)
    fleet.may_strand, workers, go = True, getattr(fleet, role), asyncio.Event()
    for worker in workers:

        async def serve(call, well=worker.serve):
            if len(dead) < 2:
                await go.wait()
            await well(call)

        worker.serve = serve
    dead = crashes_on_poison(workers)
    bodies = [PROMPT | {"prompt": f"innocent {i}"} for i in range(12)]
    posts = asyncio.gather(*map(fleet.post, bodies))
    await until(lambda: sum(worker.open for worker in workers) == len(bodies))
    assert_stopped(await fleet.post(POISON))
    go.set()
    assert [result.ok().text for result in await posts] == list(map(expected_text, bodies))
    assert len(dead) == 2


async def test_every_process_refuses_the_body(run):
    fleet = await run(context=5)
    dead = crashes_on_poison(fleet.context)
    assert_stopped(await fleet.post(POISON))
    await fleet.proxy.agree()
    for _ in range(MANY):
        assert_stopped(await fleet.post(POISON))
    assert len(dead) == 2


@pytest.mark.parametrize("samples", [4, 16])
async def test_requests_of_several_samples_still_use_every_worker(start, samples):
    fleet = await start(context=4, generation=4)
    for _ in range(8):
        (await fleet.post(PROMPT | {"n": samples})).ok()
    assert all(worker.calls for worker in fleet.workers)


@pytest.mark.parametrize(
    ("first", "second", "alike"),
    [
        ((0.01, 0), (9, 0), True),  # before the first token, however long that took
        ((0.01, None), (0.4, None), True),
        ((3, None), (3.3, None), True),
        ((3, None), (6, None), False),
        ((0.01, None), (6, None), False),
        ((5, 300), (9, 301), True),
        ((5, 300), (0.1, 0), True),  # where the last one stopped
        ((5, 300), (5, 200), False),
        ((0.1, 0), (5, 200), False),
    ],
)
def test_which_crashes_are_alike(first, second, alike):
    first, second = (Crash("generation", None, 0, *point) for point in (first, second))
    assert first.is_like(second) == alike
