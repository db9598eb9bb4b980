"""Whether a failed leg is worth another attempt."""

from time import monotonic

from disagg_server.core.address import Address
from disagg_server.routing.router import Router
from disagg_server.service.failure import Kind, LegFailed
from disagg_server.service.health.monitor import Monitor
from disagg_server.service.job import Job

_MAX_STALE = 4
# However quiet the fleet, this many retries are allowed at once, and this many a second.
_RESERVE, _PER_SECOND = 20, 2
_MEMORY = 500  # requests whose share of the budget can be saved up


class Budget:
    """The fleet's retries: a share of its requests, so that failures cannot multiply the load."""

    def __init__(self, share: float) -> None:
        self.requests = 0
        self._share = share
        self._tokens = float(_RESERVE)
        self._counted_at = monotonic()

    def take(self) -> bool:
        now = monotonic()
        trickle = min((now - self._counted_at) * _PER_SECOND, max(_RESERVE - self._tokens, 0))
        earned = self.requests * self._share + trickle
        self._tokens = min(self._tokens + earned, _RESERVE + _MEMORY * self._share)
        self.requests, self._counted_at = 0, now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


class Retries:
    def __init__(self, router: Router, health: Monitor, budget: Budget) -> None:
        self.budget = budget
        self._router = router
        self._health = health

    async def allow(self, job: Job, failure: LegFailed) -> bool:
        kind, worker = failure.kind, failure.worker
        if kind is Kind.REFUSED:
            return False
        if kind is Kind.STALE and job.stale < _MAX_STALE:
            job.stale += 1
            return True
        suspects = self._blame(job, failure)
        pool = self._router.pool(worker.role)
        untried = pool.has_other_than(job.failed)
        if kind is Kind.UNREACHABLE and untried:
            return True  # it cost no worker any work
        if kind in (Kind.ERROR, Kind.OVERLOADED) and not untried and not job.delivered:
            return False  # asking again at once would only add to its trouble
        if not job.can_move():
            return False
        job.retries_left -= 1
        if not untried:  # then at least not the one that has just failed
            job.failed -= {each.address for each in pool.workers if each is not worker}
        if self.budget.take():
            return True
        # A worker dies once, however many requests it had. That is no storm.
        for address in suspects:
            if await self._health.is_down(address):
                return True
        job.note("retry_denied", "over_budget", worker.role)
        return False

    def _blame(self, job: Job, failure: LegFailed) -> list[Address]:
        """The workers that may be at fault. The job avoids them from here on."""
        worker, kind = failure.worker, failure.kind
        job.failed.add(worker.address)
        if kind is Kind.OVERLOADED:
            return []
        if kind in (Kind.UNREACHABLE, Kind.LOST):
            self._router.pool(worker.role).forget(worker)
        # Until there is output, a generation worker's error may come from a dead context worker.
        partner = job.context_address
        produced = job.relay is not None and job.relay.produced
        if kind not in (Kind.TRANSFER, Kind.ERROR) or produced or partner == worker.address:
            partner = None
        if partner is None:
            job.suspect(self._health.failed(worker.address))
            return [worker.address]
        job.suspect(self._health.failed(worker.address, partner))
        if kind is Kind.TRANSFER:
            job.failed.add(partner)
            job.suspect(self._health.failed(partner, worker.address))
        else:
            self._health.check(partner)
        return [worker.address, partner]
