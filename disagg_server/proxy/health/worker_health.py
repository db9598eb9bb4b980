"""One worker's health: what is known of it, and when that ejects or readmits it. No I/O.

A request that fails proves nothing, since it may fail anywhere. It prompts a probe, and several
make new requests back off from the worker. What ejects a worker is one of these:

- probes: a refused connection, or several bad ones in a row. Silence counts only while real
  traffic is silent too.
- a canary that fails, sent once several requests have failed or none has been answered.
- strikes: several requests that failed here and then succeeded elsewhere, with no success between.

It comes back on probation, with one request at a time and then more.
"""

import logging
from collections.abc import Callable
from math import inf
from typing import NamedTuple

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.address import Address
from disagg_server.proxy.health.probe import ProbeResult, State
from disagg_server.proxy.health.traffic import Traffic
from disagg_server.proxy.routing.pool import Pool
from disagg_server.proxy.routing.worker import Worker

log = logging.getLogger(__name__)

_MAX_HOLD_SECONDS = 60
_DOUBLINGS = 10  # of a worker's allowance, over its probation


class HealthStatus(NamedTuple):
    """What the processes of one proxy tell each other of a worker."""

    address: Address
    down: str | None
    silent: bool
    failing: bool


class WorkerHealth:
    """Judges one worker, and tells its pools how much traffic it may have."""

    def __init__(
        self, address: Address, settings: ProxySettings, changed: Callable[["WorkerHealth"], None]
    ) -> None:
        self.address = address
        self.roles: dict[Worker, Pool] = {}  # one for each of its ranks, in each of its roles
        self.traffic = Traffic()
        self.down: str | None = None  # why it is ejected
        self.silent = False  # so its requests should not wait for it
        self.failing = False  # ejected though its probes pass
        self.ejections = 0
        self.successes = 0  # requests that it served to the end
        self.answered_at = 0.0  # about when it last answered a request
        self.died_at = -inf  # when it last crashed, or shut down
        self.stopped_listening = False  # that is how its death showed
        self._settings = settings
        self._changed = changed
        self._alive = True  # by its last probe
        self._misses = self._failures = self._strikes = self._relapses = 0
        self._answers_at_tick = 0
        self._answers_at_probe = self._successes_at_failure = self._successes_at_strike = 0
        self._hold_until = 0.0
        self._probation: tuple[float, int] | None = None  # its start, and the answers by then
        self._backoff_until: float | None = None
        self._limits: dict[str, int] = {}  # on its requests in flight, by cause

    @property
    def replaceable(self) -> bool:
        return all(pool.can_spare(self.address) for pool in self.roles.values())

    @property
    def draining(self) -> bool:
        return all(worker.draining for worker in self.roles)

    @property
    def doubtful(self) -> bool:
        return self._misses > 0 and self.down is None

    @property
    def failures(self) -> int:
        """Requests that have failed here since the last one that succeeded."""
        return self._failures if self._successes_at_failure == self.successes else 0

    @property
    def status(self) -> HealthStatus:
        return HealthStatus(self.address, self.down, self.silent, self.failing)

    def adopt(self, status: HealthStatus, now: float) -> None:
        """Another process has said so already, and so has logged it."""
        self.silent = status.silent
        self._clear_doubt()
        if status.down is None:
            if self.down is not None:
                self._put_back(now)
        elif self.down is None:
            if status.failing:
                self._hold(now)
            elif not status.silent:
                self._died(now)
            self._take_out(status.down)

    def probed(self, result: ProbeResult, asked_at: float) -> None:
        state, answers = result.state, self.traffic.answers
        active, self._answers_at_probe = answers != self._answers_at_probe, answers
        if state in (State.WELL, State.UNKNOWN) or (state is State.SILENT and active):
            self._clear_doubt()
            self._alive, self.silent = True, self.silent and self.failing
            if self.traffic.broken_at < asked_at:
                self.traffic.broken_at = inf
            return
        if state is not State.SILENT:
            self._died(asked_at, stopped_listening=state is State.GONE)
        self._alive = False  # so that the end of a worker that was frozen is not taken for a crash
        self._misses += 1
        self.limit("probe", 0)  # until we know, others get its share
        enough = self._misses >= self._settings.unhealthy_threshold
        was_silent, self.silent = self.silent, enough and state is State.SILENT
        if self.down is None and (enough or state is State.GONE):
            self._eject(result.why)
        elif self.silent and not was_silent:
            self._changed(self)

    def failed(self) -> bool:
        """A request failed here. Says whether enough have, to send a canary."""
        self._failures = self.failures + 1
        self._successes_at_failure = self.successes
        return self._probation is not None or self._failures >= self._settings.unhealthy_threshold

    def back_off(self, now: float) -> None:
        """A worker that fails at once looks idle, and would attract most of the traffic."""
        self._backoff_until = now + self._settings.health_interval / 2
        self.limit("backoff", 0)

    def acquit(self) -> None:
        """Its last failure was the request's own fault."""
        self._failures, self._backoff_until = 0, None
        self.limit("backoff", None)

    def tested(self, result: ProbeResult, active: bool, now: float) -> None:
        """A canary is back. `active` is whether real traffic moved in the meantime."""
        # A canary waits behind the worker's queue, which is no reason to lose the last worker.
        hung = result.state is State.SILENT and not active and self.replaceable
        if hung or result.state is State.UNWELL:
            self.eject_failing(result.why, now, hung=hung)

    def strike(self, now: float, *, hung: bool = False) -> None:
        if self._successes_at_strike != self.successes:
            self._successes_at_strike, self._strikes = self.successes, 0
        self._strikes += 1
        if self._strikes >= self._settings.unhealthy_threshold and self.replaceable:
            self.eject_failing("it fails requests that other workers serve", now, hung=hung)

    def eject_failing(self, why: str, now: float, *, hung: bool) -> None:
        """Eject it although its probes pass. The requests of a `hung` worker are moved."""
        self._hold(now)
        if self.down is None:
            self.silent = hung
            self._eject(why)

    def may_return(self, now: float) -> bool:
        return self.down is not None and (now >= self._hold_until or not self.replaceable)

    def readmit(self, now: float) -> None:
        if self.down is not None:
            self._put_back(now)
            log.info("The worker %s is back", self.address.url)
            self._changed(self)

    def tick(self, now: float) -> None:
        if self._answers_at_tick != self.traffic.answers:
            self._answers_at_tick, self.answered_at = self.traffic.answers, now
        if self._backoff_until is not None and now >= self._backoff_until:
            self._backoff_until = None
            self.limit("backoff", None)
        if self._probation is not None and not self._misses:
            self.limit("probation", self._allowance(now, *self._probation))

    def limit(self, cause: str, requests: int | None) -> None:
        """While other workers have room, give it no more at once. None lifts this cause's limit."""
        if requests is None:
            self._limits.pop(cause, None)
        else:
            self._limits[cause] = requests
        for worker, pool in self.roles.items():
            pool.set_concurrency_limit(worker, min(self._limits.values(), default=None))

    def _allowance(self, now: float, since: float, answers_then: int) -> int | None:
        length, answers = self._settings.readmission_time, self.traffic.answers - answers_then
        over = now - since >= length
        ramp = inf if over else 2 ** (_DOUBLINGS * (now - since) / length)
        if self._relapses and not answers:  # only an answer shows that its fault has gone
            return int(min(ramp, self._settings.unhealthy_threshold))
        if over:
            self._probation, self._relapses = None, 0
            return None
        return int(ramp) + answers

    def _died(self, noticed_at: float, *, stopped_listening: bool = False) -> None:
        if self._alive:
            self._alive, self.stopped_listening = False, stopped_listening
            self.died_at = min(self.traffic.broken_at, noticed_at)

    def _clear_doubt(self) -> None:
        if self._misses:
            self._misses = 0
            self.limit("probe", None)

    def _eject(self, why: str) -> None:
        self._take_out(why)
        log.warning("The worker %s is ejected: %s", self.address.url, why)
        self._changed(self)

    def _take_out(self, why: str) -> None:
        self.down, self._probation = why, None
        self.ejections += 1
        self._failures = self._strikes = 0
        for worker, pool in self.roles.items():
            pool.eject(worker)

    def _put_back(self, now: float) -> None:
        self.down, self.failing, self.silent, self._misses = None, False, False, 0
        self._alive, self.traffic.broken_at = True, inf
        self._probation = now, self.traffic.answers
        self._limits.clear()
        self.tick(now)
        for worker, pool in self.roles.items():
            pool.pairs.forget(self.address)
            pool.admit(worker)

    def _hold(self, now: float) -> None:
        """Its probes pass, so they cannot say when to try again. Each relapse doubles the wait."""
        hold = self._settings.health_interval * 2 ** min(self._relapses, 16)
        self._hold_until = now + min(hold, _MAX_HOLD_SECONDS)
        self._relapses += 1
        self.failing = True
