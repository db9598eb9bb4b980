"""The queue in front of the context pool of `kv_cache_aware`: which prompt is sent next.

A prompt is sent only once its best worker is about to run out of work. Until then it waits here,
where a short prompt can pass a long one and the choice of worker can still change.

A short prompt at the head of the queue is sent at once, because a GPU computes short prompts
faster the more of them it has. It is short if its prefill takes no longer than `Backlog.horizon`.

Each process has a queue of its own, and all see a worker come free at the same moment. So they tell
each other what they hold, and each leaves the worker to a peer whose prompt is ahead of its own.
"""

from bisect import insort
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from disagg_server.common.clock import Clock, Timer
from disagg_server.common.core.errors import ApiError, drop_tracebacks
from disagg_server.proxy.routing.backlog import STALL_SECONDS
from disagg_server.proxy.routing.earliest_prefill import EarliestPrefill
from disagg_server.proxy.routing.lease import Lease, PoolObserver
from disagg_server.proxy.routing.pool import Pool
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.worker import Worker

# A prompt ranks as if it had arrived this many times its own prefill later, up to a limit. Only
# prompts that arrive within that handicap can pass it, so none starves.
_HANDICAP, _MAX_HANDICAP_SECONDS = 5, 20.0
# One pass over the queue scores about `_MAX_COMPARISONS` pairs of a prompt and a worker. So it
# looks 32 prompts ahead in a pool of up to 64 workers, and fewer in a larger one.
_MAX_COMPARISONS, _MIN_LOOKAHEAD, _MAX_LOOKAHEAD = 2048, 2, 32
_TIMER_SLACK = 0.002

# Called once for each prompt: with its lease, or with the 503 if no worker may take it.
Grant = Callable[[Lease | ApiError], object]


@dataclass(eq=False, slots=True)
class _Waiter:
    rank: float
    work: float
    request: RoutingRequest
    grant: Grant
    matched_at: int  # the queue's `_version` when `request.matches` was filled in
    held: bool = False  # it could not be sent at once


class PeerPrompt(NamedTuple):
    """A prompt in another process's queue."""

    priority: int
    rank: float  # in seconds from now, when it passes between processes
    work: float
    bonuses: Mapping[Worker, float]  # see `EarliestPrefill.bonuses`


def _order(waiter: _Waiter) -> tuple[int, float]:
    return -waiter.request.priority, waiter.rank


def _peer_order(prompt: PeerPrompt) -> tuple[int, float]:
    return -prompt.priority, prompt.rank


class PrefillQueue(PoolObserver):
    """Holds prompts until a context worker has room. It sends by priority, then short first."""

    def __init__(self, pool: Pool, policy: EarliestPrefill, clock: Clock, *, hold: bool) -> None:
        """`policy` is the pool's. Without `hold`, the queue only estimates waits."""
        self.backlog = policy.backlog
        self.on_change: Callable[[], None] | None = None  # of the prompts that are `held`
        self._pool = pool
        self._policy = policy
        self._clock = clock
        self._hold = hold
        self._waiters: list[_Waiter] = []
        self._by_peer: dict[object, list[PeerPrompt]] = {}
        self._peer_prompts: list[PeerPrompt] = []  # all of those, in the order of the queue
        self._version = 0  # grows with each change that can outdate a prompt's matches
        self._timer: Timer | None = None
        self._dispatching = False
        pool.observers.append(self)
        self.on_workers(pool.workers, pool.usable)

    @property
    def holds(self) -> bool:
        """Whether `submit` may make a prompt wait. See `Backlog.concurrency`."""
        return self._hold and self.backlog.concurrency is not None

    @property
    def queued(self) -> int:
        return len(self._waiters)

    @property
    def queued_at_peers(self) -> int:
        return len(self._peer_prompts)

    def held(self) -> list[PeerPrompt]:
        """The first prompts of this queue, for its peers."""
        now, bonuses = self._clock.time(), self._policy.bonuses
        return [
            PeerPrompt(each.request.priority, each.rank - now, each.work, bonuses(each.request))
            for each in self._waiters[:_MAX_LOOKAHEAD]
        ]

    def set_peer_prompts(self, peer: object, prompts: Sequence[PeerPrompt]) -> None:
        """Take what `held` gave in that process."""
        if not self._by_peer.pop(peer, None) and not prompts:
            return
        if prompts:
            now = self._clock.time()
            self._by_peer[peer] = [each._replace(rank=each.rank + now) for each in prompts]
        self._peer_prompts = sorted(chain.from_iterable(self._by_peer.values()), key=_peer_order)
        if self._waiters:
            self._dispatch()

    def submit(self, request: RoutingRequest, grant: Grant) -> Callable[[], None] | None:
        """If the prompt has to wait, returns a function that takes it out of the queue."""
        if not self.holds:
            grant(self._pool.lease(request))
            return None
        rank, work = self._rank(request)
        waiter = _Waiter(rank, work, request, grant, self._version)
        insort(self._waiters, waiter, key=_order)
        self._dispatch()
        if waiter not in self._waiters:
            return None
        waiter.held = True
        if self.on_change is not None:
            self.on_change()
        return lambda: self._withdraw(waiter)

    def expected_seconds(self, request: RoutingRequest) -> float:
        """How long until this prompt's prefill would end, if it were submitted now."""
        workers = self._pool.eligible(request) or self._pool.workers
        wait = min(self.expected_waits(request, workers), default=0.0)
        return wait + self.backlog.speed.work(
            request.tokens, max(request.hits().values(), default=0)
        )

    def expected_waits(self, request: RoutingRequest, workers: Sequence[Worker]) -> list[float]:
        """How long until each of these would begin it. This also fills in its `matches`."""
        place = (-request.priority, self._rank(request)[0])
        ahead = sum(waiter.work for waiter in self._waiters if _order(waiter) <= place)
        if self._peer_prompts:
            ahead += sum(each.work for each in self._peer_prompts if _peer_order(each) <= place)
        # The prompts ahead are shared by all workers, including any that a filter denies this one.
        slots = len(self._pool.usable or workers) * (self.backlog.concurrency or 1)
        return [wait + ahead / slots for wait in self.backlog.waits(workers, self._clock.time())]

    def on_workers(self, workers: Sequence[Worker], usable: Sequence[Worker]) -> None:
        lookahead = _MAX_COMPARISONS // max(len(workers), 1)
        self._lookahead = min(max(lookahead, _MIN_LOOKAHEAD), _MAX_LOOKAHEAD)
        self._version += 1  # a waiting prompt's matches may name a worker that has left
        self._dispatch()

    def on_assigned(self, lease: Lease) -> None:
        self._version += 1

    def on_released(self, lease: Lease) -> None:
        if self._waiters:
            self._dispatch()

    def _rank(self, request: RoutingRequest) -> tuple[float, float]:
        """The prompt's place in the queue, as a time, and its seconds of prefill."""
        self._pool.match(request)
        work = self.backlog.speed.work(request.tokens, max(request.hits().values(), default=0))
        return self._clock.time() + min(_HANDICAP * work, _MAX_HANDICAP_SECONDS), work

    def _withdraw(self, waiter: _Waiter) -> None:
        if waiter in self._waiters:
            self._remove(waiter)
            self._dispatch()

    def _remove(self, waiter: _Waiter) -> None:
        self._waiters.remove(waiter)
        if waiter.held and self.on_change is not None:
            self.on_change()

    def _dispatch(self) -> None:
        if self._dispatching:  # a grant may release a lease, which calls this again
            return
        self._dispatching = True
        try:
            while self._waiters and (found := self._next()):
                waiter, worker = found
                self._remove(waiter)
                if isinstance(worker, ApiError):
                    waiter.grant(worker)
                else:
                    waiter.grant(self._pool.charge(worker, waiter.request))
        finally:
            self._dispatching = False
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._waiters:
            # Look again even if no worker is about to have room: a late reply changes the costs.
            now = self._clock.time()
            when = self.backlog.next_room(now) or now + 4 * self.backlog.horizon
            when = min(when, now + STALL_SECONDS)
            self._timer = self._clock.call_at(when + _TIMER_SLACK, self._dispatch)

    def _next(self) -> tuple[_Waiter, Worker | ApiError] | None:
        """The first prompt in the queue whose best worker has room, or that must be refused."""
        pool, policy, now = self._pool, self._policy, self._clock.time()
        waiter = first = self._waiters[0]
        try:
            if not pool.usable:  # its request checks the pool when it gets the lease, and fails
                return first, self._rematch_and_choose(first)
            if first.work <= self.backlog.horizon:
                return first, self._rematch_and_choose(first)
            some_idle = pool.shortlist is not None and pool.shortlist.idle
            if not some_idle and not self.backlog.any_has_room(pool.usable, now):
                return (
                    (first, self._rematch_and_choose(first)) if self.backlog.probe_due() else None
                )
            theirs = self._peer_prompts[self._lookahead - 1 :: -1]
            for waiter in self._waiters[: self._lookahead]:
                while theirs and _peer_order(theirs[-1]) < _order(waiter):
                    ahead = theirs.pop()
                    self._wait_for(policy.predict(ahead.bonuses, pool.usable), ahead.work)
                worker = self._choose(waiter, now)
                if self._may_send(worker, now) or self._blocks_others(waiter, worker):
                    return waiter, worker
                self._wait_for(worker, waiter.work)
            self._end_pass()
            waiter = first
            return self._try_stalled(first, now)
        except ApiError as error:
            drop_tracebacks(error)
            return waiter, error
        finally:
            self._end_pass()

    def _wait_for(self, worker: Worker, work: float) -> None:
        policy = self._policy
        policy.waiting_work[worker] = policy.waiting_work.get(worker, 0.0) + work
        policy.waiting_requests[worker] += 1

    def _may_send(self, worker: Worker, now: float) -> bool:
        """A worker with room is left to a peer's earlier prompt, but never until it is idle."""
        if worker.in_flight and worker in self._policy.waiting_work:
            return bool(self.backlog.stalled([worker], now))
        return self.backlog.has_room(worker, now)

    def _end_pass(self) -> None:
        self._policy.waiting_work.clear()
        self._policy.waiting_requests.clear()

    def _choose(self, waiter: _Waiter, now: float) -> Worker:
        """Matching is costly, so outdated matches are kept until the prompt is about to be sent."""
        request, outdated = waiter.request, waiter.matched_at != self._version
        if outdated and request.shortlisted:
            return self._rematch_and_choose(waiter)
        worker = self._policy.choose(request, self._pool.candidates(request))
        if outdated and self.backlog.has_room(worker, now):
            return self._rematch_and_choose(waiter)
        return worker

    def _rematch_and_choose(self, waiter: _Waiter) -> Worker:
        """A prompt with the same prefix may have been sent while this one waited."""
        self._pool.match(waiter.request)
        waiter.matched_at = self._version
        return self._policy.choose(waiter.request, self._pool.candidates(waiter.request))

    def _blocks_others(self, waiter: _Waiter, worker: Worker) -> bool:
        """Whether to send a prompt to its busy worker anyway, to avoid head-of-line blocking.

        Prompts beyond the lookahead might have an idle worker. That is likely if the lookahead is
        short, or if affinity, an adapter or a plugin ties the prompts ahead to a few workers.
        """
        if len(self._waiters) <= self._lookahead:
            return False
        target, plugins = waiter.request.affinity, self._pool.plugins
        tied = plugins.filters or plugins.scorers or (target and target.worker is worker)
        tied = tied or waiter.request.required_model is not None
        if not tied and self._lookahead == _MAX_LOOKAHEAD:
            return False
        if not waiter.request.shortlisted:  # a shortlist is current already, and has this worker
            self._pool.match(waiter.request)
        return True

    def _try_stalled(self, waiter: _Waiter, now: float) -> tuple[_Waiter, Worker] | None:
        """Send a prompt that has waited long to a stalled worker, which may have recovered.

        Costs alone would never do so while the other workers run short prompts: their waits then
        look short, however long the queue has grown.
        """
        pool, request = self._pool, waiter.request
        if now - waiter.rank < STALL_SECONDS:
            return None
        stalled = self.backlog.stalled(pool.candidates(request), now)
        if not stalled:
            return None
        if pool.cache is not None:
            pool.cache.match(request)  # in full, since a shortlist leaves out busy workers
        return waiter, self._policy.choose(request, stalled)
