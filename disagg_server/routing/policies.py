"""Routing policies: each picks one worker for a request, at once and with no I/O."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Protocol

from disagg_server.config.models import Router
from disagg_server.core.request import Request
from disagg_server.routing.worker import Worker


class Policy(Protocol):
    def pick(self, request: Request, candidates: Sequence[Worker]) -> Worker:
        """`candidates` is never empty."""


class RoundRobin:
    def __init__(self) -> None:
        self._turn = -1

    def pick(self, request: Request, candidates: Sequence[Worker]) -> Worker:
        self._turn += 1
        return candidates[self._turn % len(candidates)]


class LoadBalancing:
    """The least loaded worker, by requests or by prompt length. Ties take turns."""

    def __init__(self, use_tokens: bool = False) -> None:
        self._load = attrgetter("bytes_in_flight" if use_tokens else "in_flight")
        self._ties = RoundRobin()

    def pick(self, request: Request, candidates: Sequence[Worker]) -> Worker:
        load = self._load
        least = min(map(load, candidates))
        return self._ties.pick(request, [found for found in candidates if load(found) == least])


def make_policy(router: Router) -> Policy:
    if router.type == "round_robin":
        return RoundRobin()
    return LoadBalancing(use_tokens=bool(router.args.get("use_tokens")))
