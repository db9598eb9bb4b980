"""Starts the serving processes, replaces those that die, and passes on what they say."""

import asyncio
import logging
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial, reduce
from time import monotonic
from typing import Any

from disagg_server.common.config.models import Config
from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import ApiError
from disagg_server.common.net.upstream.clients import WorkerClients
from disagg_server.proxy.health.worker_health import HealthStatus
from disagg_server.proxy.membership.coordinator import Coordinator
from disagg_server.proxy.membership.messages import ControlEvent, MembershipSnapshot
from disagg_server.proxy.multiprocess.control_plane import Collect, Counts
from disagg_server.proxy.multiprocess.link import Link, frame
from disagg_server.proxy.multiprocess.messages import (
    AskAnswers,
    AskCounts,
    Leases,
    Replaced,
    Stop,
    Welcome,
)
from disagg_server.proxy.pipeline.poison.quarantine import Suspect

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 1.0
_ROLL_CALL_SECONDS = 2.0
_HUNG_SECONDS = 30.0
_MAX_RESTART_PAUSE = 5.0


class _Child:
    def __init__(self, link: Link, process: subprocess.Popen[bytes]) -> None:
        self.link = link
        self.process = process
        self.counts: Counts = {}
        self.heard_at = monotonic()


class Supervisor:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._clients = WorkerClients(config.proxy)
        self.coordinator = Coordinator(config, self._clients, self._publish)
        self._children: dict[int, _Child] = {}
        self._sockets: Sequence[list[socket.socket]] = ()
        self._members: set[str] = set()  # the urls that have joined
        self._ejected: dict[Address, HealthStatus] = {}
        self._of_the_dead: Counts = {}  # their totals, so that no total ever falls
        self._stopping: Stop | None = None

    async def serve(self, sockets: Sequence[list[socket.socket]]) -> None:
        """With the sockets of each process. Raises `StartupError` as a single one would."""
        self._sockets = sockets
        running = asyncio.create_task(self.coordinator.run())
        running.add_done_callback(lambda _: self._end(Stop("now")))
        roll_call = asyncio.create_task(self._roll_call_forever())
        try:
            await asyncio.gather(*map(self._keep_running, range(len(sockets))))
        finally:
            running.cancel()
            roll_call.cancel()
            await asyncio.wait([running, roll_call])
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
        pause = 0.0
        while not self._stopping:
            started = monotonic()
            try:
                child = await self._start(number)
            except OSError as error:  # out of memory or files, which may be why the last one died
                log.error("A proxy process could not be started, and is tried again: %s", error)
            else:
                await self._outlive(number, child)
            if self._stopping:
                return
            short_lived = monotonic() - started < _MAX_RESTART_PAUSE
            pause = min(2 * pause + 0.1, _MAX_RESTART_PAUSE) if short_lived else 0
            await asyncio.sleep(pause)

    async def _outlive(self, number: int, child: _Child) -> None:
        await child.link.closed.wait()
        del self._children[number]
        self._of_the_dead = add(self._of_the_dead, {"totals": child.counts.get("totals", {})})
        self._broadcast(Replaced(number))
        status = await _reap(child.process)
        if not self._stopping:
            log.error(
                "Proxy process %d ended with status %d, and is replaced", child.process.pid, status
            )

    async def _start(self, number: int) -> _Child:
        """Connections to its sockets wait until it is up."""
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(ours)
            process = _spawn([sock.fileno() for sock in (theirs, *self._sockets[number])])
            on_failure.pop_all()
        link = Link(partial(self._on_event, number), self._answer)
        await link.connect(ours)
        level = logging.getLogger("disagg_server").getEffectiveLevel()
        so_far = [*self.coordinator.current_state(), *self._ejected.values()]
        link.send(Welcome(self._config, number, level, so_far))
        child = self._children[number] = _Child(link, process)
        self._broadcast(Replaced(number), but=number)
        if self._stopping:
            link.send(self._stopping)
        log.info("Proxy process %d has started", process.pid)
        return child

    def _publish(self, news: ControlEvent) -> None:
        if isinstance(news, MembershipSnapshot):
            urls = self._members = {one.url for one in news.workers if one.state != "joining"}
            self._ejected = {at: one for at, one in self._ejected.items() if at.url in urls}
        self._broadcast(news)

    def _on_event(self, number: int, message: Leases | Suspect | HealthStatus) -> None:
        if isinstance(message, Leases | Suspect):
            self._broadcast(message, but=number)
            return
        self._ejected.pop(message.address, None)
        if message.down is not None and message.address.url in self._members:
            self._ejected[message.address] = message
        # To its sender too, so that verdicts which cross end up in one order everywhere.
        self._broadcast(message)

    async def _answer(self, question: Any) -> object:
        if isinstance(question, AskCounts):
            return await self._counts()
        if isinstance(question, AskAnswers | Collect):
            answers = await asyncio.gather(*(_ask(c, question) for c in self._children.values()))
            if isinstance(question, AskAnswers):
                return any(answers)
            return [item for items in answers for item in items or ()]
        return await self.coordinator.execute(question)

    async def _counts(self) -> Counts:
        """A process that is slow to answer counts as it last did."""

        async def update(child: _Child) -> None:
            if counts := await _ask(child, AskCounts()):
                child.counts, child.heard_at = counts, monotonic()

        await asyncio.gather(*map(update, self._children.values()))
        return reduce(add, (child.counts for child in self._children.values()), self._of_the_dead)

    async def _roll_call_forever(self) -> None:
        while True:
            await asyncio.sleep(_ROLL_CALL_SECONDS)
            await self._counts()
            for child in self._children.values():
                if monotonic() - child.heard_at > _HUNG_SECONDS:
                    log.error("Proxy process %d has hung", child.process.pid)
                    child.process.kill()

    def _broadcast(self, message: object, but: int | None = None) -> None:
        data = frame(message)
        for number, child in self._children.items():
            if number != but:
                child.link.send_frame(data)


def add(left: Counts, right: Counts) -> Counts:
    both = left | right
    for key in left.keys() & right.keys():
        one, other = left[key], right[key]
        both[key] = add(one, other) if isinstance(one, dict) else one + other
    return both


async def _ask(child: _Child, question: object) -> Any:
    with suppress(TimeoutError, ApiError):
        async with asyncio.timeout(_ANSWER_SECONDS):
            return await child.link.call(question)
    return None


def _spawn(files: list[int]) -> subprocess.Popen[bytes]:
    """A terminal signals the whole group. The child inherits a mask that leaves that to us."""
    command = [
        sys.executable,
        "-P",
        "-m",
        "disagg_server.proxy.multiprocess.child",
        *map(str, files),
    ]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGHUP})
    try:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=files)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


async def _reap(process: subprocess.Popen[bytes]) -> int:
    """By polling, since a machine that is short of processes has no thread to spare either."""
    due = monotonic() + _ANSWER_SECONDS
    while (status := process.poll()) is None:
        if monotonic() >= due:
            process.kill()
        await asyncio.sleep(0.01)
    return status
