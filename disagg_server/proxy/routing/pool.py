"""The workers of one role, and the load that the proxy has put on each."""

from collections.abc import Callable, Mapping, Sequence, Set
from math import inf

from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.roles import Role
from disagg_server.proxy.routing.cache_tracker import CacheTracker, Shortlist
from disagg_server.proxy.routing.lease import Journal, Lease, PoolObserver
from disagg_server.proxy.routing.pairs import FailingPairs
from disagg_server.proxy.routing.plugins import NO_PLUGINS, Plugins
from disagg_server.proxy.routing.policies import Policy
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.worker import Worker

NO_WORKER = "no_healthy_worker"


def no_worker(role: Role, model: str | None = None) -> ApiError:
    problem = f"No {role} worker{f' that has {model!r}' if model else ''} is healthy."
    return ApiError(503, problem, code=NO_WORKER, headers=((b"retry-after", b"1"),))


class Pool:
    """The workers of one role. It filters them for a request, and its policy picks one."""

    def __init__(
        self,
        role: Role,
        workers: Sequence[Worker],
        policy: Policy,
        cache: CacheTracker | None = None,
        *,
        plugins: Plugins = NO_PLUGINS,
        shortlist: Shortlist | None = None,
        max_in_flight: float = inf,
    ) -> None:
        """A worker with `max_in_flight` requests is picked only if all have that many."""
        self.role = role
        self.policy = policy
        self.plugins = plugins
        self.cache = cache
        self.index = cache.index if cache else None
        self.shortlist = shortlist
        self.workers: Sequence[Worker] = ()
        self.usable: Sequence[Worker] = ()  # those that are neither ejected nor draining
        self.addresses: Mapping[Address, str | None] = {}  # of the usable, with engine versions
        self.mirrored = 0  # leases of other processes
        self.optional = False  # the other pool can serve requests without this one
        self.journal: Journal | None = None
        self.on_membership: Callable[[], None] | None = None  # called before the observers are
        # The scheduler's last word on the candidates: those that have room.
        self.prefer: Callable[[Sequence[Worker]], Sequence[Worker]] | None = None
        # A `Router` joins its two pools, so that each can avoid the pairs that fail.
        self.partners: Pool | None = None
        self.pairs = FailingPairs()
        parts = (cache, shortlist, policy, *plugins.observers)
        self.observers: list[PoolObserver] = [
            part for part in parts if isinstance(part, PoolObserver)
        ]
        self._max_in_flight = max_in_flight
        self._versions: Set[str | None] = frozenset()  # of the usable
        self._ejected: set[Worker] = set()
        self._concurrency_limits: dict[Worker, int] = {}  # of workers whose health is in doubt
        self.set_workers(workers)

    # Membership and health.

    def set_workers(self, workers: Sequence[Worker]) -> None:
        """A worker may be left out only once it has nothing in flight."""
        self.workers = list(workers)
        self._ejected.intersection_update(workers)
        limits = self._concurrency_limits
        self._concurrency_limits = {w: limits[w] for w in workers if w in limits}
        if self.on_membership is not None:
            self.on_membership()
        self._workers_changed()

    def set_replicas(self, replicas: int, unheard: int) -> None:
        """How many replicas use these workers, and how many of them do not report their load."""
        for observer in self.observers:
            observer.on_replicas(replicas, unheard)

    def can_use(self, worker: Worker) -> bool:
        return not worker.draining and worker not in self._ejected

    def has_other_than(self, addresses: Set[Address]) -> bool:
        """Whether any other worker is usable. For a request's retry, use `has_untried`."""
        return not self.addresses.keys() <= addresses

    def can_spare(self, address: Address) -> bool:
        """Whether requests would still be served without this worker."""
        return self.optional or self.has_other_than({address})

    def sound(self) -> list[Worker]:
        """The usable workers that the health checks are not holding requests back from."""
        return list(filter(self._is_under_limit, self.usable))

    def require(self) -> None:
        if not self.usable:
            raise no_worker(self.role)

    def eject(self, worker: Worker) -> None:
        self._ejected.add(worker)
        self._concurrency_limits.pop(worker, None)
        self.forget(worker)
        self._workers_changed()

    def admit(self, worker: Worker) -> None:
        self._ejected.discard(worker)
        self._workers_changed()

    def set_concurrency_limit(self, worker: Worker, requests: int | None) -> None:
        """While there is a choice, give it no more requests at once. None lifts the limit."""
        if requests is None:
            self._concurrency_limits.pop(worker, None)
        else:
            self._concurrency_limits[worker] = requests

    def forget(self, worker: Worker) -> None:
        """Drop its blocks from the index. After a failed connection it may restart with none."""
        if self.index is not None:
            self.index.clear(worker)

    def _workers_changed(self) -> None:
        self.usable = list(filter(self.can_use, self.workers))
        self.addresses = {worker.address: worker.version for worker in self.usable}
        self._versions = set(self.addresses.values())
        for observer in self.observers:
            observer.on_workers(self.workers, self.usable)

    # Filter, score, pick.

    def lease(self, request: RoutingRequest) -> Lease:
        """Pick a worker and charge it. Raises a 503 if there is none that the request may use."""
        if self.cache is not None:
            self.match(request)
        return self.charge(self.policy.choose(request, self.candidates(request)), request)

    def match(self, request: RoutingRequest) -> None:
        """Look the prompt up in the prefix index."""
        if self.cache is not None and not (self.shortlist and self.shortlist.match(request)):
            self.cache.match(request)

    def eligible(self, request: RoutingRequest) -> Sequence[Worker]:
        """The usable workers that have the request's model, and that the user's filters allow.

        Raises a 503 if those two rules leave none.
        """
        workers = self.usable
        if request.required_model is not None and workers:
            workers = self._listing(request.required_model, workers)
        if not self.plugins.filters or not workers:
            return workers
        self.match(request)
        return self.plugins.keep(request, workers)

    def has_untried(self, request: RoutingRequest, failed: Set[Address]) -> bool:
        """Whether a retry could go to a worker other than those that have `failed` it."""
        try:
            return any(worker.address not in failed for worker in self.eligible(request))
        except ApiError:
            return False

    def candidates(self, request: RoutingRequest) -> Sequence[Worker]:
        """The filter step. Every choice of a worker starts here, so none bypasses a filter.

        The model and the user's filters are strict. Each rule after them is a preference, which is
        waived if it would leave no worker.
        """
        workers = self.usable or self.workers
        if not workers:
            raise no_worker(self.role)
        pairs_fail = self.pairs.avoiding or request.failed_pairs
        versions_differ = len(self._versions) > 1
        if request.required_model is not None:
            workers = self._listing(request.required_model, workers)
        if self.plugins.filters:
            workers = self.plugins.keep(request, workers)
        elif request.shortlisted and not (
            request.constraints or request.required_model or pairs_fail or versions_differ
        ):
            workers = list(filter(self.can_use, request.matches)) or workers
        if pairs_fail:
            workers = self._pairable(request, workers) or workers
        if failed := request.failed:
            workers = [found for found in workers if found.address not in failed] or workers
        if versions_differ:
            workers = self._of_partners_version(request, workers) or workers
        if request.other_leg in self.addresses:
            workers = [found for found in workers if found.address != request.other_leg] or workers
        for constraint in request.constraints:
            workers = constraint.keep(workers) or workers
        if self._concurrency_limits:
            workers = list(filter(self._is_under_limit, workers)) or workers
        if (limit := self._max_in_flight) < inf:
            workers = [found for found in workers if found.in_flight < limit] or workers
        if self.prefer is not None:
            workers = self.prefer(workers) or workers
        return workers

    def _listing(self, model: str, workers: Sequence[Worker]) -> list[Worker]:
        if found := [worker for worker in workers if model in worker.listed]:
            return found
        raise no_worker(self.role, model)

    def _of_partners_version(
        self, request: RoutingRequest, workers: Sequence[Worker]
    ) -> list[Worker]:
        """An engine's hand-off may not work across its versions, and vLLM's never does."""
        other = self.partners
        if other is None:
            return []
        wanted = other._versions
        if request.other_leg is not None and request.other_leg in other.addresses:
            wanted = {other.addresses[request.other_leg]}
        return [worker for worker in workers if worker.version in wanted]

    def _is_under_limit(self, worker: Worker) -> bool:
        return worker.in_flight < self._concurrency_limits.get(worker, inf)

    def _pairable(self, request: RoutingRequest, workers: Sequence[Worker]) -> Sequence[Worker]:
        """The `workers` that can hand off with the other leg's worker.

        If that is not chosen yet, any worker that the other pool is likely to pick will do.
        """
        retry, other = bool(request.failed), self.partners

        def can_hand_off(worker: Worker, partner: Address) -> bool:
            own = worker.address
            pair = (own, partner) if self.role == "context" else (partner, own)
            return pair not in request.failed_pairs and not self.pairs.avoids(pair, retry=retry)

        def paired_with(partners: Sequence[Address]) -> list[Worker]:
            return [w for w in workers if any(can_hand_off(w, partner) for partner in partners)]

        if request.other_leg is not None:
            return paired_with([request.other_leg])
        if other is None:
            return workers
        sound = [worker.address for worker in other.sound()]
        return (
            paired_with([address for address in sound if address not in request.failed])
            or paired_with(sound)
            or paired_with([w.address for w in other.usable])
        )

    # Load.

    def mirror(self, worker: Worker, request: RoutingRequest, hit: int | None = None) -> Lease:
        """Charge a worker that another process has picked, expecting that cache hit."""
        request.mirrored = True
        if self.cache is not None:
            self.cache.match_mirrored(request, worker)
        return self.charge(worker, request, hit)

    def charge(self, worker: Worker, request: RoutingRequest, hit: int | None = None) -> Lease:
        """Add the request to the worker's load. `request.matches` must be current."""
        if hit is None:
            hit = request.hit(worker) if request.matches else 0
        lease = Lease(self._discharge, worker, request, hit)
        worker.in_flight += 1
        worker.bytes_in_flight += request.size
        for constraint in request.constraints:
            constraint.on_assigned(worker)
        if request.mirrored:
            worker.mirrored += 1
            self.mirrored += 1
        elif self.journal is not None:
            self.journal.opened(lease)
        for observer in self.observers:
            observer.on_assigned(lease)
        if request.matches:  # it can name every worker, and the lease lasts as long as a stream
            request.matches, request.shortlisted = {}, False
        return lease

    def _discharge(self, lease: Lease) -> None:
        worker, request = lease.worker, lease.request
        worker.in_flight -= 1
        worker.bytes_in_flight -= request.size
        for constraint in request.constraints:
            constraint.on_released(worker)
        if request.mirrored:
            worker.mirrored -= 1
            self.mirrored -= 1
        elif self.journal is not None:
            self.journal.closed(lease)
        for observer in self.observers:
            observer.on_released(lease)
