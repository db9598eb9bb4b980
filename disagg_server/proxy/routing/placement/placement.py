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
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import nlargest
from math import inf
from random import Random

from msgspec.structs import replace

from disagg_server.common.clock import Clock
from disagg_server.common.config.models import Config, Section
from disagg_server.common.core.roles import Role
from disagg_server.proxy.routing.lease import Lease, PoolObserver, Timing
from disagg_server.proxy.routing.placement.decode_speed import DecodeSpeed
from disagg_server.proxy.routing.placement.prices import eviction_prices, gap_price, prefill_price
from disagg_server.proxy.routing.placement.working_set import (
    Conversation,
    Conversations,
    Live,
    WorkingSets,
)
from disagg_server.proxy.routing.pool import Pool
from disagg_server.proxy.routing.prefill_queue import PrefillQueue
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.worker import Worker

_DEFAULT_GAP = 0.025
# In a pool of more than `_MANY_WORKERS`, only so many holders and sampled workers are priced.
_MANY_WORKERS, _HOLDERS, _SAMPLED = 32, 8, 16
_CONTEXT_EVICTION_WEIGHT = 0.5  # turns a price into the unit of the context pool's policy
_MOSTLY_CONTINUED = 0.6
_SAME_SHARE = 0.8  # of its last turn, which a conversation must find to count as cached
_TIE_BREAK = 1e-9  # seconds for each cached token, since no transfer may have been timed yet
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
    stalled: bool


class Placement(PoolObserver):
    """Observes both pools."""

    def __init__(
        self,
        config: Config,
        context: Pool,
        generation: Pool,
        queue: PrefillQueue,
        clock: Clock,
        *,
        decoders_prefill: bool,
    ) -> None:
        """Without `decoders_prefill`, a prefill is remote whenever there is a context pool."""
        self.longest_local = inf if decoders_prefill else -inf  # a refusal can lower it
        self._unheard_replicas = 0
        self._random = Random(0)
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
            pool.observers.insert(0, self)  # before the queue, which prices a new worker at once
            if pool.cache is not None:
                pool.cache.learns_lifetime = False
        context.policy.scorers = [*context.policy.scorers, self._add_context_costs]
        self.on_workers((), ())

    def lease(self, request: RoutingRequest, *, whole: bool = False) -> Lease:
        """Pick and charge the generation worker, and set `request.prefills_locally`.

        A `whole` request can have no context leg.
        """
        pool, now, tokens = self._generation, self._clock.time(), request.tokens
        workers = self._candidates(request)
        # Text's tokens are only estimated, so a retry does not risk a second refusal.
        longest = -inf if request.failed and self.longest_local < inf else self.longest_local
        if whole or tokens <= longest:
            costs, local = self._prices(request, workers, now, whole)
        else:
            costs, local = [self._harm(each, tokens, 0, 0)[0] for each in workers], set()
        for add_costs in pool.policy.scorers:
            costs = add_costs(request, workers, costs)
        worker = pool.policy.pick(workers, costs)
        request.prefills_locally = worker in local
        return pool.charge(worker, request)

    def _candidates(self, request: RoutingRequest) -> Sequence[Worker]:
        """In a large pool: the workers that hold most of the prompt, and a sample of the others."""
        pool, plugins, prompt = self._generation, self._generation.plugins, request.prompt
        sees_all = plugins.filters or plugins.scorers or self._unheard_replicas
        if len(pool.usable) <= _MANY_WORKERS or sees_all or pool.index is None or prompt is None:
            pool.match(request)
            return pool.candidates(request)
        workers = pool.candidates(request)
        others = self._random.sample(workers, min(_SAMPLED, len(workers)))
        request.matches = pool.index.match_few(prompt, _HOLDERS, others)
        allowed = request.matches.keys() & workers
        return [each for each in request.matches if each in allowed]

    def _prices(
        self, request: RoutingRequest, workers: Sequence[Worker], now: float, whole: bool
    ) -> tuple[list[float], set[Worker]]:
        """The price of each worker's cheaper way, and the workers for which that is local."""
        work, tokens, turn = self._queue.backlog.speed.work, request.tokens, self._find(request)
        remote = inf if whole else self._remote_price(request, turn)
        hits = [self._hit(request, worker, turn) for worker in workers]
        lives = [self._sets["generation"].live(worker, now, turn) for worker in workers]
        costs, local = self._eviction_prices("generation", lives, hits, tokens), set()
        for place, (worker, hit) in enumerate(zip(workers, hits, strict=True)):
            wait, seconds = max(worker.prefilling_until - now, 0), work(tokens, hit)
            there, here = self._harm(worker, tokens, wait, seconds)
            here += prefill_price(wait, seconds)
            there += remote + self._transfer * (tokens - hit)
            if here < there or (here == there and hit):
                local.add(worker)
            costs[place] += min(here, there) - _TIE_BREAK * hit
            if request.affinity is not None and request.affinity.worker is worker:
                likely = work(tokens, min(max(request.affinity.hit, hit), tokens))
                costs[place] -= prefill_price(0, seconds) - prefill_price(0, likely)
        return costs, local

    def _add_context_costs(
        self, request: RoutingRequest, workers: Sequence[Worker], costs: list[float]
    ) -> list[float]:
        """A scorer for the context pool, whose own policy does not know what a prompt evicts."""
        sets, now, tokens = self._sets["context"], self._clock.time(), request.tokens
        turn = self._find(request)
        lives = [sets.live(worker, now, turn) for worker in workers]
        prices = self._eviction_prices("context", lives, list(map(request.hit, workers)), tokens)
        # Where most prompts have no next turn, sparing them would only lengthen the queues.
        weight = _CONTEXT_EVICTION_WEIGHT * self._conversations.continued**4
        return [cost + weight * price for cost, price in zip(costs, prices, strict=True)]

    def _find(self, request: RoutingRequest) -> Conversation | None:
        return None if request.prompt is None else self._conversations.find(request.prompt)

    def _eviction_prices(
        self, role: Role, lives: Sequence[Live], hits: Sequence[int], tokens: int
    ) -> list[float]:
        work = self._queue.backlog.speed.work
        return eviction_prices(lives, hits, tokens, self._sets[role].capacity, work)

    def _hit(self, request: RoutingRequest, worker: Worker, turn: Conversation | None) -> int:
        """The index's, unless the conversation has probably been evicted since."""
        hit, sets = request.hit(worker), self._sets[worker.role]
        if not hit or turn is None:
            return hit
        evicted = sets.distance(worker, turn) - sets.capacity  # a cache drops a prompt's end first
        index = self._pool(worker).index
        if evicted <= 0 or (index is not None and index.announces(worker)):
            return hit
        return int(max(hit - evicted, 0))

    def _remote_price(self, request: RoutingRequest, turn: Conversation | None) -> float:
        request, speed = replace(request, matches={}, affinity=None), self._queue.backlog.speed
        if not self._context.usable:
            return inf
        workers = self._context.eligible(request)
        waits = dict(zip(workers, self._queue.expected_waits(request, workers), strict=True))
        if len(workers) > _MANY_WORKERS:
            holders = nlargest(_HOLDERS, request.matches, key=request.matches.__getitem__)
            workers = [min(waits, key=waits.__getitem__), *filter(waits.__contains__, holders)]
        return speed.overhead + min(
            prefill_price(waits[each], speed.work(request.tokens, self._hit(request, each, turn)))
            for each in workers
        )

    def _harm(
        self, worker: Worker, tokens: int, stalled: float, stall: float
    ) -> tuple[float, float]:
        """To the worker's streams and to this one, without a further `stall` and with it.

        The worker is `stalled` for so long already.
        """
        decode, batch, target = self._decode, self._batch_tokens[worker], self._target
        gap = decode.gap(batch + tokens)
        own = gap_price(gap / target)
        if not (streams := worker.in_flight):
            return own, own
        spread = decode.spread(stalled)
        before = gap_price((decode.gap(batch) + spread) / target)
        fuller = gap_price((gap + spread) / target)
        stalling = gap_price((gap + spread + decode.spread(stall)) / target)
        return own + streams * (fuller - before), own + streams * (stalling - before)

    def _pool(self, worker: Worker) -> Pool:
        return self._context if worker.role == "context" else self._generation

    # Following the pools.

    def on_workers(self, workers: Sequence[Worker], usable: Sequence[Worker]) -> None:
        for pool in (self._context, self._generation):
            self._sets[pool.role].set_workers(pool.workers)
        self._stalls = Counter({each: self._stalls[each] for each in self._generation.workers})

    def on_replicas(self, replicas: int, unheard: int) -> None:
        self._unheard_replicas = unheard

    def on_assigned(self, lease: Lease) -> None:
        worker, request, now = lease.worker, lease.request, self._clock.time()
        sets, prompt = self._sets[worker.role], request.prompt
        before = self._find(request)
        stalled = worker.prefilling_until > now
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
            if worker.role == "context" or request.prefills_locally:
                turn.home = worker
            sets.use(worker, turn)
        batch, stalls = self._batch_tokens[worker], self._stalls[worker]
        self._uses[lease] = _Use(turn, distance, previous, batch, stalls, stalled)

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
            if self.longest_local < 0 and (cache := self._context.cache) is not None:
                # Without next turns we cannot tell what is evicted, so the index must learn it.
                cache.learns_lifetime = self._conversations.continued < _MOSTLY_CONTINUED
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
        tokens, cached = lease.prompt_tokens, lease.cached_tokens
        timed = request.prefills_locally and not use.stalled and self._reports_hits
        # Peers' remote prefills are not timed, so their local ones would outweigh ours.
        if timed and tokens and cached is not None and not request.mirrored:
            self._queue.backlog.speed.observe(tokens, min(cached, tokens), timing.start_seconds)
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
