"""What a user's routing policy implements and sees. `disagg_server.api` exports these names.

A filter or scorer may also have any of:

- `headers`: the names of the request headers that it reads.
- `on_assigned(request, worker)` and `on_released(request, worker)`: called when a leg starts and
  ends, including the legs that the proxy's other processes route.

All methods run on the event loop, perhaps several times for one leg, so they must be quick.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from disagg_server.common.core.roles import Role


class RequestView(Struct, frozen=True, kw_only=True):
    """A read-only snapshot of the request that is being routed."""

    model: str | None = None  # as the client wrote it
    headers: Mapping[str, str] = {}  # those that the plugins ask for, spelt as they spell them
    prompt_tokens: int = 0  # an estimate, for text that the proxy has not tokenised


class WorkerView(Struct, frozen=True, kw_only=True):
    """A read-only snapshot of one worker, for the request that is being routed."""

    url: str
    role: Role = "context"
    rank: int | None = None  # a worker with several data-parallel ranks has a view for each
    model: str | None = None  # the name that the worker gives its base model
    requests_in_flight: int = 0  # from all processes, and all replicas that share state
    bytes_in_flight: int = 0  # the size of those requests' bodies
    cached_tokens: int = 0  # how much of this request's prompt it is believed to hold


class Filter(Protocol):
    """Decides which workers a request may use. If it raises or keeps none, the answer is 503."""

    def keep(self, request: RequestView, workers: Sequence[WorkerView]) -> Iterable[WorkerView]:
        """Return those of `workers` that are allowed. They are of one role, and never empty."""


class Scorer(Protocol):
    """Ranks the workers that the filters have kept. If it raises, it is logged and skipped."""

    def costs(self, request: RequestView, workers: Sequence[WorkerView]) -> Iterable[float]:
        """Return a finite number for each worker, in order. The lowest total cost wins."""
