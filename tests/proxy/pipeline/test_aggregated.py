"""Whole requests on the generation workers: always, or while the context pool is down."""

import asyncio

import pytest

from disagg_server.common.config.load import parse_config
from disagg_server.common.core.errors import StartupError
from tests.support.harness import MESSAGES, PROMPT
from tests.support.scripted.model import Answer, expected_text, limit, prompt_ids, words
from tests.support.streams import TEN, assert_undisturbed
from tests.support.waiting import loop_turns, until

NO_CONTEXT = {"context_servers": {"num_instances": 0}}
FALLBACK = {"fallback_to_aggregated": True, "health_interval": 0.05}
HANDOFF_FIELDS = {"disaggregated_params", "kv_transfer_params", "bootstrap_room"}


def answer_to(body):
    return Answer(body, words(prompt_ids(body), limit(body), body.get("seed")))


def cut_after(worker, tokens):
    async def handler(call):
        answer = answer_to(call.body)
        await call.start_stream()
        for chunk in answer.chunks()[: tokens + answer.chat]:
            await call.event(chunk)
        await loop_turns()
        call.reset()

    worker.script.append(handler)


@pytest.fixture
def aggregated(start):
    async def aggregated(engine, generation=2, **settings):
        fleet = await start(engine, 0, generation, run=False, **NO_CONTEXT, **settings)
        for worker in fleet.workers:
            if engine == "sglang":
                worker.pages["/server_info"] = (200, {"disaggregation_mode": "null"})
                worker.mode = "null"
            await worker.start()
        await fleet.launch().ready()
        fleet.check_after = True
        return fleet

    return aggregated


@pytest.mark.parametrize("engine", ["trtllm", "vllm", "sglang"])
async def test_a_request_goes_whole_to_one_worker(aggregated, engine, body):
    fleet = await aggregated(engine)
    assert (await fleet.post(body)).ok().text == expected_text(body)
    assert [HANDOFF_FIELDS & sent.keys() for w in fleet.workers for sent in w.bodies] == [set()]
    assert (await fleet.proxy.info())["skipped_prefills"] == {"aggregated": 1}


@pytest.mark.parametrize("engine", ["trtllm", "vllm", "sglang"])
@pytest.mark.parametrize("body", [PROMPT | TEN, MESSAGES | TEN], ids=["text", "chat"])
@pytest.mark.parametrize("after", [1, 9])
async def test_a_cut_stream_is_resumed(aggregated, engine, body, after):
    fleet = await aggregated(engine)
    cut_after(fleet.d, after)
    assert_undisturbed(await fleet.post(body), body)
    assert (await fleet.proxy.info())["resumed_streams"] == 1


async def test_prompts_with_one_prefix_meet_even_while_the_first_runs(aggregated):
    fleet = await aggregated("vllm", 4, router="kv_cache_aware")
    for worker in fleet.workers:
        worker.thawed.clear()
    bodies = [PROMPT | {"prompt": "A long shared document. " * 100 + end} for end in "ab"]
    posts = [asyncio.ensure_future(fleet.post(body)) for body in bodies]
    await until(lambda: fleet.proxy.in_flight() == 2)
    assert sorted(worker.in_flight for worker in fleet.proxy.workers()) == [0, 0, 0, 2]
    for worker in fleet.workers:
        worker.thawed.set()
    assert all(result.ok() for result in await asyncio.gather(*posts))


async def test_an_sglang_decode_worker_is_refused(start):
    fleet = await start("sglang", 0, run=False, **NO_CONTEXT)
    await fleet.d.start()
    with pytest.raises(StartupError, match="Start it without that flag"):
        await fleet.launch().ready()


def test_any_other_source_of_workers_may_yet_bring_context_workers():
    assert parse_config(NO_CONTEXT).config.aggregated
    assert not parse_config(NO_CONTEXT | {"proxy": {"admin_key": "k"}}).config.aggregated
    assert not parse_config({}).config.aggregated


@pytest.mark.parametrize("engine", ["trtllm", "generation_first", "vllm"])
async def test_the_fallback_lasts_as_long_as_the_context_pool_is_down(start, engine):
    fleet = await start(engine, proxy=FALLBACK)
    await fleet.p.stop()
    for _ in range(2):  # before the proxy has noticed, and after
        assert (await fleet.post(PROMPT)).ok().text == expected_text(PROMPT)
        await until(fleet.proxy.ejected)
    assert (await fleet.proxy.http.get("/health")).status_code == 200
    cut_after(fleet.d, 3)
    assert_undisturbed(await fleet.post(PROMPT | TEN), PROMPT | TEN)

    await fleet.p.start()
    await until(lambda: not fleet.proxy.ejected())
    (await fleet.post(PROMPT)).ok()
    assert len(fleet.p.calls) == 1


async def test_sglang_cannot_fall_back_and_says_so(start):
    fleet = await start("sglang", proxy=FALLBACK)
    [warning] = (await fleet.proxy.info())["warnings"]
    assert "has no effect" in warning
    await fleet.p.stop()
    await until(fleet.proxy.ejected)
    (await fleet.post(PROMPT)).refused(503)
    await fleet.p.start()
    await until(fleet.proxy.is_ready)
