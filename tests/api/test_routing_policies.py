"""A user's filters and scorers in a serving proxy, named only in its config."""

import asyncio
import logging
import sys
from pathlib import Path

import pytest

from tests.api import policies
from tests.proxy.conftest import run, stack, start  # noqa: F401
from tests.support.harness import MESSAGES, PROMPT, every_engine
from tests.support.program import MANY
from tests.support.scripted.server import hangs, replies, resets
from tests.support.streams import TEN, assert_undisturbed, dies, held_stream
from tests.support.waiting import until

# ruff: noqa: F811

ROUTERS = ["round_robin", "load_balancing", "kv_cache_aware", "conversation"]
LONG = PROMPT | {"prompt": [5] * 64}


def plugin(name, **args):
    return {"type": f"tests.api.policies:{name}", "args": args}


@pytest.fixture(autouse=True)
def fresh_policies():
    policies.SEEN.clear()
    policies.DENIED.clear()


@pytest.fixture
def launch(start):
    """As `start`, with a router that is made once the workers' urls are known."""

    async def launch(router, *args, **settings):
        fleet = await start(*args, run=False, **settings)
        config = fleet.config
        fleet.config = lambda settings: config(settings) | {"router": router(fleet)}
        for worker in fleet.workers:
            await worker.start()
        await fleet.launch().ready()
        return fleet

    return launch


@pytest.fixture
def isolated(launch):
    """Three workers of each role. `post` may use only the last two of each."""

    async def isolated(engine="trtllm", router="round_robin", **settings):
        block = {"type": router, "filters": [plugin("Named")]}
        fleet = await launch(lambda _: block, engine, 3, 3, **settings)
        fleet.own = [*fleet.context[1:], *fleet.generation[1:]]
        fleet.proxy.http.headers["x-workers"] = " ".join(worker.url for worker in fleet.own)
        return fleet

    return isolated


async def assert_isolated(fleet):
    await fleet.settled()
    assert (fleet.p.calls, fleet.d.calls) == ([], [])


def calls(workers):
    return [len(worker.calls) for worker in workers]


async def test_a_plugin_sees_the_model_chosen_headers_load_and_cache_hit(start):
    fleet = await start(router={"filters": plugin("Recorder", headers=["X-Tenant", "x-absent"])})
    post, go = await held_stream(fleet, fleet.d)
    (await fleet.post(LONG)).ok()
    policies.SEEN.clear()
    headers = [(b"x-tenant", "Zoë".encode()), (b"x-tenant", b"b"), (b"authorization", b"secret")]
    (await fleet.post(LONG | {"prompt": [5] * 70}, headers=headers)).ok()
    go.set()
    await post

    seen = {workers[0].role: (request, workers[0]) for request, workers in policies.SEEN}
    for role, worker, load in (("context", fleet.p, 0), ("generation", fleet.d, 1)):
        request, view = seen[role]
        assert (request.model, request.prompt_tokens) == ("m", 70)
        assert request.headers == {"X-Tenant": "Zoë, b"}
        assert (view.url, view.requests_in_flight, view.cached_tokens) == (worker.url, load, 64)
        assert (view.bytes_in_flight > 0) == bool(load)


@pytest.mark.parametrize("router", ROUTERS)
async def test_a_scorer_is_added_to_a_built_in_policy(launch, router):
    def block(fleet):
        return {"type": router, "scorers": [plugin("Prefer", url=fleet.context[2].url)]}

    fleet = await launch(block, context=3)
    for number in range(4):
        (await fleet.post(PROMPT | {"prompt": str(number)})).ok()
    assert calls(fleet.context) == [0, 0, 4]


@pytest.mark.parametrize(("weight", "expected"), [(0.5, [1, 1]), (1.5, [2, 0])])
async def test_its_weight_sets_it_against_the_built_in_cost(launch, weight, expected):
    def block(fleet):
        scorer = plugin("Prefer", url=fleet.d.url) | {"weight": weight}
        return {"type": "load_balancing", "scorers": [scorer]}

    fleet = await launch(block, generation=2)
    post, go = await held_stream(fleet, fleet.d)
    (await fleet.post(PROMPT)).ok()
    go.set()
    await post
    assert calls(fleet.generation) == expected


@pytest.mark.parametrize("fault", [*policies.FAULTS, "hook"])
async def test_a_faulty_scorer_is_skipped_and_logged_once(launch, caplog, fault):
    def block(fleet):
        return {"scorers": [plugin("Faulty"), plugin("Prefer", url=fleet.context[1].url)]}

    fleet = await launch(block, context=2)
    for _ in range(3):
        (await fleet.post(PROMPT, headers={"x-fault": fault})).ok()
    assert calls(fleet.context) == [0, 3]
    logged = [each for each in caplog.records if "policies:Faulty failed" in each.getMessage()]
    assert [each.levelno for each in logged] == [logging.WARNING] * 2  # one for each pool
    assert all(each.exc_info for each in logged)


@pytest.mark.parametrize("role", ["context_servers", "generation_servers"])
async def test_a_faulty_filter_gives_503_before_any_worker_is_called(start, caplog, role):
    fleet = await start(run=False)
    config = fleet.config({})
    config[role]["router"] = {"filters": [plugin("Faulty")]}
    fleet.config = lambda _: config
    for worker in fleet.workers:
        await worker.start()
    await fleet.launch().ready()
    for fault in policies.FAULTS:
        result = await fleet.post(PROMPT, headers={"x-fault": fault})
        assert "see the proxy's log" in result.refused(503)
        assert result.error["code"] == "filter_failed"
    assert calls(fleet.workers) == [0, 0]
    (await fleet.post(PROMPT)).ok()
    [logged] = [each for each in caplog.records if each.levelno == logging.ERROR]
    assert "policies:Faulty failed in keep()" in logged.getMessage()
    caplog.clear()


@every_engine
@pytest.mark.parametrize("allowed", [0, 1], ids=["no generation worker", "no context worker"])
async def test_a_filter_that_keeps_nothing_gives_503(isolated, engine, allowed):
    fleet = await isolated(engine)
    headers = {"x-workers": (fleet.p, fleet.d)[allowed].url}
    for body in (PROMPT, MESSAGES | TEN, PROMPT | {"n": 2}):
        result = await fleet.post(body, headers=headers)
        assert ("generation", "context")[allowed] in result.refused(503)
        assert result.error["code"] == "no_eligible_worker"
    await assert_isolated(fleet)


@pytest.mark.parametrize("router", ROUTERS)
async def test_samples_and_prompt_lists_stay_isolated(isolated, router):
    fleet = await isolated(router=router)
    (await fleet.post(PROMPT | {"n": 4, "prompt": ["a", "b", "c"]})).ok()
    assert sum(calls(fleet.own)) == 24
    await assert_isolated(fleet)


async def test_a_conversation_is_not_pinned_past_a_filter(isolated):
    fleet = await isolated(router="conversation")
    for pair in zip(fleet.context[1:], fleet.generation[1:], strict=True):
        headers = {"x-session-id": "one", "x-workers": " ".join(each.url for each in pair)}
        (await fleet.post(PROMPT, headers=headers)).ok()
    assert calls(fleet.own) == [1, 1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("role", ["context", "generation"])
@pytest.mark.parametrize("fault", [resets, replies({}, 500), replies({}, 400), "down"])
async def test_retries_stay_isolated_and_end(isolated, role, fault):
    fleet = await isolated()
    fleet.may_strand = True

    async def fails(call):
        await fault(call)

    for worker in getattr(fleet, role)[1:]:
        worker.serve = fails
        if fault == "down":
            await worker.stop()
    assert (await fleet.post(PROMPT)).status >= 400
    await assert_isolated(fleet)


async def test_a_retry_that_has_nowhere_else_to_go_is_not_repeated(isolated):
    fleet = await isolated()
    only = fleet.context[1]
    only.script.append(replies({}, 500))
    headers = {"x-workers": f"{only.url} {fleet.generation[1].url}"}
    assert (await fleet.post(PROMPT, headers=headers)).status >= 500
    assert len(only.calls) == 1


@every_engine
async def test_a_resumed_stream_stays_isolated(isolated, engine):
    fleet, body = await isolated(engine), MESSAGES | TEN
    dies(fleet.generation[1], 3)
    assert_undisturbed(await fleet.post(body), body)
    assert (await fleet.proxy.info())["resumed_streams"] == 1
    await assert_isolated(fleet)


async def test_the_tokenizing_that_a_resume_needs_stays_isolated(isolated):
    fleet, body = await isolated("sglang"), PROMPT | TEN | {"prompt": [5, 6, 7]}
    dies(fleet.generation[1], 4)
    assert_undisturbed(await fleet.post(body), body)
    assert fleet.generation[2].calls[0].path == "/tokenize"
    await assert_isolated(fleet)


@pytest.mark.parametrize("engine", ["trtllm", "vllm"])
async def test_the_release_of_an_unused_handoff_stays_isolated(isolated, engine):
    fleet = await isolated(engine)
    context, left = fleet.context[1], asyncio.Event()

    async def answers_late(call):
        await left.wait()
        await context.serve(call)

    context.script.append(answers_late)
    post = asyncio.ensure_future(fleet.post(PROMPT))
    await until(lambda: context.open)
    post.cancel()
    await until(lambda: _is_idle(fleet))
    left.set()
    await until(lambda: sum(calls(fleet.generation)))
    await assert_isolated(fleet)


async def _is_idle(fleet):
    return (await fleet.proxy.info())["admitted_requests"] == 0


async def test_skipping_the_context_leg_skips_no_filter(isolated):
    conditional = {"max_local_prefill_length": 1}
    fleet = await isolated(router="kv_cache_aware", conditional_disagg_config=conditional)
    everyone = {"x-workers": f"{fleet.p.url} {fleet.d.url}"}
    for _ in range(2):
        (await fleet.post(LONG, headers=everyone)).ok()
    assert calls([fleet.p, fleet.d]) == [1, 2]  # the second was cached, and skipped its prefill
    (await fleet.post(LONG, headers={"x-workers": fleet.d.url})).refused(503)
    (await fleet.post(LONG)).ok()
    assert calls([fleet.p, fleet.d]) == [1, 2]


async def test_a_queued_prompt_is_filtered_when_it_is_sent(start):
    fleet = await start(router={"type": "kv_cache_aware", "filters": [plugin("Deny")]})
    queue = fleet.proxy.pool.router.queue
    queue.backlog.concurrency = 1  # as it learns under load
    fleet.p.script.append(hangs)
    async with fleet.proxy.leaving(PROMPT | {"prompt": [1] * 100_000}):
        await until(lambda: fleet.p.open)
        waiting = asyncio.ensure_future(fleet.post(PROMPT | {"prompt": [2] * 2000}))
        await until(lambda: queue.queued == 1)
        policies.DENIED.add(fleet.p.url)
    (await waiting).refused(503)
    assert len(fleet.p.calls) == 1
    policies.DENIED.clear()


async def test_relayed_routes_stay_isolated(isolated):
    fleet = await isolated("vllm")
    http = fleet.proxy.http
    for _ in range(4):
        assert (await http.post("/tokenize", json=PROMPT)).status_code == 200
    refused = await http.post("/tokenize", json=PROMPT, headers={"x-workers": "none"})
    assert refused.status_code == 503
    assert (await http.get("/v1/models", headers={"x-workers": "none"})).status_code == 200
    await assert_isolated(fleet)


@pytest.mark.skipif(sys.platform != "linux", reason="it looks for processes in /proc")
async def test_hooks_hear_of_every_process_with_its_headers(run, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
    fleet = await run(3, router="tests.api.policies:Sticky")

    async def served_by(user):
        before = calls(fleet.context)
        fleet.proxy.http.headers["x-user"] = user
        (await fleet.post(PROMPT)).ok()
        return [now > then for now, then in zip(calls(fleet.context), before, strict=True)]

    for user in "ab":
        first = await served_by(user)
        await fleet.proxy.agree()
        assert [await served_by(user) for _ in range(MANY)] == [first] * MANY
