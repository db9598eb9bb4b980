"""The order in which the requests of a crashed worker are retried.

One of them may have crashed it. If others followed that one to the next worker, they would be
present at two crashes too, and be stopped with it. So the requests that the worker got last go
first, each to a worker of its own, and the rest wait a moment.
"""

import asyncio
from bisect import insort
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter

from disagg_server.proxy.pipeline.poison.crashes import FailedLeg
from disagg_server.proxy.routing.pool import Pool
from disagg_server.proxy.routing.worker import Worker

# A worker that had been decoding a request for this long did not crash on reading it.
_RECENT_SECONDS = 0.5
_MAX_WAIT_SECONDS = 2.0
_MIN_TRIAL_SECONDS, _MAX_TRIAL_SECONDS = 0.1, 1.0


class Isolation:
    """The line of retries for one role."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.running: list[Trial] = []
        self.empty = asyncio.Event()
        self._waiting: list[Trial] = []

    def join(self, leg: FailedLeg) -> "Trial":
        """The caller must `end` the trial."""
        trial = Trial(self, leg.seconds)
        if leg.seconds < _RECENT_SECONDS or leg.outputs == 0:
            insort(self._waiting, trial, key=attrgetter("age"))
            trial.turn = asyncio.Event()
            self.empty.clear()
        return trial

    def leave(self, trial: "Trial") -> None:
        for line in (self.running, self._waiting):
            if trial in line:
                line.remove(trial)

    def advance(self) -> None:
        while self._waiting and len(self.running) < max(len(self.pool.sound()), 1):
            self.running.append(self._waiting.pop(0))
            self.running[-1].turn.set()
        if not self.running:
            self.empty.set()


class Trial:
    """One request's place in the line, and the routing constraint that gives it its own worker."""

    def __init__(self, isolation: Isolation, age: float) -> None:
        self.age = age
        self.turn = isolation.empty
        self.worker: Worker | None = None
        self._isolation = isolation

    async def wait(self) -> None:
        self._isolation.advance()
        with suppress(TimeoutError):
            async with asyncio.timeout(_MAX_WAIT_SECONDS):
                await self.turn.wait()

    def end(self) -> None:
        """Safe to repeat."""
        self._isolation.leave(self)
        # Later, so that all requests of one crash have joined the line before any is picked.
        asyncio.get_running_loop().call_soon(self._isolation.advance)

    def keep(self, workers: Sequence[Worker]) -> Sequence[Worker]:
        taken = {trial.worker for trial in self._isolation.running}
        return [worker for worker in workers if worker not in taken]

    def on_assigned(self, worker: Worker) -> None:
        if worker.role == self._isolation.pool.role:
            self.worker = worker
            # If this request is the cause, the next crash takes about as long as the last one did.
            seconds = min(_MIN_TRIAL_SECONDS + 2 * self.age, _MAX_TRIAL_SECONDS)
            asyncio.get_running_loop().call_later(seconds, self.end)

    def on_released(self, worker: Worker) -> None:
        if worker is self.worker:
            self.end()
