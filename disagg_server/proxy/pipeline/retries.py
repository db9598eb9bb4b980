"""Whether a failed leg is worth another attempt."""

import re
from time import monotonic

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.roles import ROLES, Role
from disagg_server.proxy.health.failure import Kind, LegFailed
from disagg_server.proxy.health.monitor import Monitor
from disagg_server.proxy.pipeline.job import Job
from disagg_server.proxy.pipeline.poison.crashes import HARMLESS, POISON, Crashes, FailedLeg
from disagg_server.proxy.pipeline.poison.isolation import Isolation
from disagg_server.proxy.routing.pairs import Pair
from disagg_server.proxy.routing.request import SameWorker
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.telemetry.record import OK

_MAX_STALE = 4
# However quiet the fleet, this many retries are allowed at once, and this many a second.
_RESERVE, _PER_SECOND = 20, 2
_MEMORY = 500  # requests whose share of the budget can be saved up

# Words by which a 4xx points at the request. A wrong guess costs a retry, or fails one request.
_names_request = re.compile(
    r"(?i)prompt|token|length|too l[oa]|messages|input|model|adapter|lora|must|valid|support"
    r"|, got |cannot be less"
).search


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
    """Tells the health checks of each failure, and decides whether its job goes on."""

    def __init__(self, router: Router, health: Monitor, budget: Budget) -> None:
        self.budget = budget
        self._router = router
        self._health = health
        self._isolations = {role: Isolation(router.pool(role)) for role in ROLES}

    async def allow(self, job: Job, failure: LegFailed) -> bool:
        """If the request is stopped for crashing workers, `failure.error` is changed to say so."""
        job.end_trial()
        if failure.kind is Kind.REFUSED and not self._doubt_refusal(job, failure):
            return False
        stale = failure.kind is Kind.STALE and job.stale < _MAX_STALE
        pair = _suspect_pair(job, failure)
        if stale:
            job.stale += 1
            job.failed_pairs = job.failed_pairs | {pair} if pair else job.failed_pairs
        else:
            self._blame(job, failure, pair)
        try:
            await self._look_for_crash(job, failure, pair)
        except ApiError as error:
            failure.error = error
            job.note("retry_denied", POISON, failure.worker.role)
            return False
        if not stale and not self._may_retry(job, failure, pair):
            return False
        if job.trial is not None:
            await job.trial.wait()
        return True

    def _doubt_refusal(self, job: Job, failure: LegFailed) -> bool:
        """Whether to ask a second worker. A broken one may answer every request with a 4xx."""
        worker, error = failure.worker, failure.error
        if error.status == 429 or error.status >= 500 or job.delivered:
            return False  # the proxy's own verdict, or too late
        untried = self._router.pool(worker.role).has_other_than(job.failed | {worker.address})
        of_request = _blames_request(error)
        # Two refusals settle it, unless a context worker has accepted what these two refuse.
        if job.refused and (of_request or worker.role == "context" or not untried):
            self._health.acquit(job.suspicions)
            return False
        if not untried or (of_request and self._health.believes_refusal(worker.address)):
            return False
        job.refused = True
        if worker.role == "generation" and job.context_address is not None:
            # Change one worker only, since the cause may be that these two do not fit.
            job.constraints = (*job.constraints, SameWorker(job.context_address))
        return True

    def _blame(self, job: Job, failure: LegFailed, pair: Pair | None) -> None:
        """The job avoids the workers that may be at fault from here on."""
        worker, kind = failure.worker, failure.kind
        job.failed.add(worker.address)
        if kind in (Kind.UNREACHABLE, Kind.LOST):
            self._router.pool(worker.role).forget(worker)
        if pair is not None:
            job.failed_pairs = job.failed_pairs | {pair}
            if kind is Kind.TRANSFER:
                job.failed.update(pair)
        of_request = kind is Kind.REFUSED and _blames_request(failure.error)
        job.suspect(self._health.failed(failure, pair, of_request=of_request))

    async def _look_for_crash(self, job: Job, failure: LegFailed, pair: Pair | None) -> None:
        """Raises `ApiError` if too many workers have died. After fewer, `job.trial` is set."""
        crashes = job.crashes = job.crashes or Crashes(self._health)
        own = None
        for leg in self._failed_legs(job, failure, pair):
            crashes.add(leg)
            if leg.role == failure.worker.role:
                own = leg
                job.trial = self._isolations[leg.role].join(leg)
        await crashes.probe()
        crashes.check()
        if own is not None and own.crash() is None:
            job.end_trial()
        elif own is not None:
            job.failed.add(own.vitals.address)
            if failure.kind is Kind.STALE:
                failure.kind = Kind.LOST  # the connection did not close for being idle

    def _failed_legs(self, job: Job, failure: LegFailed, pair: Pair | None) -> list[FailedLeg]:
        """The legs of the latest attempt that may have crashed their workers."""
        legs, now = [], monotonic()
        for leg in job.record.legs:
            if leg.attempt != job.attempt or leg.outcome in HARMLESS:
                continue
            role: Role = "context" if leg.role == "context" else "generation"
            address = job.context_address if role == "context" else job.generation_address
            # A context worker that has answered still has to send the KV.
            sending = pair is not None and failure.kind not in (Kind.LOST, Kind.STALE)
            if leg.outcome is OK and role != failure.worker.role and not sending:
                continue
            vitals = None if address is None else self._health.vitals.get(address)
            if vitals is not None and not vitals.draining:
                outputs = leg.outputs if role == "context" or job.request.stream else None
                legs.append(FailedLeg(role, vitals, leg.started_at, leg.ended_at or now, outputs))
        return legs

    def _may_retry(self, job: Job, failure: LegFailed, pair: Pair | None) -> bool:
        kind, worker = failure.kind, failure.worker
        pool = self._router.pool(worker.role)
        untried = pool.has_other_than(job.failed)
        if kind is Kind.UNREACHABLE and untried:
            return True  # it cost no worker any work
        choice = untried or (pair is not None and self._has_untried_pair(job))
        if kind in (Kind.ERROR, Kind.OVERLOADED) and not choice and not job.delivered:
            return False  # asking again at once would only add to its trouble
        if not job.can_move():
            return False
        job.retries_left -= 1
        if not untried:  # then at least not the one that has just failed
            job.failed -= {each.address for each in pool.workers if each is not worker}
        if self._is_known_fault(failure, pair) or self.budget.take():
            return True
        job.note("retry_denied", "over_budget", worker.role)
        return False

    def _has_untried_pair(self, job: Job) -> bool:
        context, generation = self._router.context.usable, self._router.generation.usable
        pairs = ((c.address, g.address) for c in context for g in generation)
        return any(pair not in job.failed_pairs for pair in pairs)

    def _is_known_fault(self, failure: LegFailed, pair: Pair | None) -> bool:
        """New requests avoid what has failed, so its retries cannot grow into a storm."""
        if failure.kind is Kind.STALLED:
            return True
        router = self._router
        sound = router.pool(failure.worker.role).sound()
        if sound and failure.worker not in sound:
            return True
        if pair is None or not router.pairs.avoids(pair, retry=True):
            return False
        others = [(pair[0], each.address) for each in router.generation.sound()]
        others += [(each.address, pair[1]) for each in router.context.sound()]
        return not all(router.pairs.avoids(other, retry=True) for other in others)


def _blames_request(error: ApiError) -> bool:
    return bool(error.param or error.status in (413, 422) or _names_request(error.message))


def _suspect_pair(job: Job, failure: LegFailed) -> Pair | None:
    """Until there is output, a generation worker's error may come from the hand-off."""
    context, generation = job.context_address, job.generation_address
    if context is None or generation is None or context == generation:
        return None
    if job.relay is not None and job.relay.produced:
        return None
    if failure.kind is Kind.TRANSFER:
        return context, generation
    errs = failure.kind not in HARMLESS
    return (context, generation) if errs and failure.worker.role == "generation" else None
