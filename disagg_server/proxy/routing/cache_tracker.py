"""Keeps a pool's prefix index up to date, and looks requests up in it."""

from collections.abc import Sequence, Set
from itertools import islice

from disagg_server.proxy.routing.index import PrefixIndex
from disagg_server.proxy.routing.lease import Lease, PoolObserver
from disagg_server.proxy.routing.replicas.affinity import Affinity
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.worker import Worker

# Idle workers differ only in their cache hit. So while more than `_MANY_IDLE` are idle, we compare
# only twice `_SHORTLIST` of them, and the `_SHORTLIST` workers that hold most of the prompt.
_MANY_IDLE, _SHORTLIST = 64, 16


class CacheTracker(PoolObserver):
    """Records each routed prompt in the prefix index, and predicts cache hits from it."""

    def __init__(
        self, index: PrefixIndex, affinity: Affinity | None, *, track_routed: bool, prefills: bool
    ) -> None:
        """Without `track_routed`, the index holds only what workers announce in KV events.

        `prefills` says whether the pool's workers compute their prompts themselves.
        """
        self.index = index
        self._affinity = affinity
        self._learns_affinity = False  # ahead of need: the store may go away at any time
        self._track_routed = track_routed
        self._prefills = prefills
        self.learns_lifetime = True  # of routed blocks. Off where another part predicts evictions

    def match(self, request: RoutingRequest) -> None:
        """Fill in the request's `matches` and `affinity`."""
        if request.prompt is not None:
            request.matches = self.index.match(request.prompt)
            if self._affinity is not None and self._affinity.needed:
                request.affinity = self._affinity.find(request, request.prompt)

    def match_mirrored(self, request: RoutingRequest, worker: Worker) -> None:
        """Its worker is chosen already, so fill in only the `matches` that observers read."""
        if (prompt := request.prompt) is None:
            return
        if self._learns_affinity:
            request.matches = self.index.match_few(prompt, 1, [worker])
        elif self._prefills or request.prefills_locally:
            request.matches = {worker: self.index.match_one(prompt, worker)}

    def on_workers(self, workers: Sequence[Worker], usable: Sequence[Worker]) -> None:
        self.index.set_workers(workers)
        if self._affinity is not None:
            self._affinity.set_workers(usable)

    def on_replicas(self, replicas: int, unheard: int) -> None:
        self._learns_affinity = replicas > 1
        if self._affinity is not None:
            self._affinity.needed = unheard > 0

    def on_assigned(self, lease: Lease) -> None:
        worker, request = lease.worker, lease.request
        if request.prompt is None:
            return
        view = self.index.view(worker)
        view.expect(request.prompt)
        if self._learns_affinity and self._affinity is not None:
            self._affinity.learn(request, request.prompt)
        # Index it before it is computed, so that prompts with the same prefix follow it.
        if self._prefills and self._track_routed:
            lease.claim = view, view.claim(request.prompt, request.matches.get(worker, 0))

    def on_released(self, lease: Lease) -> None:
        worker, prompt = lease.worker, lease.request.prompt
        if prompt is None or not self._track_routed:
            return
        if lease.claim is not None:
            view, claim = lease.claim
            if not lease.finished:
                view.withdraw(claim)
                return
        elif lease.finished:
            # A generation worker's prompt is indexed only now. Any earlier, another request could
            # skip its prefill for KV that has not arrived.
            view = self.index.view(worker)
            claim = view.claim(prompt, self.index.match_one(prompt, worker))
        else:
            return
        if self.learns_lifetime and lease.prompt_tokens and lease.cached_tokens is not None:
            view.learn(prompt, claim, lease.cached_tokens / lease.prompt_tokens)


class Shortlist(PoolObserver):
    """Tracks the idle workers, so that a large pool need not score every worker for a prompt."""

    def __init__(self, index: PrefixIndex, affinity: Affinity | None) -> None:
        self.idle: dict[Worker, None] = {}  # the usable ones, longest idle first
        self._index = index
        self._affinity = affinity
        self._usable: Set[Worker] = frozenset()

    def match(self, request: RoutingRequest) -> bool:
        """As `CacheTracker.match`, for a few workers. Returns False if all must be compared."""
        index, prompt, idle = self._index, request.prompt, self.idle
        if len(idle) <= _MANY_IDLE or prompt is None:
            request.shortlisted = False
            return False
        request.shortlisted = True
        # Take the most recently idle too: they are the least likely to have other replicas' work.
        some = [*islice(idle, _SHORTLIST), *islice(reversed(idle), _SHORTLIST)]
        request.matches = matches = index.match_few(prompt, _SHORTLIST, some)
        if self._affinity is not None and self._affinity.needed:
            target = request.affinity = self._affinity.find(request, prompt)
            if target is not None and target.worker not in matches:
                matches |= index.match_few(prompt, 0, [target.worker])
                request.affinity = target._replace(hit=target.hit + request.hit(target.worker))
        return True

    def on_workers(self, workers: Sequence[Worker], usable: Sequence[Worker]) -> None:
        self._usable = set(usable)
        self.idle = {worker: None for worker in usable if not worker.in_flight}

    def on_assigned(self, lease: Lease) -> None:
        self.idle.pop(lease.worker, None)

    def on_released(self, lease: Lease) -> None:
        if not lease.worker.in_flight and lease.worker in self._usable:
            self.idle[lease.worker] = None
