"""The parts of which a proxy has one, however many processes serve its requests."""

import asyncio
import secrets
import socket
from contextlib import nullcontext
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

from disagg_server.common.clock import LoopClock
from disagg_server.common.config.models import Config
from disagg_server.common.core.extras import require_extra
from disagg_server.common.net.upstream.clients import WorkerClients
from disagg_server.proxy.endpoints.responses.store import MemoryStore, ResponseStore
from disagg_server.proxy.membership.coordinator import Coordinator
from disagg_server.proxy.membership.messages import (
    Command,
    ControlEvent,
    PoolId,
    Refresh,
    Reloaded,
    WantedWorkers,
)
from disagg_server.proxy.multiprocess.messages import AskTraffic, Leases, Processes, Spending
from disagg_server.proxy.multiprocess.statistics import Collect, add
from disagg_server.proxy.rebalancing.mover import Traffic
from disagg_server.proxy.rebalancing.rebalancer import Rebalancer
from disagg_server.proxy.rebalancing.samples import Report

if TYPE_CHECKING:
    from disagg_server.proxy.multiprocess.shared_state.replica import Replica

_Reports = list[tuple[PoolId, Report]]


class AskLoad(NamedTuple):
    """The leader takes a replica's reports for rebalancing."""


class Hub:
    """The coordinator, the rebalancer, the stored responses, and the link to other replicas.

    It lives in the supervisor, or in the only process. It is the rebalancer's `Cluster`.
    """

    def __init__(self, config: Config, clients: WorkerClients, processes: Processes) -> None:
        """Raises `StartupError`."""
        self._processes = processes
        self.name = f"{socket.gethostname()}-{secrets.token_hex(3)}"  # as a replica
        self.replica: Replica | None = None
        self.coordinator = Coordinator(config, clients, self._publish)
        self.responses: ResponseStore = MemoryStore(config.proxy, LoopClock())
        self._rebalancer = Rebalancer(config, self.coordinator, clients.http, self)
        if config.proxy.shared_state is not None:
            self._join_replicas(config)

    async def run(self) -> None:
        """Raises `StartupError`."""
        async with nullcontext() if self.replica is None else self.replica.running():
            await self._rebalancer.run_with_coordinator()

    def send(self, message: Leases | Spending) -> None:
        """Pass on a process's message. It comes back through `Processes.relay`, as all others'."""
        if self.replica is not None:
            self.replica.send(message)
        else:
            self._processes.relay(message)

    async def execute(self, command: Command) -> object:
        """Raises `ApiError`."""
        if isinstance(command, Refresh) and command.everywhere and self.replica is not None:
            await self.replica.ask(command, bool)
        return await self.coordinator.execute(command)

    async def collect(self, query: Collect, everywhere: bool = False) -> list[Any]:
        """With `everywhere`, the other replicas' records too, and each names its `replica`."""
        if not everywhere or self.replica is None:
            return await self._processes.collect(query)
        own, others = await asyncio.gather(
            self._processes.collect(query), self.replica.ask(query, list[dict[str, Any]])
        )
        found = {self.name: own, **others}
        return [record | {"replica": name} for name in found for record in found[name]]

    # The `Cluster` of the rebalancer.

    @property
    def is_leader(self) -> bool:
        return self.replica is None or self.replica.is_leader

    @property
    def unheard(self) -> int | None:
        replica = self.replica
        return None if replica is None or replica.is_connected else replica.count - 1

    async def reports(self) -> _Reports:
        if self.replica is None:
            return await self._own_reports()
        own, others = await asyncio.gather(
            self._own_reports(), self.replica.ask(AskLoad(), _Reports)
        )
        return [*own, *(each for reports in others.values() for each in reports)]

    async def traffic(self) -> Traffic:
        if (replica := self.replica) is None:
            return await self._own_traffic()
        own, others = await asyncio.gather(self._own_traffic(), replica.ask(AskTraffic(), Traffic))
        every: list[Traffic] = [own, *others.values()]
        return Traffic(
            reduce(add, (each.in_flight for each in every)),
            reduce(add, (each.ended for each in every)),
            is_complete=replica.is_connected and len(every) >= replica.count,
        )

    def announce(self, wanted: WantedWorkers) -> None:
        self._publish(wanted)
        if self.replica is not None:
            self.replica.channel.send(wanted)

    def last_editor(self, url: str) -> str | None:
        return None if self.replica is None else self.replica.edits.last_editor(url)

    def _join_replicas(self, config: Config) -> None:
        require_extra("redis", ["redis"], needed_by="proxy.shared_state")
        from disagg_server.proxy.multiprocess.shared_state.replica import Replica

        replica = self.replica = Replica(
            config, self.name, self.coordinator, self._processes, self.responses
        )
        self.responses, channel = replica.responses, replica.channel
        channel.on(WantedWorkers, self._on_wanted)
        channel.answer(AskLoad, lambda _: self._own_reports())
        channel.answer(AskTraffic, lambda _: self._own_traffic())
        channel.answer(Collect, self._own_records)
        channel.answer(Refresh, self._refresh)

    def _publish(self, event: ControlEvent) -> None:
        if isinstance(event, Reloaded) and self.replica is not None:
            self.replica.reload(event.config)
        self._processes.publish(event)

    def _on_wanted(self, sender: str, wanted: WantedWorkers) -> None:
        if sender != self.name:
            self._publish(wanted)

    async def _own_reports(self) -> _Reports:
        return await self._processes.collect(Collect("load"))

    async def _own_traffic(self) -> Traffic:
        if counts := await self._processes.counts():
            return Traffic(counts["now"]["in_flight"], counts["totals"]["legs"])
        return Traffic({}, {})

    async def _own_records(self, query: Collect) -> list[Any]:
        """Not those that reading takes away."""
        return [] if query.kind in ("timings", "load") else await self._processes.collect(query)

    async def _refresh(self, command: Refresh) -> bool:
        await self.coordinator.execute(command)
        return True
