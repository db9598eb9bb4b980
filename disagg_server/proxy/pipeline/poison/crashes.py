"""The workers that one request may have crashed, over all its attempts, resumes and samples.

Workers also die for reasons of their own, so two deaths alone do not condemn a request. A request
that is the cause crashes each worker at the same point: before its first token, after as many
tokens, or after as much time.
"""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from math import isclose
from typing import NamedTuple

from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.roles import ROLES, Role
from disagg_server.proxy.health.failure import Kind
from disagg_server.proxy.health.monitor import Monitor
from disagg_server.proxy.health.worker_health import WorkerHealth
from disagg_server.proxy.routing.worker import Worker

_MAX_ALIKE = 2  # crashes of one role's workers at the same point
_MAX_CRASHES = 4  # at any points
# An unstreamed answer shows no first token, so a crash within this time counts as one before it.
_READING_SECONDS = 0.5
POISON = "poison_request"
# A worker that fails in one of these ways did not read the request, or has not crashed.
HARMLESS = (Kind.UNREACHABLE, Kind.STALLED, Kind.OVERLOADED)

# A worker may report an error first and die a moment later.
_DYING_SECONDS = 1.0
# Before a request gets a third worker, the two that failed it get this long to die.
_PAUSE_SECONDS = 0.25
# Up to this many parts share one worker, so that two simultaneous crashes cannot both be theirs.
_FEW_PARTS = 8


def poison_error(message: str) -> ApiError:
    """A 4xx, because load balancers retry a 5xx. The header stops SDKs from retrying."""
    return ApiError(422, message, code=POISON, headers=((b"x-should-retry", b"false"),))


class Crash(NamedTuple):
    """A worker's death, and how far one leg had got by then."""

    role: Role
    address: Address
    at: float
    seconds: float  # for which the worker had had the request
    outputs: int | None  # the chunks that it had streamed. None if the answer is not streamed

    @property
    def death(self) -> tuple[Address, float]:
        return self.address, self.at

    @property
    def on_reading(self) -> bool:
        return self.seconds < _READING_SECONDS if self.outputs is None else self.outputs <= 0

    def is_like(self, later: "Crash") -> bool:
        if self.on_reading and later.on_reading:
            return True
        if self.outputs is None or later.outputs is None:
            return isclose(self.seconds, later.seconds, rel_tol=0.2, abs_tol=0.1)
        # A resumed stream starts where the last one crashed, and a replayed one from its beginning.
        resumed_and_crashed = self.outputs > 0 and later.outputs <= 1
        return resumed_and_crashed or isclose(self.outputs, later.outputs, rel_tol=0.02, abs_tol=1)


@dataclass(eq=False, slots=True)
class FailedLeg:
    """A leg that its worker received and did not finish."""

    role: Role
    health: WorkerHealth
    started_at: float
    ended_at: float
    outputs: int | None
    probed: bool = False

    @property
    def seconds(self) -> float:
        return self.ended_at - self.started_at

    def crash(self) -> Crash | None:
        """Set if the worker died while it had this leg."""
        at = self.health.died_at
        if not self.started_at <= at <= self.ended_at + _DYING_SECONDS:
            return None
        # A worker that stops listening and serves on for a while is shutting down in good order.
        if self.health.stopped_listening and at < self.ended_at - _DYING_SECONDS:
            return None
        return Crash(self.role, self.health.address, at, self.seconds, self.outputs)


class Crashes:
    """One request's allowance of dead workers.

    It is also a routing constraint for a request with several samples or prompts. Their legs run
    at the same time, and could crash a whole pool before the first failure was seen.
    """

    def __init__(self, monitor: Monitor) -> None:
        self.found: set[Crash] = set()  # one for each leg, so samples may share a death
        self._monitor = monitor
        self._legs: list[FailedLeg] = []  # whose workers are not known to have died
        self._in_flight: Counter[Worker] = Counter()
        self.parts = 1  # samples times prompts

    def add(self, leg: FailedLeg) -> None:
        self._legs.append(leg)

    async def probe(self) -> None:
        """Wait until it is known which of the workers that failed this request have died."""
        fresh = [leg for leg in self._legs if not leg.probed]
        await self._probe(fresh)
        if fresh and not self.exceeded and any(self._may_exceed(leg.role) for leg in fresh):
            await asyncio.sleep(_PAUSE_SECONDS)
            await self._probe(self._legs)
        for leg in fresh:
            leg.probed = True

    @property
    def exceeded(self) -> list[Crash]:
        """The crashes of a role whose allowance is used up, if there is one."""
        self._update()
        for role in ROLES:
            crashes = sorted((c for c in self.found if c.role == role), key=lambda c: c.at)
            for first, second in combinations(crashes, 2):
                if first.death != second.death and first.is_like(second):
                    return [first, second]
            if len(deaths := {crash.death: crash for crash in crashes}) >= _MAX_CRASHES:
                return list(deaths.values())
        return []

    def check(self) -> None:
        """Raises `ApiError` if the request must not reach another worker."""
        if (self._legs or self.found) and (crashes := self.exceeded):
            raise poison_error(
                f"{len(crashes)} {crashes[0].role} workers crashed while they had this request, "
                "so it is not tried again."
            )

    def keep(self, workers: Sequence[Worker]) -> Sequence[Worker]:
        """The dead and the busy together stay within the allowance."""
        role = workers[0].role
        dead = {each.address for each in self.found if each.role == role}
        busy = {worker.address for worker in self._in_flight if worker.role == role}
        busy.update(leg.health.address for leg in self._legs if leg.role == role and not leg.probed)
        if len(busy | dead) < _MAX_ALIKE and not (busy and self.parts <= _FEW_PARTS):
            return workers
        return [worker for worker in workers if worker.address in busy]

    def on_assigned(self, worker: Worker) -> None:
        self._in_flight[worker] += 1

    def on_released(self, worker: Worker) -> None:
        self._in_flight -= Counter([worker])

    async def _probe(self, legs: list[FailedLeg]) -> None:
        await asyncio.gather(*map(self._monitor.probe_now, {leg.health.address for leg in legs}))

    def _may_exceed(self, role: Role) -> bool:
        workers = {each.address for each in self.found if each.role == role}
        workers.update(leg.health.address for leg in self._legs if leg.role == role)
        return len(workers) >= _MAX_ALIKE

    def _update(self) -> None:
        crashes = {leg: leg.crash() for leg in self._legs}
        for crash in filter(None, crashes.values()):
            # Many samples may be on one worker. A few of them show where it crashed.
            if sum(each.death == crash.death for each in self.found) < _FEW_PARTS:
                self.found.add(crash)
        self._legs = [leg for leg, crash in crashes.items() if crash is None]
