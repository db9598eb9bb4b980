"""Runs the discovery sources, keeps actual workers in line with desired ones, and publishes."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from disagg_server.common.background import Background
from disagg_server.common.clock import LoopClock
from disagg_server.common.config.models import Config
from disagg_server.common.config.reload import reloaded
from disagg_server.common.core.errors import StartupError
from disagg_server.common.core.roles import ROLES
from disagg_server.common.net.upstream.clients import WorkerClients
from disagg_server.common.registry.members import Member, Source
from disagg_server.proxy.dialects.choose import make_dialect
from disagg_server.proxy.membership.actual import ActualWorkers, wait_and_clear
from disagg_server.proxy.membership.desired import DesiredWorkers
from disagg_server.proxy.membership.kv_readers import KvReaders
from disagg_server.proxy.membership.listings import follow_listings
from disagg_server.proxy.membership.messages import (
    Command,
    ControlEvent,
    Edit,
    JoinTimings,
    MembershipSnapshot,
    Refresh,
    Reloaded,
    WorkerEdits,
)
from disagg_server.proxy.membership.perf_metrics import PerfMetrics
from disagg_server.proxy.membership.probes import Listing
from disagg_server.proxy.membership.snapshot import take_snapshot
from disagg_server.proxy.membership.sources.choose import make_sources
from disagg_server.proxy.membership.sources.store import HttpStore

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 5.0  # between reads of /server_info, for dialects that need it
_PUBLISH_GAP_SECONDS = 0.05  # so that a thousand workers joining at once make only a few snapshots
_RETIREMENT_TICK_SECONDS = 0.25  # between checks of the retiring workers' deadlines


class Coordinator:
    """The control loop of a proxy. There is one, however many serving processes there are.

    It publishes `ControlEvent`s to those processes, and executes their `Command`s.
    """

    def __init__(
        self, config: Config, clients: WorkerClients, publish: Callable[[ControlEvent], None]
    ) -> None:
        """Raises `StartupError` if the config could never give a role a worker."""
        self._config = config
        self._clients = clients
        self.publish = publish
        self.on_edit: Callable[[str, str], None] | None = None  # gets the url, and by whom
        self._clock = LoopClock()
        self._tasks = Background()
        self._sources = make_sources(config, clients.http)
        self._desired = DesiredWorkers(config)
        self._actual = ActualWorkers(
            config, clients.probes, self._tasks, self, self._clock, starting=self._is_static(config)
        )
        self.snapshot = MembershipSnapshot()
        self._kv_readers = KvReaders(config, clients, self._tasks, publish)
        self._perf_metrics = PerfMetrics(clients.http, config.perf_metrics_max_requests)
        self._changed = asyncio.Event()
        self._running = False
        self._check_lists(config)

    async def run(self) -> None:
        """Raises `StartupError` if the config's workers leave a role empty, or are incompatible."""
        if self._config.gen_only:
            log.warning(
                "TRTLLM_DISAGG_BENCHMARK_GEN_ONLY=1: NO PROMPT IS PREFILLED, SO EVERY ANSWER IS "
                "NONSENSE. Use this only to benchmark generation workers."
            )
        loops = [
            asyncio.create_task(source.watch(partial(self._on_report, source)))
            for source in self._sources
        ]
        try:
            self._running = True
            self._reconcile()
            polls = follow_listings(
                self._config.proxy,
                self._clients.transport,
                self._tasks,
                self._listings,
                self._refresh,
            )
            for loop in (self._reconcile_forever(), self._refresh_forever(), polls):
                loops.append(asyncio.create_task(loop))
            if self._actual.starting:
                await self._actual.finish_startup()
                self._reconcile()
            await asyncio.gather(*loops)
        finally:
            for task in loops:
                task.cancel()
            await asyncio.gather(*loops, return_exceptions=True)
            await self._tasks.close(0)

    def current_state(self) -> list[ControlEvent]:
        """The events that bring a newly started serving process up to date."""
        return [Reloaded(self._config), self.snapshot, *self._kv_readers.statuses()]

    def reload(self, config: Config) -> None:
        """Take what can be reloaded from `config`. On a `StartupError`, nothing has changed."""
        config = reloaded(self._config, config)
        self._check_lists(config)
        # Apply pending discovery changes first, so that they do not count as the reload's.
        self._reconcile()
        self._config = config
        self.publish(Reloaded(config))
        self._desired.load(config)
        self._reconcile(by_reload=True)
        self._changed.set()

    def wind_down(self) -> None:
        """Stop expiring registrations: no heartbeat can arrive once the proxy stops listening."""
        for source in self._sources:
            if isinstance(source, HttpStore):
                source.expiring = False

    async def execute(self, command: Command, by: str = "the admin API") -> object:
        """Carry out a serving process's command, and return its result. Raises `ApiError`."""
        if isinstance(command, Edit):
            self._desired.edit(command)
            log.info("By %s: %s %s", by, command.action, command.url)
        elif isinstance(command, Refresh):
            self._sync_clock(command.url)
            await self._actual.refresh(command.url)
        elif isinstance(command, JoinTimings):
            return await self._perf_metrics.join(command.entries)
        else:
            [store] = [source for source in self._sources if isinstance(source, HttpStore)]
            return store.execute(command)
        self._reconcile()
        if isinstance(command, Edit) and self.on_edit is not None:
            self.on_edit(command.url, by)
        return None

    def edits_of(self, url: str) -> WorkerEdits:
        return self._desired.edits_of(url)

    def restore_edits(self, by_url: Mapping[str, WorkerEdits]) -> None:
        """Take over another replica's edits."""
        self._desired.restore(by_url)
        if self._running:
            self._reconcile()

    # The `JoinListener` of the actual workers.

    def on_joined(self, url: str) -> None:
        self._sync_clock(url)

    def on_changed(self) -> None:
        self._changed.set()

    def _is_static(self, config: Config) -> bool:
        """Whether all workers come from the config, so that start-up can wait for them.

        With an admin key a role may start empty, and get its workers from the admin API.
        """
        has_admin = self._config.proxy.admin_key  # a reload cannot add or remove it
        return not self._sources and not (has_admin and _empty_role(config))

    def _check_lists(self, config: Config) -> None:
        if self._is_static(config) and (role := _empty_role(config)):
            raise StartupError(
                f"{role}_servers has no urls. List its workers there, or let `disagg-server up` "
                "start them on this machine."
            )

    def _sync_clock(self, url: str) -> None:
        config = self._config
        reports_timings = (
            config.perf_metrics_max_requests
            or config.return_perf_metrics
            or config.perf_metrics_output_dir
        )
        states = (self._actual.states.get((url, role)) for role in ROLES)
        if reports_timings and any(s and s.pool and s.pool.dialect == "trtllm" for s in states):
            self._tasks.start(self._perf_metrics.sync_clock(url))

    def _on_report(self, source: Source, members: frozenset[Member]) -> None:
        self._desired.report(source, members)
        self._changed.set()

    async def _reconcile_forever(self) -> None:
        while True:
            tick = _RETIREMENT_TICK_SECONDS if self._desired.retiring else None
            await wait_and_clear(self._changed, tick)
            self._reconcile()
            await asyncio.sleep(_PUBLISH_GAP_SECONDS)

    def _reconcile(self, by_reload: bool = False) -> None:
        desired, actual = self._desired, self._actual
        actual.regroup()
        wanted = desired.update(actual.joined().keys(), self._clock.time(), by_reload)
        actual.update(wanted, desired.labels, probe=self._running)
        actual.regroup()  # again, since workers may have left or changed their revision
        snapshot = take_snapshot(self._config, desired, actual, self.snapshot)
        if snapshot == self.snapshot:
            return
        for warning in snapshot.warnings:
            if warning not in self.snapshot.warnings:
                log.warning("%s", warning)
        self.snapshot = snapshot
        self.publish(snapshot)
        self._kv_readers.follow(snapshot.workers)

    def _listings(self) -> dict[str, Listing]:
        states = self._actual.states.items()
        return {url: state.description.listing for (url, _), state in states if state.description}

    async def _refresh(self, url: str) -> None:
        await self._actual.refresh(url)
        self._changed.set()

    async def _refresh_forever(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            await asyncio.gather(*map(self._refresh, set(self._due_a_refresh())))

    def _due_a_refresh(self) -> Iterator[str]:
        """The workers that were kept out, and those from whose server info we make hand-offs."""
        for (url, role), state in self._actual.states.items():
            if state.pool is None:
                yield url
            elif role == "context" and state.description is not None:
                names = state.description.listing.names
                if make_dialect(state.pool.dialect, self._config, names).needs_server_info:
                    yield url


def _empty_role(config: Config) -> str | None:
    if not (config.context.urls or config.gen_only or config.aggregated):
        return "context"
    return None if config.generation.urls else "generation"
