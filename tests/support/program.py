"""The proxy as a program of its own, in front of scripted workers."""

import asyncio
import json
import re
import sys
from contextlib import suppress

import httpx

from tests.support.harness import Result
from tests.support.waiting import until

# Each request has a connection of its own, so this many reach both processes.
MANY = 20


class Program:
    def __init__(self, folder):
        self.folder = folder
        self.http = httpx.AsyncClient(
            timeout=60, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)
        )

    def configure(self, config):
        (self.folder / "config.yaml").write_text(
            json.dumps({"hostname": "127.0.0.1", "port": 0, **config})
        )

    async def launch(self):
        with (self.folder / "log").open("wb") as log:
            self.process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "disagg_server", "disaggregated", "-c", "config.yaml"),
                *("--report_addr", "address"),
                cwd=self.folder,
                stderr=log,
            )
        await until((self.folder / "address").exists)
        self.http.base_url = "http://" + (self.folder / "address").read_text().strip()

    async def post(self, body, **options):
        return Result(await self.http.post("/v1/completions", json=body, **options))

    async def info(self):
        return (await self.http.get("/cluster_info")).json()

    async def synced(self):
        """Wait until each process knows of the leases that the others have taken or released.

        A process sends them 10 ms after a change. Once that timer is due, a question that goes
        through all the processes is answered behind them, however slow the machine is.
        """
        await asyncio.sleep(0.02)
        for _ in range(2):
            await self.info()

    async def agree(self, condition=lambda _: True):
        """Wait until `condition` holds of /cluster_info, whichever process answers."""
        await self.synced()

        async def holds_everywhere():
            return all([condition(await self.info()) for _ in range(MANY)])

        await until(holds_everywhere, self.log)

    def log(self):
        return (self.folder / "log").read_text()

    def children(self):
        started = map(int, re.findall(r"process (\d+) has started", self.log()))
        return [pid for pid in started if is_running(pid)]


def is_running(pid):
    with suppress(OSError), open(f"/proc/{pid}/cmdline") as command:
        return "disagg_server" in command.read()
    return False
