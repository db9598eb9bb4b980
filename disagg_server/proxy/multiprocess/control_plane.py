"""A serving process's way to its coordinator, and to any other processes of the same proxy."""

import asyncio
from typing import Any, Literal, NamedTuple, Protocol

from disagg_server.common.config.models import Config
from disagg_server.common.core.address import Address
from disagg_server.common.net.upstream.clients import WorkerClients
from disagg_server.proxy.health.worker_health import HealthStatus
from disagg_server.proxy.membership.coordinator import Coordinator
from disagg_server.proxy.membership.messages import Command, ControlEvent
from disagg_server.proxy.pipeline.poison.quarantine import Suspect

# Nested dicts of numbers. Under "totals" they only grow, and under "now" they also fall.
Counts = dict[Any, Any]

# A tokenizer that takes longer, as a download may, joins in when it is ready.
_TOKENIZER_WAIT_SECONDS = 3.0


class Collect(NamedTuple):
    kind: Literal["timings", "recent"]
    id: str | None = None  # only this request
    most: int = 1


class Process(Protocol):
    def on_event(self, news: ControlEvent) -> None: ...

    def counts(self) -> Counts: ...

    def collect(self, what: Collect) -> list[Any]: ...


class ControlPlane(Protocol):
    is_log_leader: bool  # whether this process logs what all of them see

    async def run(self, tokenizer: asyncio.Task[None]) -> None:
        """Raises `StartupError` if the cluster cannot become ready."""

    async def execute(self, command: Command) -> object:
        """Raises `ApiError`."""

    def owns(self, address: Address) -> bool:
        """Whether the regular probes of this worker are this process's job."""

    def announce(self, verdict: HealthStatus | Suspect) -> None: ...

    async def answers_others(self, address: Address) -> bool: ...

    async def counts(self) -> Counts:
        """Of all the processes together."""

    async def collect(self, what: Collect) -> list[Any]:
        """From all the processes."""


class SingleProcess:
    """The only process, which is its own coordinator."""

    is_log_leader = True

    def __init__(self, config: Config, clients: WorkerClients, process: Process) -> None:
        self.coordinator = Coordinator(config, clients, process.on_event)
        self.execute = self.coordinator.execute
        self._process = process

    async def run(self, tokenizer: asyncio.Task[None]) -> None:
        await asyncio.wait([tokenizer], timeout=_TOKENIZER_WAIT_SECONDS)
        await self.coordinator.run()

    def owns(self, address: Address) -> bool:
        return True

    def announce(self, verdict: HealthStatus | Suspect) -> None:
        """There is nobody to tell."""

    async def answers_others(self, address: Address) -> bool:
        return False

    async def counts(self) -> Counts:
        return self._process.counts()

    async def collect(self, what: Collect) -> list[Any]:
        return self._process.collect(what)
