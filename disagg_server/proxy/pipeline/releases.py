"""Frees the KV cache of hand-offs that no generation worker will be sent."""

import asyncio
import logging
from contextlib import suppress
from time import monotonic

from disagg_server.common.background import Background
from disagg_server.common.core.errors import ApiError, drop_tracebacks
from disagg_server.proxy.dialects.base import Leg, Prefill, SequentialDialect
from disagg_server.proxy.health.failure import LegFailed
from disagg_server.proxy.pipeline.call import UpstreamCall
from disagg_server.proxy.pipeline.dispatcher import LegDispatcher
from disagg_server.proxy.pipeline.state import Handoff
from disagg_server.proxy.routing.pool import Pool

log = logging.getLogger(__name__)


class Releases:
    """Has a generation worker claim each unused hand-off: engines have no call to free one."""

    def __init__(
        self,
        dispatcher: LegDispatcher,
        dialect: SequentialDialect,
        generation: Pool,
        background: Background,
        timeout: float,
    ) -> None:
        self._dispatcher = dispatcher
        self._dialect = dialect
        self._generation = generation
        self._background = background
        self._timeout = timeout

    def start(self, handoff: Handoff, prefill: Prefill) -> None:
        leg = self._dialect.release_request(handoff.state.request, prefill)
        self._background.start(self._release(handoff, leg))

    def was_claimed(self, call: UpstreamCall) -> bool:
        """Whether the worker's engine may have seen the hand-off, which must then not be resent."""
        exchange = call.exchange
        return exchange.sent and not self._dialect.left_unclaimed(
            call.leg, exchange.status, call.refusal
        )

    async def _release(self, handoff: Handoff, leg: Leg) -> None:
        pool, state = self._generation, handoff.state
        failed = set(state.failed)
        while pool.workers and (within := handoff.expires_at - monotonic()) > 0:
            try:
                async with self._dispatcher.aux_call(handoff, leg, failed, within) as call:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(call.body(), self._timeout)
            except LegFailed as failure:
                drop_tracebacks(failure)
            except ApiError:  # the request crashes workers, or no worker may have it
                break
            if self.was_claimed(call):
                return
            failed.add(call.worker.address)
            if not pool.has_untried(state.routing_request(), failed):
                break
        log.warning(
            "No generation worker took an unused hand-off; its KV is held until it expires",
            extra=state.record.log_fields(),
        )
