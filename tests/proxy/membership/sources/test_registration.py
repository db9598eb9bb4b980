"""The corners of registering that the fleet's tests do not reach."""

import json
import socket

from disagg_server.proxy.membership.sources.store import HttpStore, StoreCall
from disagg_server.worker.registration import Registration, make_entries
from tests.proxy.membership.sources.etcd_server import encode, etcd_server
from tests.support.waiting import until


async def test_a_worker_on_every_address_registers_the_one_that_reaches_etcd(tmp_path):
    async with etcd_server(tmp_path) as etcd:
        entries = make_entries({"inactive_timeout_sec": 600}, etcd.uri, None, "m")
        with socket.socket() as unbound:  # which says 0.0.0.0, and exposes nothing
            async with Registration(entries, "context", unbound, None).held():
                [(key, value)] = (await until(etcd.everything)).items()
                [kv] = (await etcd.call("kv/range", key=encode(key)))["kvs"]
                lease = await etcd.call("lease/timetolive", ID=kv["lease"])
        assert await etcd.everything() == {}
    record = json.loads(value)
    assert (record["host"], record["role"], lease["grantedTTL"]) == ("127.0.0.1", 0, "600")
    assert key == f"/trtllm-disagg//workers/{record['worker_id']}"


def test_a_heartbeat_that_would_come_too_late_comes_sooner(caplog):
    [entry] = make_entries({"heartbeat_interval_sec": 30}, "http://a:1", None, "m")
    assert entry.interval == 5
    assert "not below inactive_timeout_sec" in caplog.text


def test_the_store_lets_a_worker_repeat_its_registration_but_not_change_it():
    store, key = HttpStore("c"), "/trtllm-disagg/c/workers/a"
    ours, other = (json.dumps({"worker_id": "a", "host": h, "port": 1, "role": 0}) for h in "ab")
    answers = [store.execute(StoreCall("set", key, value, 10)) for value in (ours, ours, other)]
    assert answers == [True, True, False]
