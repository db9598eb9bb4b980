"""Keeps one process's pools in step with what the coordinator announces."""

import asyncio

from disagg_server.common.core.address import Address
from disagg_server.proxy.health.monitor import Monitor
from disagg_server.proxy.membership.desired import WorkerKey
from disagg_server.proxy.membership.messages import CacheUpdate, WorkerStatus
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.routing.worker import Worker

_REAP_SECONDS = 0.25


class Members:
    def __init__(self, router: Router, health: Monitor) -> None:
        self.workers: dict[WorkerKey, Worker] = {}
        # Of workers that have left, which stay in their pools until their requests have ended.
        self.leaving: set[WorkerKey] = set()
        self.hosts: set[str] = set()
        self._router = router
        self._health = health
        self._restarts: dict[WorkerKey, int] = {}
        self._reaper: asyncio.TimerHandle | None = None

    def update(self, listings: tuple[WorkerStatus, ...]) -> None:
        listed = {(one.url, one.role): one for one in listings if one.state != "joining"}
        known = {url for url, _ in self.workers.keys() - self.leaving}
        joined = []
        for seat, listing in listed.items():
            worker = self.workers.get(seat)
            if worker is None:
                worker = self.workers[seat] = Worker(Address.parse(listing.url), listing.role)
                joined.append(worker)
            elif listing.restarts != self._restarts[seat] or seat in self.leaving:
                self._router.pool(worker.role).forget(worker)
                worker.unknown_fields = frozenset()
            self._restarts[seat] = listing.restarts
            worker.draining = listing.state == "draining"
            worker.model, worker.server_info = listing.model, listing.server_info
        self.leaving = self.workers.keys() - listed.keys()
        for seat in self.leaving:
            self.workers[seat].draining = True
        for worker in joined:
            self._health.add(worker, self._router.pool(worker.role))
        for seat in listed:
            # Another process may have forgotten it in between, and with it why it was ejected.
            if seat[0] not in known:
                self._health.start_afresh(self.workers[seat].address)
        self._fill_pools()
        self._reap()

    def apply(self, news: CacheUpdate) -> None:
        for pool in self._router.fed_by_events:
            worker = self.workers.get((news.url, pool.role))
            if worker is not None and pool.index is not None:
                pool.index.apply(worker, news.event)

    def close(self) -> None:
        if self._reaper is not None:
            self._reaper.cancel()

    def _reap(self) -> None:
        self.close()
        if idle := [seat for seat in self.leaving if not self.workers[seat].in_flight]:
            for seat in idle:
                self.leaving.remove(seat)
                del self._restarts[seat]
                self._health.remove(self.workers.pop(seat))
            self._fill_pools()
        if self.leaving:
            self._reaper = asyncio.get_running_loop().call_later(_REAP_SECONDS, self._reap)

    def _fill_pools(self) -> None:
        # Generation first: the context pool may start prompts that were waiting.
        for pool in (self._router.generation, self._router.context):
            pool.set_workers([w for w in self.workers.values() if w.role == pool.role])
        self.hosts = {worker.address.host for worker in self.workers.values()}
