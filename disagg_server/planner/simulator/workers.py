"""A simulated worker: prompts one at a time, and a batch that decodes between them."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable
from functools import partial

from disagg_server.planner.simulator.cache import BlockCache
from disagg_server.planner.simulator.clock import SimClock, Timer
from disagg_server.planner.simulator.speeds import Speeds
from disagg_server.planner.trace.model import TraceRequest


class Batch:
    """Sequences that each gain a token with every step. Only joining and leaving are events."""

    def __init__(self, model: Speeds, clock: SimClock) -> None:
        self.peak_size = 0
        self._model = model
        self._clock = clock
        self._order = itertools.count()
        self._running: list[tuple[float, int, int, Callable[[], None]]] = []  # by their last step
        self._waiting: deque[tuple[int, int, Callable[[], None]]] = deque()
        self._tokens = 0
        self._steps = self._counted_at = self._step_seconds = 0.0
        self._stalled = False
        self._timer: Timer | None = None

    def add(self, steps: int, context: int, done: Callable[[], None]) -> None:
        """`context` is the sequence's mean length over its steps."""
        self._count_steps()
        self._waiting.append((steps, context, done))
        self._schedule()

    def stall(self, stalled: bool) -> None:
        self._stalled = stalled
        if self._running:
            self._count_steps()
            self._schedule()

    def _count_steps(self) -> None:
        now = self._clock.time()
        if self._timer is not None and self._step_seconds:
            self._steps += (now - self._counted_at) / self._step_seconds
        self._counted_at = now

    def _schedule(self) -> None:
        running, waiting, holds = self._running, self._waiting, self._model.holds
        while waiting and (not running or holds(len(running) + 1, self._tokens + waiting[0][1])):
            steps, context, done = waiting.popleft()
            heapq.heappush(running, (self._steps + steps, next(self._order), context, done))
            self._tokens += context
            self.peak_size = max(self.peak_size, len(running))
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if running and not self._stalled:
            self._step_seconds = self._model.step_seconds(len(running), self._tokens)
            left = (running[0][0] - self._steps) * self._step_seconds
            self._timer = self._clock.call_at(self._clock.time() + left, self._finish)

    def _finish(self) -> None:
        self._steps, _, context, done = heapq.heappop(self._running)
        self._tokens -= context
        self._counted_at = self._clock.time()
        self._schedule()
        done()


class SimWorker:
    """A worker on simulated time."""

    def __init__(self, model: Speeds, cache: BlockCache, clock: SimClock) -> None:
        self.cache = cache
        self.batch = Batch(model, clock)
        self.queued_tokens = 0  # of its unfinished prompts: what was not cached when each came
        self._model = model
        self._clock = clock
        self._prompts: deque[tuple[TraceRequest, int, Callable[[int], None]]] = deque()
        self._cached = 0  # of the first of them

    def prefill(self, request: TraceRequest, done: Callable[[int], None]) -> None:
        """`done` is given the tokens that came from the cache."""
        uncached = request.prompt_tokens - self.cache.hit(request)
        self.queued_tokens += uncached
        self._prompts.append((request, uncached, done))
        if len(self._prompts) == 1:
            self.batch.stall(True)
            self._start()

    def _start(self) -> None:
        # The cache is read only now, so that a prompt finds what those ahead of it computed.
        request = self._prompts[0][0]
        self._cached = self.cache.hit(request)
        seconds = self._model.prefill_seconds(request.prompt_tokens, self._cached)
        self._clock.call_at(self._clock.time() + seconds, self._finish)

    def _finish(self) -> None:
        (request, uncached, done), cached = self._prompts.popleft(), self._cached
        self.queued_tokens -= uncached
        self.cache.store(request)
        if self._prompts:
            self._start()
        else:
            self.batch.stall(False)
        if delay := self._model.prefill_delay(request.prompt_tokens, cached):
            self._clock.call_at(self._clock.time() + delay, partial(done, cached))
        else:
            done(cached)
