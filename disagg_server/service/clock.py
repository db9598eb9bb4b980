"""The real time, for routing."""

import asyncio
from collections.abc import Callable
from time import monotonic


class LoopClock:
    def time(self) -> float:
        return monotonic()  # the loop's own counts whole milliseconds

    def call_at(self, when: float, callback: Callable[[], object]) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(when - monotonic(), callback)
