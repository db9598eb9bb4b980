"""One reader of KV events for each worker whose router can use them."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import get_args

from disagg_server.common.background import Background
from disagg_server.common.config.models import Config
from disagg_server.common.core.kv_events import KvEvent
from disagg_server.common.net.upstream.clients import WorkerClients
from disagg_server.proxy.kv_events.follow import follow
from disagg_server.proxy.kv_events.listener import GapReason
from disagg_server.proxy.membership.messages import (
    CacheUpdate,
    ControlEvent,
    KvReaderStatus,
    WorkerStatus,
)

log = logging.getLogger(__name__)


class _Reader:
    """Publishes one worker's KV events, and the status of the task that reads them."""

    task: asyncio.Task[None]

    def __init__(self, url: str, publish: Callable[[ControlEvent], None]) -> None:
        self.status = KvReaderStatus(url, live=False, gaps=dict.fromkeys(get_args(GapReason), 0))
        self._publish = publish

    def apply(self, event: KvEvent) -> None:
        self._publish(CacheUpdate(self.status.url, event))

    def gap(self, reason: GapReason) -> None:
        gaps = self.status.gaps
        self._set(self.status.live, gaps | {reason: gaps[reason] + 1})

    def connected(self, live: bool) -> None:
        self._set(live, self.status.gaps)

    def _set(self, live: bool, gaps: dict[str, int]) -> None:
        self.status = KvReaderStatus(self.status.url, live, gaps)
        self._publish(self.status)


class KvReaders:
    """The tasks that read KV events from the workers of each `kv_cache_aware` role."""

    def __init__(
        self,
        config: Config,
        dialect: str,
        clients: WorkerClients,
        tasks: Background,
        publish: Callable[[ControlEvent], None],
    ) -> None:
        sections = {"context": config.context, "generation": config.generation}
        self._roles = {role for role, s in sections.items() if s.router.reads_kv_events}
        if self._roles and dialect == "trtllm" and config.proxy.replicas > 1:
            log.info("KV events are not read: each would reach only one of the replicas")
            self._roles.clear()
        self._dialect = dialect
        self._clients = clients
        self._tasks = tasks
        self._publish = publish
        self._readers: dict[str, _Reader] = {}

    def statuses(self) -> list[KvReaderStatus]:
        return [reader.status for reader in self._readers.values()]

    def follow(self, workers: Iterable[WorkerStatus]) -> None:
        """Start and stop readers so that each joined worker has one.

        A worker in both roles has only one, because reading an event removes it from the worker.
        """
        urls = {one.url for one in workers if one.state != "joining" and one.role in self._roles}
        for url in self._readers.keys() - urls:
            self._readers.pop(url).task.cancel()
        for url in urls - self._readers.keys():
            reader = self._readers[url] = _Reader(url, self._publish)
            reading = follow(
                self._dialect, url, self._clients.http, self._clients.transport, reader
            )
            reader.task = self._tasks.start(reading)
            self._publish(reader.status)
