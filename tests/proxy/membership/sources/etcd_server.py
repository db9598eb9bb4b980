"""A real etcd that can die and come back on its ports, and a source whose reports are kept."""

import asyncio
import shutil
import socket
import ssl
from base64 import b64decode, b64encode
from contextlib import ExitStack, asynccontextmanager, suppress

import httpx

from benchmarks.process import Process
from tests.support.programs import program
from tests.support.waiting import TIMEOUT_SECONDS, until


def reserve_port(stack):
    """It refuses connections, and goes to no other program, until a server of ours listens."""
    sock = stack.enter_context(socket.socket())
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind(("127.0.0.1", 0))
    return sock.getsockname()[1]


def encode(text):
    return b64encode(text.encode()).decode()


class EtcdServer:
    def __init__(self, folder, stack, flags, tls):
        self.port = reserve_port(stack)
        self.uri = f"etcd://127.0.0.1:{self.port}"
        url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        peer = f"http://127.0.0.1:{reserve_port(stack)}"
        self._data, self._stack = folder / "etcd-data", stack
        self._command = [
            program("etcd"),
            f"--data-dir={self._data}",
            f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--heartbeat-interval=10",
            "--election-timeout=100",
            "--bcrypt-cost=4",
            *flags,
        ]
        self.http = httpx.AsyncClient(
            base_url=f"{url}/v3",
            verify=tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            trust_env=False,
            timeout=TIMEOUT_SECONDS,
        )

    async def start(self):
        self.process = Process(self._command, None, self._data.with_name("etcd.log"))
        self._stack.callback(self.process.kill)

        async def answers():
            assert self.process.obituary() is None
            if self.port in {port for _, port in self.process.listeners()}:
                with suppress(httpx.TransportError):
                    # A request that comes while etcd is starting may never be answered.
                    url = self.http.base_url.join("/health")
                    return (await self.http.get(url, timeout=2)).is_success
            return False

        await until(answers)

    def kill(self, *, lose_data=False):
        self.process.kill()
        if lose_data:
            shutil.rmtree(self._data)

    async def call(self, path, **body):
        response = await self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    async def put(self, key, value, ttl=None):
        lease = {"lease": (await self.call("lease/grant", TTL=ttl))["ID"]} if ttl else {}
        return await self.call("kv/put", key=encode(key), value=encode(value), **lease)

    async def delete(self, key):
        return await self.call("kv/deleterange", key=encode(key))

    async def everything(self):
        found = (await self.call("kv/range", key="AA==", range_end="AA==")).get("kvs", [])
        return {b64decode(kv["key"]).decode(): b64decode(kv["value"]).decode() for kv in found}


@asynccontextmanager
async def etcd_server(folder, *flags, tls=None):
    with ExitStack() as stack:
        server = EtcdServer(folder, stack, flags, tls)
        async with server.http:
            await server.start()
            yield server


class Reports(list):
    """The ids in each report."""

    def take(self, members):
        self.members = members
        self.append({member.id for member in members})

    async def reach(self, *ids):
        await until(lambda: self and self[-1] == set(ids), lambda: self)


@asynccontextmanager
async def watching(source):
    reports = Reports()
    task = asyncio.create_task(source.watch(reports.take))
    try:
        yield reports
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
