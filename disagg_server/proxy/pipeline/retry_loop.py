"""The one retry loop: tries a flow until it works, and resumes a stream that was cut."""

import logging
from collections.abc import Awaitable, Callable
from typing import Protocol

from disagg_server.common.background import Background
from disagg_server.common.clock import Clock
from disagg_server.common.config.models import Config
from disagg_server.common.core.errors import ApiError, drop_tracebacks
from disagg_server.common.core.request import Request
from disagg_server.common.net.upstream.exchange import Transport
from disagg_server.proxy.dialects.base import (
    ConcurrentDialect,
    Dialect,
    GenerationOnly,
    SequentialDialect,
)
from disagg_server.proxy.health.failure import Kind, LegFailed
from disagg_server.proxy.health.monitor import Monitor
from disagg_server.proxy.pipeline.concurrent import ConcurrentFlow
from disagg_server.proxy.pipeline.decode_only import AggregatedFlow, DecodeOnlyFlow
from disagg_server.proxy.pipeline.dispatcher import LegDispatcher
from disagg_server.proxy.pipeline.downstream import Sink
from disagg_server.proxy.pipeline.leg_router import LegRouter
from disagg_server.proxy.pipeline.poison.crashes import POISON
from disagg_server.proxy.pipeline.prompts import PromptReader
from disagg_server.proxy.pipeline.releases import Releases
from disagg_server.proxy.pipeline.resume.aux_requests import AuxRequests
from disagg_server.proxy.pipeline.resume.flow import ResumingFlow
from disagg_server.proxy.pipeline.resume.resumption import Resumption
from disagg_server.proxy.pipeline.retries import Retries, RetryBudget
from disagg_server.proxy.pipeline.sequential import SequentialFlow
from disagg_server.proxy.pipeline.state import Attempt, RequestState
from disagg_server.proxy.routing.pool import NO_WORKER
from disagg_server.proxy.routing.prompt import Prompt
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.scheduling.scheduler import Scheduler
from disagg_server.proxy.scheduling.ticket import Ticket
from disagg_server.proxy.telemetry.record import RequestRecord

log = logging.getLogger(__name__)


class Flow(Protocol):
    """An order of legs."""

    def run(self, attempt: Attempt) -> Awaitable[None]:
        """Give the request's sink its answer, or raise `LegFailed`."""


class RetryLoop:
    """Gets one answer from the workers of one model and revision."""

    def __init__(
        self,
        config: Config,
        *,
        dialect: Dialect,
        transport: Transport,
        router: Router,
        scheduler: Scheduler,
        prompts: PromptReader | None,
        monitor: Monitor,
        redact: Callable[[ApiError], None],
        background: Background,
        clock: Clock,
    ) -> None:
        settings = config.proxy
        self._dialect = dialect
        self._router = router
        self._prompts = prompts
        self._monitor = monitor
        self._redact = redact
        self._max_retries = config.max_retries
        resumes = config.max_retries and not isinstance(dialect, GenerationOnly)
        self._max_resumes = settings.max_resumes if resumes else 0
        self._budget = RetryBudget(settings.retry_budget, clock)
        self._retries = Retries(router, monitor, self._budget, clock)
        self._dispatcher = LegDispatcher(config, transport, dialect, router, scheduler, monitor)
        legs = LegRouter(router, prompts), self._dispatcher
        self._unsplit = DecodeOnlyFlow(*legs)
        self._aggregated = ResumingFlow(AggregatedFlow(*legs, dialect))
        self._split: Flow
        if isinstance(dialect, SequentialDialect):
            pool, timeout = router.generation, settings.kv_lease_duration
            releases = Releases(self._dispatcher, dialect, pool, background, timeout)
            self._split = ResumingFlow(
                SequentialFlow(*legs, dialect, releases, self._unsplit, settings, background)
            )
        elif isinstance(dialect, ConcurrentDialect):
            self._split = ResumingFlow(ConcurrentFlow(*legs, dialect, settings, background))
        else:
            assert isinstance(dialect, GenerationOnly)
            self._split = DecodeOnlyFlow(*legs, dialect.generation_request)

    def new_state(
        self,
        record: RequestRecord,
        ticket: Ticket,
        request: Request,
        sink: Sink,
        prompt: Prompt | None,
    ) -> RequestState:
        self._budget.requests += 1
        return RequestState(
            record, ticket, request, sink, prompt, self._max_retries, self._max_resumes
        )

    async def run(self, state: RequestState, *, unsplit: bool = False) -> Attempt:
        """Once the client has part of the answer, a retry resumes it."""
        flow = self._unsplit if unsplit else self._split
        unique_id = self._dialect.adopts_request_id
        attempt = Attempt.begin(state, None, unique_id=unique_id)
        try:
            while (failure := await self._try(flow, attempt)) is not None:
                again = await self._retries.allow(attempt, failure)
                _log_failure(attempt, failure, again)
                if not again:
                    raise _final_error(attempt, failure)
                state.note("retry", failure.kind, failure.worker.role)
                if attempt.delivered:
                    attempt.handoff.release()
                    await self._resume(attempt, failure)
                    flow = self._split
                attempt = Attempt.begin(state, attempt.handoff, unique_id=unique_id)
        except ApiError as error:
            self._redact(error)
            state.record.delivered |= attempt.delivered or state.resumption is not None
            if state.resumption is None or error.code == "resume_failed":
                raise
            raise _not_resumed("A generation worker was lost.", error.message) from None
        finally:
            attempt.handoff.release()
            state.end_trial()
            if state.record.answers is not None and not state.is_auxiliary:
                state.record.answers.append(attempt)
        self._monitor.served(attempt.handoff.address, attempt.generation_address, state.strikes)
        return attempt

    async def _try(self, flow: Flow, attempt: Attempt) -> LegFailed | None:
        if self._router.filtered:
            self._router.check_filters(attempt.state.routing_request())
        try:
            chosen = self._choose_flow(flow, attempt)
            try:
                await chosen.run(attempt)
            except ApiError as error:
                # The last context worker may have been lost while the prompt waited for it.
                waited = error.code == NO_WORKER and chosen is self._split
                if not (waited and self._router.lacks_context(attempt.state.failed)):
                    raise
                await self._aggregated.run(attempt)
        except LegFailed as failure:
            drop_tracebacks(failure)
            return failure
        finally:
            if attempt.reserved is not None:
                attempt.reserved.release()
                attempt.reserved = None
        return None

    async def _resume(self, cut: Attempt, failure: LegFailed) -> None:
        """Replace the request with one that continues its stream, and give it fresh retries."""
        assert cut.relay is not None
        state, dialect = cut.state, self._dialect
        limit = dialect.default_max_tokens(failure.worker.server_info)
        resumption = state.resumption or Resumption(
            state.request, state.sink, cut.relay, dialect, limit
        )
        try:
            state.request, state.sink = await resumption.continuation(
                AuxRequests(self._dispatcher, self._router.generation, cut, self.run)
            )
        except ApiError as error:
            raise _not_resumed(failure.error.message, error.message) from None
        state.note("resume", failure.kind)
        state.resumption = resumption
        state.prompt = None if self._prompts is None else await self._prompts.read(state.request)
        state.retries_left, state.stale_retries, state.refused = self._max_retries, 0, False
        state.resumes_left -= 1

    def _choose_flow(self, flow: Flow, attempt: Attempt) -> Flow:
        """The request's flow, unless its context leg cannot be sent or would not pay."""
        router, state = self._router, attempt.state
        if flow is self._unsplit or attempt.handoff.prefill is not None:
            return flow
        if router.context.optional and router.lacks_context(state.failed):
            if router.placement is not None and state.resumption is None:
                router.generation.require()
                attempt.reserved = router.placement.lease(state.routing_request(), whole=True)
            return self._aggregated
        if not router.reserves:
            return flow
        if state.resumption is not None:
            return flow  # its limits come from the context worker's count
        router.generation.require()
        attempt.reserved, skip_prefill = router.reserve(state.routing_request())
        if skip_prefill:
            state.note("skipped_prefill", skip_prefill, "context")
        return self._unsplit if skip_prefill else flow


def _final_error(attempt: Attempt, failure: LegFailed) -> ApiError:
    if not attempt.delivered or failure.kind is Kind.REFUSED:
        return failure.error
    if failure.error.code == POISON:
        return _not_resumed("A generation worker was lost.", failure.error.message)
    return _not_resumed(failure.error.message, attempt.why_not_resumed() or "too many are failing")


def _not_resumed(what: str, why: str) -> ApiError:
    return ApiError(502, f"{what} The stream could not be resumed: {why}", code="resume_failed")


def _log_failure(attempt: Attempt, failure: LegFailed, again: bool) -> None:
    error = failure.error
    routine = failure.kind is Kind.STALE or (error.status < 500 and error.code != POISON)
    cause = str(failure)
    if failure.kind is Kind.TRANSFER and (pair := attempt.pair):
        cause += f" (from {pair[0].url} to {pair[1].url})"  # either may be at fault
    log.log(
        logging.DEBUG if routine else logging.WARNING,
        "The %s worker %s failed a request: %s%s",
        failure.worker.role,
        failure.worker.address.url,
        cause,
        "; trying again" if again else "",
        extra=attempt.state.record.log_fields(),
    )
