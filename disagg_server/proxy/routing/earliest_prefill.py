"""The context policy of `kv_cache_aware`: the worker that would finish the prefill first."""

from collections import Counter
from collections.abc import Mapping, Sequence
from heapq import nlargest

from disagg_server.common.clock import Clock
from disagg_server.proxy.routing.backlog import Backlog
from disagg_server.proxy.routing.lease import Lease, PoolObserver
from disagg_server.proxy.routing.policies import Policy
from disagg_server.proxy.routing.replicas.peer_load import PeerLoadEstimator
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.worker import Worker

# The time that a cache hit saves counts this many times, since every prompt behind it gains too.
_HIT_WEIGHT = 4
# Whatever its hit, a worker is passed over once it has this many requests more than twice the
# least loaded worker's. That spreads a popular prefix over several workers.
_HOT_SPOT = 16
_BONUSES = 3


class EarliestPrefill(Policy, PoolObserver):
    """A worker's cost is its seconds of queued prefill, less a multiple of what its hit saves."""

    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self.backlog = Backlog()
        self._peers: PeerLoadEstimator | None = None
        self._clock = clock
        # During a pass over the `PrefillQueue`: the earlier prompts that wait for each worker.
        self.waiting_work: dict[Worker, float] = {}
        self.waiting_requests: Counter[Worker] = Counter()

    def choose(self, request: RoutingRequest, candidates: Sequence[Worker]) -> Worker:
        loads = [worker.in_flight for worker in candidates]
        if waiting := self.waiting_requests:
            loads = [worker.in_flight + waiting.get(worker, 0) for worker in candidates]
        limit = _HOT_SPOT + 2 * min(loads)
        if max(loads) >= limit:
            candidates = [w for w, load in zip(candidates, loads, strict=True) if load < limit]
        return super().choose(request, candidates)

    def costs(self, request: RoutingRequest, candidates: Sequence[Worker]) -> list[float]:
        work, tokens, hits = self.backlog.speed.work, request.tokens, request.likely_hits()
        cold = work(tokens, 0)
        bonus = {hit: _HIT_WEIGHT * (cold - work(tokens, hit)) for hit in {0, *hits.values()}}
        now = self._clock.time()
        waits, queued = self.backlog.waits(candidates, now), self.waiting_work.get
        if self._peers is not None:
            waits = self._peers.added_to(waits, candidates, self.backlog.concurrency or 1, now)
        return [
            wait + queued(worker, 0.0) - bonus[hits.get(worker, 0)]
            for worker, wait in zip(candidates, waits, strict=True)
        ]

    def bonuses(self, request: RoutingRequest) -> dict[Worker, float]:
        """By how much the best few workers' hits lower their costs, against the next best."""
        hits, work, tokens = request.hits(), self.backlog.speed.work, request.tokens
        best = nlargest(_BONUSES + 1, hits, key=hits.__getitem__)
        usual = hits[best.pop()] if len(best) > _BONUSES else 0
        return {
            worker: _HIT_WEIGHT * max(work(tokens, usual) - work(tokens, hits[worker]), 0)
            for worker in best
            if hits[worker] > usual
        }

    def predict(self, bonuses: Mapping[Worker, float], workers: Sequence[Worker]) -> Worker:
        """The worker that a peer would choose for a prompt with these `bonuses`."""
        waits, queued = self.backlog.waits(workers, self._clock.time()), self.waiting_work.get
        costs = [
            wait + queued(worker, 0.0) - bonuses.get(worker, 0.0)
            for worker, wait in zip(workers, waits, strict=True)
        ]
        return workers[costs.index(min(costs))]

    def on_workers(self, workers: Sequence[Worker], usable: Sequence[Worker]) -> None:
        self.backlog.set_workers(workers)
        if self._peers is not None:
            self._peers.set_workers(workers)

    def on_replicas(self, replicas: int, unheard: int) -> None:
        self._peers = PeerLoadEstimator(unheard, self.backlog.speed) if unheard else None
        self.on_workers(self.backlog.workers, ())

    def on_assigned(self, lease: Lease) -> None:
        self.backlog.add(lease, self._clock.time())
        if self._peers is not None and not lease.request.remote:
            self._peers.add(lease, self._clock.time())

    def on_released(self, lease: Lease) -> None:
        self.backlog.remove(lease, self._clock.time())
        if self._peers is not None:
            self._peers.remove(lease)
