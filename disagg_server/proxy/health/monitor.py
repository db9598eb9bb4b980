"""Watches every worker: probes it, hears of its failed requests, and looks for stalled streams."""

import asyncio
import random
from contextlib import suppress
from time import monotonic
from typing import Protocol

from disagg_server.common.background import Background
from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.address import Address
from disagg_server.common.net.upstream.exchange import Transport
from disagg_server.proxy.dialects.base import Dialect
from disagg_server.proxy.health.failure import Kind, LegFailed
from disagg_server.proxy.health.hangs import Hangs
from disagg_server.proxy.health.probe import ProbeResult, State, canary, probe
from disagg_server.proxy.health.strikes import PendingStrike, Strikes
from disagg_server.proxy.health.stuck_handoffs import StuckHandoffs
from disagg_server.proxy.health.worker_health import HealthStatus, WorkerHealth
from disagg_server.proxy.routing.pairs import FailingPairs, Pair
from disagg_server.proxy.routing.pool import Pool
from disagg_server.proxy.routing.worker import Worker

_MIN_PROBE_GAP, _MAX_GAP_WHILE_DOWN = 0.05, 0.5
_MAX_SWEEP_GAP = 1.0


class Host(Protocol):
    """The process that a monitor works for, which may be one of several."""

    def owns(self, address: Address) -> bool:
        """Whether the regular probes of this worker are this process's job."""

    def changed(self, vitals: WorkerHealth) -> None: ...

    async def answers_others(self, address: Address) -> bool:
        """Whether it has just answered a request of another process."""

    async def returning(self, address: Address) -> None:
        """Awaited before a worker is readmitted, since it may have restarted."""


class _Watch:
    task: asyncio.Task[None]

    def __init__(self, vitals: WorkerHealth) -> None:
        self.vitals = vitals
        self.wake = asyncio.Event()
        self.verdict = asyncio.Event()  # of the latest probe, which may still be running
        self.verdict.set()
        self.next_verdict = asyncio.Event()
        self.test: asyncio.Task[None] | None = None


class Monitor:
    """Runs the health checks of one process."""

    def __init__(
        self,
        settings: ProxySettings,
        transport: Transport,
        dialect: Dialect,
        host: Host,
        pairs: FailingPairs,
    ) -> None:
        self.vitals: dict[Address, WorkerHealth] = {}
        self._settings = settings
        self._transport = transport
        self._dialect = dialect
        self._host = host
        self._watches: dict[Address, _Watch] = {}
        self._tasks = Background()
        # Well inside the request's own limit, so that there is time left to resume.
        self._stall = min(settings.stall_timeout, settings.request_timeout / 2)
        self._least_wait = min(settings.health_timeout, self._stall)  # for a canary
        self._pairs = pairs
        self._suspicions = Strikes(settings, self.vitals, pairs)
        self._canaries: dict[WorkerHealth, float] = {}  # when each unanswered one was sent
        self._hangs = Hangs(
            settings, self._stall, lambda vitals: self._start_test(self._watches[vitals.address])
        )
        self._handoffs = StuckHandoffs(settings, self._stall, pairs)
        self._tasks.start(self._sweep_forever())

    def add(self, worker: Worker, pool: Pool) -> None:
        address = worker.address
        if address not in self.vitals:
            self.vitals[address] = WorkerHealth(address, self._settings, self._host.changed)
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
            self._pairs.forget(worker.address)
            watch.task.cancel()
            watch.next_verdict.set()

    def start_afresh(self, address: Address) -> None:
        """It has just passed the probe that every newcomer gets."""
        self.vitals[address].adopt(HealthStatus(address, None, False, False), monotonic())

    def answers(self, address: Address) -> bool:
        vitals, limit = self.vitals.get(address), self._settings.health_timeout
        return vitals is not None and monotonic() - vitals.answered_at < limit

    async def close(self) -> None:
        await self._tasks.close(0)

    def failed(
        self, failure: LegFailed, pair: Pair | None, *, of_request: bool
    ) -> list[PendingStrike]:
        """A leg failed, so look into its worker now.

        `pair` is set if the hand-off may be the cause, and `of_request` if the worker's error
        points at the request.
        """
        now, culprit = monotonic(), failure.worker.address
        found = self._suspicions.of(failure, pair, now, of_request=of_request)
        for address in pair or (culprit,):
            watch = self._watches.get(address)
            if watch is None:
                continue
            watch.wake.set()
            if (address == culprit or failure.kind is Kind.TRANSFER) and watch.vitals.failed():
                self._start_test(watch)
                if not of_request and self._suspicions.is_alone_at_fault(address, pair):
                    watch.vitals.back_off(now)
        return found

    def believes_refusal(self, address: Address) -> bool:
        """Whether this worker's last request succeeded. If so, its refusal counts as a failure."""
        vitals = self.vitals.get(address)
        if vitals is not None and vitals.failures:
            return False
        if vitals is not None:
            vitals.failed()
        return True

    def acquit(self, suspicions: list[PendingStrike] | None) -> None:
        """The request has failed on another worker in the same way, so it is at fault itself."""
        self._suspicions.dismiss(suspicions or ())

    def timed_out(self, address: Address | None) -> None:
        if address in self._watches:
            self._start_test(self._watches[address])

    def served(
        self,
        context: Address | None,
        generation: Address | None,
        despite: list[PendingStrike] | None,
    ) -> None:
        for address in (context, generation):
            if address in self.vitals:
                self.vitals[address].successes += 1
        if self._handoffs.waiting and context is not None and generation is not None:
            self._handoffs.answered((context, generation), monotonic())
        if despite or self._pairs.breakers:
            self._suspicions.served(context, generation, despite or (), monotonic())

    async def probe_now(self, address: Address) -> None:
        """Wait for a probe that starts after this call, unless the worker is found down sooner."""
        watch = self._watches.get(address)
        if watch is None or watch.vitals.down is not None:
            return
        watch.wake.set()
        for verdict in (watch.verdict, watch.next_verdict):
            if watch.vitals.down is None:
                await verdict.wait()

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

    async def _probe(self, watch: _Watch) -> ProbeResult:
        address, limit = watch.vitals.address, self._settings.health_timeout
        watch.verdict, watch.next_verdict = watch.next_verdict, asyncio.Event()
        asked_at = monotonic()
        try:
            finding = await probe(self._transport, self._dialect, address, limit)
            if finding.state is State.SILENT and await self._host.answers_others(address):
                finding = ProbeResult(State.UNKNOWN)
            watch.vitals.probed(finding, asked_at)
            return finding
        finally:
            watch.verdict.set()

    def _start_test(self, watch: _Watch) -> None:
        vitals = watch.vitals
        if watch.test is None and (vitals.down is None or vitals.may_return(monotonic())):
            watch.test = self._tasks.start(self._test(vitals))
            watch.test.add_done_callback(lambda _: setattr(watch, "test", None))

    async def _test(self, vitals: WorkerHealth) -> None:
        answers, ejections = vitals.traffic.answers, vitals.ejections
        finding = await self._canary(vitals)
        if finding is not None and finding.state is State.REFUSING:
            finding = await self._compare(vitals, finding)
        if vitals.ejections != ejections or not vitals.roles:
            return  # the probes got there first, or it has left
        if finding is not None:
            vitals.tested(finding, vitals.traffic.answers != answers, monotonic())
        if vitals.failing and (finding is None or finding.state is State.WELL):
            await self._readmit(vitals)

    async def _canary(self, vitals: WorkerHealth) -> ProbeResult | None:
        """None if the engine takes none."""
        leg = self._dialect.canary(next((worker.model for worker in vitals.roles), None))
        if leg is None:
            return None
        # It may queue behind all that the worker has now, which ends or answers in time.
        busy = vitals.traffic.calls and not vitals.silent
        limit = self._settings.request_timeout + self._stall if busy else self._stall / 4
        limit = max(limit, self._least_wait)
        self._canaries[vitals] = monotonic()
        try:
            return await canary(self._transport, self._dialect, vitals.address, leg, limit)
        finally:
            self._canaries.pop(vitals, None)

    async def _compare(self, vitals: WorkerHealth, refusal: ProbeResult) -> ProbeResult:
        """A refused canary counts against an idle worker only, and only if a peer serves one."""
        peers = [
            peer.address
            for pool in vitals.roles.values()
            for peer in pool.usable
            if peer.address != vitals.address
        ]
        if peers and not vitals.traffic.calls:
            theirs = await self._canary(self.vitals[random.choice(peers)])
            if theirs is not None and theirs.state is State.WELL:
                return ProbeResult(State.UNWELL, f"{refusal.why}, which a peer served")
        return ProbeResult(State.WELL)

    async def _readmit(self, vitals: WorkerHealth) -> None:
        await self._host.returning(vitals.address)
        vitals.readmit(monotonic())

    async def _sweep_forever(self) -> None:
        """One pass over all calls costs less than a timer for each, reset at every chunk."""
        gap = min(self._stall / 4, self._settings.health_timeout / 2, _MAX_SWEEP_GAP)
        while True:
            await asyncio.sleep(gap)
            now = monotonic()
            for vitals in self.vitals.values():
                self._sweep(vitals, now)
                vitals.tick(now)
            self._suspicions.tick(now)
            self._handoffs.sweep(self.vitals.values(), now)
            for vitals, why in self._hangs.sweep(self.vitals.values(), self._canaries, now, gap):
                self._tasks.start(self._eject_hung(vitals, why))

    async def _eject_hung(self, vitals: WorkerHealth, why: str) -> None:
        if not await self._host.answers_others(vitals.address) and vitals.down is None:
            if (watch := self._watches.get(vitals.address)) and watch.test is not None:
                watch.test.cancel()  # the canary that lets it back must be a new one
            vitals.eject_failing(why, monotonic(), hung=True)

    def _sweep(self, vitals: WorkerHealth, now: float) -> None:
        stalled = []
        for call in vitals.traffic.calls:
            silence = call.silence(now)
            if silence is None or silence > 0:
                if vitals.silent:
                    stalled.append((call, vitals.down or "it answers no probe"))
                elif silence is not None and silence >= self._stall:
                    stalled.append((call, f"its stream was silent for {silence:.3g} s"))
        for call, why in stalled:
            pool = vitals.roles.get(call.worker)
            if pool is not None and pool.has_other_than({vitals.address}):
                (call.presume_hung if vitals.failing else call.give_up)(why)
