"""Requests and tokens a minute, and requests at once: in one process and across several."""

import asyncio
import os
import signal
import sys
from collections import Counter
from contextlib import AsyncExitStack

import pytest

from disagg_server.proxy.tenants.accounts import NOTHING, Account, Usage
from tests.proxy.tenants.callers import OPERATOR, A, B, key, keyed, tenants
from tests.support.harness import MESSAGES, PROMPT, STREAM, every_stack
from tests.support.program import MANY
from tests.support.waiting import until
from tests.support.wire import connect, hold, refusals

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it looks for processes in /proc")


def limits(result, unit):
    headers = result.response.headers
    return [headers[f"x-ratelimit-{what}-{unit}"] for what in ("limit", "remaining", "reset")]


@every_stack
async def test_a_minutes_requests_may_be_spent_at_once(shared, clock):
    fleet = await shared(a={"requests_per_minute": 3})
    assert limits((await fleet.post(PROMPT, headers=A)).ok(), "requests") == ["3", "2", "20s"]
    streamed = (await fleet.post(PROMPT | STREAM, headers=A)).ok()
    assert limits(streamed, "requests") == ["3", "1", "40s"]
    relayed = await fleet.proxy.http.post("/tokenize", json=PROMPT, headers=A)
    assert relayed.headers["x-ratelimit-reset-requests"] == "1m0s"

    await clock.advance(5.5)
    refused = await fleet.post(PROMPT, headers=A)
    assert "3 requests a minute" in refused.refused(429)
    assert refused.error["code"] == "rate_limit_exceeded"
    assert limits(refused, "requests") == ["3", "0", "55s"]
    assert refused.response.headers["retry-after"] == "15"
    for path in ("/tokenize", "/v1/messages"):
        reply = await fleet.proxy.http.post(path, json=MESSAGES, headers=A)
        assert (reply.status_code, reply.json()["error"]["type"]) == (429, "rate_limit_error")
    assert (
        "x-ratelimit-limit-requests" not in (await fleet.post(PROMPT, headers=B)).response.headers
    )

    await clock.advance(14)
    (await fleet.post(PROMPT, headers=A)).refused(429)
    await clock.advance(1)
    (await fleet.post(PROMPT, headers=A)).ok()
    assert await refusals(fleet.proxy) == {"rate_limit_exceeded": 4}


async def test_tokens_are_settled_by_the_usage_and_a_debt_is_paid_off(shared, clock):
    fleet = await shared(a={"tokens_per_minute": 60})
    (await fleet.post(PROMPT | {"max_tokens": 82}, headers=A)).ok()  # 90 with its prompt
    await clock.advance(0.5)
    refused = await fleet.post(PROMPT, headers=A)
    assert "60 tokens a minute" in refused.refused(429)
    assert limits(refused, "tokens") == ["60", "0", "1m30s"]
    assert refused.response.headers["retry-after"] == "31"
    await clock.advance(31)
    (await fleet.post(PROMPT, headers=A)).ok()


async def test_prompts_in_flight_hold_their_tokens(shared, clock):
    fleet = await shared(a={"tokens_per_minute": 1000})
    release = hold(fleet.p)
    padded = asyncio.create_task(fleet.post(PROMPT | {"user": "x" * 8000}, headers=A))
    await until(lambda: fleet.p.open)
    (await fleet.post(PROMPT, headers=A)).refused(429)
    release.set()
    (await padded).ok()
    assert int(limits((await fleet.post(PROMPT, headers=A)).ok(), "tokens")[1]) > 950


@every_stack
async def test_a_slot_comes_back_however_its_request_ends(shared):
    fleet = await shared(a={"max_concurrent_requests": 1}, proxy={"max_body_bytes": 1000})

    async def is_admitted():
        return (await fleet.post(PROMPT, headers=A)).status == 200

    async with connect(fleet.proxy.port) as wire:
        wire.send(keyed(PROMPT, "a")[:-1])  # an upload takes a slot too
        await until(lambda: fleet.proxy.app.handler.bodies.buffered)
        assert "1 requests at once" in (await fleet.post(PROMPT, headers=A)).refused(429)
        (await fleet.post(PROMPT, headers=B)).ok()
    await until(is_admitted)
    (await fleet.post({}, headers=A)).refused(400)
    (await fleet.post(PROMPT | {"prompt": "x" * 1000}, headers=A)).refused(413)
    assert await is_admitted()


async def test_a_request_that_the_proxy_turns_away_costs_no_quota(shared, clock):
    full = {"max_concurrent_requests": 1, "max_queued_requests": 0}
    fleet = await shared(a={"requests_per_minute": 1}, proxy=full)
    release = hold(fleet.p)
    running = asyncio.create_task(fleet.post(PROMPT))
    await until(lambda: fleet.p.open)
    for _ in range(2):
        assert (await fleet.post(PROMPT, headers=A)).error["code"] == "queue_full"
    release.set()
    await running
    (await fleet.post(PROMPT, headers=A)).ok()


def test_other_processes_claims_do_not_lengthen_the_wait():
    account = Account("a")
    account.requests.resize(5, 0)
    account.merge(("", 1), Usage((8, 0, 8), NOTHING, (8, 0)), 0)
    assert account.requests.seconds_until_room() == pytest.approx(12)
    assert b"reset-requests: 1m0s" in account.header_lines()


@pytest.mark.parametrize(("spent", "seconds"), [(30, 0), (6000, 1), (6060, 61)])
def test_a_lowered_limit_makes_no_new_debt(spent, seconds):
    tokens = Account("a").tokens
    tokens.resize(6000, 0)
    tokens.spend(spent, 0)
    tokens.resize(60, 0)
    assert tokens.seconds_until_room() == seconds


async def several(run, **quotas):
    settings = {"api_keys": [OPERATOR], "hold_prefills": False, **tenants(a=quotas)}
    fleet = await run(ready=False, proxy=settings)
    fleet.proxy.http.headers.update(key(OPERATOR))
    await fleet.proxy.agree(lambda info: info["is_ready"] and info["processes"] == 2)
    return fleet


async def burst(fleet, stack, count):
    """Requests that are all written in one turn of the loop. Each task gives a status."""
    port = fleet.proxy.http.base_url.port
    wires = [await stack.enter_async_context(connect(port)) for _ in range(count)]
    for wire in wires:
        wire.send(keyed(PROMPT, "a"))

    async def status(wire):
        return (await wire.answer()).status

    return [asyncio.create_task(status(wire)) for wire in wires]


async def status(fleet):
    return (await fleet.proxy.http.post("/v1/completions", json=PROMPT, headers=A)).status_code


@linux_only
async def test_processes_share_a_minutes_quota_and_a_new_one_has_no_more(run):
    fleet = await several(run, requests_per_minute=1)
    async with AsyncExitStack() as stack:
        assert Counter(await asyncio.gather(*await burst(fleet, stack, 40))) == {200: 1, 429: 39}
    old = fleet.proxy.children()
    for pid in old:
        os.kill(pid, signal.SIGKILL)
    await until(lambda: len(set(fleet.proxy.children()) - set(old)) == 2)
    assert {await status(fleet) for _ in range(MANY)} == {429}


@linux_only
async def test_processes_share_the_tokens(run):
    fleet = await several(run, tokens_per_minute=10)
    body = PROMPT | {"max_tokens": 100}
    assert (await fleet.proxy.http.post("/v1/completions", json=body, headers=A)).is_success
    await fleet.proxy.synced()
    assert {await status(fleet) for _ in range(MANY)} == {429}


@linux_only
async def test_processes_share_the_slots_and_a_dead_one_frees_its_own(run):
    fleet = await several(run, max_concurrent_requests=5)
    for _ in range(3):
        release = hold(fleet.p, 5)
        async with AsyncExitStack() as stack:
            tasks = await burst(fleet, stack, 40)
            await until(lambda tasks=tasks: sum(t.done() for t in tasks) + fleet.p.open == 40)
            release.set()
            assert Counter(await asyncio.gather(*tasks)) == {200: 5, 429: 35}
        await fleet.proxy.synced()

    release = hold(fleet.p, 5)
    async with AsyncExitStack() as stack:
        tasks = await burst(fleet, stack, 5)
        await until(lambda: fleet.p.open == 5)
        for pid in fleet.proxy.children():
            os.kill(pid, signal.SIGKILL)
        await asyncio.gather(*tasks, return_exceptions=True)
    release.set()

    async def is_admitted():
        return await status(fleet) == 200

    await until(is_admitted)
