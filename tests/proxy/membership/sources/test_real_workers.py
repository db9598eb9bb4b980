"""Real workers register, with a real proxy watching: each is a process of its own."""

import asyncio
import json
import re
import signal
from contextlib import ExitStack, asynccontextmanager

import httpx
import pytest

from benchmarks.chaos.fleet import Server
from benchmarks.chaos.traffic import ask, uncached
from tests.proxy.membership.sources.etcd_server import etcd_server
from tests.support.waiting import TIMEOUT_SECONDS, until

KEY = {"internal_request_auth_key": "k"}
# No stall of a busy machine expires a key with this timeout.
LASTING = {"heartbeat_interval_sec": 0.3, "inactive_timeout_sec": 600}
BRIEF = {"heartbeat_interval_sec": 0.3, "inactive_timeout_sec": 2}
STREAM = {"model": "sim", "max_tokens": 24, "stream": True}

pytestmark = pytest.mark.timeout(300)


class Fleet:
    def __init__(self, folder, stack, http):
        self.folder, self._stack, self.http = folder, stack, http
        self.proxy = Server("proxy", folder, stack)

    async def start_proxy(self, *flags, **config):
        config |= {"hostname": "127.0.0.1", "port": self.proxy.port, "max_retries": 3}
        await self.proxy.launch(config | KEY, "disaggregated", *flags, "-c")

    async def worker(self, name, *flags, **config):
        """Its name begins with its role."""
        server = Server(name, self.folder, self._stack)
        flags += ("--server_role", name.partition("-")[0], "--engine", "sim")
        flags += ("--host", "127.0.0.1", "--port", str(server.port))
        await server.launch(config | KEY, "serve", *flags, "--config")
        return server

    async def info(self):
        return (await self.http.get(self.proxy.url + "/cluster_info")).json()

    async def reach(self, *workers):
        """Wait until the proxy routes to these, and lists no other."""
        wanted = sorted(worker.url for worker in workers)

        async def so():
            info = await self.info()
            listed = sorted(
                f"http://{url}" for urls in info["server_lists"].values() for url in urls
            )
            return listed == wanted and not info["joining"] and not info["ejected"] and info

        return await until(so, self.logs)

    async def stop(self, server):
        server.process.signal(signal.SIGTERM)
        assert "status 0" in await until(server.process.obituary)

    def logs(self, pattern="*.*.log"):
        return "".join(f"{log.name}:\n{log.read_text()}" for log in self.folder.glob(pattern))


@pytest.fixture
async def fleet(tmp_path):
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=TIMEOUT_SECONDS) as http:
        with ExitStack() as stack:
            fleet = Fleet(tmp_path, stack, http)
            yield fleet
    assert "Traceback" not in fleet.logs(), fleet.logs()


@asynccontextmanager
async def streaming(fleet, oracle, lanes=6):
    """Yields a way to wait for more answers. Each must be what `oracle` answers on its own."""
    bodies = [STREAM | {"prompt": f"Story {number}:"} for number in range(lanes)]
    expected = await asyncio.gather(*(ask(oracle.port, body) for body in bodies))
    assert all(one.choices[0].text and one.dones == 1 for one in expected)
    answers, done = [], asyncio.Event()

    async def lane(body, wanted):
        while not done.is_set():
            answers.append((uncached(await ask(fleet.proxy.port, body)), uncached(wanted)))

    async def more():
        goal = len(answers) + 2 * lanes
        await until(lambda: len(answers) >= goal)

    async with asyncio.TaskGroup() as group:
        for pair in zip(bodies, expected, strict=True):
            group.create_task(lane(*pair))
        yield more
        done.set()
    assert [got for got, wanted in answers if got != wanted] == [], fleet.logs()


async def test_a_worker_registers_under_its_revision(fleet):
    cluster = {"cluster_uri": fleet.proxy.url} | LASTING
    await fleet.start_proxy(disagg_cluster=cluster)
    context, generation = await asyncio.gather(
        fleet.worker("context-0", "--served_revision", "v2", disagg_cluster=cluster),
        fleet.worker("generation-0", disagg_cluster=cluster),
    )
    [model] = (await fleet.reach(context, generation))["models"].values()
    assert model["revisions"]["v2"]["context"] == [context.url]
    assert model["revisions"]["default"]["generation"] == [generation.url]
    assert model["problem"] == "no revision has healthy workers in both roles"


async def test_workers_join_expire_and_return_and_etcd_restarts_under_load(fleet):
    async def has_served(worker, counter):
        return (await fleet.http.get(worker.url + "/stats")).json()[counter]

    async def serve(context, generation):
        await until(lambda: has_served(context, "handoffs_claimed"), fleet.logs)
        await until(lambda: has_served(generation, "requests_active"), fleet.logs)

    async with etcd_server(fleet.folder) as etcd:
        lasting, brief = ({"cluster_uri": etcd.uri} | times for times in (LASTING, BRIEF))
        _, *steady = await asyncio.gather(
            fleet.start_proxy(disagg_cluster=lasting),
            fleet.worker("context-0", disagg_cluster=lasting),
            fleet.worker("generation-0", disagg_cluster=lasting),
        )
        await fleet.reach(*steady)
        async with streaming(fleet, steady[1]) as more:
            late = await asyncio.gather(
                fleet.worker("context-1", disagg_cluster=brief),
                fleet.worker("generation-1", disagg_cluster=brief),
            )
            await serve(*late)
            for worker in late:
                worker.process.kill()
            await fleet.reach(*steady)

            await asyncio.gather(*(worker.start() for worker in late))
            await serve(*late)

            for lose_data in (False, True):
                etcd.kill(lose_data=lose_data)
                await more()
                await etcd.start()
                await until(lambda: has_keys(etcd, 4), fleet.logs)
                await more()

            last = await fleet.worker("generation-2", disagg_cluster=lasting)
            await fleet.reach(*steady, *late, last)
            await fleet.stop(last)
            assert not any(f":{last.port}-" in key for key in await etcd.everything())
            await more()
    for worker in steady:
        assert f"{worker.url} has left" not in fleet.logs("proxy.*.log")


async def has_keys(etcd, number):
    return len(await etcd.everything()) == number


async def test_workers_register_with_the_built_in_store_and_again_when_it_restarts(fleet):
    flag = "--disagg_cluster_uri", fleet.proxy.url
    overridden = LASTING | {"cluster_uri": "etcd://127.0.0.1:0"}
    # They start first, so their first attempts are refused.
    context, generation = await asyncio.gather(
        fleet.worker("context-0", *flag, disagg_cluster=LASTING),
        fleet.worker("generation-0", *flag, disagg_cluster=overridden),
    )
    await until(lambda: fleet.logs().count("Cannot register") == 2, fleet.logs)
    await fleet.start_proxy(disagg_cluster={"cluster_uri": fleet.proxy.url})
    before = (await fleet.reach(context, generation))["current_workers"]
    [record] = before["generation_servers"]
    assert (record["host"], record["port"], record["role"]) == ("127.0.0.1", generation.port, 1)
    assert re.fullmatch(r"GENERATION-127.0.0.1:\d+-\d{13}-\d+-\d{3}", record["worker_id"])

    await fleet.proxy.kill_for(0)
    assert (await fleet.reach(context, generation))["current_workers"] == before
    assert (await ask(fleet.proxy.port, STREAM | {"prompt": "Hi"})).dones == 1

    await fleet.stop(generation)
    await fleet.reach(context)


async def test_the_metadata_server_replaces_the_lists(fleet):
    async with etcd_server(fleet.folder) as etcd:
        file = fleet.folder / "metadata.yaml"
        keys = {"server_type": "etcd", "hostname": "127.0.0.1", "port": etcd.port}
        file.write_text(json.dumps(keys | {"refresh_interval": 0.2, "record_auth_key": "s"}))
        flag = "--metadata_server_config_file", str(file)
        _, context, generation = await asyncio.gather(
            # The proxy's own port stands in for a listed worker that never becomes healthy.
            fleet.start_proxy("-m", str(file), context_servers={"urls": [fleet.proxy.url]}),
            fleet.worker("context-0", *flag),
            fleet.worker("generation-0", *flag),
        )
        await fleet.reach(context, generation)
        assert (await ask(fleet.proxy.port, STREAM | {"prompt": "Hi"})).dones == 1

        # TensorRT-LLM's proxy deletes the key of a worker that it could not reach.
        await etcd.delete(min(await etcd.everything()))
        await until(lambda: has_keys(etcd, 2))

        await fleet.stop(generation)
        [(key, value)] = (await etcd.everything()).items()
        assert re.fullmatch(r"trtllm/.+-\d+-\d{13}", key)
        wanted = {"model": "sim", "server_role": "CONTEXT", "url": context.url}
        assert wanted.items() < json.loads(value).items()
        await fleet.reach(context)
