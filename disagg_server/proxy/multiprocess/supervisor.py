"""Starts the serving processes, replaces those that die, and relays their messages."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial, reduce
from time import monotonic
from typing import Any

from disagg_server.common.backoff import Backoff
from disagg_server.common.clock import LoopClock
from disagg_server.common.config.models import Config
from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import ApiError
from disagg_server.common.net.upstream.clients import WorkerClients
from disagg_server.proxy.admission.refusals import Refusals
from disagg_server.proxy.health.worker_health import HealthStatus
from disagg_server.proxy.membership.messages import ControlEvent, MembershipSnapshot, Reloaded
from disagg_server.proxy.multiprocess.hub import Hub
from disagg_server.proxy.multiprocess.link import Link, frame
from disagg_server.proxy.multiprocess.messages import (
    AskAnswers,
    AskCounts,
    AskTraffic,
    CollectEverywhere,
    Leases,
    PeerMessage,
    Replaced,
    SharedState,
    Spending,
    Stop,
    StoreCall,
    Welcome,
)
from disagg_server.proxy.multiprocess.quota_peers import follow_replicas
from disagg_server.proxy.multiprocess.statistics import Collect, Counts, Totals, add
from disagg_server.proxy.pipeline.poison.quarantine import Suspect
from disagg_server.proxy.telemetry.traffic_files import new_salt
from disagg_server.proxy.tenants.quotas import Quotas

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 1.0
_LIVENESS_CHECK_SECONDS = 2.0
_HUNG_SECONDS = 30.0
_FIRST_RESTART_PAUSE, _MAX_RESTART_PAUSE = 0.1, 5.0


class _Child:
    def __init__(self, link: Link, process: subprocess.Popen[bytes]) -> None:
        self.link = link
        self.process = process
        self.counts: Counts | None = None  # its latest report
        self.answered_at = monotonic()


class Supervisor:
    """The parent process under `num_workers`. It runs the hub, and serves no request."""

    def __init__(self, config: Config, child_module: str) -> None:
        """Each child runs `python -m child_module`."""
        self._config = config
        self._child_module = child_module
        self._salt = new_salt()
        self._clients = WorkerClients(config.proxy)
        self._hub = Hub(config, self._clients, self)
        self.coordinator = self._hub.coordinator
        # It admits nothing. A new child starts from its accounts, and so not with full quotas.
        self._quotas = Quotas(LoopClock(), Refusals())
        self._quotas.replica = self._hub.name
        self._quotas.configure(config.proxy.tenants)
        self._children: dict[int, _Child] = {}
        self._sockets: Sequence[list[socket.socket]] = ()
        self._members: set[str] = set()  # the urls that have joined
        self._ejected: dict[Address, HealthStatus] = {}
        self._exited_totals: Totals | None = None  # of dead children, so that no counter falls
        self._stopping: Stop | None = None

    async def serve(self, sockets: Sequence[list[socket.socket]]) -> None:
        """Run one child for each list of listening sockets. Raises `StartupError`."""
        self._sockets = sockets
        running = asyncio.create_task(self._hub.run())
        running.add_done_callback(lambda _: self._end(Stop("now")))
        liveness = asyncio.create_task(self._kill_hung_children())
        try:
            await asyncio.gather(*map(self._keep_running, range(len(sockets))))
        finally:
            running.cancel()
            liveness.cancel()
            await asyncio.wait([running, liveness])
            await self._clients.close()
        if not running.cancelled():
            running.result()

    def drain(self) -> None:
        self._end(Stop("drain"))

    def stop(self) -> None:
        self._end(Stop("stop"))

    def _end(self, stop: Stop) -> None:
        self._stopping = Stop("now") if self._stopping else stop
        self._broadcast(self._stopping)
        for sockets in self._sockets:  # or connections would queue once the processes close theirs
            for sock in sockets:
                sock.close()

    async def _keep_running(self, number: int) -> None:
        backoff = Backoff(_FIRST_RESTART_PAUSE)
        while not self._stopping:
            started = monotonic()
            try:
                child = await self._start(number)
            except OSError as error:  # out of memory or files, which may be why the last one died
                log.error("A proxy process could not be started, and is tried again: %s", error)
            else:
                await self._wait_for_exit(number, child)
            if self._stopping:
                return
            if monotonic() - started < _MAX_RESTART_PAUSE:  # it may be in a crash loop
                await asyncio.sleep(backoff.next_delay(_MAX_RESTART_PAUSE))
            else:
                backoff.reset()

    async def _wait_for_exit(self, number: int, child: _Child) -> None:
        await child.link.closed.wait()
        del self._children[number]
        if child.counts is not None:
            self._exited_totals = self._with_exited(child.counts["totals"])
        self._quotas.forget((self._hub.name, number))
        self._broadcast(Replaced(number))
        status = await _reap(child.process)
        if not self._stopping:
            log.error(
                "Proxy process %d ended with status %d, and is replaced", child.process.pid, status
            )

    async def _start(self, number: int) -> _Child:
        """Clients of the child's sockets wait in the listen backlog until it is up."""
        ours, theirs = socket.socketpair()
        files = [sock.fileno() for sock in (theirs, *self._sockets[number])]
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(ours)
            process = _spawn(self._child_module, files)
            on_failure.pop_all()
        link = Link(partial(self._on_message, number), self._answer)
        await link.connect(ours)
        level = logging.getLogger("disagg_server").getEffectiveLevel()
        past_events = [*self.coordinator.current_state(), *self._ejected.values()]
        name, accounts = self._hub.name, self._quotas.accounts
        link.send(Welcome(self._config, name, number, level, past_events, accounts, self._salt))
        if self._hub.replica is not None:
            link.send(self._hub.replica.state())
        child = self._children[number] = _Child(link, process)
        self._broadcast(Replaced(number), but=number)
        if self._stopping:
            link.send(self._stopping)
        log.info("Proxy process %d has started", process.pid)
        return child

    def publish(self, event: ControlEvent) -> None:
        if isinstance(event, MembershipSnapshot):
            urls = self._members = {one.url for one in event.workers if one.state != "joining"}
            self._ejected = {at: one for at, one in self._ejected.items() if at.url in urls}
        elif isinstance(event, Reloaded):
            self._config = event.config
            self._quotas.configure(event.config.proxy.tenants)
        self._broadcast(event)

    def _on_message(self, number: int, message: Leases | Spending | Suspect | HealthStatus) -> None:
        if isinstance(message, Spending) or (isinstance(message, Leases) and message.facts is None):
            self._hub.send(message)
            return
        if isinstance(message, Leases | Suspect):
            self._broadcast(message, but=number)
            return
        self._ejected.pop(message.address, None)
        if message.down is not None and message.address.url in self._members:
            self._ejected[message.address] = message
        # Echo it to its sender too, so that all processes apply concurrent changes in one order.
        self._broadcast(message)

    def relay(self, message: PeerMessage) -> None:
        if isinstance(message, SharedState):
            follow_replicas(self._quotas, message)
        elif isinstance(message, Spending):
            self._quotas.merge((message.replica, message.number), message.usage, urgent=False)
        self._broadcast(message)

    async def _answer(self, question: Any) -> object:
        if isinstance(question, StoreCall):
            method = getattr(self._hub.responses, question.method)
            return await method(question.owner, question.argument)
        if isinstance(question, AskCounts):
            if counts := await self.counts():
                return counts
            raise ApiError(503, "No proxy process has reported yet.", code="not_ready")
        if isinstance(question, AskAnswers):
            return any(await self._ask_all(question))
        if isinstance(question, Collect):
            return await self.collect(question)
        if isinstance(question, CollectEverywhere):
            return await self._hub.collect(question.query, everywhere=True)
        if isinstance(question, AskTraffic):
            return await self._hub.traffic()
        return await self._hub.execute(question)

    async def _ask_all(self, question: object) -> list[Any]:
        return await asyncio.gather(*(_ask(child, question) for child in self._children.values()))

    async def collect(self, query: Collect) -> list[Any]:
        return [item for items in await self._ask_all(query) for item in items or ()]

    async def counts(self) -> Counts | None:
        """The sum over the children. For one that is slow to answer, its last report is used."""

        async def update(child: _Child) -> None:
            if counts := await _ask(child, AskCounts()):
                child.counts, child.answered_at = counts, monotonic()

        await asyncio.gather(*map(update, self._children.values()))
        reports = [child.counts for child in self._children.values() if child.counts]
        if not reports:
            return None
        counts = reduce(add, reports)
        return counts | {"totals": self._with_exited(counts["totals"])}

    def _with_exited(self, totals: Totals) -> Totals:
        return add(self._exited_totals, totals) if self._exited_totals else totals

    async def _kill_hung_children(self) -> None:
        while True:
            await asyncio.sleep(_LIVENESS_CHECK_SECONDS)
            await self.counts()
            for child in self._children.values():
                if monotonic() - child.answered_at > _HUNG_SECONDS:
                    log.error("Proxy process %d has hung", child.process.pid)
                    child.process.kill()

    def _broadcast(self, message: object, but: int | None = None) -> None:
        data = frame(message)
        for number, child in self._children.items():
            if number != but:
                child.link.send_frame(data)


async def _ask(child: _Child, question: object) -> Any:
    with suppress(TimeoutError, ApiError):
        async with asyncio.timeout(_ANSWER_SECONDS):
            return await child.link.call(question)
    return None


def _spawn(module: str, files: list[int]) -> subprocess.Popen[bytes]:
    """A terminal signals the whole process group. The child blocks that, so only we stop it."""
    command = [sys.executable, "-P", "-m", module, *map(str, files)]
    # Our own import path, so that the child finds every routing plugin that we found.
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGHUP})
    try:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=files, env=env)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


async def _reap(process: subprocess.Popen[bytes]) -> int:
    """Polls for the exit status: a machine that is out of processes cannot start a thread."""
    due = monotonic() + _ANSWER_SECONDS
    while (status := process.poll()) is None:
        if monotonic() >= due:
            process.kill()
        await asyncio.sleep(0.01)
    return status
