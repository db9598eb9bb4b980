"""A response that one replica stored is continued on another, by its owner alone."""

import hashlib

from tests.proxy.tenants.callers import key
from tests.support.waiting import until

KEYS = {"api_keys": ["sk-ours", "sk-theirs"]}
OURS, THEIRS = key("sk-ours"), key("sk-theirs")


async def create(proxy, text="Hi", after=None, headers=OURS):
    body = {"model": "m", "input": text, "max_output_tokens": 4, "previous_response_id": after}
    return await proxy.http.post("/v1/responses", json=body, headers=headers)


async def stored(proxy, text="Hi", after=None):
    reply = await create(proxy, text, after)
    assert reply.status_code == 200, reply.text
    return reply.json()["id"]


async def status(proxy, id, method="GET", headers=OURS):
    return (await proxy.http.request(method, f"/v1/responses/{id}", headers=headers)).status_code


def questions(all):
    return [each["content"] for each in all.fleet.p.bodies[-1]["messages"]][::2]


async def test_a_chain_goes_from_replica_to_replica_until_it_is_deleted(replicas, store):
    one, two = all = await replicas(proxy=KEYS, headers=OURS)
    first = await stored(one, "1")
    await stored(one, "3", await stored(two, "2", first))
    assert questions(all) == ["1", "2", "3"]

    assert (await create(two, after=first, headers=THEIRS)).status_code == 400
    assert await status(two, first, headers=THEIRS) == 404
    assert await status(two, first, "DELETE", THEIRS) == 404
    everything, owner = repr(store.contents()), hashlib.sha256(b"owner:sk-ours").hexdigest()
    assert [secret for secret in ("sk-ours", owner[:16]) if secret in everything] == []

    assert await status(one, first) == await status(two, first, "DELETE") == 200
    assert await status(one, first) == await status(two, first) == 404


async def test_a_replica_continues_its_own_responses_while_the_store_is_away(replicas, store):
    one, two = all = await replicas()
    first = await stored(one, "1")
    store.kill()
    await all.away()
    second = await stored(one, "2", first)
    assert (await create(two, after=second)).json()["error"][
        "code"
    ] == "previous_response_not_found"
    assert await status(one, second, "DELETE") == 503

    await store.start()
    await all.connected()
    await stored(two, "4", await stored(one, "3", second))
    assert questions(all) == ["1", "2", "3", "4"]


async def test_reading_an_own_copy_waits_for_no_store_and_still_counts_as_a_use(replicas, store):
    [one] = await replicas(1)
    first = await stored(one)

    def last_use():
        return store.client.zrange("disagg:responses:order", -1, -1, withscores=True)[0][1]

    before = last_use()
    store.freeze()
    assert await status(one, first) == 200
    assert one.app.view.shared.problem is None  # so no timeout has passed
    store.thaw()
    await until(lambda: last_use() > before)


async def test_a_user_may_be_confined_to_the_prefix(replicas, store):
    rules = ("on", ">secret", "~disagg:*", "&disagg:*", "+@all", "-@dangerous")
    store.client.execute_command("ACL", "SETUSER", "proxy", *rules)
    url = store.url.replace("//", "//proxy:secret@")
    one, two = await replicas(proxy={"shared_state": url})
    assert await status(two, await stored(one), "DELETE") == 200
    assert store.client.acl_log() == []


async def test_all_replicas_together_keep_to_the_limit_and_drop_the_least_recently_used(
    replicas, store
):
    one, two, reader = await replicas(3, proxy={"response_store_bytes": 20_000})
    used, unused = await stored(one), await stored(one)
    for proxy in (one, two) * 6:
        await stored(proxy, "x" * 1000)
        assert await status(two, used) == 200
    assert await status(reader, unused) == 404
    entries = {k: v for k, v in store.contents().items() if b"responses" in k}
    assert 5000 < sum(len(value or b"") for value in entries.values()) < 20_000
    assert all(0 < store.client.ttl(name) <= 3600 for name in entries)


async def test_nothing_outlasts_its_time(replicas, store):
    [one] = await replicas(1, proxy={"response_store_ttl": 1})
    await stored(one)
    assert store.client.info("commandstats")["cmdstat_zadd"]["calls"] == 3
    await until(lambda: not store.client.keys("*responses*"))


async def test_a_damaged_entry_is_missing_and_a_full_store_fails_no_answer(replicas, store, caplog):
    one, two = await replicas()
    first = await stored(one)
    for name, value in store.contents().items():
        if b"responses" in name and value:
            store.client.set(name, value[:-1])
    assert (await create(two, after=first)).status_code == 400
    assert caplog.text.count("it is damaged") == 1

    store.client.config_set("maxmemory", 1)
    await stored(one, after=await stored(one, after=first))
