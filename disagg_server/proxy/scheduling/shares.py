"""The scheduler's queue: prices each request, and says which goes next."""

from collections import Counter, deque

from disagg_server.common.core.tenant import Tenant
from disagg_server.proxy.scheduling.fair_queue import OUTPUT_PRICE, FairQueue
from disagg_server.proxy.scheduling.prefill_room import PrefillRoom
from disagg_server.proxy.scheduling.ticket import Ticket, Usage

# Strict turns would evict each tenant's prefix before its next request. So one of the tenants
# served last may go again while its prompt is cached, until it is this many prompts ahead.
_RECENT_TENANTS, _MAX_LEAD_PROMPTS = 8, 2
# Output is charged by the time that it runs, and so many seconds of it in advance. Otherwise one
# tenant would take all the places that free up together.
_ADVANCE_SECONDS = 2.0
_CHARGING_INTERVAL = 0.05
_MEMORY = 0.98  # the weight of earlier answers in the mean speed


class Shares:
    """Charges a request its predicted cost as it runs, and corrects that at its end."""

    def __init__(self) -> None:
        self.queue = FairQueue[Ticket]()
        self.prices: PrefillRoom | None = None  # without it, there is one tenant and no price
        self._work = 0.0  # of the queued tickets
        self._recent: deque[Tenant] = deque(maxlen=_RECENT_TENANTS)
        self._running: Counter[Tenant] = Counter()
        self._tokens = self._seconds = 0.0  # of recent answers
        self._accrued = 0.0  # by a request that has been running from the beginning
        self._accrued_at = 0.0

    @property
    def mean_work(self) -> float:
        return self._work / len(self.queue) if self.queue else 0.0

    def push(self, ticket: Ticket) -> None:
        """The parts of a request that has started go before its tenant's other requests."""
        self.queue.push(ticket.tenant, ticket, ticket.arrived_at, first=ticket.whole is not None)
        self._work += ticket.work

    def withdraw(self, ticket: Ticket) -> None:
        self.queue.discard(ticket.tenant, ticket)
        self._work -= ticket.work

    def next(self, now: float) -> Ticket:
        self._accrue(now)
        due = self.queue.next_tenant(now)
        ticket = self.queue.head(due)
        assert ticket is not None
        return ticket

    def in_place_of(self, due: Ticket) -> Ticket:
        """A ticket that should start first because its prefix is still cached, or else `due`."""
        for tenant in () if self._is_cached(due) else reversed(self._recent):
            ticket = self.queue.head(tenant) if tenant.priority == due.tenant.priority else None
            if ticket is not None and ticket.request is not None:
                lead = self.queue.lead(tenant, due.tenant)
                if lead < _MAX_LEAD_PROMPTS * ticket.request.tokens and self._is_cached(ticket):
                    return ticket
        return due

    def start(self, ticket: Ticket, now: float, *, queued: bool) -> None:
        tenant, request = ticket.tenant, ticket.request
        if queued:
            self._work -= ticket.work
        if self.prices is not None and request is not None:
            if queued:  # a prompt with the same prefix may have been sent meanwhile
                ticket.work = self.prices.work(request)
            advance = self._output_price * _ADVANCE_SECONDS
            ticket.charged, ticket.accrued = (
                self.prices.tokens_worth(ticket.work) + advance,
                self._accrued,
            )
            self._running[tenant] += 1
            if request.prompt is not None and tenant not in self._recent:
                self._recent.append(tenant)
        self.queue.serve(tenant, ticket, ticket.charged)

    def settle(self, ticket: Ticket, now: float, usage: Usage) -> None:
        assert self.prices is not None
        tenant, work = ticket.tenant, ticket.work
        if usage.prompt_tokens:
            cached = min(usage.cached_tokens or 0, usage.prompt_tokens)
            work = self.prices.backlog.speed.work(usage.prompt_tokens, cached)
        cost = self.prices.tokens_worth(work) + OUTPUT_PRICE * usage.output_tokens
        self.queue.charge(tenant, cost - ticket.charged - (self._accrued - ticket.accrued))
        self._running[tenant] -= 1
        if not self._running[tenant]:
            del self._running[tenant]
        if usage.output_tokens and ticket.started_at is not None:
            self._tokens = _MEMORY * self._tokens + usage.output_tokens
            self._seconds = _MEMORY * self._seconds + now - ticket.started_at

    @property
    def _output_price(self) -> float:
        """Of a running request, for each second."""
        return OUTPUT_PRICE * self._tokens / self._seconds if self._seconds else 0.0

    def _accrue(self, now: float) -> None:
        """This is done only while requests queue, since nothing else depends on it."""
        if (seconds := now - self._accrued_at) >= _CHARGING_INTERVAL:
            price = self._output_price * min(seconds, _ADVANCE_SECONDS)
            self._accrued, self._accrued_at = self._accrued + price, now
            for tenant, count in self._running.items():
                self.queue.charge(tenant, count * price)

    def _is_cached(self, ticket: Ticket) -> bool:
        request = ticket.request
        if self.prices is None or request is None or request.prompt is None:
            return False
        return 2 * self.prices.hit(request) >= request.tokens
