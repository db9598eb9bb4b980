"""Watches every worker: probes it, hears of its failed requests, and looks for stalled streams."""

import asyncio
import random
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Protocol

from disagg_server.common.background import Background
from disagg_server.common.clock import Clock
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
    """The control plane of the monitor's process, which may be one of several."""

    def owns(self, address: Address) -> bool:
        """Whether the regular probes of this worker are this process's job."""

    async def answers_others(self, address: Address) -> bool:
        """Whether it has just answered a request of another process."""

    async def refresh(self, address: Address) -> None:
        """Awaited before a worker is readmitted, since it may have restarted."""


class _Watch:
    """The probe loop and the canary of one worker."""

    task: asyncio.Task[None]

    def __init__(self, health: WorkerHealth) -> None:
        self.health = health
        self.wake = asyncio.Event()
        self.probe_done = asyncio.Event()  # of the latest probe, which may still be running
        self.probe_done.set()
        self.next_probe_done = asyncio.Event()
        self.canary: asyncio.Task[None] | None = None


class Monitor:
    """Runs the health checks of one process."""

    def __init__(
        self,
        settings: ProxySettings,
        transport: Transport,
        dialect: Dialect,
        host: Host,
        on_change: Callable[[WorkerHealth], None],
        pairs: FailingPairs,
        clock: Clock,
    ) -> None:
        self.workers: dict[Address, WorkerHealth] = {}
        self._settings = settings
        self._transport = transport
        self._dialect = dialect
        self._host = host
        self._on_change = on_change
        self._clock = clock
        self._watches: dict[Address, _Watch] = {}
        self._tasks = Background()
        # Well inside the request's own limit, so that there is time left to resume.
        self._stall = min(settings.stall_timeout, settings.request_timeout / 2)
        self._least_wait = min(settings.health_timeout, self._stall)  # for a canary
        self._pairs = pairs
        self._strikes = Strikes(settings, self.workers, pairs)
        self._canaries: dict[WorkerHealth, float] = {}  # when each unanswered one was sent
        self._hangs = Hangs(
            settings, self._stall, lambda health: self._start_canary(self._watches[health.address])
        )
        self._handoffs = StuckHandoffs(settings, self._stall, pairs)
        self._sweep_gap = min(self._stall / 4, settings.health_timeout / 2, _MAX_SWEEP_GAP)
        self._next_sweep = clock.call_at(clock.time() + self._sweep_gap, self._sweep)

    def add(self, worker: Worker, pool: Pool) -> None:
        address = worker.address
        if address not in self.workers:
            self.workers[address] = WorkerHealth(address, self._settings, self._on_change)
            watch = self._watches[address] = _Watch(self.workers[address])
            watch.task = self._tasks.start(self._probe_forever(watch))
        self.workers[address].roles[worker] = pool
        if self.workers[address].down is not None:
            pool.eject(worker)

    def remove(self, worker: Worker) -> None:
        """Requests that it has served may still name its address."""
        roles = self.workers[worker.address].roles
        del roles[worker]
        if not roles:
            del self.workers[worker.address]
            watch = self._watches.pop(worker.address)
            self._pairs.forget(worker.address)
            watch.task.cancel()
            watch.next_probe_done.set()

    def start_afresh(self, address: Address) -> None:
        """The worker has rejoined and passed its first probe, so forget its past failures."""
        self.workers[address].adopt(HealthStatus(address, None, False, False), self._clock.time())

    def adopt(self, status: HealthStatus) -> None:
        """Take over what another process has found."""
        if health := self.workers.get(status.address):
            health.adopt(status, self._clock.time())

    def answers(self, address: Address) -> bool:
        health, limit = self.workers.get(address), self._settings.health_timeout
        return health is not None and self._clock.time() - health.answered_at < limit

    async def close(self) -> None:
        self._next_sweep.cancel()
        await self._tasks.close(0)

    def failed(
        self, failure: LegFailed, pair: Pair | None, *, of_request: bool
    ) -> tuple[PendingStrike, ...]:
        """A leg failed, so look into its worker now.

        `pair` is set if the hand-off may be the cause, and `of_request` if the worker's error
        points at the request.
        """
        now, culprit = self._clock.time(), failure.worker.address
        found = self._strikes.pending(failure, pair, now, of_request=of_request)
        for address in pair or (culprit,):
            watch = self._watches.get(address)
            if watch is None:
                continue
            watch.wake.set()
            if (address == culprit or failure.kind is Kind.TRANSFER) and watch.health.failed():
                self._start_canary(watch)
                if not of_request and self._strikes.is_alone_at_fault(address, pair):
                    watch.health.back_off(now)
        return tuple(found)

    def believes_refusal(self, address: Address) -> bool:
        """Whether to pass on a 4xx without asking a second worker: yes, but not twice in a row."""
        health = self.workers.get(address)
        if health is not None and health.failures:
            return False
        if health is not None:
            health.failed()
        return True

    def acquit(self, strikes: Iterable[PendingStrike]) -> None:
        """The request has failed on another worker in the same way, so it is at fault itself."""
        self._strikes.dismiss(strikes)

    def timed_out(self, address: Address | None) -> None:
        if address in self._watches:
            self._start_canary(self._watches[address])

    def served(
        self,
        context: Address | None,
        generation: Address | None,
        despite: Sequence[PendingStrike],
    ) -> None:
        for address in (context, generation):
            if address in self.workers:
                self.workers[address].successes += 1
        if self._handoffs.waiting and context is not None and generation is not None:
            self._handoffs.answered((context, generation), self._clock.time())
        if despite or self._pairs.breakers:
            self._strikes.served(context, generation, despite, self._clock.time())

    async def probe_now(self, address: Address) -> None:
        """Wait for a probe that starts after this call, unless the worker is found down sooner."""
        watch = self._watches.get(address)
        if watch is None or watch.health.down is not None:
            return
        watch.wake.set()
        for probe_done in (watch.probe_done, watch.next_probe_done):
            if watch.health.down is None:
                await probe_done.wait()

    async def _probe_forever(self, watch: _Watch) -> None:
        settings, health = self._settings, watch.health
        ours = self._host.owns(health.address)
        pause = settings.health_interval * random.uniform(0.5, 1)  # spreads a fleet's probes
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause if ours or health.doubtful else None):
                    await watch.wake.wait()
            watch.wake.clear()
            started = self._clock.time()
            result = await self._probe(watch)
            if result.state is State.WELL and health.may_return(self._clock.time()):
                if health.failing:
                    self._start_canary(watch)
                else:
                    await self._readmit(health)
            await asyncio.sleep(_MIN_PROBE_GAP)
            pause = settings.health_interval
            if health.down is not None:
                pause = min(pause, _MAX_GAP_WHILE_DOWN)
            pause -= self._clock.time() - started

    async def _probe(self, watch: _Watch) -> ProbeResult:
        address, limit = watch.health.address, self._settings.health_timeout
        watch.probe_done, watch.next_probe_done = watch.next_probe_done, asyncio.Event()
        asked_at = self._clock.time()
        try:
            result = await probe(self._transport, self._dialect, address, limit)
            if result.state is State.SILENT and await self._host.answers_others(address):
                result = ProbeResult(State.UNKNOWN)
            watch.health.probed(result, asked_at)
            return result
        finally:
            watch.probe_done.set()

    def _start_canary(self, watch: _Watch) -> None:
        health = watch.health
        if watch.canary is None and (health.down is None or health.may_return(self._clock.time())):
            watch.canary = self._tasks.start(self._run_canary(health))
            watch.canary.add_done_callback(lambda _: setattr(watch, "canary", None))

    async def _run_canary(self, health: WorkerHealth) -> None:
        answers, ejections = health.traffic.answers, health.ejections
        result = await self._send_canary(health)
        if result is not None and result.state is State.REFUSING:
            result = await self._compare(health, result)
        if health.ejections != ejections or not health.roles:
            return  # the probes got there first, or it has left
        if result is not None:
            health.tested(result, health.traffic.answers != answers, self._clock.time())
        if health.failing and (result is None or result.state is State.WELL):
            await self._readmit(health)

    async def _send_canary(self, health: WorkerHealth) -> ProbeResult | None:
        """None if the engine takes none."""
        leg = self._dialect.canary(next((worker.model for worker in health.roles), None))
        if leg is None:
            return None
        # It may queue behind all that the worker has now, which ends or answers in time.
        busy = health.traffic.calls and not health.silent
        limit = self._settings.request_timeout + self._stall if busy else self._stall / 4
        limit = max(limit, self._least_wait)
        self._canaries[health] = self._clock.time()
        try:
            return await canary(self._transport, self._dialect, health.address, leg, limit)
        finally:
            self._canaries.pop(health, None)

    async def _compare(self, health: WorkerHealth, refusal: ProbeResult) -> ProbeResult:
        """A refused canary counts against an idle worker only, and only if a peer serves one."""
        peers = [
            peer.address
            for pool in health.roles.values()
            for peer in pool.usable
            if peer.address != health.address
        ]
        if peers and not health.traffic.calls:
            theirs = await self._send_canary(self.workers[random.choice(peers)])
            if theirs is not None and theirs.state is State.WELL:
                return ProbeResult(State.UNWELL, f"{refusal.why}, which a peer served")
        return ProbeResult(State.WELL)

    async def _readmit(self, health: WorkerHealth) -> None:
        await self._host.refresh(health.address)
        health.readmit(self._clock.time())

    def _sweep(self) -> None:
        """One pass over all calls costs less than a timer for each, reset at every chunk."""
        now, gap, workers = self._clock.time(), self._sweep_gap, self.workers.values()
        self._next_sweep = self._clock.call_at(now + gap, self._sweep)
        for health in workers:
            self._move_stalled(health, now)
            health.tick(now)
        self._strikes.tick(now)
        self._handoffs.sweep(workers, now)
        for health, why in self._hangs.sweep(workers, self._canaries, now, gap):
            self._tasks.start(self._eject_hung(health, why))

    async def _eject_hung(self, health: WorkerHealth, why: str) -> None:
        if not await self._host.answers_others(health.address) and health.down is None:
            if (watch := self._watches.get(health.address)) and watch.canary is not None:
                watch.canary.cancel()  # the canary that lets it back must be a new one
            health.eject_failing(why, self._clock.time(), hung=True)

    def _move_stalled(self, health: WorkerHealth, now: float) -> None:
        stalled = []
        for call in health.traffic.calls:
            silence = call.silence(now)
            if silence is None or silence > 0:
                if health.silent:
                    stalled.append((call, health.down or "it answers no probe"))
                elif silence is not None and silence >= self._stall:
                    stalled.append((call, f"its stream was silent for {silence:.3g} s"))
        for call, why in stalled:
            pool = health.roles.get(call.worker)
            if pool is not None and pool.can_spare(health.address):
                (call.presume_hung if health.failing else call.give_up)(why)
