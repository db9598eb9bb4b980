"""One worker's health: what is known of it, and when that ejects or readmits it. No I/O.

A request that fails proves nothing, since it may fail anywhere. It only prompts us to look.
What ejects a worker is one of these:

- probes: a refused connection, or several bad ones in a row. Silence counts only while real
  traffic is silent too.
- a canary that fails, sent once several requests have.
- strikes: several requests that failed here and then succeeded elsewhere, with no success between.

It comes back on probation, with one request at a time and then more.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple

from disagg_server.config.proxy import ProxySettings
from disagg_server.core.address import Address
from disagg_server.routing.pool import Pool
from disagg_server.routing.worker import Worker
from disagg_server.service.call import Traffic
from disagg_server.service.health.probe import Finding, State

log = logging.getLogger(__name__)

_MAX_HOLD_SECONDS = 60
_DOUBLINGS = 10  # of a worker's allowance, over its probation


class Verdict(NamedTuple):
    """What the processes of one proxy tell each other of a worker."""

    address: Address
    down: str | None
    silent: bool
    failing: bool


class Vitals:
    def __init__(
        self, address: Address, settings: ProxySettings, changed: Callable[["Vitals"], None]
    ) -> None:
        self.address = address
        self.roles: dict[Worker, Pool] = {}  # a mixed worker has two
        self.traffic = Traffic()
        self.down: str | None = None  # why it is ejected
        self.silent = False  # so its requests should not wait for it
        self.failing = False  # ejected though its probes pass
        self.ejections = 0
        self.successes = 0  # requests that it served to the end
        self.answered_at = 0.0  # about when it last answered a request
        self._settings = settings
        self._changed = changed
        self._misses = self._failures = self._strikes = self._relapses = 0
        self._answers_at_tick = 0
        self._answers_at_probe = self._successes_at_failure = self._successes_at_strike = 0
        self._hold_until = 0.0
        self._probation: tuple[float, int] | None = None  # its start, and the answers by then

    @property
    def replaceable(self) -> bool:
        return all(pool.has_other_than({self.address}) for pool in self.roles.values())

    @property
    def doubtful(self) -> bool:
        return self._misses > 0 and self.down is None

    @property
    def verdict(self) -> Verdict:
        return Verdict(self.address, self.down, self.silent, self.failing)

    def adopt(self, verdict: Verdict, now: float) -> None:
        """Another process has said so already, and so has logged it."""
        self.silent = verdict.silent
        self._clear_doubt()
        if verdict.down is None:
            if self.down is not None:
                self._put_back(now)
        elif self.down is None:
            if verdict.failing:
                self._hold(now)
            self._take_out(verdict.down)

    def probed(self, finding: Finding) -> None:
        state, answers = finding.state, self.traffic.answers
        active, self._answers_at_probe = answers != self._answers_at_probe, answers
        if state in (State.WELL, State.UNKNOWN) or (state is State.SILENT and active):
            self._clear_doubt()
            self.silent = False
            return
        self._misses += 1
        self._ration(0)  # until we know, others get its share
        enough = self._misses >= self._settings.unhealthy_threshold
        was_silent, self.silent = self.silent, enough and state is State.SILENT
        if self.down is None and (enough or state is State.GONE):
            self._eject(finding.why)
        elif self.silent and not was_silent:
            self._changed(self)

    def failed(self) -> bool:
        """A request failed here. Says whether enough have, to send a canary."""
        if self._successes_at_failure != self.successes:
            self._successes_at_failure, self._failures = self.successes, 0
        self._failures += 1
        return self._probation is not None or self._failures >= self._settings.unhealthy_threshold

    def tested(self, finding: Finding, active: bool, now: float) -> None:
        """A canary is back. `active` is whether real traffic moved in the meantime."""
        self._failures = 0
        # A canary waits behind the worker's queue, which is no reason to lose the last worker.
        hung = finding.state is State.SILENT and not active and self.replaceable
        if hung or finding.state is State.UNWELL:
            self._eject_failing(finding.why, now)

    def strike(self, now: float) -> None:
        if self._successes_at_strike != self.successes:
            self._successes_at_strike, self._strikes = self.successes, 0
        self._strikes += 1
        if self._strikes >= self._settings.unhealthy_threshold and self.replaceable:
            self._eject_failing("it fails requests that other workers serve", now)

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
        if self._probation is None or self._misses:
            return
        since, answers = self._probation
        if now - since >= (length := self._settings.readmission_time):
            self._probation, self._relapses, allowance = None, 0, None
        else:
            ramp = 2 ** (_DOUBLINGS * (now - since) / length)
            allowance = int(ramp) + self.traffic.answers - answers
        self._ration(allowance)

    def _clear_doubt(self) -> None:
        if self._misses:
            self._misses = 0
            self._ration(None if self._probation is None else 1)

    def _ration(self, requests: int | None) -> None:
        for worker, pool in self.roles.items():
            pool.ration(worker, requests)

    def _eject(self, why: str) -> None:
        self._take_out(why)
        log.warning("The worker %s is ejected: %s", self.address.url, why)
        self._changed(self)

    def _eject_failing(self, why: str, now: float) -> None:
        self._hold(now)
        if self.down is None:
            self._eject(why)

    def _take_out(self, why: str) -> None:
        self.down, self._probation = why, None
        self.ejections += 1
        self._failures = self._strikes = 0
        for worker, pool in self.roles.items():
            pool.eject(worker)

    def _put_back(self, now: float) -> None:
        self.down, self.failing, self._misses = None, False, 0
        self._probation = now, self.traffic.answers
        for worker, pool in self.roles.items():
            pool.admit(worker)
        self.tick(now)

    def _hold(self, now: float) -> None:
        """Its probes pass, so they cannot say when to try again. Each relapse doubles the wait."""
        hold = self._settings.health_interval * 2 ** min(self._relapses, 16)
        self._hold_until = now + min(hold, _MAX_HOLD_SECONDS)
        self._relapses += 1
        self.failing = True
