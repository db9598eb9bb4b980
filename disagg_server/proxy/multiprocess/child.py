"""One serving process of several: `python -m disagg_server.proxy.multiprocess.child LINK SOCKET...`

Its arguments are file descriptors. It stops when its supervisor says so, or has gone.
"""

import asyncio
import pickle
import signal
import socket
import sys
import zlib
from contextlib import suppress
from typing import Any

import uvloop

from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import ApiError
from disagg_server.common.logs import configure_logging
from disagg_server.proxy.health.worker_health import HealthStatus
from disagg_server.proxy.http.server.server import ProxyServer
from disagg_server.proxy.membership.messages import Command
from disagg_server.proxy.multiprocess.control_plane import Collect, Counts
from disagg_server.proxy.multiprocess.link import Link
from disagg_server.proxy.multiprocess.messages import (
    AskAnswers,
    AskCounts,
    Leases,
    Replaced,
    Stop,
    Welcome,
)
from disagg_server.proxy.multiprocess.mirror import Mirror
from disagg_server.proxy.pipeline.poison.quarantine import Suspect
from disagg_server.proxy.tuning import tune_process

# How long a lease may go untold. Round robin does not look at loads, so there it can wait.
_GAP_SECONDS, _ROUND_ROBIN_GAP_SECONDS = 0.01, 0.25


class Child:
    """The `ControlPlane` of its server."""

    server: ProxyServer
    is_log_leader: bool

    def __init__(self) -> None:
        self._link = Link(self._on_event, self._answer)
        self._welcomed = asyncio.Event()
        self._mirrors: list[Mirror] = []
        self._due = False

    async def serve(self, link: socket.socket, sockets: list[socket.socket]) -> None:
        await self._link.connect(link)
        waits = [asyncio.create_task(event.wait()) for event in (self._welcomed, self._link.closed)]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        if self._welcomed.is_set():
            # A service manager may signal every process, and then the supervisor tells us as well.
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._stop, "drain")
            await self.server.serve(sockets)

    async def run(self, tokenizer: asyncio.Task[None]) -> None:
        await self._link.closed.wait()
        self._stop("stop")
        self.server.begin_shutdown()  # even in a drain's grace: a new proxy needs the port

    async def execute(self, command: Command) -> object:
        return await self._link.call(command)

    def owns(self, address: Address) -> bool:
        return zlib.crc32(address.authority) % self._config.num_workers == self._number

    def announce(self, verdict: HealthStatus | Suspect) -> None:
        self._link.send(verdict)

    async def answers_others(self, address: Address) -> bool:
        with suppress(ApiError):
            return bool(await self._link.call(AskAnswers(address)))
        return False

    async def counts(self) -> Counts:
        counts: Counts = await self._link.call(AskCounts())
        return counts

    async def collect(self, what: Collect) -> list[Any]:
        return list(await self._link.call(what))

    def _on_event(self, message: Any) -> None:
        if isinstance(message, Leases):
            if members := self.server.cluster.members:
                for mirror, changes in zip(
                    self._mirrors, pickle.loads(message.pickled), strict=True
                ):
                    mirror.apply(message.number, changes, members.workers)
        elif isinstance(message, Welcome):
            self._start(message)
        elif isinstance(message, HealthStatus):
            self.server.cluster.adopt(message)
        elif isinstance(message, Suspect):
            self.server.cluster.quarantine.adopt(message)
        elif isinstance(message, Replaced):
            for mirror in self._mirrors:
                mirror.replaced(message.number)
        elif isinstance(message, Stop):
            self._stop(message.how)
        else:
            self.server.cluster.on_event(message)

    async def _answer(self, question: AskCounts | AskAnswers | Collect) -> object:
        cluster = self.server.cluster
        if isinstance(question, AskCounts):
            return cluster.counts()
        if isinstance(question, Collect):
            return cluster.collect(question)
        return cluster.health is not None and cluster.health.answers(question.address)

    def _start(self, welcome: Welcome) -> None:
        config = self._config = welcome.config
        self._number, self.is_log_leader = welcome.number, welcome.number == 0
        configure_logging(welcome.log_level)
        self.server = ProxyServer(config, hub=self)
        cluster = self.server.cluster
        self._mirrors = [
            Mirror(pool, self._changed) for pool in (cluster.context, cluster.generation)
        ]
        blind = {config.context.router.type, config.generation.router.type} == {"round_robin"}
        self._gap = _ROUND_ROBIN_GAP_SECONDS if blind else _GAP_SECONDS
        for message in welcome.so_far:
            self._on_event(message)
        self._welcomed.set()

    def _stop(self, how: str) -> None:
        if not self.server.gate.draining:
            self.server.drain() if how == "drain" else self.server.stop()
        if how == "now":
            self.server.stop()

    def _changed(self) -> None:
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_later(self._gap, self._publish_leases)

    def _publish_leases(self) -> None:
        self._due = False
        changes = [mirror.take() for mirror in self._mirrors]
        if any(map(any, changes)):
            self._link.send(Leases(self._number, pickle.dumps(changes, pickle.HIGHEST_PROTOCOL)))


if __name__ == "__main__":
    link, *sockets = (socket.socket(fileno=int(number)) for number in sys.argv[1:])
    tune_process()
    uvloop.run(Child().serve(link, sockets))
