"""A tenant has one quota, however many replicas there are."""

import asyncio
from collections import Counter

import pytest

from disagg_server.proxy.tenants.accounts import Account
from tests.proxy.tenants.callers import OPERATOR, A, key, tenants
from tests.support.harness import PROMPT
from tests.support.waiting import until
from tests.support.wire import hold


@pytest.fixture
def limited(replicas):
    async def limited(count=2, **quotas):
        settings = {"api_keys": [OPERATOR], "hold_prefills": False, **tenants(a=quotas)}
        return await replicas(count, proxy=settings, headers=key(OPERATOR))

    return limited


@pytest.fixture
def no_refill(monkeypatch):
    """A minute's quota then lasts, however slow the machine is."""
    monkeypatch.setattr("disagg_server.proxy.tenants.accounts._MINUTE", 10**9)


async def status(proxy, body=PROMPT):
    return (await proxy.http.post("/v1/completions", json=body, headers=A)).status_code


async def admitted(proxies, each, body=PROMPT):
    """Of so many requests to each replica, from three clients each."""

    async def client(proxy):
        return [await status(proxy, body) for _ in range(each // 3)]

    found = await asyncio.gather(*(client(proxy) for proxy in proxies for _ in range(3)))
    statuses = Counter(status for statuses in found for status in statuses)
    assert statuses.keys() <= {200, 429}
    return statuses[200]


async def test_requests_are_shared_exactly_and_a_new_replica_has_no_more(limited, no_refill):
    all = await limited(3, requests_per_minute=50)
    assert await admitted(all[:1], 30) == 30  # more than a third
    assert await admitted(all, 15) == 20
    old, new = list(all), await all.add()
    await all.connected()
    await until(lambda: new.app.quotas.accounts["a"].reported)
    for proxy in old:
        await all.stop(proxy)
    assert await admitted([new], 3) == 0


async def test_a_large_quota_holds_although_few_requests_wait_for_the_store(limited, no_refill):
    all = await limited(requests_per_minute=400)
    assert 400 <= await admitted(all, 240) <= 440


async def test_tokens_hold_within_a_tenth(limited, no_refill):
    all = await limited(tokens_per_minute=10_000)
    body = PROMPT | {"max_tokens": 92}  # 100 with its prompt
    assert 90 <= await admitted(all, 66, body) <= 110


async def test_each_keeps_to_its_share_in_an_outage_and_nothing_counts_twice(
    limited, store, no_refill
):
    one, two = all = await limited(requests_per_minute=60)
    assert await admitted([one], 12) == 12
    await until(lambda: two.app.quotas.accounts["a"].requests.used > 11.5)
    store.kill()
    await all.away()
    assert await admitted(all, 9) == 18

    await store.start()
    await all.connected()
    await until(lambda: sum(bool(proxy.app.quotas.accounts["a"].reported) for proxy in all) == 2)
    assert await admitted([two], 12) == 12
    await until(lambda: one.app.quotas.accounts["a"].requests.used > 41.5)
    store.kill()
    await all.away()
    assert (await admitted([one], 15), await admitted([two], 15)) == (9, 9)


@pytest.mark.parametrize("lost", [0, 5])
def test_use_in_an_outage_that_is_reported_after_it_counts_once(lost):
    one, two = Account("a"), Account("a")
    for account in (one, two):
        account.requests.resize(60, 0)
        account.weight = 2
        for _ in range(lost):
            account.take(0)
        account.take_usage(0)  # which the other never gets
        for _ in range(9 - lost):
            account.take(0)
        account.weight = 1
    one.merge(("two", 0), two.take_usage(0), 0, is_remote=True)
    assert one.requests.used == 18


async def test_slots_are_exact_and_a_replica_that_leaves_frees_its_own(limited):
    one, two = all = await limited(max_concurrent_requests=5)
    worker, release = all.fleet.p, hold(all.fleet.p, 5)
    tasks = [asyncio.create_task(status(proxy)) for _ in range(15) for proxy in all]
    await until(lambda: sum(task.done() for task in tasks) + worker.open == 30)
    release.set()
    assert Counter(await asyncio.gather(*tasks)) == {200: 5, 429: 25}

    async def is_admitted():
        return await status(two) == 200

    await until(lambda: not one.app.quotas.accounts["a"].others[2])
    hold(worker, 5)
    tasks = [asyncio.create_task(status(one)) for _ in range(5)]
    await until(lambda: worker.open == 5)
    assert not await is_admitted()
    one.server.stop()
    await all.stop(one)  # a second stop does not wait for requests
    await asyncio.gather(*tasks, return_exceptions=True)
    await until(is_admitted)
