"""An admin edit on one replica holds on all, and nobody without the key can make one."""

import time

import pytest

from disagg_server.common.config.load import parse_config
from disagg_server.proxy.membership.messages import Edit
from disagg_server.proxy.multiprocess.shared_state import edits
from tests.proxy.multiprocess.shared_state.replicas import at
from tests.support.harness import PROMPT
from tests.support.membership import ADMIN, admin, states
from tests.support.streams import held_stream
from tests.support.waiting import until

CHANNEL = "disagg:messages:0"
SERVING, DRAINED = [("generation", "serving")], [("generation", "drained")]


def listed(proxy, worker):
    statuses = proxy.app.view.membership.workers
    return [(each.role, each.state) for each in statuses if each.url == worker.url]


async def agree(proxies, worker, expected):
    for proxy in proxies:
        await until(lambda proxy=proxy: listed(proxy, worker) == expected)


def reload(proxy, config):
    proxy.app.control_plane.coordinator.reload(parse_config(config, {}).config)


@pytest.fixture
async def spare(replicas):
    """Two replicas, and a generation worker that their config does not list."""
    all = await replicas(0, generation=3, proxy=ADMIN)
    worker = all.fleet.generation.pop()
    await all.add(), await all.add()
    await all.connected()
    return all, worker


async def test_every_edit_reaches_the_others_and_those_that_start_later(spare):
    all, new = spare
    (one, two), (moved, removed) = all, all.fleet.generation
    await admin(at(one), "add", new, role="decode", revision="v2")
    await admin(at(two), "drain", moved)
    assert await states(at(one), moved) == DRAINED  # with no wait
    await admin(at(one), "move", moved, role="context")
    await admin(at(two), "drain", all.fleet.p)
    await admin(at(two), "remove", removed)
    await admin(at(two), "add", new, role="decode", revision="default")
    await admin(at(one), "add", removed, role="decode", revision="v3")
    await admin(at(one), "remove", removed)

    async def rows(proxy):
        workers = (await admin(at(proxy))).json()["workers"]
        return {(each["url"], each["role"], each["state"], each["revision"]) for each in workers}

    async def holds(proxy):
        return await rows(proxy) == {
            (all.fleet.p.url, "context", "drained", "default"),
            (moved.url, "context", "serving", "default"),
            (new.url, "generation", "serving", "default"),
        }

    for proxy in all:
        await until(lambda proxy=proxy: holds(proxy))
    await all.stop(one), await all.stop(two)
    later = await all.add()
    assert await holds(later)  # as soon as it is ready
    (await later.post(PROMPT)).ok()
    assert (len(moved.bodies), len(new.bodies)) == (1, 1)


async def test_a_worker_is_not_drained_while_another_replica_uses_it(spare):
    all, _ = spare
    (one, two), worker = all, all.fleet.d
    post, go = await held_stream(at(one), worker)
    await admin(at(two), "drain", worker)
    assert await states(at(two), worker) == [("generation", "draining")]
    assert (await admin(at(two), "move", worker, role="context")).status_code == 409
    go.set()
    (await post).ok()
    assert await states(at(two), worker) == DRAINED


async def test_edits_outlive_an_empty_store_and_the_later_of_two_wins(spare, store):
    all, new = spare
    (one, two), worker = all, all.fleet.d
    await admin(at(one), "add", new, role="decode")
    store.kill()
    await all.away()
    assert "could not be reached" in (await admin(at(two), "remove", worker)).json()["warning"]
    await admin(at(one), "drain", worker)
    await store.start()
    await agree(all, worker, [("generation", "draining")])
    await all.stop(one), await all.stop(two)
    later = await all.add()
    assert (listed(later, new), listed(later, worker)) == (SERVING, [("generation", "draining")])


async def test_an_edit_lapses_on_each_replica_when_its_own_list_drops_the_worker(spare):
    all, _ = spare
    (one, two), worker = all, all.fleet.d
    await admin(at(one), "drain", worker)
    full, short = all.config(), all.config({"generation_servers": {"urls": []}})
    short["generation_servers"]["urls"] = full["generation_servers"]["urls"][1:]
    reload(one, short)
    entries = two.app.control_plane.hub.replica.edits._entries
    await until(lambda: not entries[worker.url].edits)
    assert await states(at(two), worker) == DRAINED

    reload(two, short)
    for proxy in all:  # a new worker has the same address
        reload(proxy, full)
    await all.add()
    await agree(all, worker, SERVING)


async def test_an_edit_waits_for_a_replica_that_has_yet_to_list_the_worker(spare):
    all, new = spare
    one, two = all
    all.fleet.generation.append(new)
    reload(one, all.config())
    await admin(at(one), "drain", new)
    reload(two, all.config())
    await agree(all, new, [("generation", "draining")])


async def test_only_the_admin_key_signs_and_it_can_be_replaced(spare, store, caplog):
    all, new = spare
    one, two = all
    stranger = await all.add(admin_key="guess")
    await all.connected()
    body, headers = {"url": new.url, "role": "decode"}, {"authorization": "Bearer guess"}
    await stranger.http.post("/admin/workers/add", json=body, headers=headers)
    assert caplog.text.count("not signed with this replica's admin_key") == 2
    assert listed(one, new) == listed(two, new) == []
    assert "guess" not in repr(store.contents())

    reload(two, all.config(admin_key="guess"))
    await agree([two], new, SERVING)
    assert listed(one, new) == []


@pytest.mark.parametrize("rebalance", [False, True])
async def test_without_an_admin_key_no_worker_can_be_added(replicas, caplog, rebalance):
    all = await replicas(0, generation=2, proxy={"rebalance": rebalance})
    new = all.fleet.generation.pop()
    one, two = await all.add(), await all.add()
    await all.connected()
    await one.app.control_plane.execute(Edit("add", new.url, "generation"))
    await one.app.control_plane.traffic()
    assert "only the moves of rebalancing are shared" in caplog.text
    assert listed(two, new) == []


async def test_an_edit_without_a_signature_is_refused(spare, caplog, monkeypatch):
    (one, two), new = spare
    monkeypatch.setattr(one.app.control_plane.hub.replica.edits, "_sign", lambda _: b"")
    await admin(at(one), "add", new, role="decode")
    assert "not signed with this replica's admin_key" in caplog.text
    assert listed(two, new) == []


async def test_a_recorded_edit_cannot_be_replayed(spare, store, caplog, monkeypatch):
    all, new = spare
    with store.client.pubsub() as tap:
        tap.subscribe(CHANNEL)
        await until(tap.get_message)
        await admin(at(all[0]), "add", new, role="decode")
        record = await until(
            lambda: b"SignedEdits" in (data := (tap.get_message() or {}).get("data", b"")) and data
        )
    await admin(at(all[0]), "remove", new)

    async def replay(proxy, channel=CHANNEL):
        store.client.publish(channel, record)
        await proxy.app.control_plane.traffic()  # the answers come behind the record
        return listed(proxy, new)

    assert await replay(all[1]) == []

    store.client.copy("disagg:salt", "other:salt")
    other = await all.add(shared_state_prefix="other")
    await replay(other, "other:messages:0")
    await until(lambda: "not signed with" in caplog.text)
    assert listed(other, new) == []

    for proxy in list(all):
        await all.stop(proxy)
    monkeypatch.setattr(edits, "time", lambda: time.time() + 16 * 60)
    later = await all.add()
    await replay(later)
    await until(lambda: later.app.view.shared.skipped_records == 2)  # and the stored document
    assert "signature of its edits has expired" in caplog.text
    assert listed(later, new) == []
