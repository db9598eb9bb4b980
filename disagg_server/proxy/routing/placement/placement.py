"""Prices every way to serve a request, in seconds, and takes the cheapest.

A way is a generation worker, and a prefill that is either local to it or remote. Its price is:

- the wait and the prefill, whose work counts several times, since it also delays those behind it;
- the KV transfer, if the prefill is remote;
- the harm to that worker's streams, from a fuller batch and from a local prefill's stall;
- the prefills that other conversations must repeat, because this one evicts them.

The last keeps most conversations cached when there is no room for all. A worker that is no
conversation's home is free to evict from, so the overflow gathers on a few workers, and is served
from the context workers' caches.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf

from msgspec.structs import replace

from disagg_server.common.clock import Clock
from disagg_server.common.config.models import Config, Section
from disagg_server.proxy.routing.lease import Lease, PoolObserver, Timing
from disagg_server.proxy.routing.placement.decode_speed import DecodeSpeed
from disagg_server.proxy.routing.placement.working_set import (
    Conversation,
    Conversations,
    WorkingSets,
)
from disagg_server.proxy.routing.pool import Pool
from disagg_server.proxy.routing.prefill_queue import PrefillQueue
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.worker import Worker

_DEFAULT_GAP = 0.025
# The weights were tuned on the first half of the conversations of `scripts/bench routing agents`.
_WORK_WEIGHT = 10.0
# A stream whose mean gap is at the target costs this many seconds. The cost grows by this power.
_GAP_SECONDS, _GAP_POWER = 5.0, 3
# For each token that is added to a cache: beyond its room, and in any case.
_EVICTION_WEIGHT, _FILLING_WEIGHT = 1.0, 1.0
_TRANSIT_WEIGHT = 0.5  # of a conversation that a context worker holds too
_USABLE_CACHE = 0.85  # the rest holds conversations that have ended
_SAME_SHARE = 0.8  # of its last turn, which a conversation must find to count as cached
_MIN_TRANSFER_TOKENS = 1024  # a smaller transfer shows only the fixed cost
_SMOOTHING = 0.05


@dataclass(slots=True)
class _Use:
    """A lease's turn, and its worker's state when that began."""

    conversation: Conversation | None
    distance: int
    previous_tokens: int
    batch_tokens: int
    stalls: int


class Placement(PoolObserver):
    """Observes both pools."""

    def __init__(
        self, config: Config, context: Pool, generation: Pool, queue: PrefillQueue, clock: Clock
    ) -> None:
        self._context, self._generation = context, generation
        self._queue = queue
        self._clock = clock
        self._target = config.proxy.itl_target or _DEFAULT_GAP
        self._decode = DecodeSpeed()
        self._transfer = 0.0  # seconds for each token
        self._reports_hits = False
        self._conversations = Conversations()
        self._sets = {
            "context": WorkingSets(self._conversations, _cache_tokens(config.context)),
            "generation": WorkingSets(self._conversations, _cache_tokens(config.generation)),
        }
        self._batch_tokens: Counter[Worker] = Counter()
        self._stalls: Counter[Worker] = Counter()
        self._uses: dict[Lease, _Use] = {}
        for pool in (context, generation):
            pool.observers.append(self)
            if pool.cache is not None:
                pool.cache.learns_lifetime = False
        self.on_workers((), ())

    def lease(self, request: RoutingRequest) -> Lease:
        """Pick and charge the generation worker, and set `request.prefills_locally`."""
        pool, now, tokens = self._generation, self._clock.time(), request.tokens
        work, turn = self._queue.backlog.speed.work, self._find(request)
        remote = self._remote_price(request, turn)
        pool.match(request)
        workers, costs, local = pool.candidates(request), [], set()
        hits = [self._hit(request, worker, turn) for worker in workers]
        evictions = self._eviction_prices(workers, hits, tokens, turn)
        for worker, hit, eviction in zip(workers, hits, evictions, strict=True):
            wait, seconds = max(worker.prefilling_until - now, 0), work(tokens, hit)
            here = wait + _WORK_WEIGHT * seconds + self._harm(worker, tokens, wait, seconds)
            there = remote + self._transfer * (tokens - hit) + self._harm(worker, tokens, wait, 0)
            if here < there or (here == there and hit):
                local.add(worker)
            costs.append(min(here, there) + eviction)
        for add_costs in pool.policy.scorers:
            costs = add_costs(request, workers, costs)
        worker = pool.policy.pick(workers, costs)
        request.prefills_locally = worker in local
        return pool.charge(worker, request)

    def _find(self, request: RoutingRequest) -> Conversation | None:
        return None if request.prompt is None else self._conversations.find(request.prompt)

    def _eviction_prices(
        self, workers: Sequence[Worker], hits: Sequence[int], tokens: int, turn: Conversation | None
    ) -> Iterator[float]:
        sets, now = self._sets["generation"], self._clock.time()
        lives = [sets.live(worker, now, turn) for worker in workers]
        # Until a cache has been seen to fill, we take the fullest to be half full.
        room = min(_USABLE_CACHE * sets.capacity, 2 * max(live for live, _ in lives) + tokens + 1)
        per_token = self._queue.backlog.speed.work(tokens, 0) / max(tokens, 1)
        for hit, (live, homed) in zip(hits, lives, strict=True):
            added = tokens - hit
            beyond = min(max(live + tokens - room, 0), added)
            share = min(max(homed, _TRANSIT_WEIGHT * live) / room, 1)
            yield per_token * (_EVICTION_WEIGHT * beyond + _FILLING_WEIGHT * added) * share

    def _hit(self, request: RoutingRequest, worker: Worker, turn: Conversation | None) -> int:
        """The index's, unless the conversation has probably been evicted since."""
        sets, index = self._sets[worker.role], self._pool(worker).index
        if index is not None and index.announces(worker):
            return request.hit(worker)
        evicted = sets.distance(worker, turn) - sets.capacity  # a cache drops a prompt's end first
        return int(max(request.hit(worker) - max(evicted, 0), 0))

    def _remote_price(self, request: RoutingRequest, turn: Conversation | None) -> float:
        request, speed = replace(request, matches={}, affinity=None), self._queue.backlog.speed
        if not self._context.usable:
            return inf
        workers = self._context.eligible(request)
        waits = self._queue.expected_waits(request, workers)
        works = (speed.work(request.tokens, self._hit(request, each, turn)) for each in workers)
        prices = (wait + _WORK_WEIGHT * work for wait, work in zip(waits, works, strict=True))
        return min(prices) + speed.overhead

    def _harm(self, worker: Worker, tokens: int, stalled: float, stall: float) -> float:
        """To the worker's streams and to this one. It is `stalled` for so long already."""
        decode, batch = self._decode, self._batch_tokens[worker]
        before = decode.gap(batch) + decode.spread(stalled)
        after = decode.gap(batch + tokens) + decode.spread(stalled + stall)
        own = decode.gap(batch + tokens)
        before, after, own = ((gap / self._target) ** _GAP_POWER for gap in (before, after, own))
        return _GAP_SECONDS * (worker.in_flight * (after - before) + own)

    def _pool(self, worker: Worker) -> Pool:
        return self._context if worker.role == "context" else self._generation

    # Following the pools.

    def on_workers(self, workers: Sequence[Worker], usable: Sequence[Worker]) -> None:
        for pool in (self._context, self._generation):
            self._sets[pool.role].set_workers(pool.workers)
        self._stalls = Counter({each: self._stalls[each] for each in self._generation.workers})

    def on_assigned(self, lease: Lease) -> None:
        worker, request, now = lease.worker, lease.request, self._clock.time()
        sets, prompt = self._sets[worker.role], request.prompt
        before = self._find(request)
        distance, previous = sets.distance(worker, before), sets.size(worker, before)
        if worker.role == "generation":
            self._batch_tokens[worker] += request.tokens
            if request.prefills_locally:
                hit = self._hit(request, worker, before)
                seconds = self._queue.backlog.speed.work(request.tokens, hit)
                worker.prefilling_until = max(worker.prefilling_until, now) + seconds
                self._stalls[worker] += 1
        turn = None if prompt is None else self._conversations.advance(prompt, now)
        if turn is not None:
            sets.use(worker, turn)
            if worker.role == "context" or request.prefills_locally:
                turn.home = worker
        batch, stalls = self._batch_tokens[worker], self._stalls[worker]
        self._uses[lease] = _Use(turn, distance, previous, batch, stalls)

    def on_released(self, lease: Lease) -> None:
        worker, use = lease.worker, self._uses.pop(lease)
        # Some workers always report 0 cached tokens, so believe a miss only after a hit.
        cached = lease.cached_tokens
        self._reports_hits = self._reports_hits or bool(cached)
        if (
            self._reports_hits
            and use.previous_tokens
            and lease.prompt_tokens
            and cached is not None
        ):
            expected = min(use.previous_tokens, lease.request.tokens) / lease.request.tokens
            hit = cached / lease.prompt_tokens >= _SAME_SHARE * expected
            self._sets[worker.role].learn(use.distance, hit=hit)
        if worker.role == "context":
            return
        if use.conversation is not None:
            use.conversation.seen_at = self._clock.time()
            self._sets["generation"].use(worker, use.conversation)
        if lease.timing is not None:
            self._learn_speeds(lease, lease.timing, use)
        self._batch_tokens[worker] -= lease.request.tokens
        if not worker.in_flight:
            del self._batch_tokens[worker]

    def _learn_speeds(self, lease: Lease, timing: Timing, use: _Use) -> None:
        worker, request = lease.worker, lease.request
        self._decode.observe_length(timing.tokens)
        if self._stalls[worker] != use.stalls:
            return
        batch = (use.batch_tokens + self._batch_tokens[worker]) / 2
        self._decode.observe(batch, timing.tokens, timing.seconds)
        if not request.prefills_locally:
            seconds = timing.start_seconds / max(request.tokens - lease.hit, _MIN_TRANSFER_TOKENS)
            self._transfer += _SMOOTHING * (seconds - self._transfer)


def _cache_tokens(section: Section) -> int | None:
    cache = section.worker_args.get("kv_cache_config")
    tokens = cache.get("max_tokens") if isinstance(cache, dict) else None
    return tokens if isinstance(tokens, int) and tokens > 0 else None
