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


class _Feed:
    task: asyncio.Task[None]

    def __init__(self, url: str, publish: Callable[[ControlEvent], None]) -> None:
        self.state = KvReaderStatus(url, live=False, gaps=dict.fromkeys(get_args(GapReason), 0))
        self._publish = publish

    def apply(self, event: KvEvent) -> None:
        self._publish(CacheUpdate(self.state.url, event))

    def gap(self, reason: GapReason) -> None:
        gaps = self.state.gaps
        self._set(self.state.live, gaps | {reason: gaps[reason] + 1})

    def connected(self, live: bool) -> None:
        self._set(live, self.state.gaps)

    def _set(self, live: bool, gaps: dict[str, int]) -> None:
        self.state = KvReaderStatus(self.state.url, live, gaps)
        self._publish(self.state)


class KvReaders:
    def __init__(
        self,
        config: Config,
        dialect: str,
        clients: WorkerClients,
        tasks: Background,
        publish: Callable[[ControlEvent], None],
    ) -> None:
        sections = {"context": config.context, "generation": config.generation}
        self._roles = {role for role, s in sections.items() if s.router.type == "kv_cache_aware"}
        if self._roles and dialect == "trtllm" and config.proxy.replicas > 1:
            log.info("KV events are not read: each would reach only one of the replicas")
            self._roles.clear()
        self._dialect = dialect
        self._clients = clients
        self._tasks = tasks
        self._publish = publish
        self._feeds: dict[str, _Feed] = {}

    def states(self) -> list[KvReaderStatus]:
        return [feed.state for feed in self._feeds.values()]

    def follow(self, listings: Iterable[WorkerStatus]) -> None:
        """By url, so that a mixed worker has one reader: reading takes events away."""
        urls = {one.url for one in listings if one.state != "joining" and one.role in self._roles}
        for url in self._feeds.keys() - urls:
            self._feeds.pop(url).task.cancel()
        for url in urls - self._feeds.keys():
            feed = self._feeds[url] = _Feed(url, self._publish)
            reading = follow(self._dialect, url, self._clients.http, self._clients.transport, feed)
            feed.task = self._tasks.start(reading)
            self._publish(feed.state)
