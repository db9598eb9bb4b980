"""The built-in routing policies. Each scores the candidates for a request, and picks one."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter

from disagg_server.proxy.routing.lease import Lease, PoolObserver
from disagg_server.proxy.routing.replicas.affinity import rendezvous
from disagg_server.proxy.routing.request import RoutingRequest, conversation_key
from disagg_server.proxy.routing.worker import Worker

# A generation worker that holds a whole prompt may have this many more requests in flight than the
# least loaded one, plus this share of that one's. The fixed part keeps a conversation on its worker
# at low load. The share keeps it there at high load, where loads differ by more through chance.
_HIT_REQUESTS, _HIT_SHARE_OF_LOAD = 4, 0.25
# An affinity target may have this many times its presumed hit in flight, beyond what the least
# loaded worker has. The presumed hit is half of a new prompt, so that is about two such prompts.
_AFFINITY_WEIGHT = 4

# A user's scorer: it takes the candidates' costs so far, and returns them with its own added.
AddCosts = Callable[[RoutingRequest, Sequence[Worker], list[float]], list[float]]


class Policy:
    """The score and pick steps: the candidate with the lowest cost wins, and ties take turns."""

    def __init__(self) -> None:
        self.scorers: Sequence[AddCosts] = ()
        self._turn = -1

    def costs(self, request: RoutingRequest, candidates: Sequence[Worker]) -> list[float]:
        """One for each candidate, in a unit of the policy's own."""
        return [0.0] * len(candidates)

    def choose(self, request: RoutingRequest, candidates: Sequence[Worker]) -> Worker:
        """`candidates` is never empty."""
        costs = self.costs(request, candidates)
        for add_costs in self.scorers:
            costs = add_costs(request, candidates, costs)
        return self.pick(candidates, costs)

    def pick(self, candidates: Sequence[Worker], costs: list[float]) -> Worker:
        least = min(costs)
        self._turn += 1
        count = costs.count(least)
        if count == 1:
            return candidates[costs.index(least)]
        if count < len(costs):
            candidates = [w for w, cost in zip(candidates, costs, strict=True) if cost == least]
        return candidates[self._turn % count]


class RoundRobin(Policy):
    """Each worker in turn. It has no costs of its own, so a user's scorers decide alone."""

    def __init__(self) -> None:
        super().__init__()
        # By the number of candidates, so that a retry among a few does not skip a worker's turn.
        self._turns: defaultdict[int, int] = defaultdict(int)

    def choose(self, request: RoutingRequest, candidates: Sequence[Worker]) -> Worker:
        if self.scorers:
            return super().choose(request, candidates)
        count = len(candidates)
        turn = self._turns[count]
        self._turns[count] = turn + 1
        return candidates[turn % count]


class LoadBalancing(Policy):
    """The worker with the fewest requests in flight, or with the fewest bytes of prompts."""

    def __init__(self, use_tokens: bool = False) -> None:
        super().__init__()
        self._load = attrgetter("bytes_in_flight" if use_tokens else "in_flight")

    def costs(self, request: RoutingRequest, candidates: Sequence[Worker]) -> list[float]:
        return list(map(self._load, candidates))


class CacheAwareGeneration(Policy):
    """The fewest requests in flight, since they set the speed of decoding, less a bonus for a hit.

    A generation worker's hit matters only where it lets a request skip the context leg.
    """

    def costs(self, request: RoutingRequest, candidates: Sequence[Worker]) -> list[float]:
        least = min([worker.in_flight for worker in candidates])
        per_token = (_HIT_REQUESTS + _HIT_SHARE_OF_LOAD * least) / max(request.tokens, 1)
        hit = request.likely_hits().get
        return [worker.in_flight - per_token * hit(worker, 0) for worker in candidates]


class Conversation(LoadBalancing, PoolObserver):
    """Keeps a conversation on its worker. It is known by its id, or else by its cached prefix.

    A new conversation goes to the worker with the fewest bytes of prompts in flight.
    """

    def __init__(
        self, match_threshold: float = 0.75, hash_skip_count: int = 0, max_sessions: int = 100_000
    ) -> None:
        super().__init__(use_tokens=True)
        self._hashes_ids = False
        self._threshold = match_threshold
        self._skip = hash_skip_count
        self._max_sessions = max_sessions
        self._sessions: OrderedDict[int, Worker] = OrderedDict()  # least recently used first

    def choose(self, request: RoutingRequest, candidates: Sequence[Worker]) -> Worker:
        if request.conversation is None:
            preferred = self._holding(request, candidates) or self._by_affinity(request, candidates)
            return super().choose(request, preferred or candidates)
        session = conversation_key(request.conversation)
        worker = self._sessions.get(session)
        if worker is not None and worker in candidates:
            return worker
        if self._hashes_ids:  # ignore load, because an unheard replica may have placed it already
            return rendezvous(session, candidates)
        return super().choose(request, candidates)

    def on_replicas(self, replicas: int, unheard: int) -> None:
        self._hashes_ids = unheard > 0

    def on_assigned(self, lease: Lease) -> None:
        if lease.request.conversation is not None:
            session = conversation_key(lease.request.conversation)
            self._sessions[session] = lease.worker
            self._sessions.move_to_end(session)
            if len(self._sessions) > self._max_sessions:
                self._sessions.popitem(last=False)

    def _holding(self, request: RoutingRequest, candidates: Sequence[Worker]) -> list[Worker]:
        """The workers with the longest hit, if it is at least `match_threshold` of the prompt."""
        hit, skip = request.hits().get, self._skip
        best = max(hit(worker, 0) for worker in candidates)
        # The skipped tokens are a shared system prompt, which identifies no conversation.
        if best <= skip or best - skip < self._threshold * (request.tokens - skip):
            return []
        return [worker for worker in candidates if hit(worker) == best]

    def _by_affinity(self, request: RoutingRequest, candidates: Sequence[Worker]) -> list[Worker]:
        """The worker that other replicas would pick, unless it is too far above the least load."""
        target = request.affinity
        if target is None or target.worker not in candidates:
            return []
        excess = target.worker.bytes_in_flight - min(w.bytes_in_flight for w in candidates)
        presumed_bytes = request.size * target.hit / max(request.tokens, 1)
        return [target.worker] if excess <= _AFFINITY_WEIGHT * presumed_bytes else []
