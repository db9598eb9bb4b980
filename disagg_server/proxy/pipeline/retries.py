"""Whether a failed leg is worth another attempt."""

import re

from disagg_server.common.clock import Clock
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.roles import ROLES, Role
from disagg_server.proxy.health.failure import Kind, LegFailed
from disagg_server.proxy.health.monitor import Monitor
from disagg_server.proxy.pipeline.poison.crashes import HARMLESS, POISON, Crashes, FailedLeg
from disagg_server.proxy.pipeline.poison.isolation import Isolation
from disagg_server.proxy.pipeline.state import Attempt, RequestState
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
# Without chunked prefill, TensorRT-LLM refuses to compute a prompt that is longer than one step.
_exceeds_step = re.compile(
    r"The (?:sum of )?prompt length .{,80} should not exceed max_num_tokens \((\d{1,9})\)"
).match


class RetryBudget:
    """The fleet's retries: a share of its requests, so that failures cannot multiply the load."""

    def __init__(self, share: float, clock: Clock) -> None:
        self.requests = 0
        self._share = share
        self._clock = clock
        self._tokens = float(_RESERVE)
        self._counted_at = clock.time()

    def take(self) -> bool:
        now = self._clock.time()
        trickle = min((now - self._counted_at) * _PER_SECOND, max(_RESERVE - self._tokens, 0))
        earned = self.requests * self._share + trickle
        self._tokens = min(self._tokens + earned, _RESERVE + _MEMORY * self._share)
        self.requests, self._counted_at = 0, now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


class Retries:
    """Tells the health checks of each failure, and decides whether its request is retried."""

    def __init__(self, router: Router, monitor: Monitor, budget: RetryBudget, clock: Clock) -> None:
        self._budget = budget
        self._clock = clock
        self._router = router
        self._monitor = monitor
        self._isolations = {role: Isolation(router.pool(role)) for role in ROLES}

    async def allow(self, attempt: Attempt, failure: LegFailed) -> bool:
        """If the request is stopped for crashing workers, `failure.error` is changed to say so."""
        state = attempt.state
        state.end_trial()
        if failure.kind is Kind.REFUSED and self._needs_context_leg(attempt, failure):
            return True
        if failure.kind is Kind.REFUSED and not self._doubt_refusal(attempt, failure):
            return False
        stale = failure.kind is Kind.STALE and state.stale_retries < _MAX_STALE
        pair = _suspect_pair(attempt, failure)
        if stale:
            state.stale_retries += 1
        if not stale or pair is not None:  # a hand-off that resets the connection looks stale too
            self._blame(state, failure, pair)
        try:
            await self._look_for_crash(attempt, failure, pair)
        except ApiError as error:
            failure.error = error
            state.note("retry_denied", POISON, failure.worker.role)
            return False
        if not stale and not self._may_retry(attempt, failure, pair):
            return False
        if state.trial is not None:
            await state.trial.wait()
        return True

    def _needs_context_leg(self, attempt: Attempt, failure: LegFailed) -> bool:
        """Whether `local_prefill: auto` gave a generation worker more than it can compute."""
        placement, state, worker = self._router.placement, attempt.state, failure.worker
        if placement is None or worker.role == "context" or attempt.handoff.address is not None:
            return False
        found = _exceeds_step(failure.error.message)
        if not found or state.refused or self._router.lacks_context(state.failed):
            return False
        placement.longest_local = int(found[1])
        state.refused = True
        state.failed.add(worker.address)
        return True

    def _doubt_refusal(self, attempt: Attempt, failure: LegFailed) -> bool:
        """Whether to ask a second worker. A broken one may answer every request with a 4xx."""
        state, worker, error = attempt.state, failure.worker, failure.error
        if error.status == 429 or error.status >= 500 or attempt.delivered:
            return False  # the proxy itself raised it, or the stream has begun
        pool, failed = self._router.pool(worker.role), state.failed | {worker.address}
        untried = pool.has_untried(state.routing_request(), failed)
        if error.status == 404 and state.request.required_model is not None:
            return untried  # it may have unloaded the adapter since we last read its list
        of_request = _blames_request(error)
        # Two refusals settle it, unless a context worker has accepted what these two refuse.
        if state.refused and (of_request or worker.role == "context" or not untried):
            self._monitor.acquit(state.strikes)
            return False
        if not untried or (of_request and self._monitor.believes_refusal(worker.address)):
            return False
        state.refused = True
        if worker.role == "generation" and attempt.handoff.address is not None:
            # Change one worker only, since the cause may be that these two do not fit.
            state.constraints = (*state.constraints, SameWorker(attempt.handoff.address))
        return True

    def _blame(self, state: RequestState, failure: LegFailed, pair: Pair | None) -> None:
        """Report the failure, and keep the request away from the workers that may be at fault."""
        worker, kind = failure.worker, failure.kind
        if kind is not Kind.STALE or state.stale_retries == _MAX_STALE:
            state.failed.add(worker.address)
        if kind in (Kind.UNREACHABLE, Kind.LOST):
            self._router.pool(worker.role).forget(worker)
        if pair is not None:
            state.failed_pairs = state.failed_pairs | {pair}
            if kind is Kind.TRANSFER:
                state.failed.update(pair)
        of_request = kind is Kind.REFUSED and _blames_request(failure.error)
        state.strikes += self._monitor.failed(failure, pair, of_request=of_request)

    async def _look_for_crash(
        self, attempt: Attempt, failure: LegFailed, pair: Pair | None
    ) -> None:
        """Raises `ApiError` if too many workers have died. After fewer, the trial is set."""
        state = attempt.state
        crashes = state.crashes = state.crashes or Crashes(self._monitor)
        own = None
        for leg in self._failed_legs(attempt, failure, pair):
            crashes.add(leg)
            if leg.role == failure.worker.role:
                own = leg
                state.trial = self._isolations[leg.role].join(leg)
        await crashes.probe()
        crashes.check()
        if own is not None and own.crash() is None:
            state.end_trial()
        elif own is not None:
            state.failed.add(own.health.address)
            if failure.kind is Kind.STALE:
                failure.kind = Kind.LOST  # the connection did not close for being idle

    def _failed_legs(
        self, attempt: Attempt, failure: LegFailed, pair: Pair | None
    ) -> list[FailedLeg]:
        """The legs of the latest attempt that may have crashed their workers."""
        state = attempt.state
        legs, now = [], self._clock.time()
        for leg in state.record.legs:
            if leg.attempt != attempt.number or leg.outcome in HARMLESS:
                continue
            role: Role = "context" if leg.role == "context" else "generation"
            address = attempt.handoff.address if role == "context" else attempt.generation_address
            # A context worker that has answered still has to send the KV.
            sending = pair is not None and failure.kind not in (Kind.LOST, Kind.STALE)
            if leg.outcome is OK and role != failure.worker.role and not sending:
                continue
            health = None if address is None else self._monitor.workers.get(address)
            if health is not None and not health.draining:
                outputs = leg.outputs if role == "context" or state.request.stream else None
                legs.append(FailedLeg(role, health, leg.started_at, leg.ended_at or now, outputs))
        return legs

    def _may_retry(self, attempt: Attempt, failure: LegFailed, pair: Pair | None) -> bool:
        state, kind, worker = attempt.state, failure.kind, failure.worker
        pool = self._router.pool(worker.role)
        untried = pool.optional or pool.has_untried(state.routing_request(), state.failed)
        if kind is Kind.UNREACHABLE and untried:
            return True  # it cost no worker any work
        choice = untried or (pair is not None and self._has_untried_pair(state))
        if kind in (Kind.ERROR, Kind.OVERLOADED) and not choice and not attempt.delivered:
            return False  # asking again at once would only add to its trouble
        if not attempt.can_move():
            return False
        state.retries_left -= 1
        if not untried:  # then at least not the one that has just failed
            state.failed -= {each.address for each in pool.workers} - {worker.address}
        if self._is_known_fault(failure, pair) or self._budget.take():
            return True
        state.note("retry_denied", "over_budget", worker.role)
        return False

    def _has_untried_pair(self, state: RequestState) -> bool:
        context, generation = self._router.context.usable, self._router.generation.usable
        pairs = ((c.address, g.address) for c in context for g in generation)
        return any(pair not in state.failed_pairs for pair in pairs)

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


def _suspect_pair(attempt: Attempt, failure: LegFailed) -> Pair | None:
    """Until there is output, a generation worker's error may come from the hand-off."""
    pair, relay = attempt.pair, attempt.relay
    if pair is None or pair[0] == pair[1] or (relay is not None and relay.produced):
        return None
    generation_failed = failure.worker.role == "generation" and failure.kind not in HARMLESS
    return pair if generation_failed or failure.kind is Kind.TRANSFER else None
