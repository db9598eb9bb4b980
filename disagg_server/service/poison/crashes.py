"""The workers that one request may have crashed, over all its attempts, resumes and samples."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from disagg_server.core.address import Address
from disagg_server.core.errors import ApiError
from disagg_server.routing.worker import ROLES, Role, Worker
from disagg_server.service.failure import Kind
from disagg_server.service.health.monitor import Monitor
from disagg_server.service.health.vitals import Vitals

MAX_CRASHES = 2  # of each role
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
    role: Role
    address: Address
    at: float


@dataclass(eq=False, slots=True)
class FailedLeg:
    """A leg that its worker received and did not finish."""

    role: Role
    vitals: Vitals
    started_at: float
    ended_at: float
    probed: bool = False

    def crash(self) -> Crash | None:
        """Set if the worker died while it had this leg."""
        at = self.vitals.died_at
        if not self.started_at <= at <= self.ended_at + _DYING_SECONDS:
            return None
        # A worker that stops listening and serves on for a while is shutting down in good order.
        if self.vitals.stopped_listening and at < self.ended_at - _DYING_SECONDS:
            return None
        return Crash(self.role, self.vitals.address, at)


class Crashes:
    """One request's allowance of dead workers.

    It is also a routing constraint for a request with several samples or prompts. Their legs run
    at the same time, and could crash a whole pool before the first failure was seen.
    """

    def __init__(self, health: Monitor) -> None:
        self.found: set[Crash] = set()
        self._health = health
        self._legs: list[FailedLeg] = []  # whose workers are not known to have died
        self._in_flight: Counter[Worker] = Counter()
        self.parts = 1  # samples times prompts

    def add(self, leg: FailedLeg) -> None:
        self._legs.append(leg)

    def forget(self, role: Role, before: float) -> None:
        """The request has since run long on another worker, so it did not cause those crashes."""
        self._update()
        self.found = {each for each in self.found if each.role != role or each.at >= before}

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
            crashes = [each for each in self.found if each.role == role]
            if len(crashes) >= MAX_CRASHES:
                return sorted(crashes, key=lambda crash: crash.at)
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
        busy.update(leg.vitals.address for leg in self._legs if leg.role == role and not leg.probed)
        if len(busy | dead) < MAX_CRASHES and not (busy and self.parts <= _FEW_PARTS):
            return workers
        return [worker for worker in workers if worker.address in busy]

    def on_assigned(self, worker: Worker) -> None:
        self._in_flight[worker] += 1

    def on_released(self, worker: Worker) -> None:
        self._in_flight -= Counter([worker])

    async def _probe(self, legs: list[FailedLeg]) -> None:
        await asyncio.gather(*map(self._health.probe_now, {leg.vitals.address for leg in legs}))

    def _may_exceed(self, role: Role) -> bool:
        workers = {each.address for each in self.found if each.role == role}
        workers.update(leg.vitals.address for leg in self._legs if leg.role == role)
        return len(workers) >= MAX_CRASHES

    def _update(self) -> None:
        crashes = {leg: leg.crash() for leg in self._legs}
        self.found.update(filter(None, crashes.values()))
        self._legs = [leg for leg, crash in crashes.items() if crash is None]
