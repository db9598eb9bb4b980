"""Capacity: the highest speed, or the most conversations, at which latency targets hold."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from disagg_server.planner.simulator.cluster import prefill_section
from disagg_server.planner.simulator.replay import ON_TIME_PERCENT, Outcome, Simulator, percentile

# Speeds are tried on a fixed grid, about 0.5% apart, so that policies are measured alike.
_STEPS_PER_DOUBLING = 128
_FIRST_STRIDE = _STEPS_PER_DOUBLING // 2
_LIMIT = 20 * _STEPS_PER_DOUBLING
# A count of conversations is found to within 2%, which is less than replays differ by chance.
_FIRST_GROWTH, _PRECISION = 1.25, 1.02
# A few cache misses can fail one count by chance, so these multiples of the result must fail too.
_CONFIRMING = (1.15, 1.1, 1.05)
MAX_CONVERSATIONS = 20_000


class Targets(NamedTuple):
    """The latencies that capacity is held to, in seconds."""

    first_token: float
    percent: float = ON_TIME_PERCENT  # of requests, for `first_token` and `inter_token`
    inter_token: float | None = None
    first_token_p99: float | None = None

    def met_by(self, outcome: Outcome) -> bool:
        return self.worst_ratio(outcome) <= 1

    def worst_ratio(self, outcome: Outcome) -> float:
        """The highest ratio of a latency to its target."""
        limits = (
            (outcome.first_token, self.percent, self.first_token),
            (outcome.inter_token, self.percent, self.inter_token),
            (outcome.first_token, 99, self.first_token_p99),
        )
        ratios = (percentile(times, at) / most for times, at, most in limits if times and most)
        return max(ratios, default=0.0)


def find_capacity(
    simulator: Simulator, target: float | Targets, tried: Callable[[], object] = lambda: None
) -> float:
    """0 if no load is light enough, and infinity if none is too heavy. `tried` marks progress.

    It counts conversations if the simulator's loop does, and starts from that loop's number.
    """
    targets = target if isinstance(target, Targets) else Targets(target)

    def meets(load: float) -> bool:
        if targets.inter_token or targets.first_token_p99:
            met = targets.met_by(simulator.replay(load, inter_token=bool(targets.inter_token)))
        else:
            met = simulator.meets(load, targets.first_token, targets.percent)
        tried()
        return met

    if simulator.loop and simulator.loop.concurrency:
        return _most_conversations(meets, simulator.loop.concurrency)
    return _highest_speed(lambda step: meets(_speed(step)), _guess(simulator))


def _most_conversations(meets: Callable[[int], bool], count: int) -> float:
    meets = cache(meets)
    while 0 < (good := _bisect_conversations(meets, count)) < math.inf:
        higher = (min(math.ceil(good * factor), MAX_CONVERSATIONS) for factor in _CONFIRMING)
        if not (count := next(filter(meets, higher), 0)):
            break
    return good


def _bisect_conversations(meets: Callable[[int], bool], count: int) -> float:
    good, bad, growth = 0, math.inf, _FIRST_GROWTH
    while bad > max(good + 1, good * _PRECISION):
        if meets(count):
            good = count
        else:
            bad = count
        if good >= MAX_CONVERSATIONS:
            return math.inf
        if bad == math.inf:
            count = min(math.ceil(good * growth), MAX_CONVERSATIONS)
        else:
            count = int((good + bad) // 2) if good else max(int(bad / growth), 1)
        growth = min(growth * growth, 2)
    return good


def _highest_speed(meets: Callable[[int], bool], near: int) -> float:
    # Stride away from a guess until the answer changes, then bisect.
    at_guess = meets(near)
    stride = _FIRST_STRIDE if at_guess else -_FIRST_STRIDE
    while meets(far := _clamp(near + stride)) == at_guess:
        if abs(far) == _LIMIT:
            return math.inf if at_guess else 0.0
        near, stride = far, 2 * stride
    good, bad = sorted((near, far))
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if meets(middle) else (good, middle)
    return _speed(good)


def _speed(step: int) -> float:
    return math.pow(2, step / _STEPS_PER_DOUBLING)


def _clamp(step: int) -> int:
    return min(max(step, -_LIMIT), _LIMIT)


def _guess(simulator: Simulator) -> int:
    """Where, with no reuse, the context workers would be busy two thirds of the time."""
    scenario, trace = simulator.scenario, simulator.trace
    work = sum(scenario.context.prefill_seconds(each.prompt_tokens, 0) for each in trace.requests)
    available = trace.duration * prefill_section(scenario.config).num_instances * 2 / 3
    if not work or not available:
        return 0
    return _clamp(round(_STEPS_PER_DOUBLING * math.log2(available / work)))
