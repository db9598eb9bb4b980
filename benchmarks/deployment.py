"""One contender, running in front of scripted workers of its own."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks import workloads
from benchmarks.contenders import Contender, Launch
from benchmarks.failures import Failed
from benchmarks.load import Load
from benchmarks.process import Process
from benchmarks.scripted.workers import Workers

_START_TIMEOUT = 30.0


@dataclass(frozen=True)
class Deployment:
    contender: Contender
    workers: Workers
    process: Process
    port: int
    startup_seconds: float
    core: int | None
    folder: Path  # where it runs

    @contextmanager
    def load(self, workload: workloads.Workload) -> Iterator[Load]:
        """On the way out, checks that each answered request made exactly one hand-off."""
        self.workers.ledger.clear()
        try:
            if obituary := self.process.obituary():  # Its port may be someone else's by now.
                raise Failed(obituary)
            with Load(self.port, workload, self.contender.keys) as load:
                yield load
        except Failed as failure:
            if obituary := self.process.obituary():
                raise Failed(obituary) from failure
            raise
        self.workers.ledger.audit(load.num_answered, single_hop=self.contender.single_hop)


@asynccontextmanager
async def deploy(
    contender: Contender, core: int | None, workers: Workers | None = None
) -> AsyncIterator[Deployment]:
    """Start the contender on `core`, and wait until it has answered one request properly.

    It gets `workers`, which are serving already, or else scripted ones of its own.
    """
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="disagg-bench-")))
        workers = workers or await stack.enter_async_context(
            Workers(contender.dialect).serving(contender.fleet_size, contender.num_models)
        )
        launch = contender.launch(workers, folder)
        # Made ahead of the clock, because making a client takes tens of milliseconds.
        proxy = await stack.enter_async_context(
            httpx.AsyncClient(trust_env=False, timeout=_START_TIMEOUT)
        )
        if contender.keys:
            proxy.headers["authorization"] = f"Bearer {contender.keys[0]}"
        started = time.perf_counter()
        process = Process(launch.command, core, folder / "log")
        stack.callback(process.kill)
        try:
            async with asyncio.timeout(_START_TIMEOUT):
                port = await _own_port(process, launch)
                proxy.base_url = httpx.URL(f"http://127.0.0.1:{port}")
                # Any status will do. A bound socket alone does not show that a server runs.
                await proxy.get("/health")
                startup_seconds = time.perf_counter() - started
                await contender.register(workers, proxy)
                while (await proxy.get("/health")).status_code != 200:  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
                await _workers_routable(proxy)
        except (TimeoutError, httpx.HTTPError) as error:
            reason = process.obituary() or str(error) or f"not ready in {_START_TIMEOUT:.0f} s"
            raise Failed(f"did not start: {reason}") from error
        yield Deployment(contender, workers, process, port, startup_seconds, core, folder)


async def _own_port(process: Process, launch: Launch) -> int:
    """Wait until the process itself listens on its port, and on loopback only."""
    while True:
        if obituary := process.obituary():
            raise Failed(f"did not start: {obituary}")
        port = launch.port()
        listeners = process.listeners() if port else set()
        if exposed := [f"{host}:{number}" for host, number in listeners if not host.is_loopback]:
            raise Failed(f"listens beyond loopback, on {', '.join(exposed)}")
        if port and any(number == port for _, number in listeners):
            return port
        await asyncio.sleep(0.005)


async def _workers_routable(proxy: httpx.AsyncClient) -> None:
    """A router may report health before it has taken in the workers that were registered."""
    probe = workloads.chat(100)
    headers = {"content-type": "application/json"}
    while True:
        reply = await proxy.post(probe.path.decode(), content=probe.body(1), headers=headers)
        if reply.status_code not in (404, 503):
            probe.check(1, reply.status_code, reply.content)
            return
        await asyncio.sleep(0.1)
