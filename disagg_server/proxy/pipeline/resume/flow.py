"""The attempts of a job that continues a cut stream."""

from collections.abc import Awaitable

from disagg_server.common.core.errors import ApiError, drop_tracebacks
from disagg_server.proxy.health.failure import LegFailed
from disagg_server.proxy.pipeline.concurrent import ConcurrentFlow
from disagg_server.proxy.pipeline.job import Job
from disagg_server.proxy.pipeline.resume.plan import DIVERGED
from disagg_server.proxy.pipeline.resume.resumption import Resumption
from disagg_server.proxy.pipeline.sequential import SequentialFlow


class ResumingFlow:
    """Wraps a flow of two legs. Any job but a continuation passes straight through."""

    def __init__(self, flow: SequentialFlow | ConcurrentFlow) -> None:
        self._flow = flow

    def attempt(self, job: Job) -> Awaitable[None]:
        if job.resumption is None:
            return self._flow.attempt(job)
        return self._try_plans(job, job.resumption)

    def clean_up(self, job: Job) -> None:
        self._flow.clean_up(job)

    async def _try_plans(self, job: Job, resumption: Resumption) -> None:
        """A plan that does not hold is no worker's failure, so the next one costs no retry."""
        while True:
            try:
                return await self._flow.attempt(job)
            except (LegFailed, ApiError) as failure:
                error = failure.error if isinstance(failure, LegFailed) else failure
                if error.code != DIVERGED:
                    raise
                drop_tracebacks(failure)
            self._flow.clean_up(job)
            job.request, job.sink = await resumption.fall_back(error)
            job.relay = job.prompt = None  # both were of the last plan's request
            job.name_handoff(unique=True)
