"""The prefill that unheard replicas have probably queued at each context worker.

Each of them is taken to send as much as this one. A reply shows that all that reached the worker
before its prompt is done, so the likely queue grows from when that prompt was sent, up to the
queue of a worker that nothing is known of. Replicas thus tend to keep out of each other's way.
"""

from collections.abc import Sequence
from math import inf

from disagg_server.proxy.routing.lease import Lease
from disagg_server.proxy.routing.speed import PrefillSpeed
from disagg_server.proxy.routing.worker import Worker

_DECAY = 1 - 1 / 256  # for each prompt
# The estimate is weighed against cache hits and our own queue, which are certain.
_WEIGHT = 0.5


class PeerLoadEstimator:
    """Adds the other replicas' probable queued work to each worker's estimated wait."""

    def __init__(self, other_replicas: int, speed: PrefillSpeed) -> None:
        self._speed = speed
        self._others = other_replicas
        self._sent_at: dict[Lease, float] = {}
        self._clear_at: dict[Worker, float] = {}
        self._last_sent: float | None = None
        # Decaying sums over our own prompts: of uncached tokens, since the learnt speed changes.
        self._seconds = self._tokens = self._tokens_squared = 0.0

    def set_workers(self, workers: Sequence[Worker]) -> None:
        self._clear_at = {worker: self._clear_at.get(worker, -inf) for worker in workers}

    def add(self, lease: Lease, now: float) -> None:
        tokens = max(lease.request.tokens - lease.hit, 1)
        gap = 0.0 if self._last_sent is None else now - self._last_sent
        self._sent_at[lease] = self._last_sent = now
        self._seconds = _DECAY * self._seconds + gap
        self._tokens = _DECAY * self._tokens + tokens
        self._tokens_squared = _DECAY * self._tokens_squared + tokens * tokens

    def remove(self, lease: Lease) -> None:
        sent_at = self._sent_at.pop(lease, None)
        if sent_at is not None and lease.finished:
            self._clear_at[lease.worker] = max(self._clear_at[lease.worker], sent_at)

    def added_to(
        self, waits: list[float], workers: Sequence[Worker], concurrency: int, now: float
    ) -> list[float]:
        """`waits`, the seconds of our own work at those workers, plus the estimate."""
        if self._tokens <= 0:
            return waits
        # Weighted by length, since a prompt is likelier to arrive during a long prefill.
        typical = self._tokens_squared / self._tokens
        seconds = self._speed.work(round(typical), 0)
        theirs = self._others * self._tokens * seconds / typical
        growth = _WEIGHT * theirs / max(self._seconds * len(self._clear_at) * concurrency, theirs)
        most = growth * seconds / concurrency
        clear_at = self._clear_at
        return [
            wait + (peers if (peers := growth * (now - clear_at[worker])) < most else most)
            for worker, wait in zip(workers, waits, strict=True)
        ]
