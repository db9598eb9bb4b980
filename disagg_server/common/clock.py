"""The time as a dependency, so that the simulator and the tests can run the same code."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Protocol


class Timer(Protocol):
    """A scheduled callback that can be cancelled."""

    def cancel(self) -> None: ...


class Clock(Protocol):
    """A source of monotonic time and of timers."""

    def time(self) -> float: ...

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer: ...


class LoopClock:
    """The real clock, with timers on the running event loop."""

    time = staticmethod(monotonic)  # uvloop's own clock has only millisecond resolution

    def call_at(self, when: float, callback: Callable[[], object]) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(when - monotonic(), callback)
