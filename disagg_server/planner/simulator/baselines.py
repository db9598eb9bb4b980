"""Published rules to compare ours with. Each sees the workers' true caches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from disagg_server.common.clock import Clock
from disagg_server.planner.simulator.workers import SimWorker
from disagg_server.planner.trace.model import TraceRequest
from disagg_server.proxy.routing.policies import Policy
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.worker import Worker


class SimRoutingRequest(RoutingRequest, kw_only=True):
    """It also carries the trace's request, with which a baseline looks into true caches."""

    traced: TraceRequest


class Baseline(Policy, ABC):
    """A published routing rule, which only the simulator can run."""

    def __init__(
        self, workers: Mapping[Worker, SimWorker], args: Mapping[str, Any], clock: Clock
    ) -> None:
        """`args` are the router's and the scenario's. The rule's own defaults fill the rest."""
        super().__init__()
        self.pool_workers: Sequence[Worker] = ()  # set once its pool is made
        self._args = args
        self._clock = clock
        self._workers = workers
        self._tokens_per_block: int = args.get("tokens_per_block", 32)
        self._max_batch_size: int = args.get("max_batch_size", 64)
        self._load_weight: float = args.get("load_weight", 0.25)
        self._load_cap: float = args.get("load_cap", math.inf)

    def admit(self, request: TraceRequest, start: Callable[[], None]) -> None:
        """Call `start` when the request may be routed."""
        start()

    def ended(self, request: TraceRequest) -> None:
        """Its answer is complete."""

    def costs(self, request: RoutingRequest, candidates: Sequence[Worker]) -> list[float]:
        assert isinstance(request, SimRoutingRequest)
        traced, workers = request.traced, self._workers
        return [
            self._cost(worker, traced.prompt_tokens, workers[worker].cache.hit(traced))
            for worker in candidates
        ]

    @abstractmethod
    def _cost(self, worker: Worker, tokens: int, hit: int) -> float:
        """The lowest wins."""


class TrtllmOld(Baseline):
    """The share of the prompt that is cached, less the share of the batch that is taken."""

    def _cost(self, worker: Worker, tokens: int, hit: int) -> float:
        return worker.in_flight / self._max_batch_size - hit / tokens

    def pick(self, candidates: Sequence[Worker], costs: list[float]) -> Worker:
        return candidates[costs.index(min(costs))]


class TrtllmNew(Baseline):
    """Cached blocks, less a weight for each request. A trace has no messages for its chat pin."""

    def choose(self, request: RoutingRequest, candidates: Sequence[Worker]) -> Worker:
        limit = self._load_cap * self._max_batch_size
        return super().choose(request, [w for w in candidates if w.in_flight < limit] or candidates)

    def _cost(self, worker: Worker, tokens: int, hit: int) -> float:
        return self._load_weight * worker.in_flight - hit // self._tokens_per_block


class LeastTokenWork(Baseline):
    """The uncached tokens queued at a worker, plus this prompt's."""

    def _cost(self, worker: Worker, tokens: int, hit: int) -> float:
        return self._workers[worker].queued_tokens + tokens - hit


class LMetric(LeastTokenWork):
    """That work, times the worker's requests (arXiv 2603.15202)."""

    def _cost(self, worker: Worker, tokens: int, hit: int) -> float:
        return super()._cost(worker, tokens, hit) * (worker.in_flight + 1)


class LlmD(LeastTokenWork):
    """llm-d's default: the least work, among the workers that hold most of the prompt."""

    def choose(self, request: RoutingRequest, candidates: Sequence[Worker]) -> Worker:
        assert isinstance(request, SimRoutingRequest)
        traced, workers = request.traced, self._workers
        least_hit = self._args.get("affinity_threshold", 0.8) * traced.prompt_tokens
        holders = [each for each in candidates if workers[each].cache.hit(traced) >= least_hit]
        if holders:
            own, least = (min(workers[w].queued_tokens for w in ws) for ws in (holders, candidates))
            if own - least <= self._args.get("max_penalty_seconds", 18) * 15_928:
                candidates = holders
        return super().choose(request, candidates)


class SMetric(Baseline):
    """A later turn stays with its cache if that meets a TTFT target (arXiv 2607.08565).

    Any other goes by the predicted TTFT, times the worker's requests.
    """

    @cached_property
    def _seen(self) -> set[int]:
        return set()

    def choose(self, request: RoutingRequest, candidates: Sequence[Worker]) -> Worker:
        assert isinstance(request, SimRoutingRequest)
        traced, tokens = request.traced, request.traced.prompt_tokens
        hits = {each: self._workers[each].cache.hit(traced) for each in candidates}
        implied = tokens * len(self._seen.intersection(traced.blocks)) / (len(traced.blocks) or 1)
        self._seen.update(traced.blocks)
        most = max(hits.values())
        holders = [each for each in candidates if hits[each] == most]
        holder = super().choose(request, holders)
        target = self._args.get("target_scale", 1) * (1 + 0.0625 * tokens / 1000)
        least_hit = self._args.get("hit_share", 0.5) * implied
        if most > least_hit and self._seconds(holder, tokens, most) <= target:
            return holder
        return super().choose(request, candidates)

    def _seconds(self, worker: Worker, tokens: int, hit: int) -> float:
        simulated = self._workers[worker]
        return simulated.queued_seconds() + simulated.model.prefill_seconds(tokens, hit)

    def _cost(self, worker: Worker, tokens: int, hit: int) -> float:
        return self._seconds(worker, tokens, hit) * (worker.in_flight + 1)
