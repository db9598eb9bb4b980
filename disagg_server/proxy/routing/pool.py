"""The workers of one role, and the load that the proxy has put on each."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from math import inf
from typing import Protocol

from msgspec import Struct

from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.roles import Role
from disagg_server.proxy.routing.cache_view import CacheView, Claim
from disagg_server.proxy.routing.index import PrefixIndex
from disagg_server.proxy.routing.pairs import FailingPairs
from disagg_server.proxy.routing.policies import Conversation, Policy
from disagg_server.proxy.routing.replicas.affinity import Affinity
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.worker import Worker


def no_worker(role: Role) -> ApiError:
    problem = f"No {role} worker is healthy."
    return ApiError(503, problem, code="no_healthy_worker", headers=((b"retry-after", b"1"),))


class Lease(Struct, eq=False):
    """A request's load on a worker, from its selection until its leg ends."""

    _pool: "Pool | None"
    worker: Worker
    query: RoutingRequest
    hit: int  # predicted, in tokens
    finished: bool = False
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    claim: tuple[CacheView, Claim] | None = None

    def finish(self, prompt_tokens: int | None = None, cached_tokens: int | None = None) -> None:
        """The worker has computed the prompt, and these are the figures that it gave. Releases."""
        if self._pool is not None:
            self.finished = True
            self.prompt_tokens, self.cached_tokens = prompt_tokens, cached_tokens
            self.release()

    def release(self) -> None:
        """Safe to repeat."""
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.discharge(self)

    def __enter__(self) -> Worker:
        return self.worker

    def __exit__(self, *_: object) -> None:
        self.release()


class Journal(Protocol):
    """Hears of a pool's own leases, for the other processes to mirror."""

    def opened(self, lease: Lease) -> None: ...

    def closed(self, lease: Lease) -> None: ...


@dataclass(frozen=True, slots=True)
class PoolOptions:
    index: PrefixIndex | None = None
    track_routed: bool = True  # index what is sent, beside what workers announce
    max_in_flight: float = inf  # a worker with this many is used only if all have
    homes: Affinity | None = None  # where there are replicas to agree with


class Pool:
    def __init__(
        self,
        role: Role,
        workers: Sequence[Worker],
        policy: Policy,
        options: PoolOptions | None = None,
    ) -> None:
        self.role = role
        self.workers: Sequence[Worker] = ()
        self.usable: Sequence[Worker] = ()  # those that are neither ejected nor draining
        self.journal: Journal | None = None
        # A `Router` joins its two pools, so that each can avoid the pairs that fail.
        self.partners: Pool | None = None
        self.pairs = FailingPairs()
        self.options = options or PoolOptions()
        self.index = self.options.index
        self._homes = self.options.homes
        self._addresses: Set[Address] = frozenset()  # of the usable
        self._ejected: set[Worker] = set()
        self._rations: dict[Worker, int] = {}  # the most requests for each worker in doubt
        self._policy = policy
        self.set_workers(workers)

    def set_workers(self, workers: Sequence[Worker]) -> None:
        """One may be left out only once it has nothing in flight."""
        self.workers = list(workers)
        self._ejected.intersection_update(workers)
        self._rations = {w: self._rations[w] for w in workers if w in self._rations}
        if self.index is not None:
            self.index.set_workers(workers)
        self._usable_changed()

    @property
    def holds(self) -> bool:
        """Whether `request` may put a query in a queue."""
        return False

    @property
    def queued(self) -> int:
        return 0

    def lease(self, query: RoutingRequest) -> Lease:
        """Pick a worker and charge it, in one step."""
        self.match(query)
        return self.charge(self._policy.pick(query, self.candidates(query)), query)

    def request(
        self, query: RoutingRequest, grant: Callable[[Lease], object]
    ) -> Callable[[], None] | None:
        """As `lease`, but a pool with a queue may call `grant` later.

        It then returns a function that takes the query out of the queue.
        """
        grant(self.lease(query))
        return None

    def mirror(self, worker: Worker, query: RoutingRequest) -> Lease:
        """Another process has picked this worker. Learn all that we would have from our own."""
        query.mirrored = True
        if isinstance(self._policy, Conversation):
            self._policy.pin(query, worker)
        self.match(query)
        return self.charge(worker, query)

    def can_use(self, worker: Worker) -> bool:
        return not worker.draining and worker not in self._ejected

    def has_other_than(self, failed: Set[Address]) -> bool:
        return not self._addresses <= failed

    def sound(self) -> list[Worker]:
        """The usable workers that the health checks are not holding requests back from."""
        return list(filter(self._has_room, self.usable))

    def require(self) -> None:
        if not self.usable:
            raise no_worker(self.role)

    def eject(self, worker: Worker) -> None:
        self._ejected.add(worker)
        self._rations.pop(worker, None)
        self.forget(worker)
        self._usable_changed()

    def admit(self, worker: Worker) -> None:
        self._ejected.discard(worker)
        self._usable_changed()

    def set_concurrency_limit(self, worker: Worker, requests: int | None) -> None:
        """While there is a choice, give it no more at once. None lifts the limit."""
        if requests is None:
            self._rations.pop(worker, None)
        else:
            self._rations[worker] = requests

    def _usable_changed(self) -> None:
        self.usable = list(filter(self.can_use, self.workers))
        self._addresses = {worker.address for worker in self.usable}
        if self._homes is not None:
            self._homes.set_workers(self.usable)

    def forget(self, worker: Worker) -> None:
        """Its connection failed, so it may come back with an empty cache."""
        if self.index is not None:
            self.index.clear(worker)

    def match(self, query: RoutingRequest) -> None:
        if self.index is not None and query.prompt is not None:
            query.matches = self.index.match(query.prompt)
            if self._homes is not None and not query.mirrored:
                query.home = self._homes.find(query, query.prompt)

    def candidates(self, query: RoutingRequest) -> Sequence[Worker]:
        """While there is a choice, leave out the ejected, the failed, the other leg, the full."""
        workers = self.usable or self.workers
        pairs_fail = self.pairs.avoiding or query.failed_pairs
        if query.shortlisted and not query.constraints and not pairs_fail:
            workers = list(filter(self.can_use, query.matches)) or workers
        if not workers:
            raise no_worker(self.role)
        if pairs_fail:
            workers = self._pairable(query, workers) or workers
        if failed := query.failed:
            workers = [found for found in workers if found.address not in failed] or workers
        if query.other_leg in self._addresses:
            workers = [found for found in workers if found.address != query.other_leg] or workers
        for constraint in query.constraints:
            workers = constraint.keep(workers) or workers
        if self._rations:
            workers = list(filter(self._has_room, workers)) or workers
        if (limit := self.options.max_in_flight) < inf:
            workers = [found for found in workers if found.in_flight < limit] or workers
        return workers

    def _has_room(self, worker: Worker) -> bool:
        return worker.in_flight < self._rations.get(worker, inf)

    def _pairable(self, query: RoutingRequest, workers: Sequence[Worker]) -> Sequence[Worker]:
        """Those that can hand off with the other leg's worker, or else with a likely one."""
        retry, other = bool(query.failed), self.partners

        def fits(worker: Worker, partner: Address) -> bool:
            own = worker.address
            pair = (own, partner) if self.role == "context" else (partner, own)
            return pair not in query.failed_pairs and not self.pairs.avoids(pair, retry=retry)

        def paired_with(partners: Sequence[Address]) -> list[Worker]:
            return [w for w in workers if any(fits(w, partner) for partner in partners)]

        if query.other_leg is not None:
            return paired_with([query.other_leg])
        if other is None:
            return workers
        sound = [worker.address for worker in other.sound()]
        return (
            paired_with([address for address in sound if address not in query.failed])
            or paired_with(sound)
            or paired_with([w.address for w in other.usable])
        )

    def charge(self, worker: Worker, query: RoutingRequest) -> Lease:
        """`query.matches` must be current."""
        lease = Lease(self, worker, query, query.hit(worker) if query.matches else 0)
        worker.in_flight += 1
        worker.bytes_in_flight += query.size
        for constraint in query.constraints:
            constraint.on_assigned(worker)
        if query.mirrored:
            worker.mirrored += 1
        elif self.journal is not None:
            self.journal.opened(lease)
        if self.index is not None and query.prompt is not None:
            view = self.index.view(worker)
            view.expect(query.prompt)
            if self._homes is not None:
                self._homes.learn(query, query.prompt)
            # At once, so that a prompt's siblings follow it instead of computing it again.
            if self.role == "context" and self.options.track_routed:
                lease.claim = view, view.claim(query.prompt, query.matches.get(worker, 0))
        query.shortlisted = False
        query.matches = {}  # a stream would keep it alive, and it can name every worker
        return lease

    def discharge(self, lease: Lease) -> None:
        worker, prompt = lease.worker, lease.query.prompt
        worker.in_flight -= 1
        worker.bytes_in_flight -= lease.query.size
        for constraint in lease.query.constraints:
            constraint.on_released(worker)
        if lease.query.mirrored:
            worker.mirrored -= 1
        elif self.journal is not None:
            self.journal.closed(lease)
        if self.index is None or prompt is None or not self.options.track_routed:
            return
        if lease.claim is not None:
            view, claim = lease.claim
            if not lease.finished:
                view.withdraw(claim)
                return
        elif lease.finished:
            # Only now, or a request could skip its prefill for KV that has not arrived yet.
            view = self.index.view(worker)
            claim = view.claim(prompt, self.index.match_few(prompt, 0, [worker])[worker])
        else:
            return
        if lease.prompt_tokens and lease.cached_tokens is not None:
            view.learn(prompt, claim, lease.cached_tokens / lease.prompt_tokens)
