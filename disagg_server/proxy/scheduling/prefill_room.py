"""Whether the context workers can start a prompt soon, under any routing policy."""

from collections.abc import Sequence

from disagg_server.proxy.routing.backlog import STALL_SECONDS, Backlog
from disagg_server.proxy.routing.lease import Lease, PoolObserver
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.routing.worker import Worker

# A tenant that is alone may queue this much work at a worker, which then batches at its best.
_SOLE_TENANT_SECONDS = 1.0
# A long prompt gains nothing from batching. It is sent this share of `Backlog.horizon` ahead.
_LONG_PROMPT_LEAD = 0.2
# Until replies show prompts waiting for each other, a worker gets twice as many as it has been
# seen to compute at once without slowing down by this factor, as in TCP's slow start.
_INITIAL_WINDOW, _MAX_SLOWDOWN = 2, 1.25
_MAX_HELD = 32  # in the `PrefillQueue`, which looks no further


class PrefillRoom(PoolObserver):
    """Reads the `Backlog` of `kv_cache_aware`, or keeps one for a policy that has none."""

    def __init__(self, router: Router) -> None:
        self._pool = pool = router.context
        self._queue = router.queue
        self._clock = router.clock
        self._window = _INITIAL_WINDOW
        self._active_at = self._clock.time()  # when a prompt was last sent or answered
        self._sent: dict[Lease, tuple[float, int]] = {}  # when, and its worker's load then
        self.backlog = Backlog() if router.queue is None else router.queue.backlog
        # A policy with a prefix index has its own reasons, and `kv_cache_aware` its own queue.
        self.preference = self._soonest if pool.index is None else None

    def work(self, request: RoutingRequest) -> float:
        """The seconds of prefill on the worker that has the most of this prompt."""
        return self.backlog.speed.work(request.tokens, self.hit(request))

    def hit(self, request: RoutingRequest) -> int:
        self._pool.match(request)
        return max(request.hits().values(), default=0)

    def tokens_worth(self, work: float) -> float:
        """Seconds of prefill, as a number of tokens at the start of a prompt."""
        return work * 1024 / self.backlog.speed.work(1024, 0)

    def delay(self, work: float, unrouted: int, *, contended: bool) -> float:
        """The seconds until a prompt should start. `unrouted` others have started before it."""
        workers, backlog = self._pool.usable, self.backlog
        held = 0 if self._queue is None else self._queue.queued
        coming = max(unrouted - held, 0)
        if not workers or not (coming or held or all(worker.in_flight for worker in workers)):
            return 0.0
        if held >= _MAX_HELD:
            return backlog.horizon
        if backlog.concurrency is None:
            self._widen_if_silent(work)
            room = sum(max(self._window - worker.in_flight, 0) for worker in workers)
            return 0.0 if coming < room else backlog.horizon
        if coming >= len(workers):
            return backlog.horizon
        lead = backlog.horizon * (1 if work <= backlog.horizon else _LONG_PROMPT_LEAD)
        now = self._clock.time()
        wait = sorted(self._waits(workers, now))[coming]
        delay = wait - (lead if contended else _SOLE_TENANT_SECONDS)
        if delay <= 0 or (not coming and (backlog.stalled(workers, now) or backlog.probe_due())):
            return 0.0
        return delay

    def expected_wait(self, request: RoutingRequest, work_ahead: float) -> float:
        """The seconds until a worker would begin this prompt, behind `work_ahead` of others'."""
        workers, concurrency = self._pool.usable, self.backlog.concurrency
        if not workers:
            return 0.0
        wait = work_ahead / (len(workers) * (concurrency or self._window))
        if concurrency is None:
            return wait
        if self._queue is not None:
            return wait + self._queue.expected_seconds(request) - self.work(request)
        return wait + min(self._waits(workers, self._clock.time()))

    def on_workers(self, workers: Sequence[Worker], usable: Sequence[Worker]) -> None:
        if not workers:
            self._sent.clear()
        if self._queue is None:
            self.backlog.set_workers(workers)

    def on_assigned(self, lease: Lease) -> None:
        self._active_at = self._clock.time()
        if self.backlog.concurrency is None:
            self._sent[lease] = self._clock.time(), lease.worker.in_flight
        if self._queue is None:
            self.backlog.add(lease, self._clock.time())

    def on_released(self, lease: Lease) -> None:
        if self._queue is None:
            self.backlog.remove(lease, self._clock.time())
        self._active_at = self._clock.time()
        if (sent := self._sent.pop(lease, None)) and lease.finished:
            speed, (sent_at, load) = self.backlog.speed, sent
            alone = speed.overhead + speed.work(lease.request.tokens, lease.hit)
            if self._clock.time() - sent_at <= _MAX_SLOWDOWN * alone + self.backlog.horizon:
                self._window = max(self._window, 2 * load)

    def _widen_if_silent(self, work: float) -> None:
        """With no reply at all, the workers may be slow and yet compute many prompts at once."""
        now = self._clock.time()
        if now - self._active_at > STALL_SECONDS + 2 * work * self._window:
            self._window, self._active_at = 2 * self._window, now

    def _waits(self, workers: Sequence[Worker], now: float) -> list[float]:
        """A worker that runs fewer prompts than it can has no wait."""
        waits, concurrency = self.backlog.waits(workers, now), self.backlog.concurrency or 1
        if concurrency == 1:
            return waits
        pairs = zip(workers, waits, strict=True)
        return [wait if worker.in_flight >= concurrency else 0.0 for worker, wait in pairs]

    def _soonest(self, workers: Sequence[Worker]) -> Sequence[Worker]:
        """A prompt that was held until some worker had room must go to that worker."""
        if self.backlog.concurrency is None:
            most = max(self._window - 1, min(worker.in_flight for worker in workers))
            return [worker for worker in workers if worker.in_flight <= most]
        now = self._clock.time()
        waits = self._waits(workers, now)
        least = min(waits)
        soonest = [worker for worker, wait in zip(workers, waits, strict=True) if wait == least]
        return soonest if not least else self.backlog.stalled(workers, now) or soonest
