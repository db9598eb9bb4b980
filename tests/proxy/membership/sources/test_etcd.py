"""`disagg_cluster` on a real etcd, with keys written as TensorRT-LLM's workers write them."""

import asyncio
import json
import ssl
from contextlib import ExitStack, asynccontextmanager, suppress

import httpx
import pytest
import trustme

from disagg_server.common.config.load import parse_config
from disagg_server.common.core.errors import StartupError
from disagg_server.common.registry.client import RegistryError
from disagg_server.common.registry.etcd import Etcd
from disagg_server.common.registry.members import Member
from disagg_server.proxy.membership.sources import etcd as etcd_source
from disagg_server.proxy.membership.sources.choose import make_sources
from tests.proxy.membership.sources.etcd_server import etcd_server, reserve_port, watching
from tests.support.waiting import until

PREFIX = "/trtllm-disagg/c/workers/"


@pytest.fixture
async def etcd(tmp_path, monkeypatch):
    monkeypatch.setattr(etcd_source, "RETRY_SECONDS", 0.05)
    async with etcd_server(tmp_path) as server:
        yield server


def cluster(uri, **keys):
    return parse_config(
        {"disagg_cluster": {"cluster_uri": uri, "cluster_name": "c", **keys}}
    ).config


def source(uri, **keys):
    workers = httpx.AsyncClient(headers={"authorization": "Bearer for-workers"}, verify=False)
    [made] = make_sources(cluster(uri, **keys), workers)
    return made


async def register(etcd, id, ttl=600, prefix=PREFIX):
    record = {"worker_id": id, "host": f"node-{id}", "port": 8001, "role": 1}
    return await etcd.put(prefix + id, json.dumps(record), ttl)


class Relay:
    """A network on the way to etcd. What was open at `freeze` stays open, and carries nothing."""

    def __init__(self, port):
        self.sent, self.frozen, self._epoch, self._port, self.writers = b"", False, 0, port, []

    def freeze(self):
        self._epoch, self.frozen = self._epoch + 1, True

    async def serve(self, reader, writer):
        epoch = None if self.frozen else self._epoch
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        self.writers += [writer, far_writer]

        async def carry(source, sink):
            with suppress(OSError):
                while data := await source.read(65536):
                    if epoch == self._epoch and not sink.is_closing():
                        self.sent += data
                        sink.write(data)

        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))


@asynccontextmanager
async def relayed(etcd):
    relay = Relay(etcd.port)
    server = await asyncio.start_server(relay.serve, "127.0.0.1", 0)
    try:
        yield relay, f"etcd://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()
        for writer in relay.writers:
            writer.close()


async def test_it_lists_then_follows_puts_deletes_and_expiries(etcd, caplog):
    await register(etcd, "a")
    await register(etcd, "stranger", prefix="/trtllm-disagg/c2/workers/")
    await etcd.put(PREFIX + "junk", "{")
    async with watching(source(etcd.uri)) as reports:
        await reports.reach("a")
        assert reports.members == {Member("http://node-a:8001", "generation", "a")}
        await register(etcd, "brief", ttl=1)
        await register(etcd, "b")
        await etcd.delete(PREFIX + "a")
        await reports.reach("b")
    assert any("brief" in ids for ids in reports)
    assert caplog.text.count("junk") == 1


@pytest.mark.parametrize("lose_data", [False, True])
async def test_nobody_drops_out_when_etcd_restarts(etcd, caplog, lose_data):
    await register(etcd, "a")
    async with watching(source(etcd.uri, inactive_timeout_sec=600)) as reports:
        await reports.reach("a")
        etcd.kill(lose_data=lose_data)
        await until(lambda: "stay as they were" in caplog.text)
        await etcd.start()
        await register(etcd, "b")
        await reports.reach("a", "b")
        # As when a worker is refused its own key, until the lease from before has run out.
        await etcd.delete(PREFIX + "a")
        await register(etcd, "c")
        await reports.reach("a", "b", "c")
    assert all("a" in ids for ids in reports)


async def test_a_worker_that_does_not_return_after_an_outage_leaves(etcd, monkeypatch):
    monkeypatch.setattr(etcd_source, "WORKER_RETRY_SECONDS", 0)
    await register(etcd, "a")
    short = {"heartbeat_interval_sec": 0.05, "inactive_timeout_sec": 0.1}
    async with watching(source(etcd.uri, **short)) as reports:
        await reports.reach("a")
        etcd.kill(lose_data=True)
        await etcd.start()
        await register(etcd, "b")
        await reports.reach("b")


async def test_it_resumes_after_a_silent_connection_and_a_compaction(etcd, monkeypatch):
    monkeypatch.setattr(etcd_source, "QUIET_SECONDS", 0.5)
    await register(etcd, "a")
    async with relayed(etcd) as (relay, uri), watching(source(uri)) as reports:
        await reports.reach("a")
        await until(lambda: b'"created":true' in relay.sent)
        relay.freeze()
        await register(etcd, "b")
        last = await register(etcd, "c")
        await etcd.call("kv/compaction", revision=last["header"]["revision"], physical=True)
        relay.frozen = False
        await reports.reach("a", "b", "c")
        assert b"for-workers" not in relay.sent


async def test_a_watch_from_a_compacted_revision_fails_and_does_not_hang(etcd):
    for id in "abc":
        last = await register(etcd, id)
    await etcd.call("kv/compaction", revision=last["header"]["revision"], physical=True)
    access = cluster(etcd.uri).disagg_cluster
    client = Etcd(access.urls, access)
    with pytest.raises(RegistryError, match="compacted"):
        _ = [changes async for changes in client.watch(PREFIX, 1, 60)]
    await client.close()


async def test_a_member_that_is_down_is_passed_over(etcd):
    with ExitStack() as stack:
        uri = f"etcd://127.0.0.1:{reserve_port(stack)},{etcd.uri}"
        async with watching(source(uri)) as reports:
            await reports.reach()
            await register(etcd, "a")
            await reports.reach("a")


async def test_it_logs_in_again_when_its_token_is_void(etcd, caplog):
    await register(etcd, "a")
    await etcd.call("auth/user/add", name="root", password="hunter2")
    await etcd.call("auth/role/add", name="root")
    await etcd.call("auth/user/grant", user="root", role="root")
    await etcd.call("auth/enable")
    async with watching(source(etcd.uri, user="root", password="hunter3")) as reports:
        await until(lambda: "invalid user ID or password" in caplog.text, lambda: caplog.text)
        assert reports == []
    async with watching(source(etcd.uri, user="root", password="hunter2")) as reports:
        await reports.reach("a")
        etcd.kill()
        await etcd.start()
        granted = await etcd.call("auth/authenticate", name="root", password="hunter2")
        etcd.http.headers["authorization"] = granted["token"]
        await register(etcd, "b")
        await reports.reach("a", "b")
        await register(etcd, "c")
        await reports.reach("a", "b", "c")
    assert "hunter" not in caplog.text


async def test_tls_with_a_client_certificate(tmp_path, caplog):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    issued = authority.issue_cert("127.0.0.1")
    authority.configure_trust(tls)
    issued.configure_cert(tls)
    ca, other, cert, key = (str(tmp_path / name) for name in ("ca", "other", "cert", "key"))
    authority.cert_pem.write_to_path(ca)
    trustme.CA().cert_pem.write_to_path(other)
    issued.cert_chain_pems[0].write_to_path(cert)
    issued.private_key_pem.write_to_path(key)
    flags = f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={ca}"
    async with etcd_server(tmp_path, *flags, "--client-cert-auth", tls=tls) as etcd:
        async with watching(source(etcd.uri, ca_cert=other, cert_cert=cert, cert_key=key)):
            await until(lambda: "CERTIFICATE_VERIFY_FAILED" in caplog.text)
        caplog.clear()
        async with watching(source(etcd.uri, ca_cert=ca)) as reports:
            await until(lambda: "stay as they were" in caplog.text)
            assert reports == []
        async with watching(source(etcd.uri, ca_cert=ca, cert_cert=cert, cert_key=key)) as reports:
            await reports.reach()
            await register(etcd, "a")
            await reports.reach("a")
    with pytest.raises(StartupError, match=r"ca_cert: .* holds no certificate"):
        source(etcd.uri, ca_cert=key)
    with pytest.raises(StartupError, match="not a certificate and its key"):
        source(etcd.uri, cert_cert=other, cert_key=key)


async def test_an_etcd_without_its_gateway_is_named_as_such(tmp_path, caplog):
    async with (
        etcd_server(tmp_path, "--enable-grpc-gateway=false") as etcd,
        watching(source(etcd.uri)),
    ):
        await until(lambda: "enable-grpc-gateway" in caplog.text, lambda: caplog.text)
