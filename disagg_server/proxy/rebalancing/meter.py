"""Counts one pool's load in one serving process. It is on the request path, so it only adds."""

from collections import Counter
from collections.abc import Iterable

from disagg_server.proxy.rebalancing.samples import Report, Sample
from disagg_server.proxy.routing.lease import Lease, PoolObserver
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.routing.worker import Worker
from disagg_server.proxy.scheduling.scheduler import Scheduler
from disagg_server.proxy.telemetry.record import OK, RequestRecord
from disagg_server.proxy.telemetry.recorder import count_output

_BATCH = 32
_LEAST_SECONDS = 0.001  # where the legs overlap, a short answer can end before its context leg


class Meter(PoolObserver):
    """Watches the context leases by itself. Add to `arrivals`, and report each answer."""

    def __init__(
        self, router: Router, scheduler: Scheduler, block_tokens: int, *, legs_overlap: bool
    ) -> None:
        self._router = router
        self._scheduler = scheduler
        self._time = router.clock.time
        self._block_tokens = block_tokens
        self._legs_overlap = legs_overlap
        self._busy_since: dict[Worker, float] = {}
        self._served: list[RequestRecord] = []
        self._reset(self._time())
        router.context.observers.append(self)
        if router.generation.index is not None:
            router.generation.observers.append(self)

    def answered(self, seconds: float, tokens: int) -> None:
        """An answer has ended, `seconds` after it had both a generation worker and its prefill."""
        self._answers += 1
        self._decode_seconds += max(seconds, _LEAST_SECONDS)
        self._output_tokens += tokens

    def served(self, record: RequestRecord) -> None:
        """Records are counted in batches, by when telemetry has read their usage."""
        self._served.append(record)
        if len(self._served) >= _BATCH:
            self._flush()

    def _flush(self) -> None:
        records, self._served = self._served, []
        for record in records:
            self._count(record)

    def _count(self, record: RequestRecord) -> None:
        """`answered`, for each of a request's answers. A resumed one's time would mislead."""
        if record.notes and any(note.kind == "resume" for note in record.notes):
            return
        prefilled_at, tokens = (
            0.0,
            record.output_tokens if record.ended_at else count_output(record),
        )
        for leg in reversed(record.legs) if self._legs_overlap else ():
            if leg.role == "context":
                prefilled_at = leg.ended_at
                break
        for leg in record.legs:
            if leg.role == "generation" and leg.outcome is OK:
                self.answered(leg.ended_at - max(leg.started_at, prefilled_at), tokens)
                tokens = 0

    def on_assigned(self, lease: Lease) -> None:
        worker = lease.worker
        if worker.in_flight == 1 and worker.role == "context":
            self._busy_since[worker] = self._time()

    def on_released(self, lease: Lease) -> None:
        worker, cached = lease.worker, lease.cached_tokens
        if not worker.in_flight and worker in self._busy_since:
            self._busy_seconds += self._time() - self._busy_since.pop(worker)
        if not lease.finished or lease.request.mirrored:
            return
        if worker.role == "context":
            cached = lease.hit if cached is None else cached
            self._prefills += 1
            self._prefilled_tokens += max((lease.prompt_tokens or lease.request.tokens) - cached, 0)
        if cached:
            self._hits[worker] += cached

    def take(self) -> Report:
        """The load since the last call."""
        self._flush()
        router, now = self._router, self._time()
        context, generation = router.context, router.generation
        prefilling = router.queued + _own_legs(context.workers)
        # In these two cases a request has its generation worker before its prefill has ended.
        early = prefilling if self._legs_overlap or router.reserves else 0
        sample = Sample(
            now - self._since,
            self.arrivals,
            self._prefills + router.skipped.total() - self._skipped,
            self._prefilled_tokens,
            self._busy_seconds + sum(now - since for since in self._busy_since.values()),
            self._answers,
            self._output_tokens,
            self._decode_seconds,
            waiting=self._scheduler.queued + prefilling,
            decoding=max(_own_legs(generation.usable) - early, 0),
            context_ranks=len(context.usable),
            generation_ranks=len(generation.usable),
            batch_size=self._scheduler.batch_size,
        )
        ranks = Counter((w.address.url, w.role) for w in (*context.usable, *generation.usable))
        report = Report(sample, ranks, *self._caches())
        self._reset(now)
        return report

    def _caches(self) -> tuple[Counter[str], Counter[str]]:
        """Without a prefix index no hit is routing's doing, and another worker would do as well."""
        hits, sizes = Counter[str](), Counter[str]()
        for pool in (self._router.context, self._router.generation):
            if pool.index is None:
                continue
            for worker in pool.workers:
                if worker in self._hits:
                    hits[worker.address.url] += self._hits[worker]
                    sizes[worker.address.url] += len(pool.index.view(worker)) * self._block_tokens
        return hits, sizes

    def _reset(self, now: float) -> None:
        self.arrivals = self._prefills = self._prefilled_tokens = 0
        self._answers = self._output_tokens = 0
        self._busy_seconds = self._decode_seconds = 0.0
        self._hits: Counter[Worker] = Counter()
        self._since, self._skipped = now, self._router.skipped.total()
        self._busy_since = dict.fromkeys(self._busy_since, now)


def _own_legs(workers: Iterable[Worker]) -> int:
    return sum(worker.in_flight - worker.mirrored for worker in workers)
