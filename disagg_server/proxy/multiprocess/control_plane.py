"""How a serving process reaches the membership coordinator and the proxy's other processes."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import httpx

from disagg_server.common.config.models import Config
from disagg_server.common.core.address import Address
from disagg_server.proxy.endpoints.responses.store import ResponseStore
from disagg_server.proxy.health.worker_health import HealthStatus
from disagg_server.proxy.membership.coordinator import Coordinator
from disagg_server.proxy.membership.messages import Command, Refresh
from disagg_server.proxy.multiprocess.statistics import Collect, Counts, Statistics, traffic_of
from disagg_server.proxy.pipeline.poison.quarantine import Suspect
from disagg_server.proxy.rebalancing.mover import Traffic
from disagg_server.proxy.rebalancing.rebalancer import Rebalancer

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
        """The sum over all processes."""

    @abstractmethod
    async def collect(self, query: Collect) -> list[Any]:
        """The records of all processes."""

    async def refresh(self, address: Address) -> None:
        """Read a worker's description again, since it may have restarted."""
        await self.execute(Refresh(address.url))


class SingleProcess(ControlPlane):
    """The control plane of a proxy's only process, which runs the coordinator itself."""

    is_log_leader = True

    def __init__(
        self,
        config: Config,
        coordinator: Coordinator,
        http: httpx.AsyncClient,
        statistics: Callable[[], Statistics],
        responses: ResponseStore,
    ) -> None:
        self.responses = responses
        self.coordinator = coordinator
        self._statistics = statistics
        load = partial(self.collect, Collect("load"))
        self._rebalancer = Rebalancer(config, coordinator, http, load, self._traffic)

    async def run(self, tokenizer: asyncio.Task[None]) -> None:
        await asyncio.wait([tokenizer], timeout=_TOKENIZER_WAIT_SECONDS)
        await self._rebalancer.run_with_coordinator()

    async def execute(self, command: Command) -> object:
        return await self.coordinator.execute(command)

    def owns(self, address: Address) -> bool:
        return True

    def announce(self, finding: HealthStatus | Suspect) -> None:
        """There is no other process to tell."""

    async def answers_others(self, address: Address) -> bool:
        return False

    async def counts(self) -> Counts:
        return self._statistics().counts()

    async def collect(self, query: Collect) -> list[Any]:
        return self._statistics().collect(query)

    async def _traffic(self) -> Traffic:
        return traffic_of(await self.counts())
