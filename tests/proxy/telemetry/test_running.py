"""Metrics move while a request runs, never fall, and end as if nobody had looked."""

import asyncio

import pytest

from disagg_server.proxy.telemetry.histogram import (
    INTER_TOKEN,
    Histogram,
    counts_by_middle,
    counts_within,
)
from disagg_server.proxy.telemetry.metrics import Metrics
from disagg_server.proxy.telemetry.record import OK, LegRecord, RequestRecord
from tests.proxy.tenants.callers import A
from tests.support.harness import MESSAGES, PROMPT, STREAM, every_engine
from tests.support.scrape import scrape
from tests.support.scripted.model import prompt_ids
from tests.support.scripted.server import replies
from tests.support.scripted.vllm import error
from tests.support.streams import TEN, pauses
from tests.support.waiting import loop_turns, until

LENGTH = len(prompt_ids(PROMPT))


def tenant_tokens(got):
    kinds = ("prompt", "cached", "output")
    return tuple(got(f"disagg_tenant_{kind}_tokens_total", tenant="a") for kind in kinds)


async def once_output_is(fleet, tokens):
    async def reached():
        got = await scrape(fleet)
        assert got("disagg_output_tokens_total") <= tokens
        return got("disagg_output_tokens_total") == tokens and got

    return await until(reached)


@every_engine
async def test_a_stream_is_counted_as_it_goes_and_only_once(shared, engine):
    fleet = await shared(engine)
    fleet.p.cached, go = 3, pauses(fleet.d, 20)
    post = asyncio.create_task(fleet.post(PROMPT | STREAM | {"max_tokens": 30}, headers=A))
    await once_output_is(fleet, 20)
    await until(lambda: fleet.proxy.in_flight() == 1)  # the context leg has ended
    running = await scrape(fleet)
    assert tenant_tokens(running) == (LENGTH, 3, 20)
    assert running("disagg_requests_total") == 0
    assert running("disagg_inter_token_seconds_count") >= 10
    go.set()
    (await post).ok()

    ended = await scrape(fleet)
    assert tenant_tokens(ended) == (LENGTH, 3, 30)
    assert ended("disagg_output_tokens_total") == 30
    assert ended("disagg_inter_token_seconds_count") == 29
    assert ended("disagg_worker_legs_total") == 2
    for got in (running, ended):
        assert got("disagg_worker_prompt_tokens_total") == LENGTH
        for name in ("queue", "prefill", "handoff", "first_token", "model_first_token"):
            assert got(f"disagg_{name}_seconds_count") == 1


@every_engine
@pytest.mark.parametrize("body", [PROMPT, MESSAGES], ids=["completion", "chat"])
async def test_a_resumed_stream_counts_each_token_once(shared, engine, body):
    fleet = await shared(engine, 1, 2)
    fleet.may_strand = True
    cut, go = pauses(fleet.d, 4, then_dies=True), pauses(fleet.generation[1], 3)
    post = asyncio.create_task(fleet.post(body | TEN, headers=A))
    await once_output_is(fleet, 4)
    cut.set()
    running = await once_output_is(fleet, 7)
    assert running("disagg_resumed_streams_total") == 1
    go.set()
    (await post).ok()
    ended = await scrape(fleet)
    assert tenant_tokens(ended) == (len(prompt_ids(body)), 0, 10)
    assert ended("disagg_resumed_streams_total") == ended("disagg_first_token_seconds_count") == 1


async def test_a_prefill_that_leads_to_no_answer_costs_its_tenant_nothing(shared):
    fleet = await shared()
    fleet.may_strand = True

    async def refuses_after_a_scrape(call):
        assert (await scrape(fleet))("disagg_worker_prompt_tokens_total") == LENGTH
        await replies(error("No."), 400)(call)

    fleet.d.script.append(refuses_after_a_scrape)
    (await fleet.post(PROMPT | STREAM, headers=A)).refused(400)
    assert tenant_tokens(await scrape(fleet)) == (0, 0, 0)


async def test_output_held_back_for_a_prompt_that_is_then_refused_is_not_counted(shared):
    fleet = await shared()
    fleet.may_strand = True
    pauses(fleet.d, 3)

    async def refuses_after_a_scrape(call):
        await until(lambda: has_first_token(fleet))
        await loop_turns()
        await scrape(fleet)
        await replies(error("No."), 400)(call)

    fleet.d.script.append(refuses_after_a_scrape)
    (await fleet.post(PROMPT | TEN | {"prompt": ["a", "b"]}, headers=A)).refused(400)
    assert tenant_tokens(await scrape(fleet)) == (0, 0, 0)


async def has_first_token(fleet):
    return (await scrape(fleet))("disagg_first_token_seconds_count")


async def test_samples_add_up(shared):
    fleet = await shared()
    go = pauses(fleet.d, 3)
    post = asyncio.create_task(fleet.post(PROMPT | TEN | {"n": 2}, headers=A))
    await once_output_is(fleet, 10 + 3)
    go.set()
    (await post).ok()
    assert tenant_tokens(await scrape(fleet)) == (LENGTH, 0, 20)


async def test_a_usage_below_the_count_of_events_is_made_up_later(shared):
    fleet = await shared()

    async def understates(call):
        *chunks, last = (await fleet.d.collect(call)).chunks()
        await call.start_stream()
        for chunk in chunks:
            await call.event(chunk)
        await once_output_is(fleet, 10)
        await call.event(last | {"usage": last["usage"] | {"completion_tokens": 8}})
        await call.event("[DONE]")
        await call.end_stream()

    fleet.d.script.append(understates)
    (await fleet.post(PROMPT | TEN, headers=A)).ok()
    assert tenant_tokens(await scrape(fleet))[2] == 10
    (await fleet.post(PROMPT, headers=A)).ok()
    got = await scrape(fleet)
    assert tenant_tokens(got)[2] == got("disagg_output_tokens_total") == 8 + 4


def test_a_wait_in_the_workers_queue_is_one_long_gap():
    leg = LegRecord("generation", "w", 1, 1, 1, 0, 1, None, 0, False, outcome=OK, outputs=102)
    leg.first_output_at, leg.decoding_at, leg.ended_at = 2, 5, 6.01
    metrics = Metrics([])
    metrics.add(RequestRecord(b"id", "chat", 1, [leg], [], True, stream=True, status=200))
    gaps = counts_by_middle(metrics.totals()["seconds"]["inter_token"])
    assert gaps == [(pytest.approx(0.0101, rel=0.025), 100), (pytest.approx(3, rel=0.025), 1)]


def test_narrow_buckets_add_up_to_the_wide_ones():
    times = [bound * factor for bound in INTER_TOKEN for factor in (0.99, 1, 1.01)]
    histogram = Histogram()
    for seconds in times:
        histogram.observe(seconds)
    assert counts_within(INTER_TOKEN, histogram.totals()) == [2, *[3] * (len(INTER_TOKEN) - 1), 1]
