"""Published rules to compare ours with. Each sees the workers' true caches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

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

    def __init__(self, workers: Mapping[Worker, SimWorker], args: Mapping[str, Any]) -> None:
        """`args` are the router's, with TensorRT-LLM's defaults for those left out."""
        super().__init__()
        self._workers = workers
        self._tokens_per_block: int = args.get("tokens_per_block", 32)
        self._max_batch_size: int = args.get("max_batch_size", 64)
        self._load_weight: float = args.get("load_weight", 0.25)
        self._load_cap: float = args.get("load_cap", math.inf)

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
