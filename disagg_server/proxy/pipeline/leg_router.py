"""Gets each leg a worker from the router, and tells the router what the worker computed."""

import asyncio

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import Fields
from disagg_server.common.core.reply import prompt_counts
from disagg_server.proxy.pipeline.call import UpstreamCall
from disagg_server.proxy.pipeline.prompts import PromptReader
from disagg_server.proxy.pipeline.state import Attempt
from disagg_server.proxy.routing.lease import Lease, Timing
from disagg_server.proxy.routing.router import Router


class LegRouter:
    """Leases workers for an attempt's legs. The caller releases each lease."""

    def __init__(self, router: Router, prompts: PromptReader | None) -> None:
        self._router = router
        self._prompts = prompts

    def context_lease_now(self, attempt: Attempt) -> Lease:
        """Bypasses the prefill queue, if the pool has one."""
        self._require_both()
        return self._took_context(
            attempt, self._router.context.lease(attempt.context_routing_request())
        )

    async def context_lease(self, attempt: Attempt) -> Lease:
        """Waits, if the pool queues prompts until a worker has room."""
        queue, crashes = self._router.queue, attempt.state.crashes
        if crashes is not None:
            crashes.check()
        if queue is None or not queue.holds:
            return self.context_lease_now(attempt)
        self._require_both()
        outcomes: list[Lease | ApiError] = []
        granted = asyncio.Event()

        def grant(outcome: Lease | ApiError) -> None:
            outcomes.append(outcome)
            granted.set()

        withdraw = queue.submit(attempt.context_routing_request(), grant)
        try:
            await granted.wait()
            if isinstance(lease := outcomes[0], ApiError):
                raise lease
            if crashes is not None:  # the room may have come from a sibling crashing its worker
                await crashes.probe()
                crashes.check()
            self._require_both()
        except (asyncio.CancelledError, ApiError):
            if outcomes and isinstance(outcomes[0], Lease):
                outcomes[0].release()
            elif withdraw is not None:
                withdraw()
            raise
        return self._took_context(attempt, lease)

    def generation_lease(self, attempt: Attempt) -> Lease:
        state, pool, pairs = attempt.state, self._router.generation, self._router.pairs
        if state.crashes is not None:
            state.crashes.check()
        lease, attempt.reserved = attempt.reserved, None
        if lease is not None and not pool.can_use(lease.worker):
            lease.release()
            lease = None
        if lease is None:
            pool.require()
            lease = pool.lease(state.routing_request(attempt.handoff.address))
        state.last_worker = attempt.generation_address = lease.worker.address
        if pairs.avoiding and (pair := attempt.pair):
            pairs.chosen(pair, self._router.clock.time())
        return lease

    def computed(self, lease: Lease, call: UpstreamCall, reply: Fields | None) -> None:
        """The leased worker has computed the prompt. Routing learns from the `reply`'s usage."""
        tokens, cached = prompt_counts(reply or {})
        if call.record is not None:
            call.record.prompt_tokens, call.record.cached_tokens = tokens, cached
        prompt = lease.request.prompt
        if prompt is None or self._prompts is None:
            lease.finish()  # routing has only the body's size, so it learns the speed by that
            return
        if tokens:
            self._prompts.calibrate(prompt, tokens)
        lease.finish(tokens, cached)

    def decoded(self, lease: Lease, call: UpstreamCall) -> None:
        """A generation leg has answered. Call this before its lease is finished."""
        leg = call.record
        if leg is not None and (first := leg.first_output_at):
            lease.timing = Timing(first - leg.started_at, leg.ended_at - first, leg.outputs)

    def _require_both(self) -> None:
        """A prefill with no generation worker to collect it would only strand its KV."""
        router = self._router
        if not (router.context.usable and router.generation.usable):
            router.context.require()
            router.generation.require()

    def _took_context(self, attempt: Attempt, lease: Lease) -> Lease:
        attempt.state.last_worker = attempt.handoff.address = lease.worker.address
        return lease
