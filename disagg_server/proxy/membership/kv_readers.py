"""One reader of KV events for each worker whose router can use them."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import get_args

from disagg_server.common.background import Background
from disagg_server.common.config.models import Config
from disagg_server.common.core.kv_events import KvEvent
from disagg_server.common.net.upstream.clients import WorkerClients
from disagg_server.proxy.kv_events.follow import follow
from disagg_server.proxy.kv_events.listener import GapReason, Listener
from disagg_server.proxy.membership.messages import (
    CacheUpdate,
    ControlEvent,
    KvReaderStatus,
    PoolId,
    WorkerStatus,
)

log = logging.getLogger(__name__)


class _Reader:
    """Publishes one worker's KV events, and the status of the task that reads them."""

    task: asyncio.Task[None]

    def __init__(self, url: str, publish: Callable[[ControlEvent], None]) -> None:
        self.status = KvReaderStatus(url, live=False, gaps=dict.fromkeys(get_args(GapReason), 0))
        self._publish = publish

    def apply(self, event: KvEvent, rank: int | None = None) -> None:
        self._publish(CacheUpdate(self.status.url, event, rank))

    def of_rank(self, rank: int) -> Listener:
        return _RankReader(self, rank)

    def gap(self, reason: GapReason) -> None:
        gaps = self.status.gaps
        self._set(self.status.live, gaps | {reason: gaps[reason] + 1})

    def connected(self, live: bool) -> None:
        self._set(live, self.status.gaps)

    def _set(self, live: bool, gaps: dict[str, int]) -> None:
        self.status = KvReaderStatus(self.status.url, live, gaps)
        self._publish(self.status)


class _RankReader:
    """A `Listener` that marks its events with one rank, and shares its worker's status."""

    def __init__(self, worker: _Reader, rank: int) -> None:
        self.apply = partial(worker.apply, rank=rank)
        self.of_rank, self.gap, self.connected = worker.of_rank, worker.gap, worker.connected


class KvReaders:
    """The tasks that read KV events from the workers of each `kv_cache_aware` role."""

    def __init__(
        self,
        config: Config,
        clients: WorkerClients,
        tasks: Background,
        publish: Callable[[ControlEvent], None],
    ) -> None:
        sections = {"context": config.context, "generation": config.generation}
        self._roles = {role for role, s in sections.items() if s.router.reads_kv_events}
        self._replicated = config.proxy.is_replicated
        self._clients = clients
        self._tasks = tasks
        self._publish = publish
        self._readers: dict[tuple[str, PoolId, int], _Reader] = {}  # by url, pool and ranks
        self._explained = False

    def statuses(self) -> list[KvReaderStatus]:
        return [reader.status for reader in self._readers.values()]

    def follow(self, workers: Iterable[WorkerStatus]) -> None:
        """Start and stop readers so that each joined worker has one.

        A worker in both roles has only one, because reading an event removes it from the worker.
        """
        wanted = {
            (one.url, one.pool, one.ranks)
            for one in workers
            if one.pool is not None and one.role in self._roles and self._can_read(one.pool)
        }
        for key in self._readers.keys() - wanted:
            self._readers.pop(key).task.cancel()
        for url, pool, ranks in wanted - self._readers.keys():
            reader = self._readers[url, pool, ranks] = _Reader(url, self._publish)
            http, transport = self._clients.http, self._clients.transport
            reading = follow(pool.dialect, url, http, transport, reader, by_rank=ranks > 1)
            reader.task = self._tasks.start(reading)
            self._publish(reader.status)

    def _can_read(self, pool: PoolId) -> bool:
        if pool.dialect != "trtllm" or not self._replicated:
            return True
        if not self._explained:
            self._explained = True
            log.info("KV events are not read: each would reach only one of the replicas")
        return False
