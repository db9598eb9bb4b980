"""Finds pairs of workers whose hand-offs hang, as they do where a firewall drops the packets.

The generation worker answers its other requests, so it does not look hung itself. A pair whose
requests all wait for longer than is usual is avoided. Later its newest requests are moved, and the
rest follow once another pair has served one of those.
"""

from collections import defaultdict, deque
from collections.abc import Collection

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.proxy.health.hangs import SAMPLES, movable, usual_wait
from disagg_server.proxy.health.worker_health import WorkerHealth
from disagg_server.proxy.pipeline.call import UpstreamCall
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
        calls: defaultdict[Pair, list[UpstreamCall]] = defaultdict(list)
        flowing: set[Pair] = set()
        answered_at = {vitals.address: vitals.answered_at for vitals in fleet}
        for call in (call for vitals in fleet for call in vitals.traffic.calls):
            owner, address = call.owner, call.worker.address
            if owner is None or owner.context_address is None or call.worker.role == "context":
                continue
            if owner.progress:
                flowing.add((owner.context_address, address))
            else:
                calls[owner.context_address, address].append(call)
        for pair in flowing:
            self.answered(pair, now)
        self.waiting = {pair: self.waiting.get(pair, now) for pair in calls.keys() - flowing}
        self._moved_at = {pair: at for pair, at in self._moved_at.items() if pair in self.waiting}
        usual = usual_wait(self._waits)
        for pair, since in self.waiting.items():
            if now - since >= max(self._settings.health_interval, 2 * usual):
                self._avoid(pair, calls[pair], now)
                if answered_at[pair[1]] > since:  # or else the worker itself is the suspect
                    self._move(pair, calls[pair], usual, now)

    def _avoid(self, pair: Pair, calls: list[UpstreamCall], now: float) -> None:
        if len(calls) >= self._settings.unhealthy_threshold and pair not in self._pairs.breakers:
            self._pairs.failed(pair, "its requests got no answer", now)
            self._pairs.avoid(pair, self._settings.health_interval, now)

    def _move(self, pair: Pair, calls: list[UpstreamCall], usual: float, now: float) -> None:
        breaker, since = self._pairs.breakers.get(pair), self.waiting[pair]
        if breaker is not None and breaker.confirmed:
            chosen = calls if now - since >= max(self._stall / 4, 2 * usual) else []
        elif now - self._moved_at.get(pair, since) >= max(self._stall, 4 * usual):
            self._moved_at[pair] = now
            chosen = movable(calls, self._settings.unhealthy_threshold)
        else:
            return
        for call in chosen:
            call.presume_hung(f"its hand-off got no answer for {now - since:.0f} s", transfer=True)
