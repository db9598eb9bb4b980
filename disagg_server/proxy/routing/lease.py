"""A request's load on a worker, and the interfaces of the parts that track such load."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from disagg_server.proxy.routing.cache_view import CacheView, Claim
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.worker import Worker


class Timing(NamedTuple):
    """Of a generation leg's stream."""

    start_seconds: float  # from sending it to its first output
    seconds: float  # from there to its end
    tokens: int


class Lease(Struct, eq=False):
    """A request's load on a worker, from its selection until its leg ends."""

    _discharge: "Callable[[Lease], None] | None"  # None once it is released
    worker: Worker
    request: RoutingRequest
    hit: int  # the predicted cache hit, in tokens
    finished: bool = False
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    timing: Timing | None = None
    claim: tuple[CacheView, Claim] | None = None

    def finish(self, prompt_tokens: int | None = None, cached_tokens: int | None = None) -> None:
        """Release it, because the worker has computed the prompt and reported these counts."""
        if self._discharge is not None:
            self.finished = True
            self.prompt_tokens, self.cached_tokens = prompt_tokens, cached_tokens
            self.release()

    def release(self) -> None:
        """Safe to repeat."""
        discharge, self._discharge = self._discharge, None
        if discharge is not None:
            discharge(self)

    def __enter__(self) -> Worker:
        return self.worker

    def __exit__(self, *_: object) -> None:
        self.release()


class Journal(Protocol):
    """Records the leases that this process takes, so that its peers can mirror them."""

    def opened(self, lease: Lease) -> None: ...

    def closed(self, lease: Lease) -> None: ...


class PoolObserver:
    """A part of routing whose state follows a pool's workers and leases, mirrored ones included."""

    def on_workers(self, workers: Sequence[Worker], usable: Sequence[Worker]) -> None:
        """A worker has joined, left, been ejected or been readmitted."""

    def on_replicas(self, replicas: int, unheard: int) -> None:
        """See `Pool.set_replicas`."""

    def on_assigned(self, lease: Lease) -> None:
        """The worker's load includes this lease already."""

    def on_released(self, lease: Lease) -> None:
        """The worker's load no longer includes this lease."""
