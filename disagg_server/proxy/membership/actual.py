"""Probes each desired worker until it is healthy, and then lets it join its model's pool."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from disagg_server.common.background import Background
from disagg_server.common.clock import Clock
from disagg_server.common.config.models import Config
from disagg_server.common.core.labels import Labels
from disagg_server.common.core.roles import ROLES, Role
from disagg_server.common.net.upstream.exchange import Transport
from disagg_server.common.registry.members import Member
from disagg_server.proxy.membership.desired import WorkerKey
from disagg_server.proxy.membership.grouping import Grouping, Placement
from disagg_server.proxy.membership.messages import PoolId
from disagg_server.proxy.membership.probes import Description, NotReady, Prober
from disagg_server.proxy.membership.startup import StartupWait

log = logging.getLogger(__name__)

_STARTUP_TICK_SECONDS = 0.25  # between checks of the start-up deadlines
WAITS_FOR_OTHERS = "healthy, but start-up waits for others"
_NO_TRAFFIC = "The %s worker %s gets no traffic yet: %s"


@dataclass(eq=False)
class WorkerState:
    """What is known of one desired worker."""

    ids: set[str]  # its registration ids. A new one means that it has restarted
    labels: Labels
    description: Description | None = None  # None until it has answered
    pool: PoolId | None = None  # None until it has joined
    problem: str | None = "no answer yet"  # why it has not joined
    restarts: int = 0
    probe: asyncio.Task[None] | None = field(default=None, repr=False)


class JoinListener(Protocol):
    """Is told what the probes find."""

    def on_joined(self, url: str) -> None:
        """A worker has joined, or has joined again after a restart."""

    def on_changed(self) -> None:
        """Some worker's state has changed, so a new snapshot is due."""


class ActualWorkers:
    """The state of each desired worker. At start-up and later, all join by the same probe."""

    def __init__(
        self,
        config: Config,
        transport: Transport,
        tasks: Background,
        listener: JoinListener,
        clock: Clock,
        *,
        starting: bool,
    ) -> None:
        """If `starting`, no worker joins until `finish_startup` lets the first join together."""
        self.states: dict[WorkerKey, WorkerState] = {}
        self.grouping = Grouping(config)
        self.placement = Placement()
        self.starting = starting
        self._config = config
        self._prober = Prober(transport, config)
        self._tasks = tasks
        self._listener = listener
        self._clock = clock
        self._answered = asyncio.Event()  # set by each worker that answers during start-up

    def joined(self) -> dict[WorkerKey, PoolId]:
        return {key: state.pool for key, state in self.states.items() if state.pool}

    def update(
        self, desired: Mapping[WorkerKey, set[str]], labels: Mapping[str, Labels], *, probe: bool
    ) -> None:
        """Drop the workers that are no longer desired, and probe the new and restarted ones."""
        for url, role in self.states.keys() - desired.keys():
            log.info("The %s worker %s has left", role, url)
            if task := self.states.pop((url, role)).probe:
                task.cancel()
        for key, ids in desired.items():
            state = self.states.setdefault(key, WorkerState(ids, labels[key[0]]))
            restarted, state.ids = bool(ids - state.ids), ids
            state.labels = labels[key[0]]
            state.restarts += restarted
            if probe and state.probe is None and (restarted or state.description is None):
                state.probe = self._tasks.start(self._probe_new_worker(key, state))

    def regroup(self, *, at_start: bool = False) -> None:
        """Put each worker that has answered in its pool. Only `at_start` raises `StartupError`."""
        if self.starting:
            return
        states = self.states
        found = {key: state.description for key, state in states.items() if state.description}
        revisions = {url: state.labels.revision for (url, _), state in states.items()}
        self.placement = placement = self.grouping.place(
            found, revisions, complete=len(found) == len(states), at_start=at_start
        )
        for key in found:
            (url, role), state, problem = key, states[key], placement.problems.get(key)
            if problem is not None and problem != state.problem:
                log.warning(_NO_TRAFFIC, role, url, problem)
            before, state.pool, state.problem = state.pool, placement.pools.get(key), problem
            if state.pool is not None and before is None:
                log.info("The %s worker %s has joined", role, url)
                self._listener.on_joined(url)

    async def finish_startup(self) -> None:
        """Wait for the first workers, and let them join together.

        Raises `StartupError` if a role stays empty or a worker is incompatible, so that a mistake
        in the config stops the proxy.
        """
        optional: set[Role] = {"context"} if self._config.context_is_optional else set()
        wait, states = StartupWait(self._config.proxy.server_start_timeout, optional), self.states
        while not wait.is_over(
            {key: None if state.description else state.problem for key, state in states.items()},
            self._clock.time(),
        ):
            await wait_and_clear(self._answered, _STARTUP_TICK_SECONDS)
        self.starting = False
        self.regroup(at_start=True)

    async def refresh(self, url: str) -> None:
        """Describe a worker again: it may have a new KV endpoint, model or adapter."""
        for key in ((url, role) for role in ROLES):
            if (state := self.states.get(key)) is None or state.description is None:
                continue
            with suppress(NotReady):
                new = await self._describe(key, state)
                # A worker that is starting up may answer some routes with an error.
                if (old := state.description) and (new.listing.names or not old.listing.names):
                    state.description = new._replace(server_info=new.server_info or old.server_info)

    async def _describe(self, key: WorkerKey, state: WorkerState) -> Description:
        return await self._prober.describe(Member(*key, labels=state.labels))

    async def _probe_new_worker(self, key: WorkerKey, state: WorkerState) -> None:
        url, role = key

        def note(problem: str) -> None:
            if problem != state.problem:
                log.info(_NO_TRAFFIC, role, url, problem)
                # After a restart the old description, with its KV endpoint, no longer holds.
                state.description, state.pool, state.problem = None, None, problem
                self._listener.on_changed()

        describe = partial(self._describe, key, state)
        found = await self._prober.wait_until_healthy(url, describe, note)
        state.description, state.probe = found, None
        if self.starting:
            state.problem = WAITS_FOR_OTHERS
            self._answered.set()
        elif state.pool is not None:
            log.info("The %s worker %s has restarted", role, url)
            self._listener.on_joined(url)
        self._listener.on_changed()


async def wait_and_clear(event: asyncio.Event, seconds: float | None) -> None:
    """Wait until `event` is set, for at most `seconds`, and clear it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()
