"""The context pool of `kv_cache_aware`: which prompt goes next, and where.

Where: to the worker that would finish it first, with the time that a cache hit saves counted
several times over, because that time is saved for everyone queued behind as well.
When: only once that worker has room. Until then prompts wait here, where a short one can pass a
long one and the choice of worker can still change.
"""

from bisect import insort
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter

from disagg_server.common.clock import Clock, Timer
from disagg_server.proxy.routing.backlog import STALL_SECONDS, Backlog
from disagg_server.proxy.routing.policies import Cheapest
from disagg_server.proxy.routing.pool import Lease, Pool, PoolOptions
from disagg_server.proxy.routing.replicas.peer_load import PeerLoadEstimator
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.worker import Worker

_HIT_WEIGHT = 4
# A prompt ranks as if it had arrived this many times its own work later, up to a limit. Only
# prompts that arrive within that handicap can pass it, so none starves.
_HANDICAP, _MAX_HANDICAP_SECONDS = 5, 20.0
# Whatever its hit, a worker is passed over at this many requests beyond twice the idlest's.
_HOT_SPOT = 16
# Bounds on the work of one pass over the queue.
_MAX_COMPARISONS, _MIN_LOOKAHEAD, _MAX_LOOKAHEAD = 2048, 2, 32
# With many workers idle, only so many of them are compared, and so many that hold most of a prompt.
_MANY_IDLE, _SHORTLIST = 64, 16
_TIMER_SLACK = 0.002


class EarliestPrefill:
    def __init__(self, backlog: Backlog, clock: Clock, unseen: PeerLoadEstimator | None) -> None:
        self._backlog = backlog
        self._unseen = unseen
        self._clock = clock
        self._cheapest = Cheapest()
        # During a pass over the queue: what earlier prompts are waiting for.
        self.promised_work: dict[Worker, float] = {}
        self.promised_requests: Counter[Worker] = Counter()

    def pick(self, query: RoutingRequest, candidates: Sequence[Worker]) -> Worker:
        promised = self.promised_requests.get
        loads = [worker.in_flight + promised(worker, 0) for worker in candidates]
        limit = _HOT_SPOT + 2 * min(loads)
        if max(loads) >= limit:
            candidates = [w for w, load in zip(candidates, loads, strict=True) if load < limit]

        work, tokens, hits = self._backlog.speed.work, query.tokens, query.likely_hits()
        cold = work(tokens, 0)
        bonus = {hit: _HIT_WEIGHT * (cold - work(tokens, hit)) for hit in {0, *hits.values()}}
        now = self._clock.time()
        waits, queued = self._backlog.waits(candidates, now), self.promised_work.get
        if self._unseen is not None:
            waits = self._unseen.added_to(waits, candidates, self._backlog.lanes or 1, now)
        costs = [
            wait + queued(worker, 0.0) - bonus[hits.get(worker, 0)]
            for worker, wait in zip(candidates, waits, strict=True)
        ]
        return self._cheapest(candidates, costs)


@dataclass(eq=False, slots=True)
class _Waiter:
    rank: float
    work: float
    query: RoutingRequest
    grant: Callable[[Lease], object]
    matched_at: int  # the pool's count of charges when `query.matches` was made


class PrefillPool(Pool):
    def __init__(
        self,
        workers: Sequence[Worker],
        options: PoolOptions,
        clock: Clock,
        *,
        hold: bool = True,
        replicas: int = 1,
    ) -> None:
        self.backlog = Backlog()
        self._unseen = PeerLoadEstimator(replicas - 1, self.backlog.speed) if replicas > 1 else None
        self._rule = EarliestPrefill(self.backlog, clock, self._unseen)
        self._clock = clock
        self._hold = hold
        self._queue: list[_Waiter] = []
        self._charges = 0
        self._timer: Timer | None = None
        self._dispatching = False
        self._idle: dict[Worker, None] = {}  # the usable ones, longest idle first
        super().__init__("context", workers, self._rule, options)

    def set_workers(self, workers: Sequence[Worker]) -> None:
        self.backlog.set_workers(workers)
        if self._unseen is not None:
            self._unseen.set_workers(workers)
        lookahead = _MAX_COMPARISONS // max(len(workers), 1)
        self._lookahead = min(max(lookahead, _MIN_LOOKAHEAD), _MAX_LOOKAHEAD)
        super().set_workers(workers)

    @property
    def holds(self) -> bool:
        return self._hold and self.backlog.lanes is not None

    @property
    def queued(self) -> int:
        return len(self._queue)

    def request(
        self, query: RoutingRequest, grant: Callable[[Lease], object]
    ) -> Callable[[], None] | None:
        if not self.holds:
            return super().request(query, grant)
        rank, work = self._rank(query)
        waiter = _Waiter(rank, work, query, grant, self._charges)
        insort(self._queue, waiter, key=attrgetter("rank"))
        self._dispatch()
        return (lambda: self._withdraw(waiter)) if waiter in self._queue else None

    def expected_seconds(self, query: RoutingRequest) -> float:
        """Until this prompt's prefill would end, if it came now."""
        rank, work = self._rank(query)
        ahead = sum(waiter.work for waiter in self._queue if waiter.rank <= rank)
        workers = self.usable or self.workers
        wait = min(self.backlog.waits(workers, self._clock.time()), default=0.0)
        return wait + ahead / (len(workers) * (self.backlog.lanes or 1)) + work

    def match(self, query: RoutingRequest) -> None:
        index, prompt, idle = self.index, query.prompt, self._idle
        query.shortlisted = len(idle) > _MANY_IDLE and prompt is not None and not query.mirrored
        if not query.shortlisted or index is None or prompt is None:
            super().match(query)
            return
        # From both ends: a replica trusts most the workers that it has just seen finish.
        some = [*islice(idle, _SHORTLIST), *islice(reversed(idle), _SHORTLIST)]
        query.matches = matches = index.match_few(prompt, _SHORTLIST, some)
        if self._homes is not None:
            home = query.home = self._homes.find(query, prompt)
            if home is not None and home.worker not in matches:
                matches |= index.match_few(prompt, 0, [home.worker])
                query.home = home._replace(hit=home.hit + query.hit(home.worker))

    def charge(self, worker: Worker, query: RoutingRequest) -> Lease:
        lease = super().charge(worker, query)
        self._idle.pop(worker, None)
        self._charges += 1
        self.backlog.add(lease, self._clock.time())
        if self._unseen is not None:
            self._unseen.add(lease, self._clock.time())
        return lease

    def discharge(self, lease: Lease) -> None:
        super().discharge(lease)
        if not lease.worker.in_flight and self.can_use(lease.worker):
            self._idle[lease.worker] = None
        self.backlog.remove(lease, self._clock.time())
        if self._unseen is not None:
            self._unseen.remove(lease)
        if self._queue:
            self._dispatch()

    def _usable_changed(self) -> None:
        super()._usable_changed()
        self._idle = {worker: None for worker in self.usable if not worker.in_flight}
        self._charges += 1  # a waiting prompt's matches may name a worker that has gone
        self._dispatch()

    def _rank(self, query: RoutingRequest) -> tuple[float, float]:
        self.match(query)
        work = self.backlog.speed.work(query.tokens, max(query.hits().values(), default=0))
        return self._clock.time() + min(_HANDICAP * work, _MAX_HANDICAP_SECONDS), work

    def _withdraw(self, waiter: _Waiter) -> None:
        if waiter in self._queue:
            self._queue.remove(waiter)
            self._dispatch()

    def _dispatch(self) -> None:
        if self._dispatching:  # a grant may end a lease
            return
        self._dispatching = True
        try:
            while self._queue and (found := self._next()):
                waiter, worker = found
                self._queue.remove(waiter)
                waiter.grant(self.charge(worker, waiter.query))
        finally:
            self._dispatching = False
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._queue:
            # With no worker about to have room, look again anyway: a late reply changes the costs.
            now = self._clock.time()
            when = self.backlog.next_room(now) or now + 4 * self.backlog.horizon
            when = min(when, now + STALL_SECONDS)
            self._timer = self._clock.call_at(when + _TIMER_SLACK, self._dispatch)

    def _next(self) -> tuple[_Waiter, Worker] | None:
        """The first prompt in the queue whose best worker has room."""
        if not self.usable:
            return self._queue[0], self._place(self._queue[0])  # for its owner to refuse
        backlog, rule, now = self.backlog, self._rule, self._clock.time()
        if not self._idle and not backlog.with_room(self.usable, now):
            return (self._queue[0], self._place(self._queue[0])) if backlog.probe_due() else None
        try:
            for waiter in self._queue[: self._lookahead]:
                if waiter.query.shortlisted and waiter.matched_at != self._charges:
                    worker = self._place(waiter)
                else:
                    worker = rule.pick(waiter.query, self.candidates(waiter.query))
                if waiter.matched_at != self._charges and backlog.with_room([worker], now):
                    worker = self._place(waiter)
                if backlog.with_room([worker], now) or self._blocks_others(waiter, worker):
                    return waiter, worker
                rule.promised_work[worker] = rule.promised_work.get(worker, 0.0) + waiter.work
                rule.promised_requests[worker] += 1
        finally:
            rule.promised_work.clear()
            rule.promised_requests.clear()
        return self._try_stalled(self._queue[0], now)

    def _blocks_others(self, waiter: _Waiter, worker: Worker) -> bool:
        """Prompts that wait for a busy worker must not keep those behind them unseen.

        That is likely for a home, and in a pool so large that we look only a few prompts ahead.
        """
        home = waiter.query.home
        likely = self._lookahead < _MAX_LOOKAHEAD or (home is not None and home.worker is worker)
        if not likely or len(self._queue) <= self._lookahead:
            return False
        if not waiter.query.shortlisted:  # which is current already, and has this worker
            self.match(waiter.query)
        return True

    def _try_stalled(self, waiter: _Waiter, now: float) -> tuple[_Waiter, Worker] | None:
        """Behind short prompts every wait looks short, however long the queue has grown."""
        if now - waiter.rank < STALL_SECONDS:
            return None
        stalled = self.backlog.stalled(self.candidates(waiter.query), now)
        if not stalled:
            return None
        super().match(waiter.query)
        return waiter, self._rule.pick(waiter.query, stalled)

    def _place(self, waiter: _Waiter) -> Worker:
        """Pick on the index as it is now: a sibling may have been sent while this one waited."""
        self.match(waiter.query)
        waiter.matched_at = self._charges
        return self._rule.pick(waiter.query, self.candidates(waiter.query))
