"""The control plane of one serving process of several, which goes through the supervisor."""

import asyncio
import pickle
import socket
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, Protocol

from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.roles import ROLES
from disagg_server.proxy.health.worker_health import HealthStatus
from disagg_server.proxy.membership.messages import Command, ControlEvent, PoolId
from disagg_server.proxy.models.pool import ModelPool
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
from disagg_server.proxy.multiprocess.mirror import Mirror
from disagg_server.proxy.multiprocess.quota_peers import QuotaPeers
from disagg_server.proxy.multiprocess.remote_store import RemoteStore
from disagg_server.proxy.multiprocess.statistics import Collect, Counts, Statistics
from disagg_server.proxy.pipeline.poison.quarantine import Suspect
from disagg_server.proxy.tenants.quotas import Quotas

# How long a new lease may wait to be published. Round robin ignores load, so it can wait longer.
_PUBLISH_SECONDS, _ROUND_ROBIN_PUBLISH_SECONDS = 0.01, 0.25


class Process(Protocol):
    """The parts of a serving process that the supervisor's messages are for."""

    models: ModelTable
    quotas: Quotas
    statistics: Statistics

    def on_event(self, event: ControlEvent | HealthStatus | Suspect) -> None: ...


class ChildProcess(ControlPlane):
    """A serving process's end of its link to the supervisor."""

    _process: Process

    def __init__(self, build: Callable[[Welcome], Process], stop: Callable[[Stop], None]) -> None:
        """`build` makes the process's parts, once the supervisor has sent the config."""
        self._build = build
        self._stop = stop
        self._link = Link(self._on_message, self._answer)
        self.responses = RemoteStore(self._link)
        self._welcomed = asyncio.Event()
        self._mirrors: dict[PoolId, list[Mirror]] = {}  # one for each role
        self._unpublished: set[PoolId] = set()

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
            for id, by_role in pickle.loads(message.pickled).items():
                if pool := self._process.models.pools.get(id):
                    for mirror, changes in zip(self._mirrors[id], by_role, strict=True):
                        mirror.apply(message.number, changes, pool.members.workers)
        elif isinstance(message, Spending):
            self._process.quotas.merge(message.number, message.totals, urgent=message.wants_receipt)
        elif isinstance(message, Relayed):
            self._quota_peers.on_relayed()
        elif isinstance(message, Welcome):
            self._start(message)
        elif isinstance(message, Replaced):
            self._process.quotas.forget(message.number)
            for mirror in chain.from_iterable(self._mirrors.values()):
                mirror.replaced(message.number)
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
        self._process.models.on_new_pool = self._mirror
        quotas = self._process.quotas
        quotas.accounts = welcome.accounts
        quotas.configure(config.proxy.tenants)
        quotas.peers = self._quota_peers = QuotaPeers(
            quotas, self._link, welcome.number, config.num_workers
        )
        routers = (config.context.router, config.generation.router)
        ignores_load = all(each.type == "round_robin" and not each.has_plugins for each in routers)
        self._publish_delay = _ROUND_ROBIN_PUBLISH_SECONDS if ignores_load else _PUBLISH_SECONDS
        for event in welcome.past_events:
            self._process.on_event(event)
        self._welcomed.set()

    def _mirror(self, pool: ModelPool) -> None:
        live, changed = self._process.models.pools, partial(self._schedule_publish, pool.id)
        self._mirrors = {id: mirrors for id, mirrors in self._mirrors.items() if id in live}
        self._mirrors[pool.id] = [Mirror(pool.router.pool(role), changed) for role in ROLES]

    def _schedule_publish(self, id: PoolId) -> None:
        if not self._unpublished:
            asyncio.get_running_loop().call_later(self._publish_delay, self._publish_leases)
        self._unpublished.add(id)

    def _publish_leases(self) -> None:
        ids, self._unpublished = self._unpublished, set()
        taken = {id: [mirror.take() for mirror in self._mirrors.get(id, ())] for id in ids}
        if changes := {id: by_role for id, by_role in taken.items() if any(map(any, by_role))}:
            self._link.send(Leases(self._number, pickle.dumps(changes, pickle.HIGHEST_PROTOCOL)))
