"""Replicas that are lost, or that disagree, are named where an operator looks."""

from disagg_server.common.config.load import parse_config
from disagg_server.proxy.multiprocess.messages import Heartbeat
from disagg_server.proxy.multiprocess.shared_state.roster import Roster
from tests.proxy.multiprocess.shared_state.replicas import at, shared
from tests.support.membership import ADMIN, admin
from tests.support.waiting import until

BEAT = Heartbeat("1")


async def warned(proxy):
    return " ".join((await proxy.info())["warnings"])


async def agreed(proxy):
    return not await warned(proxy)


async def test_another_admin_key_is_named_before_any_edit_and_in_its_reply(replicas, caplog):
    all = await replicas(1, generation=2, proxy=ADMIN)
    odd = await all.add(admin_key="another-admin-key-0123456789")
    name = odd.app.control_plane.hub.name
    assert f"differs in `admin_key` from {name}" in await until(lambda: warned(all[0]))
    assert "admin_key" in await until(lambda: warned(odd))
    reply = await admin(at(all[0]), "drain", all.fleet.generation[0])
    assert "They refuse each other's admin edits" in reply.json()["warning"]
    assert caplog.text.count("differs in `admin_key`") == 2  # once by each
    assert "digests" not in (await shared(odd))["replicas"][0]

    odd.app.control_plane.coordinator.reload(parse_config(all.config(), {}).config)
    for proxy in all:
        await until(lambda proxy=proxy: agreed(proxy))


async def test_other_urls_are_named_until_they_are_reloaded(replicas, caplog):
    all = await replicas(1, generation=2)
    all.fleet.generation.reverse()  # their order does not matter
    await all.add()
    urls = [all.fleet.generation[0].url]
    config = all.config()
    config["generation_servers"] = config["generation_servers"] | {"urls": urls}
    await all.connected()
    assert "differs in" not in caplog.text

    all[1].app.control_plane.coordinator.reload(parse_config(config, {}).config)
    assert "differs in `urls`" in await until(lambda: warned(all[0]))
    all[1].app.control_plane.coordinator.reload(parse_config(all.config(), {}).config)
    await until(lambda: agreed(all[0]))


async def test_each_cause_of_an_outage_is_logged(replicas, store, caplog):
    """A proxy often starts before its store, and only then finds that its password is wrong."""
    store.kill()
    all = await replicas(0)
    await all.add(shared_state=store.url.replace("//", "//:wrong@"))
    assert "is away: " in caplog.text
    await store.start("--requirepass", "right")
    await until(lambda: "is still away: invalid username-password pair" in caplog.text)


def roster_of(*names):
    roster = Roster(expiry=5)
    for name in names:
        roster.hear(name, BEAT, 0)
    return roster


def lost_at(roster, now, *alive):
    for name in alive:
        roster.hear(name, BEAT, now)
    roster.expire(now)
    return list(roster.lost)


def test_a_silent_replica_is_lost_for_ten_minutes_and_one_that_left_is_not():
    roster = roster_of("died", "left", "lives")
    roster.drop("left", "left")
    assert lost_at(roster, 4, "lives") == []
    assert lost_at(roster, 6, "lives") == ["died"]
    assert lost_at(roster, 599, "lives") == ["died"]
    assert lost_at(roster, 601, "lives") == []


def test_each_new_replica_replaces_one_that_was_lost():
    roster = roster_of("a", "b", "c")
    assert lost_at(roster, 2, "early") == []
    assert lost_at(roster, 6, "early") == ["b", "c"]
    assert lost_at(roster, 7, "early", "b") == ["c"]  # it was only frozen
    assert lost_at(roster, 8, "early", "b", "late") == []
