"""All the replays that compare policies on one trace."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from disagg_server.common.config.routers import ROUTER_TYPES
from disagg_server.planner.parallel import run_all
from disagg_server.planner.simulator.capacity import Targets, find_capacity
from disagg_server.planner.simulator.closed_loop import ClosedLoop
from disagg_server.planner.simulator.cluster import Scenario
from disagg_server.planner.simulator.curves import Curves
from disagg_server.planner.simulator.replay import ON_TIME_PERCENT, Outcome, Simulator, percentile
from disagg_server.planner.simulator.speeds import WorkerModel
from disagg_server.planner.trace.model import Trace
from disagg_server.proxy.routing import plugins

# Shares of its capacity at which a policy is replayed, to draw its curve.
_CURVE = (0.25, 0.6, 0.85, 1.15)
_USUAL_SEARCH = 10  # replays


@contextmanager
def _each_plugin_failure_logged_once() -> Iterator[None]:
    """Every replay makes new instances of the plugins, and each would log its first failure."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in seen
        seen.add(record.getMessage())
        return new

    plugins.log.addFilter(is_new)
    try:
        yield
    finally:
        plugins.log.removeFilter(is_new)


@dataclass(frozen=True)
class PolicyResult:
    """What the replays showed of one policy."""

    policy: str
    at_speed: Outcome | None
    capacity: float | None  # None if it was not looked for
    at_capacity: Outcome | None  # None too, if that is 0 or has no limit
    curve: Sequence[
        tuple[float, float]
    ]  # replay speeds, each with its first token at the percentile


@dataclass(frozen=True)
class Study:
    """A comparison of policies on one trace: at one speed, and each at its own capacity."""

    scenario: Scenario[WorkerModel | Curves]
    trace: Trace
    policies: Sequence[str]
    speed: float | None = 1.0  # at which all are replayed alike, as `ClosedLoop.at` takes it
    target: float | None = 2.0  # seconds to the first token. None: no search for capacity
    curves: bool = True
    percent: float = ON_TIME_PERCENT
    inter_token_target: float | None = None
    p99_target: float | None = None
    loop: ClosedLoop | None = None

    @property
    def targets(self) -> Targets | None:
        if self.target is None:
            return None
        return Targets(self.target, self.percent, self.inter_token_target, self.p99_target)

    @property
    def counts_conversations(self) -> bool:
        """Whether a load is a number of conversations, and not a speed."""
        return bool(self.loop and self.loop.concurrency)

    @property
    def steps(self) -> int:
        """How often `run` reports progress."""
        return len(self.policies) * self._steps_each

    @property
    def _steps_each(self) -> int:
        return 1 if self.target is None else 2 + _USUAL_SEARCH + self.curves * len(_CURVE)

    def run(
        self, jobs: int = 1, progress: Callable[[], object] = lambda: None
    ) -> list[PolicyResult]:
        """In the order of `policies`. The findings do not depend on `jobs`."""
        indexed = [name for name, kind in ROUTER_TYPES.items() if kind.indexed]
        slowest_first = sorted(self.policies, key=lambda policy: policy not in indexed)
        tasks = [partial(self._examine, policy) for policy in slowest_first]
        found = dict(zip(slowest_first, run_all(tasks, jobs, progress), strict=True))
        return [found[policy] for policy in self.policies]

    @_each_plugin_failure_logged_once()
    def _examine(self, policy: str, progress: Callable[[], object]) -> PolicyResult:
        # A search is not always of the usual length, and the last step is kept for the end.
        steps = iter(range(self._steps_each - 1))

        def step() -> None:
            if next(steps, None) is not None:
                progress()

        simulator = Simulator(self.scenario.with_policy(policy), self.trace, loop=self.loop)
        at_speed = None if self.speed is None else simulator.replay(self.speed)
        step()
        capacity = self.targets and find_capacity(simulator, self.targets, step)
        at_capacity, curve = None, {}
        if capacity and capacity < math.inf:
            at_capacity = simulator.replay(capacity)
            curve[capacity] = percentile(at_capacity.first_token, self.percent)
        for share in _CURVE if self.curves and capacity is not None else ():
            speed = share * (at_capacity.speed if at_capacity else self.speed or 1)
            speed = math.ceil(speed) if self.counts_conversations else speed
            first_token = simulator.replay(speed, inter_token=False).first_token
            curve[speed] = percentile(first_token, self.percent)
            step()
        for _ in (*steps, None):
            progress()
        return PolicyResult(policy, at_speed, capacity, at_capacity, sorted(curve.items()))
