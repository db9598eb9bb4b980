"""Workers that come and go while the proxy runs: the built-in store, and the admin API."""

import pytest

from disagg_server.common.core.address import Address
from disagg_server.proxy.health.worker_health import HealthStatus
from tests.support.harness import PROMPT, Result
from tests.support.membership import (
    ADMIN,
    CLUSTER,
    EMPTY,
    admin,
    register,
    states,
    status_of,
    usable,
)
from tests.support.scripted import vllm
from tests.support.scripted.model import expected_text
from tests.support.scripted.server import hangs
from tests.support.streams import held_stream
from tests.support.waiting import until


@pytest.fixture
async def discovering(start):
    async def discovering(*sizes, **settings):
        fleet = await start(
            "trtllm", *sizes, run=False, **EMPTY, disagg_cluster=CLUSTER, **settings
        )
        for worker in fleet.workers:
            await worker.start()
        fleet.launch()
        fleet.check_after = True
        return fleet

    return discovering


async def test_it_is_ready_once_both_roles_have_registered(discovering):
    fleet = await discovering()
    _, context = await register(fleet, fleet.p)
    await until(lambda: usable(fleet))
    assert "0 generation workers" in (await fleet.post(PROMPT)).refused(503)
    _, generation = await register(fleet, fleet.d)
    await fleet.proxy.ready()
    info = await fleet.proxy.info()
    assert info["minimal_instances"] == {"context_servers": 1, "generation_servers": 1}
    assert info["current_workers"] == {
        "context_servers": [context],
        "generation_servers": [generation],
    }


async def test_the_stores_answers(discovering):
    fleet = await discovering()
    fleet.check_after, http = False, fleet.proxy.http

    async def ask(method, path, **options):
        reply = await http.request(method, path, **options)
        assert reply.status_code == (200 if reply.json()["result"] else 400)
        return reply.json()["result"]

    assert await ask("GET", "/get_prefix?key_prefix=a") == {}
    assert await ask("GET", "/expire?key=ab&ttl=5") is False
    assert await ask("POST", "/set", json={"key": "ab", "value": "1"}) is True
    assert await ask("POST", "/set", json={"key": "ab", "value": "2"}) is False
    assert await ask("POST", "/set", json={"key": "ab", "value": "3", "overwrite_if_exists": True})
    assert await ask("GET", "/get?key=ab") == "3"
    assert await ask("GET", "/get_prefix?key_prefix=a&keys_only=0") == {"ab": "3"}
    assert await ask("GET", "/get_prefix?key_prefix=a&keys_only=1") == {"ab": ""}
    assert await ask("GET", "/expire?key=ab&ttl=5") is True
    assert await ask("DELETE", "/delete?key=ab") is True
    assert await ask("DELETE", "/delete?key=ab") is False
    assert await ask("GET", "/get?key=ab") is None
    assert "`ttl`" in Result(await http.get("/expire?key=ab&ttl=soon")).refused(400)
    assert "`value`" in Result(await http.post("/set", json={"key": "ab"})).refused(400)
    Result(await http.post("/set", json={"key": "a", "value": "x" * 20_000})).refused(413)


@pytest.mark.parametrize(
    "value",
    [
        "not json",
        '{"worker_id": "a", "host": "a/b?", "port": 1, "role": 0}',
        '{"worker_id": "a", "host": "127.0.0.1", "port": 0, "role": 0}',
        '{"worker_id": "a", "host": "127.0.0.1", "port": 1, "role": 2}',
        '{"worker_id": "a", "host": "127.0.0.1", "port": 1, "role": "both"}',
    ],
)
async def test_a_record_that_is_no_workers_is_left_out(discovering, value):
    fleet = await discovering()
    await fleet.proxy.http.post("/set", json={"key": "/trtllm-disagg/c/workers/a", "value": value})
    for worker in fleet.workers:
        await register(fleet, worker)
    await fleet.proxy.ready()
    assert sum(map(len, (await fleet.proxy.info())["server_lists"].values())) == 2


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({"proxy": {"api_keys": "k"}}, {}, 400),
        ({"proxy": {"store_networks": ["10.0.0.0/8"]}}, {}, 403),
        ({}, {"X-Forwarded-For": "127.0.0.1"}, 403),
        ({}, {"Forwarded": "for=127.0.0.1"}, 403),
        ({}, {"Origin": "http://page.test"}, 403),
        ({"disagg_cluster": None}, {}, 404),
    ],
)
async def test_whom_the_store_answers(start, settings, headers, status):
    fleet = await start(**{"disagg_cluster": CLUSTER} | settings)
    fleet.check_after = False
    assert (await fleet.proxy.http.get("/get?key=a", headers=headers)).status_code == status


async def test_a_newcomer_is_probed_before_it_gets_traffic(discovering):
    fleet = await discovering(1, 2)
    late = fleet.generation[1]
    late.pages["/health"] = (503, b"")
    for worker in fleet.workers:
        await register(fleet, worker)
    await fleet.proxy.ready()
    for _ in range(3):
        (await fleet.post(PROMPT)).ok()
    assert late.calls == []
    await until(lambda: status_of(fleet, late))
    await until(lambda: status_of(fleet, late).problem != "no answer yet")
    assert (await fleet.proxy.info())["joining"] == {late.url: "/health answered 503"}
    late.pages["/health"] = (200, b"")
    await until(lambda: late.url in usable(fleet))


async def test_a_worker_of_another_engine_never_joins(start):
    fleet = await start(proxy=ADMIN)
    stranger = await vllm.Worker(fleet.kv).start()
    fleet.workers.append(stranger)
    await admin(fleet, "add", stranger, role="generation")
    await until(lambda: "vllm" in fleet.proxy.app.view.membership.workers[-1].problem)
    assert await states(fleet, stranger) == [("generation", "joining")]


@pytest.mark.slow
async def test_a_worker_whose_key_expires_finishes_its_stream_and_gets_nothing_new(discovering):
    fleet = await discovering(1, 2)
    await register(fleet, fleet.p)
    key, _ = await register(fleet, fleet.d)
    await fleet.proxy.ready()
    post, go = await held_stream(fleet, fleet.d)
    await register(fleet, fleet.generation[1])
    await fleet.proxy.http.get("/expire", params={"key": key, "ttl": 0.01})
    await until(lambda: usable(fleet) == {fleet.p.url, fleet.generation[1].url})
    for _ in range(3):
        (await fleet.post(PROMPT)).ok()
    go.set()
    assert (await post).ok().text == expected_text(PROMPT)
    assert len(fleet.d.calls) == 1
    await until(lambda: len(fleet.proxy.pool.health.workers) == 2)


async def test_a_restart_clears_the_index_and_outlives_the_old_key(discovering):
    fleet = await discovering(router="kv_cache_aware")
    old, _ = await register(fleet, fleet.p, "old")
    await register(fleet, fleet.d)
    await fleet.proxy.ready()
    (await fleet.post(PROMPT | {"prompt": "word " * 100})).ok()
    index = fleet.proxy.pool.router.context.index
    assert len(index) > 0
    await register(fleet, fleet.p, "new")
    await until(lambda: len(index) == 0)
    await fleet.proxy.http.delete("/delete", params={"key": old})
    await until(lambda: status_of(fleet, fleet.p).ids == {"new"})
    assert fleet.proxy.is_ready()


@pytest.mark.parametrize("router", ["load_balancing", "kv_cache_aware"])
async def test_after_many_clients_left_a_new_worker_gets_a_fair_share(start, router):
    fleet = await start("trtllm", 3, router=router, proxy=ADMIN)
    fresh = fleet.context[2]
    await admin(fleet, "remove", fresh)
    for worker in fleet.context[:2]:
        worker.serve = hangs
    writers = [(await fleet.proxy.send(PROMPT | {"prompt": f"{i}"}))[1] for i in range(50)]
    await until(lambda: fleet.proxy.in_flight() == 50)
    for writer in writers:
        writer.close()
    await fleet.settled()
    for worker in fleet.context[:2]:
        del worker.serve
        worker.calls.clear()
    await admin(fleet, "add", fresh, role="context")
    await until(lambda: fresh.url in usable(fleet))
    for i in range(30):
        (await fleet.post(PROMPT | {"prompt": f"{i} " * 100})).ok()
    assert [len(worker.calls) for worker in fleet.context] == [10, 10, 10]


async def test_drain_then_move(start):
    fleet = await start(generation=2, proxy=ADMIN)
    post, go = await held_stream(fleet, fleet.d)
    assert "Drain it" in Result(await admin(fleet, "move", fleet.d, role="context")).refused(409)
    await admin(fleet, "drain", fleet.d)
    assert await states(fleet, fleet.d) == [("generation", "draining")]
    Result(await admin(fleet, "move", fleet.d, role="context")).refused(409)
    go.set()
    (await post).ok()
    assert await states(fleet, fleet.d) == [("generation", "drained")]

    assert (await admin(fleet, "move", fleet.d, role="context")).status_code == 200
    await until(lambda: fleet.d.url in usable(fleet))
    assert await states(fleet, fleet.d) == [("context", "serving")]
    for _ in range(4):
        (await fleet.post(PROMPT)).ok()
    kinds = [body["disaggregated_params"]["request_type"] for body in fleet.d.bodies]
    assert kinds == ["generation_only", "context_only", "context_only"]


async def test_a_removed_worker_finishes_its_stream_and_can_come_back(start):
    fleet = await start(generation=2, proxy=ADMIN)
    post, go = await held_stream(fleet, fleet.d)
    await admin(fleet, "remove", fleet.d)
    assert await states(fleet, fleet.d) == [("generation", "leaving")]
    for _ in range(3):
        (await fleet.post(PROMPT)).ok()
    assert len(fleet.d.calls) == 1
    await admin(fleet, "add", fleet.d, role="generation")
    await until(lambda: fleet.d.url in usable(fleet))
    go.set()
    (await post).ok()
    assert await states(fleet, fleet.d) == [("generation", "serving")]


async def test_a_request_outlives_the_context_worker_that_it_used(start):
    fleet = await start("trtllm", 2, 2, proxy=ADMIN)
    post, _ = await held_stream(fleet, fleet.d)
    await admin(fleet, "remove", fleet.p)
    await admin(fleet, "remove", fleet.d)
    await fleet.d.stop()
    assert (await post).ok().text == expected_text(PROMPT)


async def test_with_an_admin_key_the_proxy_can_start_empty(start):
    fleet = await start(run=False, **EMPTY, proxy=ADMIN)
    fleet.launch()
    for worker, role in ((fleet.p, "context"), (fleet.d, "generation")):
        await worker.start()
        await admin(fleet, "add", worker, role=role)
    await fleet.proxy.ready()
    (await fleet.post(PROMPT)).ok()


@pytest.mark.parametrize(
    ("action", "fields", "status", "said"),
    [
        ("add", {"url": "localhost:1"}, 400, "`role`"),
        ("add", {"url": "localhost:1", "role": "decoder"}, 400, "(or decode)"),
        ("drain", {"url": "localhost:1", "role": ""}, 400, "`role`"),
        ("add", {"url": "localhost", "role": "context"}, 400, "needs a port"),
        ("drain", {}, 400, "`url`"),
        ("drain", {"url": "localhost:1", "force": True}, 400, "force"),
        ("remove", {"url": "localhost:1"}, 404, "no worker http://localhost:1"),
        ("move", {"url": "localhost:1", "role": "context"}, 404, "no worker"),
    ],
)
async def test_a_bad_edit_changes_nothing(start, action, fields, status, said):
    fleet = await start(proxy=ADMIN)
    before = (await admin(fleet)).json()
    assert said in Result(await admin(fleet, action, **fields)).refused(status)
    assert (await admin(fleet)).json() == before


async def test_the_admin_api_takes_prefill_and_decode(start):
    fleet = await start(generation=2, proxy=ADMIN)
    await admin(fleet, "drain", fleet.d, role="decode")
    await admin(fleet, "move", fleet.d, role="Prefill")
    await until(lambda: fleet.d.url in usable(fleet))
    assert await states(fleet, fleet.d) == [("context", "serving")]
    await admin(fleet, "remove", fleet.d, role="ctx")
    await admin(fleet, "add", fleet.d, role="decode")
    await until(lambda: fleet.d.url in usable(fleet))
    assert await states(fleet, fleet.d) == [("generation", "serving")]


@pytest.mark.parametrize("action", ["drain", "remove", "move"])
@pytest.mark.parametrize("other", ["serving", "ejected", "drained", "joining", "gone"])
async def test_taking_out_the_last_serving_worker_succeeds_with_a_warning(start, action, other):
    fleet = await start(generation=2, proxy=ADMIN | {"health_interval": 0.05})
    fleet.check_after, peer = False, fleet.generation[1]
    if other in ("ejected", "joining"):
        await peer.stop()
        await until(fleet.proxy.ejected)
    if other == "drained":
        assert "warning" not in (await admin(fleet, "drain", peer)).json()
    if other in ("gone", "joining"):
        assert "warning" not in (await admin(fleet, "remove", peer)).json()
    if other == "joining":
        await admin(fleet, "add", peer, role="generation")
    if action == "move":
        await admin(fleet, "drain", fleet.d)

    reply = await admin(fleet, action, fleet.d, role="context" if action == "move" else None)
    assert reply.status_code == 200
    assert ("generation", "serving") not in await states(fleet, fleet.d)
    if other == "serving":
        assert list(reply.json()) == ["workers"]
    else:
        warning = reply.json()["warning"]
        assert "Too few generation workers are left serving: 0, and the proxy needs 1" in warning
        assert other == "gone" or f" {other}" in warning


async def test_a_drain_below_minimal_instances_is_warned_of(start):
    cluster = CLUSTER | {"minimal_instances": {"generation_servers": 2}}
    fleet = await start(generation=2, proxy=ADMIN, disagg_cluster=cluster)
    assert "1, and the proxy needs 2" in (await admin(fleet, "drain", fleet.d)).json()["warning"]
    assert "warning" not in (await admin(fleet, "add", fleet.d, role="generation")).json()


async def test_the_admin_api_has_its_own_key_or_is_not_there(start):
    assert (await admin(await start())).status_code == 404
    fleet = await start(proxy=ADMIN | {"api_keys": "client"})
    fleet.proxy.http.headers["authorization"] = "Bearer client"
    assert (await admin(fleet)).status_code == 200
    Result(await fleet.proxy.http.get("/admin/workers")).refused(401)
    Result(await fleet.proxy.http.post("/admin/workers/remove", json={"url": fleet.p.url})).refused(
        401
    )
    (await fleet.post(PROMPT, headers={"authorization": "Bearer root"})).refused(401)
    wrong_method = await fleet.proxy.http.get("/admin/workers/add")
    assert (wrong_method.status_code, wrong_method.headers["allow"]) == (405, "POST")


async def test_a_restarted_worker_gets_nothing_until_it_has_been_probed_again(discovering):
    fleet = await discovering(1, 2, max_retries=0, proxy={"health_interval": 600})
    for worker in fleet.workers:
        await register(fleet, worker)
    await until(lambda: len(usable(fleet)) == 3)
    fleet.d.pages["/health"] = (503, b"")
    await register(fleet, fleet.d, "new")
    await until(lambda: fleet.d.url not in usable(fleet))
    for _ in range(2):
        (await fleet.post(PROMPT)).ok()
    assert fleet.d.calls == []
    fleet.d.pages["/health"] = (200, b"")
    await until(lambda: fleet.d.url in usable(fleet))


async def test_a_moved_worker_restarts_and_leaves_with_its_key(discovering):
    fleet = await discovering(1, 2, proxy=ADMIN)
    _, (key, record), _ = [await register(fleet, worker) for worker in fleet.workers]
    await until(lambda: len(usable(fleet)) == 3)
    await admin(fleet, "drain", fleet.d)
    await admin(fleet, "move", fleet.d, role="context")
    assert record | {"role": 0} in (await fleet.proxy.info())["current_workers"]["context_servers"]
    await fleet.proxy.http.delete("/delete", params={"key": key})
    await until(lambda: len(fleet.proxy.app.view.membership.workers) == 2)
    assert await states(fleet, fleet.d) == []


async def test_a_worker_that_rejoins_before_its_stream_ends_is_no_longer_ejected(start):
    fleet = await start(generation=2, proxy=ADMIN | {"health_interval": 600})
    post, go = await held_stream(fleet, fleet.d)
    fleet.proxy.app.on_event(HealthStatus(Address.parse(fleet.d.url), "unwell", False, False))
    await admin(fleet, "remove", fleet.d)
    await admin(fleet, "add", fleet.d, role="generation")
    try:
        await until(lambda: fleet.d.url in usable(fleet))
    finally:
        go.set()
    (await post).ok()


@pytest.mark.parametrize("everyone", [False, True])
async def test_start_up_stops_waiting_for_a_worker_that_is_removed(start, everyone):
    fleet = await start(generation=2, run=False, proxy=ADMIN)
    present = {fleet.p: "context", fleet.generation[1]: "generation"}
    for worker in present:
        await worker.start()
    fleet.launch()
    await until(lambda: fleet.proxy.app.view.membership.workers)
    for worker in [*present, fleet.d] if everyone else [fleet.d]:
        assert (await admin(fleet, "remove", worker)).status_code == 200
    for worker, role in present.items():
        await admin(fleet, "add", worker, role=role)
    await fleet.proxy.ready()
    (await fleet.post(PROMPT)).ok()
