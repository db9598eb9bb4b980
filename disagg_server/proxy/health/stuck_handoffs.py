"""Finds pairs of workers whose hand-offs hang, as they do where a firewall drops the packets.

Both workers answer their other requests, so neither looks hung. A pair whose
requests all wait for longer than is usual is avoided. Later its newest requests are moved, and the
rest follow once another pair has served one of those.
"""

from collections import defaultdict, deque
from collections.abc import Collection

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.proxy.health.hangs import SAMPLES, movable, usual_wait
from disagg_server.proxy.health.traffic import PendingCall, patience
from disagg_server.proxy.health.worker_health import WorkerHealth
from disagg_server.proxy.routing.pairs import FailingPairs, Pair


class StuckHandoffs:
    """Looks at every waiting generation leg once in each sweep. No I/O."""

    def __init__(self, settings: ProxySettings, stall: float, pairs: FailingPairs) -> None:
        self.waiting: dict[Pair, float] = {}  # since when each pair has answered nothing
        self._settings = settings
        self._stall = stall
        self._pairs = pairs
        self._moved_at: dict[Pair, float] = {}
        self._waits = deque[float](maxlen=SAMPLES)  # of the pairs that did answer

    def answered(self, pair: Pair, now: float) -> None:
        if pair in self.waiting:
            self._waits.append(now - self.waiting.pop(pair))

    def sweep(self, fleet: Collection[WorkerHealth], now: float) -> None:
        calls: defaultdict[Pair, list[PendingCall]] = defaultdict(list)
        flowing: set[Pair] = set()
        answered_at = {health.address: health.answered_at for health in fleet}
        for call in (call for health in fleet for call in health.traffic.calls):
            if (pair := call.pair) is None:
                continue
            if call.has_output:
                flowing.add(pair)
            else:
                calls[pair].append(call)
        for pair in flowing:
            self.answered(pair, now)
        self.waiting = {pair: self.waiting.get(pair, now) for pair in calls.keys() - flowing}
        self._moved_at = {pair: at for pair, at in self._moved_at.items() if pair in self.waiting}
        usual = usual_wait(self._waits)
        for pair, since in self.waiting.items():
            if now - since >= max(self._settings.health_interval, 2 * usual):
                self._avoid(pair, calls[pair], now)
                # A worker that answers nobody is the suspect itself, and `Hangs` deals with it.
                if all(answered_at.get(address, 0) > since for address in pair):
                    self._move(pair, calls[pair], usual, now)

    def _avoid(self, pair: Pair, calls: list[PendingCall], now: float) -> None:
        if len(calls) >= self._settings.unhealthy_threshold and pair not in self._pairs.breakers:
            self._pairs.failed(pair, "its requests got no answer", now)
            self._pairs.avoid(pair, self._settings.health_interval, now)

    def _move(self, pair: Pair, calls: list[PendingCall], usual: float, now: float) -> None:
        breaker, since = self._pairs.breakers.get(pair), self.waiting[pair]
        limit, waited = max(self._stall, 4 * usual), now - since
        if breaker is not None and breaker.confirmed:
            chosen = calls if waited >= max(self._stall / 4, 2 * usual) else []
        elif now - self._moved_at.get(pair, since) >= limit:
            self._moved_at[pair] = now
            chosen = movable(calls, self._settings.unhealthy_threshold)
        else:
            return
        for call in chosen:
            if not call.moves or waited >= limit * patience(call):
                call.presume_hung(f"its hand-off got no answer for {waited:.0f} s", transfer=True)
