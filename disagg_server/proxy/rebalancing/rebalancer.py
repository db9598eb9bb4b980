"""The loop beside the coordinator: it publishes the wanted workers, and starts the moves."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

import httpx

from disagg_server.common.background import Background
from disagg_server.common.config.models import Config
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.roles import ROLES, Role
from disagg_server.proxy.dialects.base import ConcurrentDialect, Dialect
from disagg_server.proxy.dialects.choose import make_dialect
from disagg_server.proxy.membership.coordinator import Coordinator
from disagg_server.proxy.membership.messages import (
    Edit,
    PoolId,
    Refresh,
    WantedWorkers,
    WorkerStatus,
)
from disagg_server.proxy.rebalancing.balance import Balance, sample_seconds
from disagg_server.proxy.rebalancing.mover import REBALANCING, Mover, Traffic
from disagg_server.proxy.rebalancing.plan import Move
from disagg_server.proxy.rebalancing.samples import Report, merged, scaled

log = logging.getLogger(__name__)


class Cluster(Protocol):
    """All serving processes, of all replicas."""

    @property
    def is_leader(self) -> bool:
        """Whether this replica is the one that rebalances."""

    @property
    def unheard(self) -> int | None:
        """While the store is away, the number of the other replicas. Otherwise None."""

    async def reports(self) -> Sequence[tuple[PoolId, Report]]:
        """Take one from each process's meter of each pool."""

    async def traffic(self) -> Traffic: ...

    def announce(self, wanted: WantedWorkers) -> None: ...

    def last_editor(self, url: str) -> str | None:
        """Who last edited that worker, in any replica. None without replicas."""


class Rebalancer:
    """Each replica has one. The leader's decides, and the others estimate only in an outage."""

    def __init__(
        self, config: Config, coordinator: Coordinator, http: httpx.AsyncClient, cluster: Cluster
    ) -> None:
        self._config = config
        self._coordinator = coordinator
        self._cluster = cluster
        self._mover = Mover(config, coordinator, http, self._traffic)
        self._moving: set[str] = set()
        self._tasks = Background()
        self._pools: dict[PoolId, tuple[Balance, Dialect]] = {}
        self._cannot_switch: set[str] = set()  # the urls that the log has named

    async def run_with_coordinator(self) -> None:
        """Raises what `Coordinator.run` does. A fault of ours is logged, and serving goes on."""
        self._tasks.start(self._run())
        try:
            await self._coordinator.run()
        finally:
            await self._tasks.close(0)

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(sample_seconds(self._config))
            cluster = self._cluster
            if not cluster.is_leader and cluster.unheard is None:
                self._pools = {}  # so a new leader measures the load before it moves a worker
                continue
            self._take(await cluster.reports(), 1 + (cluster.unheard or 0))
            if self._config.proxy.rebalance and cluster.is_leader:
                await self._end_abandoned_moves()
                await self._follow_switches()
                self._start_moves()

    async def _traffic(self) -> Traffic:
        traffic = await self._cluster.traffic()
        if not self._cluster.is_leader:
            raise ApiError(409, "This replica is no longer the leader.")
        return traffic

    def _take(self, reports: Sequence[tuple[PoolId, Report]], times: int) -> None:
        by_pool: defaultdict[PoolId, list[Report]] = defaultdict(list)
        for id, report in reports:
            by_pool[id].append(report)
        wanted: Counter[tuple[str, Role]] = Counter()
        listed = {each.pool for each in self._coordinator.snapshot.workers if each.pool}
        self._pools = {id: self._pools.get(id) or self._new_pool(id) for id in listed}
        for id, (balance, _) in self._pools.items():
            if id in by_pool and (report := merged(by_pool[id])).sample.seconds > 0:
                balance.add(scaled(report, times) if times > 1 else report)
            if balance.has_samples:
                wanted.update({(id.model, role): n for role, n in balance.wanted().items()})
        self._cluster.announce(WantedWorkers(dict(wanted)))

    def _new_pool(self, id: PoolId) -> tuple[Balance, Dialect]:
        dialect = make_dialect(id.dialect, self._config, [id.model])
        return Balance(self._config, legs_overlap=isinstance(dialect, ConcurrentDialect)), dialect

    async def _end_abandoned_moves(self) -> None:
        """A leader that died, or lost the store, has left the worker that it was moving drained."""

        def abandoned() -> list[WorkerStatus]:
            return [
                each
                for each in self._coordinator.snapshot.workers
                if each.state == "draining"
                and each.url not in self._moving
                and self._cluster.last_editor(each.url) == REBALANCING
            ]

        for each in abandoned():
            await self._coordinator.execute(Refresh(each.url))
        for each in abandoned():
            if not each.switched_to:  # or else `_follow_switches` completes the move
                log.info("The move of %s was abandoned, so it serves as before", each.url)
                await self._coordinator.execute(Edit("add", each.url, each.role), by=REBALANCING)

    async def _follow_switches(self) -> None:
        """A restart of the proxy, or of a moved worker, leaves that worker in the wrong list."""
        workers = self._coordinator.snapshot.workers
        roles = Counter(each.url for each in workers)
        busy = self._mover.set_aside | self._moving
        for each in workers:
            if each.switched_to and each.url not in busy and roles[each.url] == 1:
                log.info("The worker %s runs as %s, and is listed so", each.url, each.switched_to)
                with suppress(ApiError):  # it has left
                    edit = Edit("move", each.url, each.switched_to)
                    await self._coordinator.execute(edit, by=REBALANCING)

    def _start_moves(self) -> None:
        workers = self._coordinator.snapshot.workers
        self._mover.set_aside &= {each.url for each in workers if each.state != "serving"}
        self._cannot_switch &= {each.url for each in workers}
        by_pool: defaultdict[PoolId | None, list[WorkerStatus]] = defaultdict(list)
        for each in workers:
            by_pool[each.pool].append(each)
        for id, (balance, dialect) in self._pools.items():
            if not any(each.url in self._mover.set_aside for each in by_pool[id]):
                movable = self._movable(by_pool[id], dialect)
                for move in balance.moves(movable.__contains__):
                    self._moving.add(move.url)
                    self._tasks.start(self._move(move, balance, dialect))

    def _movable(self, workers: Sequence[WorkerStatus], dialect: Dialect) -> set[str]:
        """A worker stays if it has both roles, is about to leave, or has an adapter of its own."""
        roles = Counter(each.url for each in workers)
        movable = set()
        for role in ROLES:
            peers = [each for each in workers if each.role == role and each.state == "serving"]
            shared = frozenset.intersection(*(each.adapters for each in peers)) if peers else None
            for each in peers:
                if why := dialect.why_role_is_fixed(each.server_info, self._config.proxy):
                    if each.url not in self._cannot_switch:
                        self._cannot_switch.add(each.url)
                        log.warning("Rebalancing cannot move the worker %s: %s", each.url, why)
                elif roles[each.url] == 1 and each.problem is None and each.adapters == shared:
                    movable.add(each.url)
        return movable

    async def _move(self, move: Move, balance: Balance, dialect: Dialect) -> None:
        worked = False
        try:
            worked = await self._mover.move(move, dialect, lambda: balance.is_missed(move))
        finally:
            self._moving.discard(move.url)
            balance.ended(move.url, worked=worked)
