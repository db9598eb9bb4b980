"""How many requests a generation worker runs at once, learnt from how it answers.

No engine reports this alike, and KV memory may set a lower limit than `max_batch_size`.
"""

from collections import defaultdict
from dataclasses import dataclass
from math import inf, log

# An estimate holds for this long after its evidence, and then doubles in so many seconds.
_TRUSTED_SECONDS, _DOUBLING_SECONDS = 10.0, 30.0
_NOISE_SECONDS = 0.05
_SMOOTHING = 0.1
# Unstreamed answers are grouped by their worker's load, in steps of this factor.
_STEP, _MIN_SAMPLES, _SAMPLES_PER_ESTIMATE = 1.25, 8, 32


@dataclass(slots=True)
class _Throughput:
    """The unstreamed answers that began at about one load."""

    samples: int = 0
    tokens: float = 0.0  # each answer's, times its worker's load
    seconds: float = 0.0


class BatchSize:
    """One estimate for all the workers of a pool."""

    def __init__(self, declared: float | None, now: float) -> None:
        """`declared` is only a first estimate, since it may be for each of several ranks."""
        self.start_delay = 0.0  # the usual seconds from sending a stream's leg to its first output
        self._size = declared or inf
        self._seen_at = now
        self._timed_at = -inf  # when a stream last had to wait
        self._usual_tokens = 0.0
        self._largest = 0  # the highest load at which a stream has started at once
        self._by_load: defaultdict[int, _Throughput] = defaultdict(_Throughput)
        self._samples = 0

    def at(self, now: float) -> float:
        doublings = max(now - self._seen_at - _TRUSTED_SECONDS, 0) / _DOUBLING_SECONDS
        return float(self._size * 2 ** min(doublings, 30))

    def suffices(self, now: float) -> None:
        """The estimate holds nothing back, so there is no need to try a higher one."""
        self._size, self._seen_at = self.at(now), now

    def stream_started(self, now: float, delay: float, tokens: int, load: int, ended: int) -> None:
        """A stream's first output came `delay` after it joined `load - 1` others on a worker.

        If it was late, it waited for a place. The legs that `ended` meanwhile made that place, so
        the rest of the load is the batch.
        """
        if not self._usual_tokens:
            self.start_delay, self._usual_tokens = delay, max(tokens, 1)
        if not self._is_late(delay, tokens) or load == 1:
            self._largest = max(self._largest, load - ended)
            # Only a start that no other leg's end made way for is sure not to have waited.
            if not ended or delay < self.start_delay:
                self.start_delay += _SMOOTHING * (delay - self.start_delay)
                self._usual_tokens += _SMOOTHING * (max(tokens, 1) - self._usual_tokens)
            if load - ended > self.at(now):
                self._size, self._seen_at = load - ended, now
        elif ended:
            self._size, self._seen_at, self._timed_at = max(load - ended, 1), now, now

    def stream_waits(self, now: float, delay: float, tokens: int, load: int) -> None:
        """A stream has had no output for `delay`. At a load that has worked, that is a fault."""
        if 0 < self._largest < load <= self.at(now) and self._is_late(delay, tokens):
            self._size, self._seen_at, self._timed_at = load - 1, now, now

    def answer_ended(self, now: float, seconds: float, tokens: int, load: int) -> None:
        """An unstreamed answer hides its wait. But throughput stops rising once the batch is full.

        That is less exact, so it leaves a margin, and counts only while no stream has had to wait.
        """
        group = self._by_load[round(log(load, _STEP))]
        group.samples += 1
        group.tokens += tokens * load
        group.seconds += seconds
        self._samples += 1
        if self._samples % _SAMPLES_PER_ESTIMATE or now - self._timed_at < _TRUSTED_SECONDS:
            return
        rates = {
            _STEP**step: each.tokens / each.seconds
            for step, each in self._by_load.items()
            if each.samples >= _MIN_SAMPLES and each.seconds
        }
        best = max(rates.values(), default=0.0)
        full = min((load for load, rate in rates.items() if rate >= 0.9 * best), default=inf)
        if max(rates, default=0.0) >= 1.5 * full:
            self._size, self._seen_at = _STEP * full, now
            self._by_load.clear()
        elif self._samples % (64 * _SAMPLES_PER_ESTIMATE) == 0:
            self._by_load.clear()  # the workload may have changed

    def _is_late(self, delay: float, tokens: int) -> bool:
        usual = self.start_delay * max(tokens / self._usual_tokens, 1)
        return delay > 2 * usual + _NOISE_SECONDS
