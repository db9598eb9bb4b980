"""A completion from start to end: its turn in the queue, its deadline, and its parts."""

import asyncio
import logging

from disagg_server.common.clock import Clock
from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.request import Request, conversation_id
from disagg_server.proxy.dialects.base import (
    Dialect,
)
from disagg_server.proxy.health.monitor import Monitor
from disagg_server.proxy.pipeline.downstream import Recipient
from disagg_server.proxy.pipeline.fan_out import fan_out, samples_per_prompt
from disagg_server.proxy.pipeline.merge import Merge
from disagg_server.proxy.pipeline.outlines import outline
from disagg_server.proxy.pipeline.parts import Slots, run_parts
from disagg_server.proxy.pipeline.poison.crashes import Crashes
from disagg_server.proxy.pipeline.poison.quarantine import Quarantine
from disagg_server.proxy.pipeline.prompts import PromptReader
from disagg_server.proxy.pipeline.retry_loop import RetryLoop
from disagg_server.proxy.pipeline.state import Attempt, RequestState
from disagg_server.proxy.pipeline.watchdog import Watchdog, Watchdogs
from disagg_server.proxy.routing.prompt import Prompt
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.scheduling.scheduler import Scheduler
from disagg_server.proxy.scheduling.ticket import Ticket, Usage
from disagg_server.proxy.telemetry.record import Note, PromptOutline, RequestRecord
from disagg_server.proxy.telemetry.recorder import count_output
from disagg_server.proxy.telemetry.usage import Tokens, reported

log = logging.getLogger(__name__)


class RequestPipeline:
    """Serves completions on the workers of one model and revision."""

    def __init__(
        self,
        settings: ProxySettings,
        *,
        dialect: Dialect,
        retry_loop: RetryLoop,
        scheduler: Scheduler,
        prompts: PromptReader | None,  # None where no routing policy looks at prompts
        recorded_prompts: PromptReader | None,  # None unless traffic is recorded
        monitor: Monitor,
        slots: Slots,
        quarantine: Quarantine,
        clock: Clock,
    ) -> None:
        self._settings = settings
        self._dialect = dialect
        self._retry_loop = retry_loop
        self._scheduler = scheduler
        self._prompts = prompts
        self._recorded_prompts = recorded_prompts
        self._monitor = monitor
        self._slots = slots
        self._quarantine = quarantine
        self._logged_unsplit_reasons: set[str] = set()
        self._watchdogs = Watchdogs(settings.request_timeout, settings.heartbeat_interval, clock)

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
                    parts = await fan_out(request, self._dialect, limit) if fans_out else None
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
                        state = self._retry_loop.new_state(record, ticket, request, client, prompt)
                        state.crashes = crashes
                        await self._retry_loop.run(state, unsplit=bool(reason))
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
            state = self._retry_loop.new_state(record, ticket, part, merge.sink(index), prompt)
            state.crashes, state.constraints = crashes, (crashes,)
            attempt = None
            try:
                if ticket.started_at is None:
                    await _turn(ticket)
                await crashes.probe()
                attempt = await self._retry_loop.run(state)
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
