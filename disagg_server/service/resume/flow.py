"""The attempts of a job that continues a cut stream."""

from collections.abc import Awaitable

from disagg_server.service.at_once import AtOnceFlow
from disagg_server.service.in_turn import InTurnFlow
from disagg_server.service.job import Job


class ResumingFlow:
    """Wraps a flow of two legs. Any job but a continuation passes straight through."""

    def __init__(self, flow: InTurnFlow | AtOnceFlow) -> None:
        self._flow = flow

    def attempt(self, job: Job) -> Awaitable[None]:
        return self._flow.attempt(job)

    def clean_up(self, job: Job) -> None:
        self._flow.clean_up(job)
