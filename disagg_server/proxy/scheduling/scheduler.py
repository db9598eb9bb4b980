"""The one queue in front of a model's workers: when a request starts, and when it is refused.

By default it only watches, and every request starts at once. It holds requests back for two
reasons. With tenants or latency targets, `Capacity` keeps the queue here, where it can be ordered.
Once clients give up, `Overload` limits what the workers have, and the queue is kept short too.
"""

import logging
from collections.abc import Callable, Sequence
from math import ceil, inf

from msgspec.structs import replace

from disagg_server.common.clock import Timer
from disagg_server.common.config.models import Config
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.tenant import NO_TENANT, Tenant
from disagg_server.proxy.routing.lease import Lease, PoolObserver
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.routing.worker import Worker
from disagg_server.proxy.scheduling.capacity import RECHECK_SECONDS, Capacity, declared_batch_size
from disagg_server.proxy.scheduling.light_load import LightLoad
from disagg_server.proxy.scheduling.overload import PROVEN_PATIENT, Overload
from disagg_server.proxy.scheduling.shares import Shares
from disagg_server.proxy.scheduling.ticket import Ticket, Usage

log = logging.getLogger(__name__)

OVERLOADED, TARGET_MISSED, NO_ROOM = "overloaded", "latency_target", "no_room"
REFUSALS = (OVERLOADED, TARGET_MISSED, NO_ROOM)
_MESSAGES = {
    OVERLOADED: "The workers are overloaded, and this request would not be answered in time.",
    TARGET_MISSED: "The workers are too busy to answer this request within their latency target.",
    NO_ROOM: "The workers had no room for this request.",
}
_MAX_RETRY_AFTER = 60  # SDKs ignore a longer one

# Under overload, as shares of `Overload.slack`: the predicted wait at which a request is refused,
# and the real wait at which it is.
_MAX_PREDICTED_WAIT, _MAX_WAIT = 0.1, 0.3
# Overload is over once no request has waited for this multiple of the patience, or once there has
# been no request at all for this long.
_CALM, _IDLE_SECONDS = 1.5, 1.0
_TARGET_SHARE = 0.85  # of `ttft_target`. The rest is for errors in the prediction
# A prompt too long to meet `ttft_target` even unloaded may still wait this share of the target.
_MIN_TARGET_WAIT = 0.1
_ITL_TARGET_WAIT = 1.0  # seconds that a request may wait, if only `itl_target` is set
_MIN_TIMER_SECONDS = 0.002


class Scheduler(PoolObserver):
    """Start each request by `let_through` or `enter`, report on it, and always `close` it."""

    def __init__(self, config: Config, router: Router, shares: Shares | None = None) -> None:
        """Other `shares` are for comparing rules in a benchmark."""
        settings = config.proxy
        self._config = config
        self._router = router
        self._clock = router.clock
        self._timeout = settings.request_timeout
        self._ttft_target = settings.ttft_target
        self._has_targets = bool(settings.ttft_target or settings.itl_target)
        self._shares = shares or Shares()
        self._queue = self._shares.queue
        self._capacity: Capacity | None = None
        self._observing = False
        self._light = LightLoad()
        self._first_output = Overload(self._timeout, mid_stream=False)
        self._end = Overload(self._timeout, mid_stream=True)
        self._overloaded = False
        self._silent: dict[Ticket, None] = {}  # started and with no output, oldest first
        self._running = 0
        self._waited_at = self._idle_since = self._expired_at = -inf
        self._timer: Timer | None = None
        self._dispatching = False

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def batch_size(self) -> float:
        """The most requests that a generation worker is known to be able to take."""
        if self._capacity is None:
            return declared_batch_size(self._config, self._router) or inf
        return self._capacity.decode.places() / max(len(self._router.generation.usable), 1)

    def is_overloaded(self) -> bool:
        if self._overloaded:
            self._check_recovery(self._clock.time())
        return self._overloaded

    def let_through(self, tenant: Tenant, refuse: Callable[[ApiError], object]) -> Ticket | None:
        """Start the request, if that takes no knowledge of it. Otherwise call `enter`."""
        if self._overloaded or self._has_targets or self._queue.size:
            return None
        now, silent = self._clock.time(), self._silent
        if tenant is not NO_TENANT or self._capacity is not None:
            if not self._light.has_room(self._running, len(silent)):
                return None
            if self._observing:
                self._observe(False)
        ticket = Ticket(tenant, now, refuse, None, now)
        silent[ticket] = None
        self._running += 1
        return ticket

    def enter(
        self, tenant: Tenant, request: RoutingRequest, refuse: Callable[[ApiError], object]
    ) -> Ticket:
        """Start the request, or queue it, or raise a 429. If it is queued, set its `wake`."""
        now = self._clock.time()
        ticket = Ticket(tenant, now, refuse)
        if self._capacity is None and (self._has_targets or tenant is not NO_TENANT):
            self._capacity = Capacity(self._config, self._router)
            self._shares.prices = self._capacity.prefill
        if self._overloaded:
            self._check_recovery(now)
        if self._capacity is not None:
            if not self._observing:
                self._observe(True)
            ticket.request = request
            self._capacity.arrived(ticket)
        starts = not self._queue.size and not self._delay(ticket, now)
        if not starts:
            self._waited_at = now
        if not starts or self._ttft_target:
            self._check_wait(ticket, now)
        if starts:
            self._start(ticket, now, queued=False)
        else:
            self._shares.push(ticket)
            self._dispatch()
        return ticket

    def split(self, whole: Ticket) -> Ticket:
        """Pass a started request's turn to its first part. The others must `enter_part`.

        Parts take the workers' room and are charged. Only the whole is refused, or shows overload.
        """
        first = replace(whole, whole=whole)
        whole.request = None
        return first

    def enter_part(self, whole: Ticket, request: RoutingRequest) -> Ticket:
        """As `enter`, but it is never refused."""
        assert self._capacity is not None
        if not self._observing:
            self._observe(True)
        part = Ticket(whole.tenant, self._clock.time(), whole.refuse, whole=whole, request=request)
        self._capacity.arrived(part)
        self._shares.push(part)
        self._dispatch()
        return part

    def close_part(self, part: Ticket, usage: Usage, *, served: bool) -> None:
        assert self._capacity is not None
        if part.started_at is None:
            self._shares.withdraw(part)
        else:
            self._capacity.closed(part, usage.output_tokens if served else 0)
            self._shares.settle(part, self._clock.time(), usage)
        self._dispatch_soon()

    def sent(self, ticket: Ticket, lease: Lease, *, shows_start: bool) -> None:
        """A leg has gone out.

        `shows_start` says that a generation leg's first output will show when it joined a batch:
        it is streamed, and does not wait for its prefill.
        """
        if self._capacity is not None and ticket.request is not None:
            self._capacity.sent(ticket, lease, shows_start=shows_start)
            self._dispatch_soon()

    def first_output(self, ticket: Ticket) -> None:
        """A stream has a place in a batch, as its output shows. Safe to repeat."""
        if ticket in self._silent and ticket.started_at is not None:
            ticket.output_at = now = self._clock.time()
            seconds, waited = now - ticket.started_at, now - ticket.arrived_at
            if self._capacity is not None:
                self._light.answered(waited, self._running, len(self._silent))
            del self._silent[ticket]
            self._first_output.answered(ticket.tenant, now, seconds, waited)
            if self._capacity is not None:
                self._capacity.decode.first_output(ticket)
            if self._queue.size:
                self._dispatch()
        elif ticket.whole is not None and ticket.output_at is None and self._capacity is not None:
            ticket.output_at = self._clock.time()
            self._capacity.decode.first_output(ticket)
            self.first_output(ticket.whole)

    def close(self, ticket: Ticket, usage: Usage | None, served: bool, late: bool) -> None:
        """The request has ended: `served`, or `late` if its client left or timed out, or failed.

        `usage` is needed only if the ticket has a `request`.
        """
        now = self._clock.time()
        if ticket.started_at is None:
            if not ticket.refused:
                self._shares.withdraw(ticket)
        else:
            if self._capacity is not None and served and ticket.output_at is None:
                self._light.answered(now - ticket.arrived_at, self._running, len(self._silent))
            self._running -= 1
            self._silent.pop(ticket, None)
            if served:
                stage = self._first_output if ticket.output_at is None else self._end
                stage.answered(ticket.tenant, now, now - ticket.started_at, now - ticket.arrived_at)
            if self._capacity is not None and ticket.request is not None and usage is not None:
                self._capacity.closed(ticket, usage.output_tokens if served else 0)
                self._shares.settle(ticket, now, usage)
        if late and not ticket.refused:
            self._abandoned(ticket, now)
        if self._queue.size:
            self._dispatch()
        elif not self._running:
            self._idle_since = now

    def on_workers(self, workers: Sequence[Worker], usable: Sequence[Worker]) -> None:
        self._dispatch_soon()

    def on_released(self, lease: Lease) -> None:
        self._dispatch_soon()

    def _observe(self, on: bool) -> None:
        assert self._capacity is not None
        self._observing = on
        context, generation = self._router.context, self._router.generation
        for pool, room in ((context, self._capacity.prefill), (generation, self._capacity.decode)):
            if on:
                pool.observers += (room, self)
            else:
                pool.observers = [each for each in pool.observers if each not in (room, self)]
            pool.prefer = room.preference if on else None
            room.on_workers(pool.workers if on else (), pool.usable)

    # Starting requests.

    def _excess(self, now: float) -> float:
        """By how many requests one more would exceed the limits that overload has set."""
        first, end = self._first_output.limit(now), self._end.limit(now)
        return 1 + max(len(self._silent) - first, self._running - end)

    def _delay(self, ticket: Ticket, now: float) -> float:
        """0 if the request may start, and otherwise the seconds after which to ask again."""
        if self._overloaded and ticket.whole is None and self._excess(now) > 0:
            return RECHECK_SECONDS
        if self._capacity is None or ticket.request is None:
            return 0.0
        return self._capacity.delay(ticket, contended=self._queue.has_rivals)

    def _start(self, ticket: Ticket, now: float, *, queued: bool) -> None:
        ticket.started_at = now
        if ticket.whole is None:
            self._silent[ticket] = None
            self._running += 1
        self._shares.start(ticket, now, queued=queued)
        if self._capacity is not None and ticket.request is not None:
            self._capacity.started(ticket)
        if ticket.wake is not None:
            ticket.wake()

    def _dispatch(self) -> None:
        if self._dispatching:  # a request that is woken or refused may end at once
            return
        self._dispatching = True
        try:
            now, delay = self._clock.time(), 0.0
            self._expire(now)
            while self._queue and not (delay := self._delay(due := self._shares.next(now), now)):
                self._start(self._shares.in_place_of(due), now, queued=True)
        finally:
            self._dispatching = False
        self._dispatch_after(min(max(delay, _MIN_TIMER_SECONDS), RECHECK_SECONDS))

    def _dispatch_soon(self) -> None:
        """For a change that is reported while a pool is still applying it."""
        if self._queue.size:
            self._dispatch_after(0)

    def _dispatch_after(self, seconds: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        when = self._clock.time() + seconds
        self._timer = self._clock.call_at(when, self._dispatch) if self._queue else None

    # Refusing requests.

    def _longest_wait(self, ticket: Ticket, now: float, share: float) -> tuple[float, str]:
        """The seconds that the request may wait, and the reason for refusing it after those."""
        slack = min(each.slack(ticket.tenant, now) for each in (self._first_output, self._end))
        limits = [(share * slack, OVERLOADED)]
        if self._capacity is not None and (target := self._ttft_target):
            left = _TARGET_SHARE * target - self._capacity.unloaded_ttft(ticket)
            limits.append((max(left, _MIN_TARGET_WAIT * target), TARGET_MISSED))
        elif self._has_targets and self._capacity and self._capacity.decode.itl_limit < inf:
            limits.append((_ITL_TARGET_WAIT, TARGET_MISSED))
        return min(limits)

    def _expected_wait(self, ticket: Ticket, now: float) -> float:
        ahead, wait = self._queue.ahead(ticket.tenant), 0.0
        if self._overloaded and (places := ahead + self._excess(now)) > 0:
            rate = self._first_output.rate(now)
            wait = places / rate if rate else self._patience
        if self._capacity is not None and ticket.request is not None:
            work = ahead * self._shares.mean_work
            wait = max(wait, self._capacity.expected_wait(ticket, ahead, work))
        return wait

    def _check_wait(self, ticket: Ticket, now: float) -> None:
        longest, reason = self._longest_wait(ticket, now, _MAX_PREDICTED_WAIT)
        # One request of each priority may always queue, so that overload starves none.
        if longest == inf or (
            reason is OVERLOADED and self._queue.is_first_of_priority(ticket.tenant)
        ):
            return
        if (wait := self._expected_wait(ticket, now)) > longest:
            self._first_output.refused(now)
            self._end.refused(now)
            raise _refusal(reason, wait)

    def _expire(self, now: float) -> None:
        """Refuse the requests that have waited longer than was predicted, or than they may."""
        if now - self._expired_at < RECHECK_SECONDS:
            return
        self._expired_at = now
        for tenant in list(self._queue.waiting_tenants()):
            while ticket := next((t for t in self._queue.items(tenant) if not t.whole), None):
                limit = self._longest_wait(ticket, now, _MAX_WAIT)
                longest, reason = min(limit, (self._timeout, NO_ROOM))
                if now - ticket.arrived_at <= longest:
                    break
                self._shares.withdraw(ticket)
                ticket.refused = True
                ticket.refuse(_refusal(reason, self._expected_wait(ticket, now)))

    # Overload.

    @property
    def _patience(self) -> float:
        return max(self._first_output.least_patience, self._end.least_patience)

    def _abandoned(self, ticket: Ticket, now: float) -> None:
        stage = self._first_output if ticket.output_at is None else self._end
        patience = stage.abandoned(ticket.tenant, now, now - ticket.arrived_at)
        if stage.active and not self._overloaded:
            self._overloaded, self._waited_at = True, now
            log.warning(
                "Overloaded: clients give up after %.1f s. Requests that would wait about that "
                "long now get a 429",
                self._patience,
            )
        if patience is not None:
            self._shed(ticket.tenant, now - PROVEN_PATIENT * patience, now)

    def _shed(self, impatient: Tenant, patient_before: float, now: float) -> None:
        """Take back what the workers have beyond the limit, since they could not finish it in time.

        Lower priorities go first, and of those the newest, which have the least work to lose. Then
        go the impatient tenant's oldest, which have the least time left.
        """
        silent = self._silent
        lower = [each for each in reversed(silent) if each.tenant.priority < impatient.priority]
        lower.sort(key=lambda each: each.tenant.priority)
        own = [
            each for each in silent if each.tenant == impatient and each.arrived_at > patient_before
        ]
        excess = self._excess(now) - 1
        for ticket in (lower + own)[: int(max(excess, 0))]:
            del silent[ticket]
            ticket.refused = True
            ticket.refuse(_refusal(OVERLOADED, _MAX_WAIT * self._patience))

    def _check_recovery(self, now: float) -> None:
        idle = not (self._running or self._queue) and now - self._idle_since >= _IDLE_SECONDS
        if idle or (not self._queue and now - self._waited_at >= _CALM * self._patience):
            self._overloaded = False
            self._first_output.clear()
            self._end.clear()
            log.info("No longer overloaded")


def _refusal(reason: str, wait: float) -> ApiError:
    seconds = min(max(ceil(wait), 1), _MAX_RETRY_AFTER)
    message = f"{_MESSAGES[reason]} Try again in {seconds} s."
    return ApiError(429, message, code=reason, headers=((b"retry-after", b"%d" % seconds),))
