"""How much prefill each context worker has before it, and whether it has room for more.

Holding a prompt back pays only if it would have queued at the worker, and a worker may compute
several side by side, as one with data-parallel ranks does. So nothing is held until replies show
prompts waiting for each other. `lanes` is then how many do not.

A worker whose replies are long overdue is *stalled*. It may be frozen, or only one prompt may be
stuck, so now and then it is tried with another. A reply to that one writes off those it passed.
"""

from collections.abc import Sequence
from itertools import takewhile
from math import inf
from typing import NamedTuple

from disagg_server.proxy.routing.pool import Lease
from disagg_server.proxy.routing.speed import PrefillSpeed
from disagg_server.proxy.routing.worker import Worker

# The next prompt is sent this long before a worker runs dry, and short ones can share a batch.
_MIN_HORIZON, _MAX_HORIZON, _OVERHEADS_IN_HORIZON = 0.05, 0.5, 5
_NOISE_SECONDS = 0.05
# Requests between tries of one lane more. It doubles with each that fails.
_FIRST_PROBE, _LAST_PROBE = 8, 512
# A worker is stalled this long after twice its work. That doubles with each try left unanswered.
STALL_SECONDS, _MAX_STALL_SECONDS = 1.0, 32.0


class _Sent(NamedTuple):
    at: float
    work: float
    ahead: int  # prompts that the worker had already


class _Line:
    """One worker's prompts, in the order sent."""

    __slots__ = ("head_work", "patience", "sent", "since", "stalls_at", "work")

    def __init__(self) -> None:
        self.sent: dict[Lease, _Sent] = {}
        self.work = 0.0
        self.head_work = 0.0
        self.since = 0.0  # when it last finished a prompt, or stopped being idle
        self.stalls_at = inf
        self.patience = STALL_SECONDS

    def left(self, now: float) -> float:
        if not self.sent:
            return 0.0
        if now >= self.stalls_at:
            return STALL_SECONDS  # worth a try, for a prompt that would wait longer elsewhere
        late = now - self.since - self.head_work
        # The later a reply is, the less we expect it soon. So a frozen worker repels prompts.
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
            self.stalls_at = now + 2 * self.work + self.patience

    def passed_by(self, lease: Lease, now: float) -> list[Lease]:
        """Those sent before this one that should have been done long ago."""
        ahead = takewhile(lambda item: item[0] is not lease, self.sent.items())
        return [
            earlier
            for earlier, sent in ahead
            if now - max(self.since, sent.at) >= 2 * sent.work + STALL_SECONDS
        ]


class Backlog:
    def __init__(self) -> None:
        self.speed = PrefillSpeed()
        self.lanes: int | None = None
        self.horizon = _MIN_HORIZON
        self._lines: dict[Worker, _Line] = {}
        self._probe_every = self._until_probe = _FIRST_PROBE

    def set_workers(self, workers: Sequence[Worker]) -> None:
        self._lines = {worker: self._lines.get(worker) or _Line() for worker in workers}

    def waits(self, workers: Sequence[Worker], now: float) -> list[float]:
        """For each, the seconds until it could start a prompt. Up to `horizon`, it has room."""
        lines, lanes = self._lines, self.lanes
        waits = [lines[worker].left(now) if worker.in_flight else 0.0 for worker in workers]
        if lanes is None or lanes == 1:
            return waits
        return [
            min(wait / lanes, self.horizon) if len(lines[worker].sent) < lanes else wait / lanes
            for worker, wait in zip(workers, waits, strict=True)
        ]

    def with_room(self, workers: Sequence[Worker], now: float) -> set[Worker]:
        lines, horizon = self._lines, self.horizon
        waits = zip(workers, self.waits(workers, now), strict=True)
        return {w for w, wait in waits if wait <= horizon or now >= lines[w].stalls_at}

    def stalled(self, workers: Sequence[Worker], now: float) -> list[Worker]:
        """Those that are due another try."""
        return [worker for worker in workers if now >= self._lines[worker].stalls_at]

    def next_room(self, now: float) -> float | None:
        """When a worker will next have room, if that needs no reply."""
        slack = self.horizon * (self.lanes or 1)
        times = [
            line.since + line.work - slack
            for line in self._lines.values()
            if line.sent and line.work - line.head_work < slack
        ]
        return min((when for when in times if when > now), default=None)

    def probe_due(self) -> bool:
        """Whether to send a prompt to a worker with no room, in case it has a lane more."""
        if self._until_probe > 0:
            return False
        self._until_probe = self._probe_every
        self._probe_every = min(2 * self._probe_every, _LAST_PROBE)
        return True

    def add(self, lease: Lease, now: float) -> None:
        line, work = self._lines[lease.worker], self.speed.work(lease.query.tokens, lease.hit)
        sent = _Sent(now, work, len(line.sent))
        if not line.sent:
            line.since, line.head_work, line.work = now, work, 0.0
        elif now >= line.stalls_at:
            line.patience = min(2 * line.patience, _MAX_STALL_SECONDS)
        line.sent[lease] = sent
        line.work += work
        line.expect_reply(now)
        self._until_probe -= 1

    def remove(self, lease: Lease, now: float) -> None:
        line = self._lines[lease.worker]
        if lease not in line.sent:  # written off
            return
        was_head = next(iter(line.sent)) is lease
        busy_until = line.since if was_head else now
        # Until a prefill has been timed, nothing can be called overdue.
        judged = lease.finished and not was_head and self.speed.samples
        stuck = line.passed_by(lease, now) if judged else []
        for earlier in stuck:
            line.take(earlier, now)
        sent = line.take(lease, now)
        if lease.finished:
            line.patience = STALL_SECONDS
            line.expect_reply(now)
            # Passing a stuck prompt is no sign of another lane, and a mirror's times are not exact.
            if not stuck and not lease.query.mirrored:
                self._learn(lease, sent.ahead, busy_until - sent.at, now - sent.at)

    def _learn(self, lease: Lease, ahead: int, behind: float, seconds: float) -> None:
        """It took `seconds`. For `behind` of them, one of `ahead` earlier prompts was there."""
        speed, tokens, cached = self.speed, lease.query.tokens, lease.hit
        if lease.prompt_tokens and lease.cached_tokens is not None:
            tokens, cached = lease.prompt_tokens, min(lease.cached_tokens, lease.prompt_tokens)
        alone = speed.overhead + speed.work(tokens, cached)
        noise = _NOISE_SECONDS + alone / 2

        if not ahead or (self.lanes == 1 and behind < seconds / 10):
            speed.observe(tokens, cached, seconds - behind)
            horizon = _OVERHEADS_IN_HORIZON * speed.overhead
            self.horizon = min(max(horizon, _MIN_HORIZON), _MAX_HORIZON)
        elif speed.samples and behind > noise:  # long enough that a wait would show
            self._learn_lanes(ahead, (seconds - alone) / noise)

    def _learn_lanes(self, ahead: int, lateness: float) -> None:
        lanes = self.lanes
        if lateness > 1 and (lanes is None or ahead < lanes):
            self.lanes = ahead if lanes is None else (ahead + lanes) // 2
            self._probe_every = self._until_probe = _FIRST_PROBE
        elif lateness < 0.5 and lanes is not None and ahead >= lanes:
            self.lanes = lanes + 1
            self._probe_every, self._until_probe = _FIRST_PROBE, 0
