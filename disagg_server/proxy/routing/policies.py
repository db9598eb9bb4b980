"""Routing policies: each picks one worker for a query, at once and with no I/O."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Protocol

from xxhash import xxh3_64_intdigest

from disagg_server.proxy.routing.replicas.affinity import rendezvous
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.worker import Worker

# A home may have this many times its presumed hit in flight, beyond what the idlest worker has.
_HOME_WEIGHT = 4


class Policy(Protocol):
    def pick(self, query: RoutingRequest, candidates: Sequence[Worker]) -> Worker:
        """`candidates` is never empty."""


class RoundRobin:
    """Each worker in turn."""

    def __init__(self) -> None:
        # By the number of candidates, so that picks among a few skip nobody's turn among all.
        self._turns: defaultdict[int, int] = defaultdict(int)

    def pick(self, query: RoutingRequest, candidates: Sequence[Worker]) -> Worker:
        count = len(candidates)
        turn = self._turns[count]
        self._turns[count] = turn + 1
        return candidates[turn % count]


class Cheapest:
    """Picks the candidate with the lowest cost. Ties take turns."""

    def __init__(self) -> None:
        self._turn = -1

    def __call__(self, candidates: Sequence[Worker], costs: Sequence[float]) -> Worker:
        least = min(costs)
        ties = [worker for worker, cost in zip(candidates, costs, strict=True) if cost == least]
        self._turn += 1
        return ties[self._turn % len(ties)]


class LoadBalancing:
    """The least loaded worker, by requests or by prompt length."""

    def __init__(self, use_tokens: bool = False) -> None:
        self._load = attrgetter("bytes_in_flight" if use_tokens else "in_flight")
        self._cheapest = Cheapest()

    def pick(self, query: RoutingRequest, candidates: Sequence[Worker]) -> Worker:
        return self._cheapest(candidates, list(map(self._load, candidates)))


class CacheAwareGeneration:
    """Fewest requests, since they set the speed of decoding, but a hit is worth a few of them."""

    def __init__(self) -> None:
        self._cheapest = Cheapest()

    def pick(self, query: RoutingRequest, candidates: Sequence[Worker]) -> Worker:
        loads = [worker.in_flight for worker in candidates]
        per_token = (4 + min(loads) / 4) / max(query.tokens, 1)
        hit = query.likely_hits().get
        costs = [worker.in_flight - per_token * hit(worker, 0) for worker in candidates]
        return self._cheapest(candidates, costs)


class Conversation:
    """A conversation stays on its worker. It is known by its id, or else by its prefix."""

    def __init__(
        self,
        match_threshold: float = 0.75,
        hash_skip_count: int = 0,
        max_sessions: int = 100_000,
        *,
        replicated: bool = False,
    ) -> None:
        self._replicated = replicated
        self._threshold = match_threshold
        self._skip = hash_skip_count
        self._max_sessions = max_sessions
        self._sessions: OrderedDict[int, Worker] = OrderedDict()  # least recently used first
        self._balance = LoadBalancing(use_tokens=True)

    def pick(self, query: RoutingRequest, candidates: Sequence[Worker]) -> Worker:
        if query.conversation is None:
            preferred = self._holding(query, candidates) or self._home(query, candidates)
            return self._balance.pick(query, preferred or candidates)
        session = _session(query.conversation)
        worker = self._sessions.get(session)
        if worker is None or worker not in candidates:
            if self._replicated:  # whatever the load: another replica may have placed it already
                worker = rendezvous(session, candidates)
            else:
                worker = self._balance.pick(query, candidates)
        self.pin(query, worker)
        return worker

    def pin(self, query: RoutingRequest, worker: Worker) -> None:
        if query.conversation is not None:
            session = _session(query.conversation)
            self._sessions[session] = worker
            self._sessions.move_to_end(session)
            if len(self._sessions) > self._max_sessions:
                self._sessions.popitem(last=False)

    def _holding(self, query: RoutingRequest, candidates: Sequence[Worker]) -> list[Worker]:
        hit = query.hits().get
        best = max(hit(worker, 0) for worker in candidates)
        # What every prompt starts with says nothing about which conversation this is.
        if best <= self._skip or best - self._skip < self._threshold * (query.tokens - self._skip):
            return []
        return [worker for worker in candidates if hit(worker) == best]

    def _home(self, query: RoutingRequest, candidates: Sequence[Worker]) -> list[Worker]:
        home = query.home
        if home is None or home.worker not in candidates:
            return []
        excess = home.worker.bytes_in_flight - min(w.bytes_in_flight for w in candidates)
        presumed_bytes = query.size * home.hit / max(query.tokens, 1)
        return [home.worker] if excess <= _HOME_WEIGHT * presumed_bytes else []


def _session(conversation: str) -> int:
    """Hashed, because a client decides how long an id is."""
    return xxh3_64_intdigest(conversation.encode(errors="replace"))
