"""A completion from start to end: decide how to serve it, then attempt that until it works."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

from disagg_server.common.background import Background
from disagg_server.common.clock import Clock
from disagg_server.common.config.models import Config
from disagg_server.common.core.errors import ApiError, drop_tracebacks
from disagg_server.common.core.request import Request, conversation_id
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
from disagg_server.proxy.pipeline.downstream import Recipient, Sink
from disagg_server.proxy.pipeline.fan_out import fan_out, samples_per_prompt
from disagg_server.proxy.pipeline.leg_router import LegRouter
from disagg_server.proxy.pipeline.merge import Merge
from disagg_server.proxy.pipeline.outlines import outline
from disagg_server.proxy.pipeline.parts import Slots, run_parts
from disagg_server.proxy.pipeline.poison.crashes import POISON, Crashes
from disagg_server.proxy.pipeline.poison.quarantine import Quarantine
from disagg_server.proxy.pipeline.prompts import PromptReader
from disagg_server.proxy.pipeline.releases import Releases
from disagg_server.proxy.pipeline.resume.aux_requests import AuxRequests
from disagg_server.proxy.pipeline.resume.flow import ResumingFlow
from disagg_server.proxy.pipeline.resume.resumption import Resumption
from disagg_server.proxy.pipeline.retries import Retries, RetryBudget
from disagg_server.proxy.pipeline.sequential import SequentialFlow
from disagg_server.proxy.pipeline.state import Attempt, RequestState
from disagg_server.proxy.pipeline.watchdog import Watchdog, Watchdogs
from disagg_server.proxy.routing.pool import NO_WORKER
from disagg_server.proxy.routing.prompt import Prompt
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.scheduling.scheduler import Scheduler
from disagg_server.proxy.scheduling.ticket import Ticket, Usage
from disagg_server.proxy.telemetry.record import Note, PromptOutline, RequestRecord
from disagg_server.proxy.telemetry.recorder import count_output
from disagg_server.proxy.telemetry.usage import Tokens, reported

log = logging.getLogger(__name__)


class Flow(Protocol):
    """An order of legs."""

    def run(self, attempt: Attempt) -> Awaitable[None]:
        """Give the request's sink its answer, or raise `LegFailed`."""


class RequestPipeline:
    """Serves completions on the workers of one model and revision, with retries and resumes."""

    def __init__(
        self,
        config: Config,
        *,
        dialect: Dialect,
        transport: Transport,
        router: Router,
        scheduler: Scheduler,
        prompts: PromptReader | None,  # None where no routing policy looks at prompts
        recorded_prompts: PromptReader | None,  # None unless traffic is recorded
        monitor: Monitor,
        slots: Slots,
        quarantine: Quarantine,
        redact: Callable[[ApiError], None],
        background: Background,
        clock: Clock,
    ) -> None:
        self._settings = settings = config.proxy
        self._dialect = dialect
        self._router = router
        self._scheduler = scheduler
        self._prompts = prompts
        self._recorded_prompts = recorded_prompts
        self._monitor = monitor
        self._slots = slots
        self._quarantine = quarantine
        self._redact = redact
        self._max_retries = config.max_retries
        resumes = config.max_retries and not isinstance(dialect, GenerationOnly)
        self._max_resumes = settings.max_resumes if resumes else 0
        self._logged_unsplit_reasons: set[str] = set()
        self._budget = RetryBudget(settings.retry_budget, clock)
        self._retries = Retries(router, monitor, self._budget, clock)
        self._watchdogs = Watchdogs(settings.request_timeout, settings.heartbeat_interval, clock)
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

    async def complete(self, request: Request, client: Recipient) -> None:
        """Answer the client, or raise `ApiError`. Cancel this when the client leaves."""
        request, record = self._dialect.interpret(request), client.record
        record.stream = request.stream
        state, crashes, served = None, None, False
        if request.size in self._quarantine.sizes:
            crashes = Crashes(self._monitor)
            self._quarantine.admit(request, record, crashes)
        ticket, late = None, False
        try:
            with self._watchdogs.watch(client, request.stream) as watchdog:
                try:
                    if reason := self._dialect.why_unsplit(request):
                        self._note_unsplit(record, reason)
                    fans_out = not reason and (request.n > 1 or request.prompts is not None)
                    prompts = None if fans_out else self._prompts
                    prompt = None if prompts is None else await prompts.read(request)
                    if self._recorded_prompts is not None and not fans_out:
                        record.outlines = [await self._outline(request, prompt, record)]
                    limit = self._settings.max_handoffs
                    parts = fan_out(request, self._dialect, limit) if fans_out else None
                    scheduler, tenant, abort = self._scheduler, record.tenant, watchdog.abort
                    if (ticket := scheduler.let_through(tenant, abort)) is None:
                        first = _describe(parts[0] if parts else request, prompt, record)
                        ticket = scheduler.enter(tenant, first, abort)
                    if ticket.started_at is None:
                        await self._wait_in_queue(ticket, watchdog)
                    if parts is not None:
                        crashes = crashes or Crashes(self._monitor)
                        await self._run_parts(request, parts, client, ticket, crashes)
                    else:
                        state = self._new_state(record, ticket, request, client, prompt)
                        state.crashes = crashes
                        await self._run(self._unsplit if reason else self._split, state)
                except asyncio.CancelledError:
                    late = not client.paused
                    if watchdog.expired and late and state is not None:
                        self._monitor.timed_out(state.last_worker)
                    raise
            served = True
        finally:
            if ticket is not None:
                usage = None if ticket.request is None else _usage(record)
                self._scheduler.close(ticket, usage, served, late)
            if crashes := state.crashes if state else crashes:
                self._quarantine.conclude(request, record, crashes, served=served)

    async def _wait_in_queue(self, ticket: Ticket, watchdog: Watchdog) -> None:
        watchdog.suspend()
        await _turn(ticket)
        self._watchdogs.resume(watchdog)

    def _new_state(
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

    async def _run(self, flow: Flow, state: RequestState) -> Attempt:
        """The one retry loop. Once the client has part of the answer, a retry resumes it."""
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
        run = partial(self._run, self._split)
        try:
            state.request, state.sink = await resumption.continuation(
                AuxRequests(self._dispatcher, self._router.generation, cut, run)
            )
        except ApiError as error:
            raise _not_resumed(failure.error.message, error.message) from None
        state.note("resume", failure.kind)
        state.resumption, state.prompt = resumption, await self._prompt(state.request)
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

    async def _prompt(self, request: Request) -> Prompt | None:
        return None if self._prompts is None else await self._prompts.read(request)

    async def _outline(
        self, request: Request, prompt: Prompt | None, record: RequestRecord
    ) -> PromptOutline:
        assert self._recorded_prompts is not None
        conversation = conversation_id(request.fields, dict(record.passed_on))
        return outline(prompt or await self._recorded_prompts.read(request), conversation)

    async def _run_parts(
        self,
        request: Request,
        parts: list[Request],
        client: Recipient,
        whole: Ticket,
        crashes: Crashes,
    ) -> None:
        merge = Merge(request, self._dialect, client, len(parts))
        crashes.parts = len(parts)

        # Read each prompt once for all its samples, and yield to other requests in between.
        samples, prompts, outlines = samples_per_prompt(request), [], []
        for part in parts[::samples]:
            prompts.append(await self._prompt(part))
            if self._recorded_prompts is not None:
                outlines += [await self._outline(part, prompts[-1], client.record)] * samples
            await asyncio.sleep(0)
        client.record.outlines = outlines

        # Where requests take turns, so does each part. Otherwise a list would pass every queue.
        scheduler, record, takes_turns = self._scheduler, client.record, whole.request is not None

        async def run(index: int) -> None:
            part, prompt = parts[index], prompts[index // samples]
            ticket = whole
            if whole.request is not None:
                ticket = scheduler.split(whole)
            elif takes_turns:
                ticket = scheduler.enter_part(whole, _describe(part, prompt, record))
            state = self._new_state(record, ticket, part, merge.sink(index), prompt)
            state.crashes, state.constraints = crashes, (crashes,)
            attempt = None
            try:
                if ticket.started_at is None:
                    await _turn(ticket)
                await crashes.probe()
                attempt = await self._run(self._split, state)
            finally:
                if takes_turns:
                    usage = _part_usage(merge.usage_of(index), attempt or _last_attempt(state))
                    scheduler.close_part(ticket, usage, served=attempt is not None)
            client.active = True  # a worker has answered, although the client may not see it yet

        try:
            await run_parts(parts, run, self._slots)
        finally:
            client.record.delivered |= client.streaming
        merge.finish()

    def _note_unsplit(self, record: RequestRecord, reason: str) -> None:
        record.notes.append(Note("unsplit", "context", reason))
        level = logging.DEBUG if reason in self._logged_unsplit_reasons else logging.INFO
        self._logged_unsplit_reasons.add(reason)
        log.log(level, "Requests with %s go whole to a generation worker, with no prefill", reason)


async def _turn(ticket: Ticket) -> None:
    started = asyncio.Event()
    ticket.wake = started.set
    await started.wait()


def _describe(request: Request, prompt: Prompt | None, record: RequestRecord) -> RoutingRequest:
    return RoutingRequest(
        request.size,
        prompt,
        model=request.model,
        headers=request.headers,
        required_model=request.required_model,
        priority=record.tenant.priority,
    )


def _usage(record: RequestRecord) -> Usage:
    for leg in record.legs:
        if leg.prompt_tokens:
            return Usage(leg.prompt_tokens, leg.cached_tokens, count_output(record))
    return Usage(None, None, count_output(record))


def _last_attempt(state: RequestState) -> Attempt | None:
    """For a tenant's part that has just failed, or lost its client."""
    last = state.record.answers[-1] if state.record.answers else None
    return last if isinstance(last, Attempt) and last.state is state else None


def _part_usage(usage: object, attempt: Attempt | None) -> Usage:
    tokens = reported(usage) or (attempt.tokens() if attempt else Tokens())
    return Usage(tokens.prompt, tokens.cached, tokens.output)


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
