"""Simulated time: a heap of callbacks."""

import heapq
import itertools
from collections.abc import Callable


class Timer:
    """A scheduled callback, which can be cancelled."""

    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None


class SimClock:
    """A `Clock` on simulated time. Callbacks for one moment run in the order they were set."""

    def __init__(self) -> None:
        self._now = 0.0
        self._order = itertools.count()
        self._heap: list[tuple[float, int, Timer]] = []

    def time(self) -> float:
        return self._now

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        timer = Timer(callback)
        heapq.heappush(self._heap, (max(when, self._now), next(self._order), timer))
        return timer

    def run(self, until: float) -> None:
        """Run all that is due by then. With infinity, time stops at the last callback."""
        while self._heap and self._heap[0][0] <= until:
            when, _, timer = heapq.heappop(self._heap)
            if timer.callback:
                self._now = when
                timer.callback()
        if until < float("inf"):
            self._now = until
