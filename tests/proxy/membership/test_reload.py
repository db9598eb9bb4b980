"""Old workers stay until the new ones have joined. See also test_desired.py."""

from disagg_server.common.config.load import parse_config
from tests.support.harness import PROMPT
from tests.support.membership import ADMIN, CLUSTER, EMPTY, admin, register, states, usable
from tests.support.waiting import until


def reload(fleet, context, generation):
    lists = {"context_servers": context, "generation_servers": generation}
    data = {key: {"urls": [worker.url for worker in each]} for key, each in lists.items()}
    fleet.proxy.app.control_plane.coordinator.reload(parse_config(data, {}).config)


async def test_the_old_worker_stays_for_one_that_is_down_and_each_role_goes_its_own_way(
    start, caplog, monkeypatch
):
    monkeypatch.setattr("disagg_server.proxy.membership.desired._REPLACEMENT_SECONDS", 0.05)
    fleet = await start("trtllm", 2, 2, proxy=ADMIN)
    p2, d2 = fleet.context[1], fleet.generation[1]
    reload(fleet, [fleet.p], [fleet.d])
    await d2.stop()
    reload(fleet, [p2], [d2])
    await until(lambda: usable(fleet) == {p2.url, fleet.d.url})
    await until(lambda: "New generation workers" in caplog.text)
    (await fleet.post(PROMPT)).ok()
    [warning] = (await fleet.proxy.info())["warnings"]
    assert f"have not joined: {d2.url}." in warning
    assert warning.endswith(f"the old ones stay: {fleet.d.url}.")
    [old] = [one for one in (await admin(fleet)).json()["workers"] if one["url"] == fleet.d.url]
    assert old["problem"] == f"no longer listed, and leaves once these join: {d2.url}"

    await d2.start()
    await until(lambda: usable(fleet) == {p2.url, d2.url})
    assert (await fleet.proxy.info())["warnings"] == []
    assert caplog.text.count(warning) == 1
    assert "Not ready" not in caplog.text


async def test_a_dead_old_worker_gets_nothing_and_leaves_with_the_rest(start):
    fleet = await start(generation=3, proxy=ADMIN | {"health_interval": 0.05})
    dead, alive, new = fleet.generation
    reload(fleet, [fleet.p], [dead, alive])
    await dead.stop()
    await new.stop()
    await until(fleet.proxy.ejected)
    reload(fleet, [fleet.p], [new])
    assert await states(fleet, dead) == [("generation", "ejected")]
    assert usable(fleet) == {fleet.p.url, alive.url}
    await new.start()
    await until(lambda: usable(fleet) == {fleet.p.url, new.url})
    assert await states(fleet, dead) == []


async def test_a_deregistered_last_worker_serves_while_its_successor_is_probed(
    start, caplog, monkeypatch
):
    monkeypatch.setattr("disagg_server.proxy.membership.desired._REPLACEMENT_SECONDS", 600)
    fleet = await start(generation=2, run=False, **EMPTY, disagg_cluster=CLUSTER)
    new = fleet.generation[1]
    for worker in fleet.workers:
        await worker.start()
    proxy = fleet.launch()
    await register(fleet, fleet.p)
    key, _ = await register(fleet, fleet.d)
    await proxy.ready()
    new.thawed.clear()
    await register(fleet, new)
    await proxy.http.delete("/delete", params={"key": key})
    await until(lambda: sum(bool(one.problem) for one in proxy.app.view.membership.workers) == 2)
    (await fleet.post(PROMPT)).ok()
    assert "Not ready" not in caplog.text

    monkeypatch.setattr("disagg_server.proxy.membership.desired._REPLACEMENT_SECONDS", 0)
    await until(lambda: usable(fleet) == {fleet.p.url})
