"""A tenant's usage is what its clients saw, once for each request."""

import logging

import pytest

from tests.proxy.tenants.callers import A, B, keyed
from tests.support.harness import MESSAGES, PROMPT, STREAM, every_engine, every_stack
from tests.support.scrape import scrape
from tests.support.scripted.model import prompt_ids, usage
from tests.support.scripted.server import hangs, replies, resets, streams
from tests.support.scripted.vllm import error
from tests.support.streams import TEN, assert_undisturbed, dies
from tests.support.waiting import until
from tests.support.wire import connect

LENGTH = len(prompt_ids(PROMPT))


async def used(fleet, requests=1, tenant="a"):
    """Its prompt, cached and output tokens, once that many requests have ended."""

    async def ended():
        found = await scrape(fleet)
        return found("disagg_tenant_requests_total", tenant=tenant) == requests and found

    found = await until(ended)
    kinds = ("prompt", "cached", "output")
    return tuple(found(f"disagg_tenant_{k}_tokens_total", tenant=tenant, model="m") for k in kinds)


@every_engine
async def test_it_is_the_usage_in_the_answer(shared, engine, body, caplog):
    caplog.set_level(logging.INFO, "disagg_server")
    fleet = await shared(engine, proxy={"access_log": True})
    fleet.p.cached, length = 3, len(prompt_ids(body))
    assert (await fleet.post(body, headers=A)).ok().usage == usage(length, 4, 3)
    assert await used(fleet) == (length, 3, 4)
    assert await used(fleet, 0, "b") == (0, 0, 0)
    [line] = [each.fields for each in caplog.records if each.message == "Request ended"]
    expected = {"prompt_tokens": length, "cached_tokens": 3, "output_tokens": 4}
    assert line.items() >= (expected | {"tenant": "a", "model": "m"}).items()


@pytest.mark.parametrize("stream", [False, True])
async def test_responses_and_messages(shared, stream):
    fleet = await shared()
    fleet.p.cached, http = 3, fleet.proxy.http
    body = {"model": "m", "input": "Hi", "stream": stream}
    await http.post("/v1/responses", json=body, headers=A)
    await http.post("/v1/messages", json=MESSAGES | {"stream": stream}, headers=B)
    assert await used(fleet) == await used(fleet, 1, "b") == (len(prompt_ids(MESSAGES)), 3, 4)


@every_engine
@pytest.mark.parametrize("fields", [{}, {"n": 2}, {"stream_options": {"include_usage": False}}])
async def test_a_stream_that_asks_for_no_usage_gets_none_and_is_counted(shared, engine, fields):
    fleet = await shared(engine)
    result = (await fleet.post(PROMPT | {"stream": True} | fields, headers=A)).ok()
    assert all(part["choices"] and "usage" not in part for part in result.parts)
    assert await used(fleet) == (LENGTH, 0, 4 * fields.get("n", 1))


async def test_several_tokens_in_one_event_all_count(shared):
    fleet = await shared()

    async def in_one_event(call):
        answer = await fleet.d.collect(call)
        await call.stream([answer.token("".join(answer.tokens), "length"), answer.chunks()[-1]])

    fleet.d.script.append(in_one_event)
    (await fleet.post(PROMPT | {"stream": True, "return_token_ids": False}, headers=A)).ok()
    assert await used(fleet) == (LENGTH, 0, 4)


@every_engine
async def test_retries_and_resumes_add_nothing(shared, engine):
    fleet = await shared(engine, 2, 2)
    dies(fleet.d, after=3)
    assert_undisturbed(await fleet.post(PROMPT | TEN, headers=A), PROMPT | TEN)
    fleet.p.script.append(resets)
    for _ in range(2):
        (await fleet.post(PROMPT, headers=A)).ok()
    assert await used(fleet, 3) == (3 * LENGTH, 0, 18)


async def leaves_after(fleet, body, events):
    async with connect(fleet.proxy.port) as wire:
        wire.send(keyed(body, "a"))
        for _ in range(events):
            await wire.reader.readuntil(b"data: ")


@every_stack
@every_engine
async def test_a_client_that_leaves_counts_for_what_it_was_sent(shared, engine):
    fleet = await shared(engine)
    fleet.p.cached = 2
    dies(fleet.d, after=3, how="stall")
    async with connect(fleet.proxy.port) as wire:
        wire.send(keyed(PROMPT | TEN, "a"))
        for _ in range(3):
            await wire.reader.readuntil(b"data: ")
        await until(lambda: fleet.proxy.in_flight() == 1)  # the context leg has ended
    assert await used(fleet) == (LENGTH, 2, 3)


@pytest.mark.parametrize(("fields", "resent"), [({}, 0), ({"seed": 1}, 3)], ids=["on", "replayed"])
async def test_a_client_that_leaves_after_a_resume(shared, fields, resent):
    fleet = await shared("vllm", 1, 2)
    dies(fleet.d, after=3)
    dies(fleet.generation[1], after=resent + 2, how="stall")
    await leaves_after(fleet, PROMPT | TEN | fields, 5)
    assert await used(fleet) == (LENGTH, 0, 5)


async def test_samples_that_are_left_share_their_prompt(shared):
    fleet = await shared()
    for _ in range(4):
        dies(fleet.d, after=2, how="stall")
    await leaves_after(fleet, PROMPT | TEN | {"n": 2, "prompt": ["ab", "cde"]}, 8)
    assert await used(fleet) == (5, 0, 8)


async def test_leaving_before_the_answer_counts_only_a_finished_prefill(shared):
    fleet = await shared()
    fleet.may_strand = True
    for count, (worker, tokens) in enumerate([(fleet.p, 0), (fleet.d, LENGTH)], 1):
        worker.script.append(hangs)
        async with connect(fleet.proxy.port) as wire:
            wire.send(keyed(PROMPT, "a"))
            await until(lambda worker=worker: worker.open)
        assert await used(fleet, count) == (tokens, 0, 0)


async def test_a_failure_counts_only_if_the_client_had_some_of_the_answer(shared):
    fleet = await shared(max_retries=0)
    fleet.may_strand = True
    fleet.d.script.append(replies(error("no", 500), 500))
    (await fleet.post(PROMPT | STREAM, headers=A)).refused(500)
    assert await used(fleet) == (0, 0, 0)
    dies(fleet.d, after=3)
    (await fleet.post(PROMPT | TEN, headers=A)).cut()
    assert await used(fleet, 2) == (LENGTH, 0, 3)


async def test_a_relayed_route_counts_for_the_usage_in_its_reply(shared):
    fleet = await shared(proxy={"relay_paths": ["/v1/embeddings"]})
    fleet.p.script.append(replies({"usage": {"prompt_tokens": 7}}))
    fleet.p.script.append(streams({"usage": usage(10, 5, 2)}, {"usage": None}))
    fleet.p.script.append(replies({"usage": "none"}))
    for _ in range(3):
        await fleet.proxy.http.post("/v1/embeddings", json={}, headers=A)
    assert await used(fleet, 3) == (17, 2, 5)


async def test_no_client_adds_a_label_value(shared):
    fleet = await shared("trtllm")
    before = (await scrape(fleet)).series
    (await fleet.post(PROMPT | {"model": "made-up"}, headers=A | {"x-tenant": "made-up"})).ok()
    assert (await scrape(fleet)).series == before
