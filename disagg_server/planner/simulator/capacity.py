"""Capacity: the highest replay speed at which enough first tokens are on time."""

import math
from collections.abc import Callable

from disagg_server.planner.simulator.cluster import prefill_section
from disagg_server.planner.simulator.replay import Simulator

# Speeds are tried on a fixed grid, about 0.5% apart, so that policies are measured alike.
_STEPS_PER_DOUBLING = 128
_FIRST_STRIDE = _STEPS_PER_DOUBLING // 2
_LIMIT = 20 * _STEPS_PER_DOUBLING


def find_capacity(
    simulator: Simulator, target: float, tried: Callable[[], object] = lambda: None
) -> float:
    """0 if no speed is slow enough, and infinity if none is too fast. `tried` marks progress."""

    def meets(step: int) -> bool:
        met = simulator.meets(_speed(step), target)
        tried()
        return met

    # Stride away from a guess until the answer changes, then bisect.
    near = _guess(simulator)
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
