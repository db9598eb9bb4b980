"""A simulated worker: steps of prefill, and a batch that decodes while there are none."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from disagg_server.planner.simulator.cache import BlockCache
from disagg_server.planner.simulator.clock import SimClock, Timer
from disagg_server.planner.simulator.speeds import Speeds
from disagg_server.planner.trace.model import TraceRequest


@dataclass(eq=False, slots=True)
class _Sequence:
    request: TraceRequest
    tokens: int  # its mean length while it decodes, which stands for its cost and its memory
    done: Callable[[], None]
    joined: Callable[[], None] | None


class DecodeBatch:
    """Sequences that each gain a token with every step. Only joining and leaving are events."""

    def __init__(
        self, model: Speeds, cache: BlockCache, clock: SimClock, freed: Callable[[], None]
    ) -> None:
        """`freed` is called when a sequence has given up its memory."""
        self.peak_size = 0
        self.waiting: deque[_Sequence] = deque()  # for a place in the batch, or for KV memory
        self._model = model
        self._max_size = model.max_batch_size or math.inf
        self._cache = cache
        self._clock = clock
        self._freed = freed
        self._order = itertools.count()
        self._running: list[tuple[float, int, _Sequence]] = []  # a heap, by their last step
        self._tokens = 0
        self._steps = self._counted_at = self._step_seconds = 0.0
        self._stalled = False
        self._timer: Timer | None = None

    def add(
        self,
        request: TraceRequest,
        done: Callable[[], None],
        joined: Callable[[], None] | None = None,
    ) -> Callable[[], None]:
        """Decode all but the request's first token. Returns a function that aborts it."""
        self._count_steps()
        tokens = request.prompt_tokens + request.output_tokens // 2
        self.waiting.append(sequence := _Sequence(request, tokens, done, joined))
        self._schedule()
        return partial(self._abort, sequence)

    def _abort(self, sequence: _Sequence) -> None:
        self._count_steps()
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        else:
            self._running = [each for each in self._running if each[2] is not sequence]
            heapq.heapify(self._running)
            self._tokens -= sequence.tokens
            self._cache.release(sequence.request, sequence.tokens)
        self._schedule()
        self._freed()

    def stall(self, stalled: bool) -> None:
        if stalled != self._stalled:
            self._stalled = stalled
            if self._running or self.waiting:
                self._count_steps()
                self._schedule()

    def _count_steps(self) -> None:
        now = self._clock.time()
        if self._timer is not None and self._step_seconds:
            self._steps += (now - self._counted_at) / self._step_seconds
        self._counted_at = now

    def _schedule(self) -> None:
        running, waiting, cache = self._running, self.waiting, self._cache
        while waiting and len(running) < self._max_size:
            request, tokens, joined = waiting[0].request, waiting[0].tokens, waiting[0].joined
            if running and not cache.fits(request, tokens):
                break
            cache.acquire(request, tokens)
            last_step = self._steps + (request.output_tokens - 1)
            heapq.heappush(running, (last_step, next(self._order), waiting.popleft()))
            self._tokens += tokens
            self.peak_size = max(self.peak_size, len(running))
            if joined is not None:
                self._clock.call_at(self._clock.time(), joined)
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if running and not self._stalled:
            self._step_seconds = self._model.step_seconds(len(running), self._tokens)
            left = (running[0][0] - self._steps) * self._step_seconds
            self._timer = self._clock.call_at(self._clock.time() + left, self._finish)

    def _finish(self) -> None:
        self._steps, _, sequence = heapq.heappop(self._running)
        self._tokens -= sequence.tokens
        self._counted_at = self._clock.time()
        self._cache.release(sequence.request, sequence.tokens)
        self._schedule()
        self._freed()
        sequence.done()


@dataclass(eq=False, slots=True)
class _Prefill:
    request: TraceRequest
    queued_tokens: int  # what was not cached when it came
    done: Callable[[int], None]
    # These are set when its first step starts.
    begun: bool = False
    cached: int = 0
    tokens_left: int = 0
    seconds_left: float = 0.0


class SimWorker:
    """A worker that prefills in order of arrival, as an engine with chunked prefill does.

    A step takes the waiting prompts up to `max_num_tokens`, and cuts the last one short. The
    prompts that a step completes all get their first token at its end. A model with no
    `max_num_tokens` computes one whole prompt in each step.
    """

    def __init__(self, model: Speeds, cache: BlockCache, clock: SimClock) -> None:
        self.cache = cache
        self.batch = DecodeBatch(model, cache, clock, self._start_step)
        self.queued_tokens = 0  # of its unfinished prompts: what was not cached when each came
        self.model = model
        self._clock = clock
        self._prompts: deque[_Prefill] = deque()
        self._stepping = False
        self._step_ends_at = 0.0

    def prefill(self, request: TraceRequest, done: Callable[[int], None]) -> Callable[[], None]:
        """`done` is given the tokens that came from the cache. Returns a function that aborts it.

        A prompt that the worker has begun is computed all the same.
        """
        uncached = request.prompt_tokens - self.cache.hit(request)
        self.queued_tokens += uncached
        self._prompts.append(prompt := _Prefill(request, uncached, done))
        self._start_step()
        return partial(self._abort, prompt)

    def queued_seconds(self) -> float:
        """Of prefill, with what is left of the step under way."""
        return max(self._step_ends_at - self._clock.time(), 0) + sum(
            each.seconds_left
            if each.begun
            else self.model.prefill_seconds(
                tokens := each.request.prompt_tokens, tokens - each.queued_tokens
            )
            for each in self._prompts
        )

    def _abort(self, prompt: _Prefill) -> None:
        if not prompt.begun and prompt in self._prompts:
            self._prompts.remove(prompt)
            self.queued_tokens -= prompt.queued_tokens

    def _start_step(self) -> None:
        if self._stepping:
            return
        model = self.model
        budget = model.max_num_tokens or math.inf
        most = model.max_batch_size if model.max_num_tokens else 1
        tokens, seconds, completed = 0, 0.0, 0
        for prompt in itertools.islice(self._prompts, most):
            if tokens >= budget or not (prompt.tokens_left or self._admit(prompt)):
                break
            chunk = int(min(prompt.tokens_left, budget - tokens))
            chunk_seconds = prompt.seconds_left * (chunk / prompt.tokens_left)
            prompt.tokens_left -= chunk
            prompt.seconds_left -= chunk_seconds
            tokens += chunk
            seconds += chunk_seconds
            completed += not prompt.tokens_left
        self._stepping = tokens > 0
        self.batch.stall(self._stepping)
        if self._stepping:
            end = self._step_ends_at = self._clock.time() + seconds + model.prefill_overhead(tokens)
            self._clock.call_at(end, partial(self._end_step, completed))

    def _admit(self, prompt: _Prefill) -> bool:
        """Give a prompt its KV memory, unless there is too little or a sequence waits for it."""
        request, cache, tokens = prompt.request, self.cache, prompt.request.prompt_tokens
        if cache.holds_running and (self.batch.waiting or not cache.fits(request, tokens)):
            return False
        # The cache is read only now, so that a prompt finds what those ahead of it computed.
        prompt.begun, prompt.cached = True, cache.hit(request)
        cache.acquire(request, tokens)
        prompt.tokens_left = tokens - prompt.cached
        prompt.seconds_left = self.model.prefill_seconds(tokens, prompt.cached)
        return True

    def _end_step(self, completed: int) -> None:
        prompts = [self._prompts.popleft() for _ in range(completed)]
        for prompt in prompts:
            self.queued_tokens -= prompt.queued_tokens
            self.cache.release(prompt.request, prompt.request.prompt_tokens)
        self._stepping = False
        self._start_step()
        for prompt in prompts:
            if delay := self.model.prefill_delay(prompt.request.prompt_tokens, prompt.cached):
                self._clock.call_at(self._clock.time() + delay, partial(prompt.done, prompt.cached))
            else:
                prompt.done(prompt.cached)
