"""The control plane of one serving process of several, which goes through the supervisor."""

import asyncio
import socket
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import ApiError
from disagg_server.proxy.health.worker_health import HealthStatus
from disagg_server.proxy.membership.messages import Command
from disagg_server.proxy.multiprocess.control_plane import ControlPlane
from disagg_server.proxy.multiprocess.link import Link
from disagg_server.proxy.multiprocess.messages import (
    AskAnswers,
    AskCounts,
    AskTraffic,
    CollectEverywhere,
    PeerMessage,
    Replaced,
    Stop,
    Welcome,
)
from disagg_server.proxy.multiprocess.peers import Peers, Process
from disagg_server.proxy.multiprocess.remote_store import RemoteStore
from disagg_server.proxy.multiprocess.statistics import Collect, Counts
from disagg_server.proxy.pipeline.poison.quarantine import Suspect
from disagg_server.proxy.rebalancing.mover import Traffic


class ChildProcess(ControlPlane):
    """A serving process's end of its link to the supervisor."""

    _process: Process
    _peers: Peers

    def __init__(self, build: Callable[[Welcome], Process], stop: Callable[[Stop], None]) -> None:
        """`build` makes the process's parts, once the supervisor has sent the config."""
        self._build = build
        self._stop = stop
        self._link = Link(self._on_message, self._answer)
        self.responses = RemoteStore(self._link)
        self._welcomed = asyncio.Event()

    async def connect(self, link: socket.socket) -> bool:
        """Wait until `build` has run. False if the supervisor has gone before that."""
        await self._link.connect(link)
        waits = [asyncio.create_task(event.wait()) for event in (self._welcomed, self._link.closed)]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()
        return self._welcomed.is_set()

    async def run(self, tokenizer: asyncio.Task[None]) -> None:
        await self._link.closed.wait()
        self._stop(Stop("stop"))

    async def execute(self, command: Command) -> object:
        return await self._link.call(command)

    def owns(self, address: Address) -> bool:
        return zlib.crc32(address.authority) % self._process_count == self._number

    def announce(self, finding: HealthStatus | Suspect) -> None:
        self._link.send(finding)

    async def answers_others(self, address: Address) -> bool:
        with suppress(ApiError):
            return bool(await self._link.call(AskAnswers(address)))
        return False

    async def counts(self) -> Counts:
        counts: Counts = await self._link.call(AskCounts())
        return counts

    async def traffic(self) -> Traffic:
        traffic: Traffic = await self._link.call(AskTraffic())
        return traffic

    async def collect(self, query: Collect, everywhere: bool = False) -> list[Any]:
        return list(await self._link.call(CollectEverywhere(query) if everywhere else query))

    def _on_message(self, message: Any) -> None:
        if isinstance(message, PeerMessage):
            self._peers.receive(message)
        elif isinstance(message, Welcome):
            self._start(message)
        elif isinstance(message, Replaced):
            quotas = self._process.quotas
            quotas.forget((quotas.replica, message.number))
        elif isinstance(message, Stop):
            self._stop(message)
        else:
            self._process.on_event(message)

    async def _answer(self, question: AskCounts | AskAnswers | Collect) -> object:
        process = self._process
        if isinstance(question, AskCounts):
            return process.statistics.counts()
        if isinstance(question, Collect):
            return process.statistics.collect(question)
        pool = process.models.pool_of(question.address.url)
        return pool is not None and pool.health.answers(question.address)

    def _start(self, welcome: Welcome) -> None:
        config = welcome.config
        self._number, self._process_count = welcome.number, config.num_workers
        self.is_log_leader = welcome.number == 0
        self._process = self._build(welcome)
        quotas = self._process.quotas
        quotas.accounts = welcome.accounts
        quotas.configure(config.proxy.tenants)
        self._peers = Peers(config, self._process, welcome.replica, self._number, self._link.send)
        for event in welcome.past_events:
            self._process.on_event(event)
        self._welcomed.set()
