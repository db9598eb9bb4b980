"""How many places in the decode batches a request must leave free for higher priorities.

A running answer cannot be paused, so a request that finds the batches full waits for one to end.
"""

from collections import Counter
from math import exp, inf, sqrt

_ARRIVAL_SECONDS, _TURNOVER_SECONDS = 15.0, 3.0  # over which the rates are averaged
_MIN_RATE = 0.005  # a priority that arrives less often has left
_SHARE = 0.05  # of the places. It is also about what they cost in throughput


class _Rate:
    """Events a second, as an exponential moving average."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._rate, self._at = 0.0, -inf

    def at(self, now: float) -> float:
        return self._rate * exp((self._at - now) / self._seconds)

    def count(self, now: float) -> None:
        self._rate, self._at = self.at(now) + 1 / self._seconds, now


class Headroom:
    """Compares the rate at which higher priorities arrive with that at which places free up."""

    def __init__(self) -> None:
        self._arrivals: dict[int, _Rate] = {}
        self._running: Counter[int] = Counter()
        self._ends = _Rate(_TURNOVER_SECONDS)

    @property
    def is_idle(self) -> bool:
        return not self._running.total()

    def started(self, priority: int, now: float) -> None:
        self._running[priority] += 1
        if priority not in self._arrivals:
            self._arrivals[priority] = _Rate(_ARRIVAL_SECONDS)
        self._arrivals[priority].count(now)

    def ended(self, priority: int, now: float) -> None:
        self._running[priority] -= 1
        self._ends.count(now)

    def places(self, priority: int, now: float, total: float) -> float:
        """Of the `total` in all batches."""
        higher = [level for level in self._arrivals if level > priority]
        arrivals = sum(self._arrivals[level].at(now) for level in higher)
        if arrivals < _MIN_RATE:
            return 0
        # With no turnover, the higher priorities live on their own places, whose number varies by
        # its square root. That is so when a flood has just filled the batches.
        ample = 2 + 2 * sqrt(sum(self._running[level] for level in higher))
        return max(min(ample, total * (_SHARE if self._ends.at(now) > 2 * arrivals else 1 / 4)), 1)
