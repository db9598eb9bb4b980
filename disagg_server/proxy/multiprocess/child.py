"""The control plane of one serving process of several, which goes through the supervisor."""

import asyncio
import hashlib
import socket
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from disagg_server.common.clock import LoopClock
from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import ApiError
from disagg_server.proxy.health.worker_health import HealthStatus
from disagg_server.proxy.membership.messages import Command, ControlEvent
from disagg_server.proxy.models.table import ModelTable
from disagg_server.proxy.multiprocess.control_plane import ControlPlane
from disagg_server.proxy.multiprocess.link import Link
from disagg_server.proxy.multiprocess.messages import (
    AskAnswers,
    AskCounts,
    Leases,
    Relayed,
    Replaced,
    Spending,
    Stop,
    Welcome,
)
from disagg_server.proxy.multiprocess.quota_peers import QuotaPeers
from disagg_server.proxy.multiprocess.remote_store import RemoteStore
from disagg_server.proxy.multiprocess.statistics import Collect, Counts, Statistics
from disagg_server.proxy.pipeline.poison.quarantine import Suspect
from disagg_server.proxy.routing.replicas.mirror import Mirror
from disagg_server.proxy.tenants.quotas import Quotas


class Process(Protocol):
    """The parts of a serving process that the supervisor's messages are for."""

    models: ModelTable
    quotas: Quotas
    statistics: Statistics

    def on_event(self, event: ControlEvent | HealthStatus | Suspect) -> None: ...


class ChildProcess(ControlPlane):
    """A serving process's end of its link to the supervisor."""

    _process: Process
    mirror: Mirror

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

    async def collect(self, query: Collect) -> list[Any]:
        return list(await self._link.call(query))

    def _on_message(self, message: Any) -> None:
        if isinstance(message, Leases):
            self.mirror.receive(message.data, message.facts)
        elif isinstance(message, Spending):
            self._process.quotas.merge(message.number, message.totals, urgent=message.wants_receipt)
        elif isinstance(message, Relayed):
            self._quota_peers.on_relayed()
        elif isinstance(message, Welcome):
            self._start(message)
        elif isinstance(message, Replaced):
            self._process.quotas.forget(message.number)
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
        replica = int.from_bytes(hashlib.sha256(welcome.salt).digest()[:8])
        self.mirror = mirror = Mirror(config, LoopClock(), replica)
        mirror.to_siblings = lambda data, facts: self._link.send(Leases(data, facts))
        self._process.models.on_new_pool = lambda pool: mirror.add(pool.id, pool.router)
        quotas = self._process.quotas
        quotas.accounts = welcome.accounts
        quotas.configure(config.proxy.tenants)
        quotas.peers = self._quota_peers = QuotaPeers(
            quotas, self._link, welcome.number, config.num_workers
        )
        for event in welcome.past_events:
            self._process.on_event(event)
        mirror.start()
        self._welcomed.set()
