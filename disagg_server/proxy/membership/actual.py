"""Probes each desired worker until it is healthy and compatible, and then lets it join."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

import httpx

from disagg_server.common.background import Background
from disagg_server.common.clock import Clock
from disagg_server.common.config.models import Config
from disagg_server.common.core.errors import StartupError
from disagg_server.common.core.roles import ROLES
from disagg_server.proxy.membership import compatibility
from disagg_server.proxy.membership.desired import WorkerKey
from disagg_server.proxy.membership.probes import (
    Description,
    NotReady,
    describe,
    wait_until_healthy,
)
from disagg_server.proxy.membership.startup import StartupWait

log = logging.getLogger(__name__)

_INCOMPATIBLE_RETRY_SECONDS = 5.0  # between probes of a healthy worker that may not join
_STARTUP_TICK_SECONDS = 0.25  # between checks of the start-up deadlines


@dataclass(eq=False)
class WorkerState:
    """What is known of one desired worker."""

    ids: set[str]  # its registration ids. A new one means that it has restarted
    description: Description | None = None  # None until it has joined
    problem: str | None = "no answer yet"  # why it has not joined
    pending: Description | None = None  # its answer, held back while start-up waits for others
    restarts: int = 0
    probe: asyncio.Task[None] | None = field(default=None, repr=False)


class JoinListener(Protocol):
    """Is told what the probes find."""

    def on_dialect(self, name: str) -> None:
        """The first workers have decided the dialect. Called once, before any of them joins."""

    def on_joined(self, url: str) -> None:
        """A worker has joined, or has joined again after a restart."""

    def on_changed(self) -> None:
        """Some worker's state has changed, so a new snapshot is due."""


class ActualWorkers:
    """The state of each desired worker. At start-up and later, all join by the same probe."""

    def __init__(
        self,
        config: Config,
        http: httpx.AsyncClient,
        tasks: Background,
        listener: JoinListener,
        clock: Clock,
        *,
        starting: bool,
    ) -> None:
        """If `starting`, no worker joins until `finish_startup` lets the first join together."""
        self.states: dict[WorkerKey, WorkerState] = {}
        self.dialect: str | None = None
        self.starting = starting
        self._config = config
        self._http = http
        self._tasks = tasks
        self._listener = listener
        self._clock = clock
        self._answered = asyncio.Event()  # set by each worker that answers during start-up

    def joined(self) -> dict[WorkerKey, Description]:
        return {key: state.description for key, state in self.states.items() if state.description}

    def update(self, desired: Mapping[WorkerKey, set[str]], *, probe: bool) -> None:
        """Drop the workers that are no longer desired, and probe the new and restarted ones."""
        for url, role in self.states.keys() - desired.keys():
            log.info("The %s worker %s has left", role, url)
            if task := self.states.pop((url, role)).probe:
                task.cancel()
        for key, ids in desired.items():
            state = self.states.get(key) or self.states.setdefault(key, WorkerState(ids))
            restarted, state.ids = bool(ids - state.ids), ids
            state.restarts += restarted
            if probe and state.probe is None and (restarted or state.description is None):
                state.probe = self._tasks.start(self._probe_new_worker(key, state))

    async def finish_startup(self) -> None:
        """Wait for the first workers, and let them join together.

        Raises `StartupError` if a role stays empty or a worker is incompatible, so that a mistake
        in the config stops the proxy.
        """
        wait, states = StartupWait(self._config.proxy.server_start_timeout), self.states
        while not wait.is_over(
            {key: None if state.pending else state.problem for key, state in states.items()},
            self._clock.time(),
        ):
            await wait_and_clear(self._answered, _STARTUP_TICK_SECONDS)
        self.starting = False
        first = {key: state.pending for key, state in states.items() if state.pending}
        # It is empty if an admin has removed them all. The next worker then decides the dialect.
        if first:
            self._check_compatible(first)
        for key, description in first.items():
            self._join(key, description)

    async def refresh(self, url: str) -> None:
        """Describe a worker again: after a restart it may have a new KV endpoint, or model."""
        with suppress(NotReady):
            new = await describe(self._http, url)
            for state in (self.states.get((url, role)) for role in ROLES):
                if state is not None and (old := state.description) is not None:
                    state.description = old._replace(
                        server_info=new.server_info or old.server_info,
                        model=new.model if new.model.names else old.model,
                    )

    async def _probe_new_worker(self, key: WorkerKey, state: WorkerState) -> None:
        url, role = key

        def note(problem: str, level: int = logging.INFO) -> None:
            if problem != state.problem:
                log.log(level, "The %s worker %s gets no traffic yet: %s", role, url, problem)
                # After a restart the old description, with its KV endpoint, no longer holds.
                state.description, state.problem = None, problem
                self._listener.on_changed()

        while True:
            description = await wait_until_healthy(self._http, url, note)
            if self.starting:
                state.pending, state.problem = description, "healthy, but start-up waits for others"
                self._answered.set()
                break
            try:
                self._check_compatible({key: description})
            except StartupError as error:
                note(str(error), logging.WARNING)
                await asyncio.sleep(_INCOMPATIBLE_RETRY_SECONDS)
            else:
                self._join(key, description)
                break
        self._listener.on_changed()

    def _check_compatible(self, workers: Mapping[WorkerKey, Description]) -> None:
        """Raises `StartupError`. The first workers to be checked decide the dialect."""
        for (url, role), description in workers.items():
            compatibility.check_role(url, role, description)
        if self.dialect is None:
            by_url = {url: description for (url, _), description in workers.items()}
            self.dialect = compatibility.choose_dialect(self._config, by_url)
            self._listener.on_dialect(self.dialect)
        for description in workers.values():
            compatibility.check_engine(self._config, self.dialect, description)

    def _join(self, key: WorkerKey, description: Description) -> None:
        (url, role), state = key, self.states[key]
        change = "restarted" if state.description else "joined"
        log.info("The %s worker %s has %s", role, url, change)
        state.description, state.problem, state.probe = description, None, None
        self._listener.on_joined(url)


async def wait_and_clear(event: asyncio.Event, seconds: float | None) -> None:
    """Wait until `event` is set, for at most `seconds`, and clear it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()
