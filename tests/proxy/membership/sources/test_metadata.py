"""The older metadata server, on a real etcd."""

import hashlib
import hmac
import json

import httpx
import pytest

from disagg_server.common.config.registries import MetadataServer
from disagg_server.common.registry.members import Member
from disagg_server.proxy.membership.sources.metadata import MetadataSource
from tests.proxy.membership.sources.etcd_server import etcd_server, watching
from tests.support.scripted.server import Server
from tests.support.waiting import until


@pytest.fixture
async def etcd(tmp_path):
    async with etcd_server(tmp_path) as server:
        yield server


@pytest.fixture
async def worker():
    server = await Server().start()
    yield server
    await server.stop()


@pytest.fixture
async def source(etcd):
    async with httpx.AsyncClient(trust_env=False, verify=False) as http:
        file = {"server_type": "etcd", "hostname": "127.0.0.1", "port": etcd.port}
        yield lambda **keys: MetadataSource(
            MetadataServer(**file, refresh_interval=0.02, health_check_timeout=60, **keys), http
        )


def record(worker, **fields):
    return json.dumps({"model": "m", "server_role": "CONTEXT", "url": worker.url} | fields)


async def test_a_worker_that_fails_its_probe_keeps_its_key_and_returns(etcd, worker, source):
    await etcd.put("trtllm/a", record(worker))
    async with watching(source()) as reports:
        await reports.reach("trtllm/a")
        worker.pages["/health"] = (503, b"")
        await reports.reach()
        assert list(await etcd.everything()) == ["trtllm/a"]
        worker.pages["/health"] = (200, b"")
        await reports.reach("trtllm/a")
        await etcd.delete("trtllm/a")
        await reports.reach()


async def test_bad_records_and_an_outage_do_not_stop_it(etcd, worker, source, caplog):
    bad = ["{", "[]", "[" * 5000, record(worker, url="a b"), record(worker, server_role=None)]
    for number, value in enumerate(bad):
        await etcd.put(f"trtllm/bad-{number}", value)
    await etcd.put("trtllm/encoder", record(worker, server_role="MM_ENCODER"))
    async with watching(source()) as reports:
        await until(lambda: caplog.text.count("is ignored") == len(bad))
        await etcd.put("trtllm/z", record(worker))
        await reports.reach("trtllm/z")
        etcd.kill()
        await until(lambda: "stay as they were" in caplog.text)
        await etcd.start()
        # It crashed, and came back on its address in the other role.
        await etcd.put("trtllm/new", record(worker, server_type="generation"))
        await reports.reach("trtllm/new")
    assert reports.members == {Member(worker.url, "generation", "trtllm/new")}
    assert all(reports), "an empty report would have cleared the config's lists"
    assert caplog.text.count("is ignored") == len(bad)


async def test_with_a_key_only_records_signed_for_their_own_key_count(etcd, worker, source, caplog):
    value = f'{{"model":"m","server_role":"CONTEXT","url":"{worker.url}"}}'
    message = f'{{"key":"trtllm/a","value":{value}}}'
    signature = "sha256=" + hmac.new(b"secret", message.encode(), hashlib.sha256).hexdigest()
    await etcd.put("trtllm/a", record(worker, signature=signature))
    await etcd.put("trtllm/copied", record(worker, signature=signature))
    await etcd.put("trtllm/unsigned", record(worker))
    await etcd.put("trtllm/odd", record(worker, signature="é"))
    async with watching(source(record_auth_key="secret")) as reports:
        await reports.reach("trtllm/a")
    assert caplog.text.count("not signed with this record_auth_key") == 3
