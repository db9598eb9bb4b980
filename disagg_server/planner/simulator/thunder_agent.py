"""ThunderAgent (arXiv 2602.13692), as a baseline: it admits conversations, and not requests.

Each conversation's tokens count against one prefill worker's cache, also between its turns. When a
cache is nearly full, the smallest are paused, and their next turns wait until they fit somewhere.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from disagg_server.common.clock import Clock
from disagg_server.planner.simulator.baselines import LeastTokenWork, SimRoutingRequest
from disagg_server.planner.simulator.workers import SimWorker
from disagg_server.planner.trace.model import TraceRequest
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.worker import Worker

_INTERVAL = 5.0
_PAUSE_ABOVE, _PAUSE_DOWN_TO, _RESUME_BELOW = 0.95, 0.8, 0.85

_tokens = attrgetter("tokens")


@dataclass(eq=False)
class _Program:
    tokens: int = 0
    worker: Worker | None = None  # None while it is paused
    running: int = 0
    since: float = 0.0  # when its last turn ended, or began to wait
    waiting: list[Callable[[], None]] = field(default_factory=list)


class ThunderAgent(LeastTokenWork):
    """A request that is in no conversation goes by the least work."""

    def __init__(
        self, workers: Mapping[Worker, SimWorker], args: Mapping[str, Any], clock: Clock
    ) -> None:
        super().__init__(workers, args, clock)
        self._programs: dict[int, _Program] = {}
        self._ticking = False
        self._max_wait: float = args.get("max_wait_seconds", 1800)
        self._overcommit: float = args.get("overcommit", 1)
        # Its clients say when a conversation ends, and a trace's do not.
        self._ends_after: float = args.get("idle_seconds", 61)

    def admit(self, request: TraceRequest, start: Callable[[], None]) -> None:
        if request.conversation is None:
            start()
            return
        program = self._programs.setdefault(request.conversation, _Program())
        if not program.waiting:
            program.since = self._clock.time()
        program.tokens = request.prompt_tokens
        program.waiting.append(start)
        self._resume([program])
        if not self._ticking:
            self._ticking = True
            self._clock.call_at(self._clock.time() + _INTERVAL, self._tick)

    def ended(self, request: TraceRequest) -> None:
        if request.conversation is not None:
            program = self._programs[request.conversation]
            program.running, program.since = program.running - 1, self._clock.time()

    def choose(self, request: RoutingRequest, candidates: Sequence[Worker]) -> Worker:
        assert isinstance(request, SimRoutingRequest)
        conversation = request.traced.conversation
        worker = None if conversation is None else self._programs[conversation].worker
        return worker if worker and worker in candidates else super().choose(request, candidates)

    def _share(self, worker: Worker, more: int = 0) -> float:
        own = sum(each.tokens for each in self._programs.values() if each.worker is worker)
        return (own + more) / (self._overcommit * self._workers[worker].model.cache_tokens or 1)

    def _resume(self, programs: Sequence[_Program]) -> None:
        for program in sorted(programs, key=_tokens):
            if program.worker is None:
                emptiest = min(self.pool_workers, key=self._share)
                overdue = self._clock.time() - program.since >= self._max_wait
                if not overdue and self._share(emptiest, program.tokens) > _RESUME_BELOW:
                    continue
                program.worker = emptiest
            starts, program.waiting = program.waiting, []
            program.running += len(starts)
            for start in starts:
                start()

    def _tick(self) -> None:
        now = self._clock.time()
        self._programs = {
            number: each
            for number, each in self._programs.items()
            if each.running or each.waiting or now - each.since < self._ends_after
        }
        for worker in self.pool_workers:
            if self._share(worker) > _PAUSE_ABOVE:
                self._pause_on(worker)
        self._resume([each for each in self._programs.values() if each.waiting])
        self._ticking = any(each.waiting for each in self._programs.values())
        if self._ticking:
            self._clock.call_at(now + _INTERVAL, self._tick)

    def _pause_on(self, worker: Worker) -> None:
        idle = (
            each for each in self._programs.values() if each.worker is worker and not each.running
        )
        for program in sorted(idle, key=_tokens):
            if self._share(worker) > _PAUSE_DOWN_TO:
                program.worker = None
