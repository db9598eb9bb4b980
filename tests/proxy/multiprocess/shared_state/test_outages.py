"""Replicas find each other, and serve on whatever becomes of the store or of one of them."""

import re
import sys

import pytest
import trustme

from disagg_server.common.config.load import parse_config
from disagg_server.common.core.errors import StartupError
from disagg_server.proxy.app import ProxyApp
from disagg_server.proxy.multiprocess.shared_state import connection, replica
from disagg_server.proxy.multiprocess.shared_state.records import as_record
from tests.deploy.prometheus import scraping
from tests.deploy.test_monitoring import ALERTS, NEEDS_STORE, QUERIES, filled
from tests.proxy.multiprocess.shared_state.replicas import at, is_leader, shared
from tests.proxy.tenants.callers import OPERATOR, A, key, tenants
from tests.support.harness import PROMPT
from tests.support.membership import ADMIN, admin, states
from tests.support.scrape import scrape
from tests.support.streams import held_stream
from tests.support.waiting import until


async def figures(proxy):
    found = await scrape(at(proxy))
    names = ("shared_state_up", "shared_state_outages_total", "replicas")
    return tuple(found(f"disagg_{name}") for name in names)


async def test_replicas_count_themselves_and_see_each_others_load(replicas):
    one, two = all = await replicas(generation=2, router="load_balancing")
    busy, idle = all.fleet.generation
    post, go = await held_stream(at(one), busy)
    await until(
        lambda: [each.address.url for each in two.workers() if each.in_flight] == [busy.url]
    )
    for _ in range(4):
        (await two.post(PROMPT)).ok()
    assert (len(busy.calls), len(idle.calls)) == (1, 4)

    async def rows():
        rows = (await shared(two))["replicas"]
        return {(each["is_self"], each["in_flight"], each["requests"].get("ok")) for each in rows}

    async def is_current():
        return await rows() == {(False, 1, None), (True, 0, 4)}

    await until(is_current)
    go.set()
    (await post).ok()
    await until(lambda: two.in_flight() == 0)

    assert await is_leader(one)
    await all.stop(one)  # long before it, or its lease, would expire
    await until(lambda: is_leader(two), within=connection.EXPIRY_SECONDS / 2)
    assert await figures(two) == (1, 0, 1)


async def test_clusters_with_other_prefixes_or_databases_do_not_meet(replicas, store):
    all = await replicas(1, proxy=ADMIN)
    await all.add(shared_state_prefix="other")
    await all.add(shared_state=f"{store.url}/1")
    await admin(at(all[0]), "drain", all.fleet.d)
    for proxy in all[1:]:
        await until(lambda proxy=proxy: is_leader(proxy))
        assert len((await shared(proxy))["replicas"]) == 1
        assert await states(at(proxy), all.fleet.d) == [("generation", "serving")]


@pytest.mark.parametrize("fault", ["kill", "freeze", "flush"])
async def test_no_completion_fails_when_the_store_does(replicas, store, caplog, monkeypatch, fault):
    """Each request of this tenant claims its slot through the store."""
    quota = {"api_keys": [OPERATOR], **tenants(a={"max_concurrent_requests": 100})}
    all = await replicas(router="kv_cache_aware", proxy=quota, headers=key(OPERATOR))
    async with all.load(headers=A) as more:
        await more()
        if fault == "flush":
            store.client.flushall()
        elif fault == "kill":
            store.kill()
            await all.away()
            await more()
            assert await figures(all[0]) == (0, 1, 2)
            assert "is away: " in caplog.text
            await store.start()
        else:
            with monkeypatch.context() as patch:
                patch.setattr(replica, "_CLAIM_SECONDS", 0.25)
                patch.setattr(connection, "TIMEOUT_SECONDS", 1)
                await more()
                store.freeze()
                await more()
                await all.away()
                assert "did not answer within 1 s" in caplog.text
            await more()
            store.thaw()
        await until(lambda: store.client.exists("disagg:leader"))
        await all.connected()
        await more()
    await until(lambda: not any(proxy.in_flight() for proxy in all))


async def test_a_proxy_starts_without_the_store_and_joins_once_it_is_there(replicas, store):
    store.kill()
    all = await replicas(0)
    proxy = await all.add(replicas=3)
    (await proxy.post(PROMPT)).ok()
    assert await figures(proxy) == (0, 1, 3)
    await store.start()
    await all.connected()
    assert await figures(proxy) == (1, 1, 1)


async def test_without_the_extra_the_error_names_it(store, monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    config = parse_config({"proxy": ADMIN | {"shared_state": store.url}}, {}).config
    with pytest.raises(StartupError, match=r"proxy\.shared_state.*\[redis\]"):
        ProxyApp(config)


async def test_the_alerts_use_metrics_that_a_replica_has(replicas):
    [proxy] = await replicas(1)
    exported = (await proxy.http.get("/metrics")).text
    names = re.findall(r"disagg_shared_state_\w+", ALERTS.read_text())
    assert names
    assert [name for name in names if f"\n{name} " not in exported] == []


async def test_the_dashboard_shows_replicas_an_outage_and_skipped_records(
    replicas, store, tmp_path
):
    all = await replicas()
    queries = {key: filled(query) for key, query in QUERIES.items() if NEEDS_STORE.search(query)}
    up, known, leaders, outages, skipped = queries.values()
    async with scraping(all, tmp_path) as prometheus:

        async def shows(query, *values):
            async def matches():
                return await prometheus.values(query) == list(values)

            await until(matches, lambda: query, within=60)

        await shows(up, 1, 1)
        await shows(known, 2, 2)
        await shows(leaders, 1)
        await shows(outages, 0, 0)
        await shows(skipped, 0, 0)
        store.client.publish("disagg:messages:0", b"damaged")
        await shows(f"{skipped} > bool 0", 1, 1)
        store.kill()
        await shows(up, 0, 0)
        await shows(f"{outages} > bool 0", 1, 1)


async def test_records_that_cannot_be_read_are_skipped_with_one_warning(replicas, store, caplog):
    all = await replicas(1)
    good = as_record(b"\x93\xa1x\xa9Heartbeat\x81\xa7version\xa19")  # from the replica x
    unreadable = [
        b"\x02" + good[1:],
        b"",
        good[:-1] + b"8",
        as_record(b"\xc1"),
        as_record(b"\x93\xa1x\xa8Spending\xa3bad"),
        as_record(b"\x93\xa1x\xa3New\xc0"),
    ]
    for record in [*unreadable, *unreadable, good]:
        store.client.publish("disagg:messages:0", record)

    async def has_heard():
        return "x" in [each["name"] for each in (await shared(all[0]))["replicas"]]

    await until(has_heard)
    assert (await scrape(at(all[0])))("disagg_shared_state_skipped_records_total") == 12
    for cause in ("is not version 1", "is damaged", "kind is unknown"):
        assert caplog.text.count(cause) == 1
    assert await figures(all[0]) == (1, 0, 2)


async def test_tls_and_a_password_which_is_never_shown(replicas, store, tmp_path, caplog):
    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "store.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    tls = ["--port", "0", "--tls-port", str(store.port), "--tls-auth-clients", "no"]
    tls += ["--tls-cert-file", pem, "--tls-key-file", pem]
    store.kill()
    await store.start(*tls, "--requirepass", "hunter2/@")

    def url(password="hunter2/@", host="127.0.0.1", query=f"?ssl_ca_certs={ca}"):
        return f"rediss://:{password}@{host}:{store.port}{query}"

    async def problem(proxy):
        await until(lambda: proxy.app.view.shared.outages)
        assert "hunter2" not in str(await proxy.info())
        return (await shared(proxy))["problem"]

    all = await replicas(proxy={"shared_state": url()})
    assert "invalid username-password" in await problem(await all.add(shared_state=url("hunter22")))
    assert "certificate verify failed" in await problem(await all.add(shared_state=url(query="")))
    assert "mismatch" in await problem(await all.add(shared_state=url(host="localhost")))

    for proxy in list(all):
        await all.stop(proxy)
    store.kill()
    await store.start(*tls, "--rename-command", "AUTH", "")  # its error quotes the password
    assert "unknown command" in await problem(await all.add())
    assert "hunter2" not in caplog.text
