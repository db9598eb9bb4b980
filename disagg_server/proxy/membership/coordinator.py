"""Brings the fleet in line with the roster: probes newcomers, and announces each change."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

from disagg_server.common.background import Background
from disagg_server.common.config.models import Config
from disagg_server.common.core.errors import StartupError
from disagg_server.common.core.roles import ROLES
from disagg_server.common.net.upstream.clients import WorkerClients
from disagg_server.common.registry.members import Member, Source
from disagg_server.proxy.dialects.choose import make_dialect
from disagg_server.proxy.membership import compatibility
from disagg_server.proxy.membership.desired import DesiredWorkers, WorkerKey
from disagg_server.proxy.membership.kv_readers import KvReaders
from disagg_server.proxy.membership.messages import (
    Command,
    ControlEvent,
    Edit,
    JoinTimings,
    MembershipSnapshot,
    Refresh,
    WorkerStatus,
)
from disagg_server.proxy.membership.mixed_models import mixed_models_warning
from disagg_server.proxy.membership.perf_metrics import PerfMetrics
from disagg_server.proxy.membership.probes import Description, NotReady, describe, poll
from disagg_server.proxy.membership.sources.choose import make_sources
from disagg_server.proxy.membership.sources.store import HttpStore
from disagg_server.proxy.membership.startup import StartupWait

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 5.0
_UNFIT_SECONDS = 5.0  # between looks at a worker that is healthy, but does not belong
_NEWS_GAP_SECONDS = 0.05  # so that a thousand workers that join make a few announcements
_TICK_SECONDS = 0.25  # between looks at the clock, while a time limit runs


@dataclass(eq=False)
class _Entry:
    ids: set[str]
    found: Description | None = None  # None while it is joining
    problem: str | None = "no answer yet"
    early: Description | None = None  # its answer, if that came while start-up still waited
    restarts: int = 0
    meeting: asyncio.Task[None] | None = field(default=None, repr=False)


class Coordinator:
    """Owns the membership. At start-up and later, a worker joins by the same probe."""

    def __init__(
        self, config: Config, clients: WorkerClients, publish: Callable[[ControlEvent], None]
    ) -> None:
        """Raises `StartupError` if the config could never give a role a worker."""
        self._config = config
        self._clients = clients
        self._publish = publish
        self._sources = make_sources(config, clients.http)
        self._roster = DesiredWorkers(config)
        self._entries: dict[WorkerKey, _Entry] = {}
        self._fleet = MembershipSnapshot()
        self._dialect: str | None = None
        self._feeds: KvReaders | None = None
        self._perf_metrics = PerfMetrics(clients.http, config.perf_metrics_max_requests)
        self._tasks = Background()
        self._changed = asyncio.Event()
        self._running = False
        self._starting = self._is_static(config)
        self._answered = asyncio.Event()  # a worker has, while start-up waits
        self._check_lists(config)

    async def run(self) -> None:
        """Raises `StartupError` if a static fleet lacks a role, or its workers do not fit."""
        if self._config.gen_only:
            log.warning(
                "TRTLLM_DISAGG_BENCHMARK_GEN_ONLY=1: NO PROMPT IS PREFILLED, SO EVERY ANSWER IS "
                "NONSENSE. Use this only to benchmark generation workers."
            )
        watches = [
            asyncio.create_task(source.watch(partial(self._report, source)))
            for source in self._sources
        ]
        try:
            self._running = True
            self._sync()
            watches.append(asyncio.create_task(self._sync_forever()))
            if self._starting:
                await self._start()
            await asyncio.gather(*watches)
        finally:
            for task in watches:
                task.cancel()
            await asyncio.gather(*watches, return_exceptions=True)
            await self._tasks.close(0)

    def so_far(self) -> list[ControlEvent]:
        """For a process that starts late."""
        return [self._fleet, *(self._feeds.states() if self._feeds else ())]

    def reload(self, config: Config) -> None:
        """Take the lists of workers from `config`. Raises `StartupError`, and changes nothing."""
        self._check_lists(config)
        self._sync()  # so that what discovery has just changed is not put down to the reload
        self._roster.load(config)
        self._sync(reloaded=True)
        self._changed.set()

    def wind_down(self) -> None:
        """The proxy is about to stop listening, and then no heartbeat can reach its store."""
        for source in self._sources:
            if isinstance(source, HttpStore):
                source.expiring = False

    async def execute(self, command: Command) -> object:
        """Raises `ApiError`."""
        if isinstance(command, Edit):
            self._roster.edit(command)
            log.info("By the admin API: %s %s", command.action, command.url)
        elif isinstance(command, Refresh):
            self._sync_clock(command.url)
            await self._refresh(command.url)
        elif isinstance(command, JoinTimings):
            return await self._perf_metrics.join(command.entries)
        else:
            [store] = [source for source in self._sources if isinstance(source, HttpStore)]
            return store.execute(command)
        self._sync()
        return None

    def _is_static(self, config: Config) -> bool:
        """Whether start-up waits for the listed workers. An admin may have yet to add a role."""
        has_admin = self._config.proxy.admin_key  # which a reload cannot change
        return not self._sources and not (has_admin and _empty_role(config))

    def _check_lists(self, config: Config) -> None:
        if self._is_static(config) and (role := _empty_role(config)):
            raise StartupError(
                f"{role}_servers has no urls. List its workers there, or let `disagg-server up` "
                "start them on this machine."
            )

    async def _start(self) -> None:
        """The first workers join together, so that one which does not fit stops the proxy."""
        wait, entries = StartupWait(self._config.proxy.server_start_timeout), self._entries
        while not wait.is_over(
            {seat: None if entry.early else entry.problem for seat, entry in entries.items()},
            monotonic(),
        ):
            await _next(self._answered, _TICK_SECONDS)
        self._starting = False
        first = {seat: entry.early for seat, entry in entries.items() if entry.early}
        if first:  # or an admin has removed them all, and the next to join tells the dialect
            self._check_fit(first)
        for seat, found in first.items():
            self._join(seat, found)
        self._sync()

    def _check_fit(self, found: dict[WorkerKey, Description]) -> None:
        """Raises `StartupError`. The first workers to be checked decide the dialect."""
        for (url, role), one in found.items():
            compatibility.check_role(url, role, one)
        if self._dialect is None:
            by_url = {url: one for (url, _), one in found.items()}
            self._set_dialect(compatibility.choose_dialect(self._config, by_url))
        assert self._dialect is not None
        for one in found.values():
            compatibility.check_engine(self._config, self._dialect, one)

    def _sync_clock(self, url: str) -> None:
        config = self._config
        wanted = (
            config.perf_metrics_max_requests
            or config.return_perf_metrics
            or config.perf_metrics_output_dir
        )
        if wanted and self._dialect == "trtllm":
            self._tasks.start(self._perf_metrics.sync_clock(url))

    def _set_dialect(self, name: str) -> None:
        self._dialect = name
        self._feeds = KvReaders(self._config, name, self._clients, self._tasks, self._publish)
        if make_dialect(name, self._config).needs_server_info:
            self._tasks.start(self._refresh_forever())

    def _report(self, source: Source, members: frozenset[Member]) -> None:
        self._roster.report(source, members)
        self._changed.set()

    async def _sync_forever(self) -> None:
        while True:
            await _next(self._changed, _TICK_SECONDS if self._roster.retiring else None)
            self._sync()
            await asyncio.sleep(_NEWS_GAP_SECONDS)

    def _sync(self, reloaded: bool = False) -> None:
        entries = self._entries
        joined = {seat for seat, entry in entries.items() if entry.found}
        wanted = self._roster.update(joined, monotonic(), reloaded)
        for url, role in entries.keys() - wanted.keys():
            log.info("The %s worker %s has left", role, url)
            if meeting := entries.pop((url, role)).meeting:
                meeting.cancel()
        for seat, ids in wanted.items():
            entry = entries.get(seat) or entries.setdefault(seat, _Entry(ids))
            restarted, entry.ids = bool(ids - entry.ids), ids
            entry.restarts += restarted
            if self._running and entry.meeting is None and (restarted or entry.found is None):
                entry.meeting = self._tasks.start(self._probe_new_worker(seat, entry))
        self._announce()

    def _announce(self) -> None:
        found = {seat: entry.found for seat, entry in self._entries.items() if entry.found}
        fleet = MembershipSnapshot(
            self._dialect,
            tuple(self._listing(seat, entry) for seat, entry in self._entries.items()),
            frozenset(name for one in found.values() for name in one.model.names),
            tuple(self._warnings(found)),
        )
        if fleet != self._fleet:
            for warning in fleet.warnings:
                if warning not in self._fleet.warnings:
                    log.warning("%s", warning)
            self._fleet = fleet
            self._publish(fleet)
            if self._feeds is not None:
                self._feeds.follow(fleet.listings)

    def _warnings(self, found: dict[WorkerKey, Description]) -> Iterator[str]:
        draining = self._roster.draining
        models = {seat[0]: one.model for seat, one in found.items() if seat not in draining}
        if warning := mixed_models_warning(models):
            yield warning
        for role in ROLES:
            late = {s: r for s, r in self._roster.retiring.items() if s[1] == role and r.overdue}
            if late:
                awaited = {seat for old in late.values() for seat in old.waits_for}
                yield (
                    f"New {role} workers have not joined: {_urls(awaited)}. Until they do, or are "
                    f"taken off the list, the old ones stay: {_urls(late)}."
                )

    def _listing(self, seat: WorkerKey, entry: _Entry) -> WorkerStatus:
        found, ids = entry.found, frozenset(entry.ids)
        if found is None:
            return WorkerStatus(*seat, "joining", entry.problem, ids, entry.restarts, None, {})
        model, draining = min(found.model.names, default=None), seat in self._roster.draining
        old = self._roster.retiring.get(seat)
        return WorkerStatus(
            *seat,
            "draining" if draining else "serving",
            f"no longer listed, and leaves once these join: {_urls(old.waits_for)}"
            if old
            else None,
            ids,
            entry.restarts,
            model,
            found.server_info,
        )

    async def _probe_new_worker(self, seat: WorkerKey, entry: _Entry) -> None:
        url, role = seat

        def note(problem: str, level: int = logging.INFO) -> None:
            if problem != entry.problem:
                log.log(level, "The %s worker %s gets no traffic yet: %s", role, url, problem)
                # If it has restarted, what we knew of it, such as its endpoint, no longer holds.
                entry.found, entry.problem = None, problem
                self._changed.set()

        while True:
            found = await poll(self._clients.http, url, note)
            if self._starting:
                entry.early, entry.problem = found, "healthy, but start-up waits for others"
                self._answered.set()
                break
            try:
                self._check_fit({seat: found})
            except StartupError as error:
                note(str(error), logging.WARNING)
                await asyncio.sleep(_UNFIT_SECONDS)
            else:
                self._join(seat, found)
                break
        self._changed.set()

    def _join(self, seat: WorkerKey, found: Description) -> None:
        (url, role), entry = seat, self._entries[seat]
        log.info("The %s worker %s has %s", role, url, "restarted" if entry.found else "joined")
        entry.found, entry.problem, entry.meeting = found, None, None
        self._sync_clock(url)

    async def _refresh_forever(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            joined = [seat for seat, entry in self._entries.items() if entry.found]
            await asyncio.gather(*(self._refresh(url) for url, role in joined if role == "context"))
            self._changed.set()

    async def _refresh(self, url: str) -> None:
        """A worker that restarts may be reached at a new endpoint, or serve another model."""
        with suppress(NotReady):
            new = await describe(self._clients.http, url)
            for entry in (self._entries.get((url, role)) for role in ROLES):
                if entry is not None and (old := entry.found) is not None:
                    entry.found = old._replace(
                        server_info=new.server_info or old.server_info,
                        model=new.model if new.model.names else old.model,
                    )


async def _next(event: asyncio.Event, seconds: float | None) -> None:
    """Wait until `event` is set, for at most `seconds`, and clear it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()


def _urls(seats: Iterable[WorkerKey]) -> str:
    return ", ".join(sorted(url for url, _ in seats))


def _empty_role(config: Config) -> str | None:
    if not config.context.urls and not config.gen_only:
        return "context"
    return None if config.generation.urls else "generation"
