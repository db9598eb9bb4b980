"""`sim` workers that can die and come back at the same address, and the proxy over them."""

import asyncio
import json
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks.failures import Failed
from benchmarks.outcome import Json
from benchmarks.process import Process

_ROOT = Path(__file__).parents[2]
_START_SECONDS = 60
_KEY = {"internal_request_auth_key": "chaos"}
_PACED = {"prefill_tokens_per_second": 50_000, "decode_tokens_per_second": 100}
_INSTANT = dict.fromkeys(_PACED, 1e12)


class Server:
    def __init__(self, name: str, folder: Path, stack: ExitStack) -> None:
        self.name = name
        self.port = _reserve_port(stack)
        self.transfer_port = _reserve_port(stack)
        self.url = f"http://127.0.0.1:{self.port}"
        self.process: Process
        self._folder = folder
        self._stack = stack
        self._arguments: list[str] = []
        self._starts = 0
        self._faults: Json = {}

    async def launch(self, config: Json, *arguments: str, module: str = "disagg_server") -> None:
        path = self._folder / f"{self.name}.yaml"
        path.write_text(json.dumps(config))
        self._arguments = [module, *arguments, str(path)]
        await self.start()

    async def start(self) -> None:
        self._starts += 1
        command = [sys.executable, "-m", *self._arguments]
        log = self._folder / f"{self.name}.{self._starts}.log"
        process = Process(command, None, log, {"PYTHONPATH": str(_ROOT)})
        self.process = process
        self._stack.callback(process.kill)
        async with asyncio.timeout(_START_SECONDS):
            while self.port not in {port for _, port in process.listeners()}:
                if obituary := process.obituary():
                    raise Failed(f"{self.name} {obituary}")
                await asyncio.sleep(0.1)
        if self._faults:
            await self._set()

    async def kill_for(self, seconds: float) -> None:
        self.process.kill()
        await asyncio.sleep(seconds)
        await self.start()

    async def restart_after(self, seconds: float) -> None:
        """As a rollout does: it is asked to stop, and cuts what has not ended by then."""
        self.process.signal(signal.SIGTERM)
        await asyncio.sleep(seconds)
        await self.kill_for(0)

    async def freeze_for(self, seconds: float) -> None:
        self.process.signal(signal.SIGSTOP)
        await asyncio.sleep(seconds)
        self.process.signal(signal.SIGCONT)
        await self._set()

    async def hang_for(self, seconds: float) -> None:
        """It accepts requests and answers none, while its /health is 200."""
        await self._set(hung=True)
        await asyncio.sleep(seconds)
        await self._set(hung=False)

    async def fail_for(self, status: int | None, seconds: float) -> None:
        await self._set(status=status)
        await asyncio.sleep(seconds)
        await self._set(status=None)

    async def isolate_from(self, context: list["Server"]) -> None:
        await self._set(unreachable=[f":{server.transfer_port}" for server in context])

    async def _set(self, **faults: object) -> None:
        """A worker that is dead or frozen is told when it is back."""
        self._faults |= faults
        with suppress(httpx.TransportError):
            async with httpx.AsyncClient(trust_env=False, verify=False, timeout=1) as http:
                await http.post(self.url + "/fault", json=self._faults)


@dataclass
class Fleet:
    context: list[Server]
    generation: list[Server]
    proxy: Server
    oracle: Server  # a worker on its own, which nothing disturbs


@asynccontextmanager
async def running(folder: Path, size: int, settings: Json, lease: float) -> AsyncIterator[Fleet]:
    """`lease` is for how many seconds a context worker holds KV that nobody collects."""
    with ExitStack() as stack:
        fleet = Fleet(
            [Server(f"context-{i}", folder, stack) for i in range(size)],
            [Server(f"generation-{i}", folder, stack) for i in range(size)],
            Server("proxy", folder, stack),
            Server("oracle", folder, stack),
        )

        async def worker(server: Server, speeds: Json) -> None:
            config = {
                "sim": speeds,
                "cache_transceiver_config": {"kv_transfer_timeout_ms": int(lease * 1000)},
                "kv_transfer": {"port": server.transfer_port},
            }
            where = ("--host", "127.0.0.1", "--port", str(server.port))
            serve = ("serve", "--engine", "sim", *where, "--config")
            await server.launch(config | _KEY, *serve, module="benchmarks.chaos.worker")

        paced = [worker(server, _PACED) for server in fleet.context + fleet.generation]
        await asyncio.gather(worker(fleet.oracle, _INSTANT), *paced)
        config = {
            "hostname": "127.0.0.1",
            "port": fleet.proxy.port,
            "context_servers": {"urls": [server.url for server in fleet.context]},
            "generation_servers": {"urls": [server.url for server in fleet.generation]},
            **settings,
        }
        await fleet.proxy.launch(config | _KEY, "disaggregated", "-c")
        yield fleet


def _reserve_port(stack: ExitStack) -> int:
    """Bound but not listening, so that it goes to no other program while its server is dead."""
    sock = stack.enter_context(socket.socket())
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind(("127.0.0.1", 0))
    return int(sock.getsockname()[1])
