"""How much prefill is queued at each context worker, and whether it has room for more.

Holding a prompt back pays only if it would have queued at the worker. But a worker may compute
several prompts at full speed at once, as one with data-parallel ranks does. So nothing is held
until replies show prompts waiting for each other, and `concurrency` is then learnt from them.

A worker whose replies are long overdue is *stalled*. It may be frozen, or only one prompt may be
stuck, so now and then it is sent another. If it answers that one, the stuck prompts no longer
count as queued work.
"""

from collections.abc import Sequence
from itertools import takewhile
from math import inf
from typing import NamedTuple

from disagg_server.proxy.routing.lease import Lease
from disagg_server.proxy.routing.speed import PrefillSpeed
from disagg_server.proxy.routing.worker import Worker

# A worker has room once its queued work is down to the horizon. Sending that early keeps it busy,
# and lets it batch short prompts. The horizon is a multiple of a prefill's fixed overhead.
_MIN_HORIZON, _MAX_HORIZON, _OVERHEADS_IN_HORIZON = 0.05, 0.5, 5
_NOISE_SECONDS = 0.05  # a reply that is late by less than this is no sign of queueing
# Prompts between probes for a higher concurrency. The interval doubles with each failed probe.
_FIRST_PROBE, _LAST_PROBE = 8, 512
_ENOUGH_SAMPLES = 16
# A worker is stalled after twice its queued work plus this grace period. The grace period doubles
# with each further prompt that it leaves unanswered.
STALL_SECONDS, _MAX_STALL_SECONDS = 1.0, 32.0


class _Sent(NamedTuple):
    at: float
    work: float
    ahead: int  # prompts that the worker had already


class _WorkerQueue:
    """One worker's prompts, in the order sent."""

    __slots__ = ("grace", "head_work", "sent", "since", "stalls_at", "work")

    def __init__(self) -> None:
        self.sent: dict[Lease, _Sent] = {}
        self.work = 0.0
        self.head_work = 0.0
        self.since = 0.0  # when it last finished a prompt, or stopped being idle
        self.stalls_at = inf
        self.grace = STALL_SECONDS

    def seconds_left(self, now: float) -> float:
        if not self.sent:
            return 0.0
        if now >= self.stalls_at:
            return STALL_SECONDS  # worth a try, for a prompt that would wait longer elsewhere
        late = now - self.since - self.head_work
        # The longer a prefill is overdue, the higher the estimate, so new prompts go elsewhere.
        return self.work - self.head_work + (late / 2 if late > 0 else -late)

    def take(self, lease: Lease, now: float) -> _Sent:
        was_head = next(iter(self.sent)) is lease
        sent = self.sent.pop(lease)
        self.work -= sent.work
        if not self.sent:
            self.stalls_at = inf
        elif was_head:
            self.since, self.head_work = now, next(iter(self.sent.values())).work
        return sent

    def expect_reply(self, now: float) -> None:
        if self.sent:
            self.stalls_at = now + 2 * self.work + self.grace

    def passed_by(self, lease: Lease, now: float) -> list[Lease]:
        """The prompts sent before this one that are long overdue."""
        ahead = takewhile(lambda item: item[0] is not lease, self.sent.items())
        return [
            earlier
            for earlier, sent in ahead
            if now - max(self.since, sent.at) >= 2 * sent.work + STALL_SECONDS
        ]


class Backlog:
    """The estimated prefill work at each context worker, from what was sent and answered."""

    def __init__(self) -> None:
        self.speed = PrefillSpeed()
        self.concurrency: int | None = None  # prompts that a worker computes at once; None: unknown
        self.horizon = _MIN_HORIZON
        self._queues: dict[Worker, _WorkerQueue] = {}
        self._probe_every = self._until_probe = _FIRST_PROBE

    @property
    def workers(self) -> list[Worker]:
        return list(self._queues)

    def set_workers(self, workers: Sequence[Worker]) -> None:
        self._queues = {worker: self._queues.get(worker) or _WorkerQueue() for worker in workers}

    def waits(self, workers: Sequence[Worker], now: float) -> list[float]:
        """The seconds until each worker could start a prompt. Within `horizon`, it has room."""
        queues, concurrency = self._queues, self.concurrency
        waits = [
            queues[worker].seconds_left(now) if worker.in_flight else 0.0 for worker in workers
        ]
        if concurrency is None or concurrency == 1:
            return waits
        return [
            min(wait / concurrency, self.horizon)
            if len(queues[worker].sent) < concurrency
            else wait / concurrency
            for worker, wait in zip(workers, waits, strict=True)
        ]

    def has_room(self, worker: Worker, now: float) -> bool:
        """Whether it is about to run out of work, or is stalled and due another prompt."""
        if not worker.in_flight or now >= self._queues[worker].stalls_at:
            return True
        return self.waits([worker], now)[0] <= self.horizon

    def any_has_room(self, workers: Sequence[Worker], now: float) -> bool:
        return min(self.waits(workers, now)) <= self.horizon or bool(self.stalled(workers, now))

    def stalled(self, workers: Sequence[Worker], now: float) -> list[Worker]:
        """The stalled ones of `workers`, which are due another prompt."""
        return [worker for worker in workers if now >= self._queues[worker].stalls_at]

    def next_room(self, now: float) -> float | None:
        """When a worker will next have room, if that needs no reply."""
        slack = self.horizon * (self.concurrency or 1)
        times = [
            queue.since + queue.work - slack
            for queue in self._queues.values()
            if queue.sent and queue.work - queue.head_work < slack
        ]
        return min((when for when in times if when > now), default=None)

    def probe_due(self) -> bool:
        """Whether to send a full worker one more prompt, to learn if it runs several at once."""
        if self._until_probe > 0:
            return False
        self._until_probe = self._probe_every
        self._probe_every = min(2 * self._probe_every, _LAST_PROBE)
        return True

    def adopt(
        self, samples: int, speed: tuple[float, float, float], concurrency: int | None
    ) -> None:
        """Use what a peer has learnt, until this process has seen enough replies of its own."""
        if self.speed.samples < min(samples, _ENOUGH_SAMPLES):
            self.speed.start_from(speed)
            self._update_horizon()
        if self.concurrency is None:
            self.concurrency = concurrency

    def add(self, lease: Lease, now: float) -> None:
        queue, work = self._queues[lease.worker], self.speed.work(lease.request.tokens, lease.hit)
        sent = _Sent(now, work, len(queue.sent))
        if not queue.sent:
            queue.since, queue.head_work, queue.work = now, work, 0.0
        elif now >= queue.stalls_at:
            queue.grace = min(2 * queue.grace, _MAX_STALL_SECONDS)
        queue.sent[lease] = sent
        queue.work += work
        queue.expect_reply(now)
        self._until_probe -= 1

    def remove(self, lease: Lease, now: float) -> None:
        queue = self._queues[lease.worker]
        if lease not in queue.sent:  # it was stuck, and no longer counts
            return
        was_head = next(iter(queue.sent)) is lease
        busy_until = queue.since if was_head else now
        # Until a prefill has been timed, nothing can be called overdue.
        overtook = lease.finished and not was_head and self.speed.samples
        stuck = queue.passed_by(lease, now) if overtook else []
        for earlier in stuck:
            queue.take(earlier, now)
        sent = queue.take(lease, now)
        if lease.finished:
            queue.grace = STALL_SECONDS
            queue.expect_reply(now)
            # Passing a stuck prompt shows no concurrency, and a mirrored lease's times are inexact.
            if not stuck and not lease.request.mirrored:
                self._learn(lease, sent.ahead, busy_until - sent.at, now - sent.at)

    def _learn(self, lease: Lease, ahead: int, behind: float, seconds: float) -> None:
        """Update the speed or the concurrency from a prefill that took `seconds`.

        The worker had `ahead` earlier prompts, and spent `behind` of those seconds on them.
        """
        speed, tokens, cached = self.speed, lease.request.tokens, lease.hit
        if lease.prompt_tokens and lease.cached_tokens is not None:
            tokens, cached = lease.prompt_tokens, min(lease.cached_tokens, lease.prompt_tokens)
        alone = speed.overhead + speed.work(tokens, cached)
        noise = _NOISE_SECONDS + alone / 2

        if not ahead or (self.concurrency == 1 and behind < seconds / 10):
            speed.observe(tokens, cached, seconds - behind)
            self._update_horizon()
        elif speed.samples and behind > noise:  # long enough that a wait would show
            self._learn_concurrency(ahead, (seconds - alone) / noise)

    def _update_horizon(self) -> None:
        horizon = _OVERHEADS_IN_HORIZON * self.speed.overhead
        self.horizon = min(max(horizon, _MIN_HORIZON), _MAX_HORIZON)

    def _learn_concurrency(self, ahead: int, lateness: float) -> None:
        concurrency = self.concurrency
        if lateness > 1 and (concurrency is None or ahead < concurrency):
            self.concurrency = ahead if concurrency is None else (ahead + concurrency) // 2
            self._probe_every = self._until_probe = _FIRST_PROBE
        elif lateness < 0.5 and concurrency is not None and ahead >= concurrency:
            self.concurrency = concurrency + 1
            self._probe_every, self._until_probe = _FIRST_PROBE, 0
