"""The loop beside the coordinator: it publishes the wanted workers, and starts the moves."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import httpx

from disagg_server.common.background import Background
from disagg_server.common.config.models import Config
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.roles import ROLES, Role
from disagg_server.proxy.dialects.base import ConcurrentDialect, Dialect
from disagg_server.proxy.dialects.choose import make_dialect
from disagg_server.proxy.membership.coordinator import Coordinator
from disagg_server.proxy.membership.messages import Edit, PoolId, WantedWorkers, WorkerStatus
from disagg_server.proxy.rebalancing.balance import Balance, sample_seconds
from disagg_server.proxy.rebalancing.mover import Mover, Traffic
from disagg_server.proxy.rebalancing.plan import Move
from disagg_server.proxy.rebalancing.samples import Report, merged

log = logging.getLogger(__name__)


class Rebalancer:
    """There is one, however many serving processes there are."""

    def __init__(
        self,
        config: Config,
        coordinator: Coordinator,
        http: httpx.AsyncClient,
        reports: Callable[[], Awaitable[Sequence[tuple[PoolId, Report]]]],
        traffic: Callable[[], Awaitable[Traffic]],
    ) -> None:
        """`reports` takes one from each process's meter of each pool."""
        self._config = config
        self._coordinator = coordinator
        self._reports = reports
        self._mover = Mover(config, coordinator, http, traffic)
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
            self._take(await self._reports())
            if self._config.proxy.rebalance:
                await self._follow_switches()
                self._start_moves()

    def _take(self, reports: Sequence[tuple[PoolId, Report]]) -> None:
        by_pool: defaultdict[PoolId, list[Report]] = defaultdict(list)
        for id, report in reports:
            by_pool[id].append(report)
        wanted: Counter[tuple[str, Role]] = Counter()
        listed = {each.pool for each in self._coordinator.snapshot.workers if each.pool}
        self._pools = {id: self._pools.get(id) or self._new_pool(id) for id in listed}
        for id, (balance, _) in self._pools.items():
            if id in by_pool and (report := merged(by_pool[id])).sample.seconds > 0:
                balance.add(report)
            if balance.has_samples:
                wanted.update({(id.model, role): n for role, n in balance.wanted().items()})
        self._coordinator.publish(WantedWorkers(dict(wanted)))

    def _new_pool(self, id: PoolId) -> tuple[Balance, Dialect]:
        dialect = make_dialect(id.dialect, self._config, [id.model])
        return Balance(self._config, legs_overlap=isinstance(dialect, ConcurrentDialect)), dialect

    async def _follow_switches(self) -> None:
        """A restart of the proxy, or of a moved worker, leaves that worker in the wrong list."""
        workers = self._coordinator.snapshot.workers
        roles = Counter(each.url for each in workers)
        busy = self._mover.set_aside.union(*(balance.moving for balance, _ in self._pools.values()))
        for each in workers:
            if each.switched_to and each.url not in busy and roles[each.url] == 1:
                log.info("The worker %s runs as %s, and is listed so", each.url, each.switched_to)
                with suppress(ApiError):  # it has left
                    edit = Edit("move", each.url, each.switched_to)
                    await self._coordinator.execute(edit, by="rebalancing")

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
            balance.ended(move.url, worked=worked)
