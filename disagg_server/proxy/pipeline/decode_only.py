"""One leg: a generation worker does all the work."""

from collections.abc import Callable

from disagg_server.common.core.request import Request
from disagg_server.proxy.dialects.base import Leg
from disagg_server.proxy.pipeline.dispatcher import LegDispatcher, deliver, generated
from disagg_server.proxy.pipeline.job import Job
from disagg_server.proxy.pipeline.relay import Relay


class DecodeOnlyFlow:
    def __init__(self, legs: LegDispatcher, make_leg: Callable[[Request], Leg]) -> None:
        self._legs = legs
        self._make_leg = make_leg

    async def attempt(self, job: Job) -> None:
        job.context_address = None
        lease = self._legs.generation_lease(job)
        with lease:
            call = self._legs.call_generation(job, lease, self._make_leg(job.request), None)
            answer = await generated(job, call)
            self._legs.computed(
                lease, call, answer.usage_chunk if isinstance(answer, Relay) else answer
            )
        deliver(job, answer, None)

    def clean_up(self, job: Job) -> None:
        """No KV is held anywhere."""
