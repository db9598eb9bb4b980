"""A worker's speed between and beyond the points of its profile."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from disagg_server.planner.profile.model import DecodePoint, Profile

MAX_EXTRAPOLATION = 1.1  # reports warn beyond this multiple of a profile's last point

_LARGEST_BATCH = 1 << 16
# Where a profile does not give `max_num_tokens`: the default of our torch engine and TensorRT-LLM.
_MAX_NUM_TOKENS = 8192
_UNBATCHED_ENGINES = ("cpu", "sim")
_LEAST_GAIN = 0.1  # of a burst over single short prompts, to count as batching and not as noise


class _Line:
    """Monotonic linear interpolation. A measurement below an earlier one is taken as noise."""

    def __init__(self, points: Iterable[tuple[float, float]]) -> None:
        by_x: dict[float, list[float]] = defaultdict(list)
        for x, y in points:
            by_x[x].append(y)
        self.xs = sorted(by_x)
        pools: list[list[float]] = []
        for x in self.xs:
            pools.append([fmean(by_x[x])])
            while len(pools) > 1 and fmean(pools[-2]) > fmean(pools[-1]):
                pools[-2:] = [pools[-2] + pools[-1]]
        self.ys = [fmean(pool) for pool in pools for _ in pool]

    def __call__(self, x: float) -> float:
        """Level before the first point. After the last it keeps its slope."""
        xs, ys = self.xs, self.ys
        if x <= xs[0] or len(xs) == 1:
            return ys[0]
        right = min(bisect_left(xs, x), len(xs) - 1)
        slope = (ys[right] - ys[right - 1]) / (xs[right] - xs[right - 1])
        return ys[right] + slope * (x - xs[right])


class _PromptCost:
    """Seconds against prompt length. It is a power law in places, so the line is through logs."""

    def __init__(self, points: Iterable[tuple[int, float]]) -> None:
        self._logs = line = _Line((math.log(tokens), math.log(time)) for tokens, time in points)
        (self._first, self._last), (low, self._high) = (
            (math.exp(values[0]), math.exp(values[-1])) for values in (line.xs, line.ys)
        )
        # Attention makes a token's cost grow linearly with the prompt, so we extrapolate that
        # cost from the last two points. This share of the last point's time is quadratic.
        self._quadratic = 0.0
        if len(line.xs) > 1:
            length, time = (math.exp(values[-2] - values[-1]) for values in (line.xs, line.ys))
            self._quadratic = min(max((1 - time / length) / (1 - length), 0), 1)
        slope = low / self._first
        if len(line.xs) > 1:
            slope = min((math.exp(line.ys[1]) - low) / (math.exp(line.xs[1]) - self._first), slope)
        self._fixed, self._slope = low - slope * self._first, slope
        self._known: dict[int, float] = {}  # every replay asks for the same lengths

    def __call__(self, tokens: int, cached: int) -> float:
        if not cached:
            return self._cold(tokens)
        rest = self._cold(tokens) - self._cold(cached) + self._fixed
        return max(rest, self._cold(tokens - cached))

    def _cold(self, tokens: int) -> float:
        if tokens not in self._known:
            self._known[tokens] = self._uncached(tokens)
        return self._known[tokens]

    def _uncached(self, tokens: int) -> float:
        if tokens <= self._first:
            return self._fixed + self._slope * tokens
        if tokens >= self._last:
            ratio = tokens / self._last
            return self._high * ratio * (1 + self._quadratic * (ratio - 1))
        return math.exp(self._logs(math.log(tokens)))


class _StepCost:
    """Seconds against batch size and context length."""

    def __init__(self, points: Sequence[DecodePoint]) -> None:
        sweeps: dict[int, list[DecodePoint]] = defaultdict(list)
        for point in sorted(points, key=lambda each: each.prompt_tokens):
            sweeps[point.prompt_tokens].append(point)
        self._sweeps = [
            (
                fmean(each.context_tokens for each in sweep),
                _Line((each.concurrency, each.inter_token_seconds) for each in sweep),
            )
            for sweep in sweeps.values()
        ]
        self._by_size: dict[int, _Line] = {}

    def __call__(self, batch_size: int, context: float) -> float:
        if batch_size not in self._by_size:
            self._by_size[batch_size] = self._across_sweeps(batch_size)
        return self._by_size[batch_size](context)

    def _across_sweeps(self, size: int) -> _Line:
        return _Line((at, self._in_sweep(n, size)) for n, (at, _) in enumerate(self._sweeps))

    def _in_sweep(self, number: int, size: float) -> float:
        line = self._sweeps[number][1]
        end, last = line.xs[-1], line.ys[-1]
        if size <= end:
            return line(size)
        if number:
            # A further sequence costs at least what it did with a shorter context.
            growth = self._in_sweep(number - 1, size) - self._in_sweep(number - 1, end)
            return max(line(size), last + growth)
        # One point says nothing of what batching gains.
        return line(size) if len(line.xs) > 1 else last * size / end


class Curves:
    """A profile as the `Speeds` of a simulated worker. It needs the phase that is asked of it.

    A profile times each prompt length twice: alone, and in a burst. The burst gives the worker's
    time for each prompt. What a prompt takes beyond that alone is split between a step's overhead
    and a delay outside the engine. So a replay reproduces both measurements, with no fitting.
    """

    def __init__(self, name: str, profile: Profile, max_num_tokens: int | None = None) -> None:
        """`max_num_tokens` overrides the one that the worker was launched with."""
        self.name = name
        self.profile = profile
        self.worker = worker = profile.worker
        if prefill := profile.prefill:
            self.first_token_seconds = _PromptCost(
                (each.prompt_tokens, each.first_token_seconds) for each in prefill
            )
            self._busy = _PromptCost(
                (
                    at.prompt_tokens,
                    min(at.prompt_tokens / at.tokens_per_second, at.first_token_seconds),
                )
                for at in prefill
            )
        self._step = _StepCost(profile.decode)
        self._shortest_prompt = min((each.prompt_tokens for each in prefill), default=0)
        self.measured_prompt = max((each.prompt_tokens for each in prefill), default=0)
        self.measured_context = max((each.context_tokens for each in profile.decode), default=0)
        self.measured_batch = max((each.concurrency for each in profile.decode), default=0)
        self.measured_tokens = max(
            (each.concurrency * each.context_tokens for each in profile.decode), default=0
        )
        # If the KV capacity is unknown, the prefix cache is only as large as the profile showed.
        self.cache_tokens = worker.kv_tokens or max(self.measured_tokens, self.measured_prompt)
        args = worker.launch.args if worker.launch else {}
        settings = args.get("kv_cache_config")
        if isinstance(settings, dict) and settings.get("enable_block_reuse") is False:
            self.cache_tokens = 0
        self.kv_tokens = worker.kv_tokens
        self.max_batch_size = worker.max_batch_size
        self.max_num_tokens: int | None = None
        if self._batches_prompts():
            launched = args.get("max_num_tokens")
            known = launched if isinstance(launched, int) and launched > 0 else None
            self.max_num_tokens = max_num_tokens or known or _MAX_NUM_TOKENS
            self._most_overhead = self._excess(self._shortest_prompt, 0)

    def _batches_prompts(self) -> bool:
        # Data-parallel ranks gain by running prompts side by side, and not by batching them.
        if self.worker.engine in _UNBATCHED_ENGINES or self.worker.attention_ranks > 1:
            return False
        tokens = self._shortest_prompt
        return tokens > 0 and self._excess(tokens, 0) >= _LEAST_GAIN * self._busy(tokens, 0)

    def prefill_seconds(self, tokens: int, cached: int) -> float:
        return self._busy(tokens, cached)

    def prefill_overhead(self, step_tokens: int) -> float:
        """A small step takes longer for each token: it still has to read all the weights."""
        if self.max_num_tokens is None:
            return 0.0
        # The burst ran in full steps, so its times include the overhead of those.
        unused = 1 - step_tokens / self.max_num_tokens
        return min(self._excess(step_tokens, 0), self._most_overhead) * unused

    def prefill_delay(self, tokens: int, cached: int) -> float:
        last_step = (tokens - cached - 1) % (self.max_num_tokens or tokens) + 1
        return max(self._excess(tokens, cached) - self.prefill_overhead(last_step), 0.0)

    def _excess(self, tokens: int, cached: int) -> float:
        """How much longer a prompt takes alone than it adds to a burst."""
        return max(self.first_token_seconds(tokens, cached) - self._busy(tokens, cached), 0.0)

    def step_seconds(self, batch_size: int, batch_tokens: float) -> float:
        return self._step(batch_size, batch_tokens / batch_size)

    def decode_tokens_per_second(self, context: float, step_limit: float) -> float:
        """Of the largest batch that fits and keeps to the limit, or else of one sequence."""

        def too_large(size: int) -> bool:
            return (
                size > (self.max_batch_size or math.inf)
                or size * context > (self.kv_tokens or math.inf)
                or self._step(size, context) > step_limit
            )

        size = max(bisect_left(range(1, _LARGEST_BATCH + 1), True, key=too_large), 1)
        return size / self._step(size, context)
