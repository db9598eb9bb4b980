"""Keeps the two pools of one model's revision in step with the coordinator's snapshots."""

import asyncio
from collections.abc import Callable, Sequence

from disagg_server.common.core.address import Address
from disagg_server.common.core.roles import Role
from disagg_server.proxy.health.monitor import Monitor
from disagg_server.proxy.membership.messages import CacheUpdate, WorkerStatus
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.routing.worker import Worker

_REAP_SECONDS = 0.25

RankKey = tuple[str, Role, int | None]  # a url, a role and `Worker.rank`


class Members:
    """One serving process's `Worker` objects, kept in its pools and its health monitor."""

    def __init__(self, router: Router, health: Monitor, on_empty: Callable[[], None]) -> None:
        """`on_empty` is called when the last worker has left and finished its requests."""
        self.workers: dict[RankKey, Worker] = {}
        # Workers that have left. They stay in their pools until their requests have ended.
        self.leaving: set[RankKey] = set()
        self._router = router
        self._health = health
        self._on_empty = on_empty
        self._restarts: dict[RankKey, int] = {}
        self._ranks: dict[str, int] = {}  # by url
        self._reaper: asyncio.TimerHandle | None = None

    def update(self, statuses: Sequence[WorkerStatus]) -> None:
        self._ranks = {one.url: one.ranks for one in statuses}
        listed = {(one.url, one.role, rank): one for one in statuses for rank in _ranks(one.ranks)}
        known = {key[0] for key in self.workers.keys() - self.leaving}
        joined = []
        for key, status in listed.items():
            worker = self.workers.get(key)
            if worker is None:
                worker = self.workers[key] = Worker(Address.parse(status.url), status.role, key[2])
                joined.append(worker)
            elif status.restarts != self._restarts[key] or key in self.leaving:
                self._router.pool(worker.role).forget(worker)
                worker.unknown_fields = frozenset()
            self._restarts[key] = status.restarts
            worker.draining = status.state == "draining"
            worker.model, worker.listed = status.model, status.names | status.adapters
            worker.version, worker.server_info = status.version, status.server_info
        self.leaving = self.workers.keys() - listed.keys()
        for key in self.leaving:
            self.workers[key].draining = True
        for worker in joined:
            self._health.add(worker, self._router.pool(worker.role))
        for key in listed:
            # A worker that left and came back starts with a clean health record. Other processes
            # may have dropped theirs already, and all must agree.
            if key[0] not in known:
                self._health.start_afresh(self.workers[key].address)
        self._fill_pools()
        self._reap()

    def apply(self, update: CacheUpdate) -> None:
        ranks = _ranks(self._ranks.get(update.url, 1)) if update.rank is None else [update.rank]
        for pool in self._router.fed_by_events:
            for rank in ranks:
                worker = self.workers.get((update.url, pool.role, rank))
                if worker is not None and pool.index is not None:
                    pool.index.apply(worker, update.event)

    def close(self) -> None:
        if self._reaper is not None:
            self._reaper.cancel()

    def _reap(self) -> None:
        self.close()
        if idle := [key for key in self.leaving if not self.workers[key].in_flight]:
            for key in idle:
                self.leaving.remove(key)
                del self._restarts[key]
                self._health.remove(self.workers.pop(key))
            self._fill_pools()
        if self.leaving:
            self._reaper = asyncio.get_running_loop().call_later(_REAP_SECONDS, self._reap)
        elif not self.workers:
            self._on_empty()

    def _fill_pools(self) -> None:
        # Generation first: filling the context pool may start queued prompts, which need both.
        for pool in (self._router.generation, self._router.context):
            pool.set_workers([w for w in self.workers.values() if w.role == pool.role])


def _ranks(count: int) -> Sequence[int | None]:
    return range(count) if count > 1 else [None]
