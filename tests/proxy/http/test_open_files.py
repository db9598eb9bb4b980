"""A proxy process with few open files answers every client, and blames no worker for it."""

import asyncio
import errno
import resource
import ssl
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from unittest import mock

import pytest

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.address import Address
from disagg_server.common.core.tenant import NO_TENANT
from disagg_server.common.net.upstream.exchange import TransportError
from disagg_server.common.net.upstream.fast import FastTransport
from disagg_server.common.net.upstream.plain import HttpxTransport
from disagg_server.proxy.admission.queue import Admission
from disagg_server.proxy.admission.refusals import Refusals
from disagg_server.proxy.http.server.file_budget import share_files
from disagg_server.proxy.tuning import raise_open_file_limit
from tests.support.harness import PROMPT, Fleet
from tests.support.program import Program
from tests.support.waiting import until
from tests.support.wire import connect, hold, request

FILES = 256
CLIENTS = 2 * FILES


@asynccontextmanager
async def limited_proxy(folder, engine="vllm", **settings):
    """Yields the fleet, and a function that opens a connection to its proxy."""
    raise_open_file_limit()
    spawn = asyncio.create_subprocess_exec

    def spawn_limited(*command, **options):
        return spawn("sh", "-c", f'ulimit -n {FILES} && exec "$@"', "sh", *command, **options)

    fleet = Fleet(engine, 1, 1, {})
    proxy = fleet.proxy = Program(folder)
    async with AsyncExitStack() as stack:
        for worker in fleet.workers:
            await worker.start()
            stack.push_async_callback(worker.close)
        proxy.configure(fleet.config({"proxy": settings}))
        with mock.patch("asyncio.create_subprocess_exec", spawn_limited):
            await proxy.launch()
        stack.push_async_callback(proxy.process.wait)
        stack.callback(proxy.process.kill)
        stack.push_async_callback(proxy.http.aclose)
        await proxy.agree(lambda info: info["is_ready"])
        yield fleet, lambda: stack.enter_async_context(connect(proxy.http.base_url.port))
        (await proxy.post(PROMPT)).ok()
        assert (await proxy.info())["ejected"] == {}
        assert "failed a request" not in proxy.log()
        assert "Traceback" not in proxy.log()


@pytest.mark.parametrize(
    ("engine", "transport"), [("vllm", "fast"), ("vllm", "httpx"), ("sglang", "fast")]
)
async def test_more_clients_than_files_get_an_answer_or_a_429(tmp_path, engine, transport):
    async with limited_proxy(tmp_path, engine, transport=transport) as (fleet, open_connection):
        assert f"The limit of {FILES} open files allows" in fleet.proxy.log()
        assert "ulimit -Hn" in fleet.proxy.log()
        prefill, decode = hold(fleet.p, CLIENTS), hold(fleet.d, CLIENTS)
        answers = []
        for _ in range(CLIENTS):
            wire = await open_connection()
            wire.send(request(PROMPT))
            answers.append(asyncio.create_task(wire.answer()))
        admission = (await fleet.proxy.info())["admitted_requests"]
        # Each leg in turn holds as many connections as it can, and leaves them idle.
        await until(lambda: fleet.p.open >= admission)
        prefill.set()
        await until(lambda: fleet.d.open >= admission)
        decode.set()
        results = await asyncio.gather(*answers)
        served = [result.ok() for result in results if result.status != 429]
        assert len(served) >= admission >= FILES // 6
        refused = [result for result in results if result.status == 429]
        for worker in fleet.workers:  # a refused request is the only kind that reaches no worker
            assert len(worker.script) == len(refused)
            worker.script.clear()
        assert {result.error["code"] for result in refused} == {"too_many_open_files"}
        assert {result.response.headers["retry-after"] for result in refused} == {"1"}
        assert "Out of open files: requests beyond" in fleet.proxy.log()
        assert "could not be opened" not in fleet.proxy.log()


async def test_idle_clients_give_up_their_files(tmp_path):
    async with limited_proxy(tmp_path, receive_timeout=2) as (fleet, open_connection):
        used = await open_connection()
        used.send(request(PROMPT))
        (await used.answer()).ok()
        unused = [await open_connection() for _ in range(CLIENTS)]
        (await fleet.proxy.post(PROMPT)).ok()
        assert await used.ended()
        assert "open files" in (await unused[0].answer()).refused(429)
        assert "new clients wait" in fleet.proxy.log()


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
async def test_files_that_run_out_unforeseen_reset_no_client(tmp_path):
    async with limited_proxy(tmp_path) as (fleet, open_connection):
        pid = fleet.proxy.process.pid
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, FILES))
        late = await open_connection()
        late.send(request(PROMPT))
        await until(lambda: "new clients wait" in fleet.proxy.log())
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (FILES, FILES))
        assert (await late.answer()).status in (200, 429)

        async def has_seen_the_new_limit():
            return (await fleet.proxy.post(PROMPT)).status != 429

        await until(has_seen_the_new_limit)


@pytest.mark.parametrize("kind", [FastTransport, HttpxTransport])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_connection_that_finds_no_file_says_so(start, kind, host, caplog):
    fleet = await start(run=False)
    await fleet.p.start()
    address = Address.parse(fleet.p.url.replace("127.0.0.1", host))
    transport = kind(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), (), 1 << 20)

    def get():
        return transport.send(address, "/health", (), None, connect_timeout=10).result()

    await get()  # for the imports that a first connection makes
    await transport.close()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(TransportError) as failure:
            await get()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        await transport.close()
    assert failure.value.errno == errno.EMFILE
    assert "Out of open files" in caplog.text


@pytest.mark.parametrize("files", [64, 1024, 20_000, 66_000, 1 << 20])
@pytest.mark.parametrize("legs", [1, 2])
@pytest.mark.parametrize("workers", [2, 500])
def test_the_shares_fit_the_limit(files, legs, workers):
    budget = share_files(ProxySettings(), files, workers, legs)
    assert budget.client_connections + budget.worker_connections < files
    assert budget.client_connections > budget.requests + budget.queued > 0
    assert budget.worker_connections >= legs * budget.requests
    if files == 1 << 20:
        assert (budget.requests, budget.queued) == (32768, 1024)


async def test_a_new_limit_applies_to_the_queue():
    admission = Admission(ProxySettings(), Refusals())
    admission.resize(1, 3)
    assert admission.enter()
    waiting = [asyncio.create_task(admission.wait(NO_TENANT, 0)) for _ in range(3)]
    await asyncio.sleep(0)
    admission.resize(3, 3)
    assert (admission.in_flight, admission.queued) == (3, 1)
    admission.resize(2, 3)
    admission.leave()
    assert (admission.in_flight, admission.queued) == (2, 1)
    admission.leave()
    await asyncio.gather(*waiting)
    assert (admission.in_flight, admission.queued) == (2, 0)
