"""The workers of one role, and the load that the proxy has put on each."""

from collections.abc import Iterable, Set

from disagg_server.core.address import Address
from disagg_server.core.errors import ApiError
from disagg_server.core.request import Request
from disagg_server.routing.policies import Policy
from disagg_server.routing.worker import Role, Worker


class Lease:
    """A request's load on a worker, from its selection until its leg ends."""

    __slots__ = ("_held", "_size", "worker")

    def __init__(self, worker: Worker, size: int) -> None:
        self.worker = worker
        self._size = size
        self._held = True
        worker.in_flight += 1
        worker.bytes_in_flight += size

    def release(self) -> None:
        """Safe to repeat."""
        if self._held:
            self._held = False
            self.worker.in_flight -= 1
            self.worker.bytes_in_flight -= self._size

    def __enter__(self) -> Worker:
        return self.worker

    def __exit__(self, *_: object) -> None:
        self.release()


class Pool:
    def __init__(self, role: Role, urls: Iterable[str], policy: Policy) -> None:
        self.role = role
        self.workers = [Worker(Address.parse(url), role) for url in urls]
        self._addresses = {worker.address for worker in self.workers}
        self._policy = policy

    def lease(
        self, request: Request, failed: Set[Address], other_leg: Address | None = None
    ) -> Lease:
        """Pick a worker and charge it, with no `await` between.

        While there is a choice, pass over workers that `failed` this request, and then over the
        one that runs its other leg.
        """
        candidates = self.workers
        if not candidates:
            raise ApiError(503, f"There is no {self.role} worker.")
        if failed:
            candidates = [
                found for found in candidates if found.address not in failed
            ] or candidates
        if other_leg in self._addresses:
            candidates = [found for found in candidates if found.address != other_leg] or candidates
        return Lease(self._policy.pick(request, candidates), request.size)

    def has_other_than(self, failed: Set[Address]) -> bool:
        return not self._addresses <= failed
