"""How a serving process reaches the membership coordinator and the proxy's other processes."""

import asyncio
from abc import ABC, abstractmethod
from typing import Any

from disagg_server.common.config.models import Config
from disagg_server.common.core.address import Address
from disagg_server.common.net.upstream.clients import WorkerClients
from disagg_server.proxy.endpoints.responses.store import ResponseStore
from disagg_server.proxy.health.worker_health import HealthStatus
from disagg_server.proxy.membership.messages import Command, ControlEvent, Refresh
from disagg_server.proxy.multiprocess.hub import Hub
from disagg_server.proxy.multiprocess.messages import PeerMessage
from disagg_server.proxy.multiprocess.peers import Peers, Process
from disagg_server.proxy.multiprocess.statistics import Collect, Counts
from disagg_server.proxy.pipeline.poison.quarantine import Suspect
from disagg_server.proxy.rebalancing.mover import Traffic

# A tokenizer that takes longer to load, as a download may, is used once it is ready.
_TOKENIZER_WAIT_SECONDS = 3.0


class ControlPlane(ABC):
    """Everything that differs between a proxy of one process and a proxy of several."""

    is_log_leader: bool  # whether this process logs the events that every process sees
    responses: ResponseStore  # shared by all the processes

    @abstractmethod
    async def run(self, tokenizer: asyncio.Task[None]) -> None:
        """Runs for as long as the process should serve. Raises `StartupError`."""

    @abstractmethod
    async def execute(self, command: Command) -> object:
        """Have the coordinator carry out a command. Raises `ApiError`."""

    @abstractmethod
    def owns(self, address: Address) -> bool:
        """Whether the regular probes of this worker are this process's job."""

    @abstractmethod
    def announce(self, finding: HealthStatus | Suspect) -> None:
        """Tell the other processes of a worker's health, or of a suspected poison request."""

    @abstractmethod
    async def answers_others(self, address: Address) -> bool:
        """Whether this worker has just answered a request of another process."""

    @abstractmethod
    async def counts(self) -> Counts:
        """The sum over this replica's processes."""

    @abstractmethod
    async def traffic(self) -> Traffic:
        """The legs of all replicas."""

    @abstractmethod
    async def collect(self, query: Collect, everywhere: bool = False) -> list[Any]:
        """The records of this replica's processes, or with `everywhere` of all replicas'."""

    async def refresh(self, address: Address) -> None:
        """Read a worker's description again, since it may have restarted."""
        await self.execute(Refresh(address.url))


class SingleProcess(ControlPlane):
    """The control plane of a proxy's only process, which runs the hub itself."""

    is_log_leader = True

    def __init__(self, config: Config, clients: WorkerClients, process: Process) -> None:
        """`process` is not used before `run`. Raises `StartupError`."""
        self._config = config
        self._process = process
        self._only = _OnlyProcess(process)
        self.hub = Hub(config, clients, self._only)
        self.responses = self.hub.responses
        self.coordinator = self.hub.coordinator

    async def run(self, tokenizer: asyncio.Task[None]) -> None:
        hub, peers = self.hub, None
        if hub.replica is not None:
            peers = self._only.peers = Peers(self._config, self._process, hub.name, 0, hub.send)
            peers.receive(hub.replica.state())
        try:
            await asyncio.wait([tokenizer], timeout=_TOKENIZER_WAIT_SECONDS)
            await hub.run()
        finally:
            if peers is not None:
                peers.close()

    async def execute(self, command: Command) -> object:
        return await self.hub.execute(command)

    def owns(self, address: Address) -> bool:
        return True

    def announce(self, finding: HealthStatus | Suspect) -> None:
        """There is no other process to tell."""

    async def answers_others(self, address: Address) -> bool:
        return False

    async def counts(self) -> Counts:
        return await self._only.counts()

    async def traffic(self) -> Traffic:
        return await self.hub.traffic()

    async def collect(self, query: Collect, everywhere: bool = False) -> list[Any]:
        return await self.hub.collect(query, everywhere)


class _OnlyProcess:
    """The hub's `Processes`, where they are one and the same process."""

    peers: Peers  # only among replicas

    def __init__(self, process: Process) -> None:
        self._process = process

    def publish(self, event: ControlEvent) -> None:
        self._process.on_event(event)

    def relay(self, message: PeerMessage) -> None:
        self.peers.receive(message)

    async def counts(self) -> Counts:
        return self._process.statistics.counts()

    async def collect(self, query: Collect) -> list[Any]:
        return self._process.statistics.collect(query)
