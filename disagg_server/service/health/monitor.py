"""Watches every worker: probes it, hears of its failed requests, and looks for stalled streams."""

import asyncio
import random
from contextlib import suppress
from time import monotonic
from typing import NamedTuple, Protocol

from disagg_server.config.proxy import ProxySettings
from disagg_server.core.address import Address
from disagg_server.dialects.base import Dialect
from disagg_server.routing.pool import Pool
from disagg_server.routing.worker import Worker
from disagg_server.service.background import Background
from disagg_server.service.health.probe import Finding, State, canary, probe
from disagg_server.service.health.vitals import Verdict, Vitals
from disagg_server.upstream.exchange import Transport

_MIN_PROBE_GAP, _MAX_GAP_WHILE_DOWN = 0.05, 0.5
_MAX_SWEEP_GAP = 1.0


class Suspicion(NamedTuple):
    """A failure that becomes a strike if its request succeeds elsewhere, and nothing changed."""

    vitals: Vitals
    successes: int
    ejections: dict[Vitals, int]  # its own, and those of a partner that may be the real cause


class Host(Protocol):
    """The process that a monitor works for, which may be one of several."""

    def owns(self, address: Address) -> bool:
        """Whether the regular probes of this worker are this process's job."""

    def changed(self, vitals: Vitals) -> None: ...

    async def answers_others(self, address: Address) -> bool:
        """Whether it has just answered a request of another process."""

    async def returning(self, address: Address) -> None:
        """Awaited before a worker is readmitted, since it may have restarted."""


class _Watch:
    task: asyncio.Task[None]

    def __init__(self, vitals: Vitals) -> None:
        self.vitals = vitals
        self.wake = asyncio.Event()
        self.next_verdict = asyncio.Event()
        self.testing = False


class Monitor:
    def __init__(
        self, settings: ProxySettings, transport: Transport, dialect: Dialect, host: Host
    ) -> None:
        self.vitals: dict[Address, Vitals] = {}
        self._settings = settings
        self._transport = transport
        self._dialect = dialect
        self._host = host
        self._watches: dict[Address, _Watch] = {}
        self._tasks = Background()
        # Well inside the request's own limit, so that there is time left to resume.
        self._stall = min(settings.stall_timeout, settings.request_timeout / 2)
        self._tasks.start(self._sweep_forever())

    def add(self, worker: Worker, pool: Pool) -> None:
        address = worker.address
        if address not in self.vitals:
            self.vitals[address] = Vitals(address, self._settings, self._host.changed)
            watch = self._watches[address] = _Watch(self.vitals[address])
            watch.task = self._tasks.start(self._probe_forever(watch))
        self.vitals[address].roles[worker] = pool
        if self.vitals[address].down is not None:
            pool.eject(worker)

    def remove(self, worker: Worker) -> None:
        """Requests that it has served may still name its address."""
        roles = self.vitals[worker.address].roles
        del roles[worker]
        if not roles:
            del self.vitals[worker.address]
            watch = self._watches.pop(worker.address)
            watch.task.cancel()
            watch.next_verdict.set()

    def start_afresh(self, address: Address) -> None:
        """It has just passed the probe that every newcomer gets."""
        self.vitals[address].adopt(Verdict(address, None, False, False), monotonic())

    def answers(self, address: Address) -> bool:
        vitals, limit = self.vitals.get(address), self._settings.health_timeout
        return vitals is not None and monotonic() - vitals.answered_at < limit

    async def close(self) -> None:
        await self._tasks.close(0)

    def failed(self, address: Address, partner: Address | None = None) -> list[Suspicion]:
        """A request failed there. Look into it now."""
        watch = self._watches.get(address)
        if watch is None:
            return []
        vitals = watch.vitals
        watch.wake.set()
        if vitals.failed():
            self._start_test(watch)
        if partner is not None and partner not in self.vitals:
            return []  # that it has left is cause enough
        involved = [vitals] if partner is None else [vitals, self.vitals[partner]]
        return [Suspicion(vitals, vitals.successes, {each: each.ejections for each in involved})]

    def check(self, address: Address) -> None:
        if address in self._watches:
            self._watches[address].wake.set()

    def timed_out(self, address: Address | None) -> None:
        if address in self._watches:
            self._start_test(self._watches[address])

    def served(
        self, context: Address | None, generation: Address | None, despite: list[Suspicion] | None
    ) -> None:
        for address in (context, generation):
            if address in self.vitals:
                self.vitals[address].successes += 1
        for vitals, successes, ejections in despite or ():
            same = all(each.ejections == count for each, count in ejections.items())
            if same and vitals.successes == successes and vitals.down is None and vitals.roles:
                vitals.strike(monotonic())

    async def is_down(self, address: Address) -> bool:
        """By a probe that starts after this call, unless we know already."""
        watch = self._watches.get(address)
        if watch is None:
            return True
        if watch.vitals.down is None:
            watch.wake.set()
            await watch.next_verdict.wait()
        return watch.vitals.down is not None or not watch.vitals.roles

    async def _probe_forever(self, watch: _Watch) -> None:
        settings, vitals = self._settings, watch.vitals
        ours = self._host.owns(vitals.address)
        pause = settings.health_interval * random.uniform(0.5, 1)  # so that a fleet's spread out
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause if ours or vitals.doubtful else None):
                    await watch.wake.wait()
            watch.wake.clear()
            started = monotonic()
            finding = await self._probe(watch)
            if finding.state is State.WELL and vitals.may_return(monotonic()):
                if vitals.failing:
                    self._start_test(watch)
                else:
                    await self._readmit(vitals)
            await asyncio.sleep(_MIN_PROBE_GAP)
            pause = settings.health_interval
            if vitals.down is not None:
                pause = min(pause, _MAX_GAP_WHILE_DOWN)
            pause -= monotonic() - started

    async def _probe(self, watch: _Watch) -> Finding:
        address = watch.vitals.address
        verdict, watch.next_verdict = watch.next_verdict, asyncio.Event()
        try:
            finding = await probe(self._transport, address, self._settings.health_timeout)
            if finding.state is State.SILENT and await self._host.answers_others(address):
                finding = Finding(State.UNKNOWN)
            watch.vitals.probed(finding)
            return finding
        finally:
            verdict.set()

    def _start_test(self, watch: _Watch) -> None:
        vitals = watch.vitals
        if not watch.testing and (vitals.down is None or vitals.may_return(monotonic())):
            watch.testing = True
            self._tasks.start(self._test(watch))

    async def _test(self, watch: _Watch) -> None:
        vitals = watch.vitals
        leg = self._dialect.canary(next((worker.model for worker in vitals.roles), None))
        try:
            if leg is not None:
                answers, ejections = vitals.traffic.answers, vitals.ejections
                # It may queue behind all that the worker has now, which ends or answers in time.
                queue = self._settings.request_timeout if vitals.traffic.calls else 0
                finding = await canary(self._transport, vitals.address, leg, queue + self._stall)
                if vitals.ejections != ejections or not vitals.roles:
                    return  # the probes got there first, or it has left
                vitals.tested(finding, vitals.traffic.answers != answers, monotonic())
                if finding.state is not State.WELL:
                    return
            if vitals.failing:
                await self._readmit(vitals)
        finally:
            watch.testing = False

    async def _readmit(self, vitals: Vitals) -> None:
        await self._host.returning(vitals.address)
        vitals.readmit(monotonic())

    async def _sweep_forever(self) -> None:
        """One pass over all calls costs less than a timer for each, reset at every chunk."""
        gap = min(self._stall / 4, self._settings.health_timeout / 2, _MAX_SWEEP_GAP)
        while True:
            await asyncio.sleep(gap)
            now = monotonic()
            for vitals in self.vitals.values():
                vitals.tick(now)
                self._sweep(vitals, now)

    def _sweep(self, vitals: Vitals, now: float) -> None:
        stalled = []
        for call in vitals.traffic.calls:
            silence = call.silence(now)
            if silence is None or silence > 0:
                if vitals.silent:
                    stalled.append((call, "it answers no probe"))
                elif silence is not None and silence >= self._stall:
                    stalled.append((call, f"its stream was silent for {silence:.3g} s"))
        for call, why in stalled:
            pool = vitals.roles.get(call.worker)
            if pool is not None and pool.has_other_than({vitals.address}):
                call.give_up(why)
