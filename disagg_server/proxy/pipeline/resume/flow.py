"""Tries the plans for continuing a cut stream, one after the other."""

from collections.abc import Awaitable

from disagg_server.common.core.errors import ApiError, drop_tracebacks
from disagg_server.proxy.health.failure import LegFailed
from disagg_server.proxy.pipeline.concurrent import ConcurrentFlow
from disagg_server.proxy.pipeline.decode_only import AggregatedFlow
from disagg_server.proxy.pipeline.resume.plan import DIVERGED
from disagg_server.proxy.pipeline.resume.resumption import Resumption
from disagg_server.proxy.pipeline.sequential import SequentialFlow
from disagg_server.proxy.pipeline.state import Attempt


class ResumingFlow:
    """Wraps another flow. A request that has not been cut passes straight through."""

    def __init__(self, flow: SequentialFlow | ConcurrentFlow | AggregatedFlow) -> None:
        self._flow = flow

    def run(self, attempt: Attempt) -> Awaitable[None]:
        resumption = attempt.state.resumption
        if resumption is None:
            return self._flow.run(attempt)
        return self._try_plans(attempt, resumption)

    async def _try_plans(self, attempt: Attempt, resumption: Resumption) -> None:
        """A plan that diverges is no worker's failure, so the next one costs no retry."""
        state = attempt.state
        while True:
            try:
                return await self._flow.run(attempt)
            except (LegFailed, ApiError) as failure:
                error = failure.error if isinstance(failure, LegFailed) else failure
                if error.code != DIVERGED:
                    raise
                drop_tracebacks(failure)
            attempt.start_over(unique_id=True)
            state.request, state.sink = await resumption.fall_back(error)
            state.prompt = None  # it was read from the last plan's request
