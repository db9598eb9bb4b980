"""A serving process's exchange of load and spending with its peers, whatever carries it."""

from collections.abc import Callable
from typing import Protocol

from xxhash import xxh3_64_intdigest

from disagg_server.common.clock import LoopClock
from disagg_server.common.config.models import Config
from disagg_server.proxy.health.worker_health import HealthStatus
from disagg_server.proxy.membership.messages import ControlEvent
from disagg_server.proxy.models.table import ModelTable
from disagg_server.proxy.multiprocess.messages import Leases, PeerMessage, SharedState, Spending
from disagg_server.proxy.multiprocess.quota_peers import QuotaPeers
from disagg_server.proxy.multiprocess.statistics import Statistics
from disagg_server.proxy.pipeline.poison.quarantine import Suspect
from disagg_server.proxy.routing.replicas.mirror import Mirror
from disagg_server.proxy.tenants.quotas import Quotas


class Process(Protocol):
    """The parts of a serving process that the control plane's messages are for."""

    models: ModelTable
    quotas: Quotas
    statistics: Statistics

    def on_event(self, event: ControlEvent | HealthStatus | Suspect | SharedState) -> None: ...


class Peers:
    """The other processes of this replica, and those of the other replicas."""

    def __init__(
        self,
        config: Config,
        process: Process,
        replica: str,
        number: int,
        send: Callable[[Leases | Spending], None],
    ) -> None:
        """`send` leads to the `Hub`. Make this before the process has a pool."""
        self._process = process
        self._quotas = QuotaPeers(process.quotas, send, replica, number, config.num_workers)
        self.mirror = mirror = Mirror(config, LoopClock(), xxh3_64_intdigest(replica.encode()))
        if config.num_workers > 1:
            mirror.to_siblings = lambda data, facts: send(Leases(data, facts))
        if config.proxy.shared_state is not None:
            mirror.to_replicas = lambda data: send(Leases(data))
        process.models.on_new_pool = lambda pool: mirror.add(pool.id, pool.router)
        mirror.start()

    def receive(self, message: PeerMessage) -> None:
        if isinstance(message, Leases):
            self.mirror.receive(message.data, message.facts)
        elif isinstance(message, Spending):
            self._quotas.on_spending(message)
        else:
            self._quotas.on_state(message)
            self._process.on_event(message)

    def close(self) -> None:
        self.mirror.close()
