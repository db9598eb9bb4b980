"""A completion from start to end: decide how to serve it, then attempt that until it works."""

import asyncio
import logging
from collections.abc import Awaitable
from functools import partial
from typing import Protocol

from disagg_server.common.core.errors import ApiError, drop_tracebacks
from disagg_server.common.core.request import Request
from disagg_server.proxy.dialects.base import (
    ConcurrentDialect,
    GenerationOnly,
    Leg,
    SequentialDialect,
)
from disagg_server.proxy.health.failure import Kind, LegFailed
from disagg_server.proxy.pipeline.concurrent import ConcurrentFlow
from disagg_server.proxy.pipeline.decode_only import DecodeOnlyFlow
from disagg_server.proxy.pipeline.dispatcher import LegDispatcher
from disagg_server.proxy.pipeline.downstream import Downstream, Sink
from disagg_server.proxy.pipeline.fan_out import fan_out, samples_per_prompt
from disagg_server.proxy.pipeline.job import Job
from disagg_server.proxy.pipeline.merge import Merge
from disagg_server.proxy.pipeline.parts import Slots, run_parts
from disagg_server.proxy.pipeline.poison.crashes import POISON, Crashes
from disagg_server.proxy.pipeline.poison.quarantine import Quarantine
from disagg_server.proxy.pipeline.resume.aux_requests import AuxRequests
from disagg_server.proxy.pipeline.resume.flow import ResumingFlow
from disagg_server.proxy.pipeline.resume.resumption import Resumption
from disagg_server.proxy.pipeline.retries import Budget, Retries
from disagg_server.proxy.pipeline.sequential import SequentialFlow
from disagg_server.proxy.pipeline.watchdog import Watchdogs
from disagg_server.proxy.routing.prompt import Prompt
from disagg_server.proxy.telemetry.record import Note, RequestRecord

log = logging.getLogger(__name__)


class Flow(Protocol):
    """An order of legs."""

    def attempt(self, job: Job) -> Awaitable[None]:
        """Give the job's sink its answer, or raise `LegFailed`."""

    def clean_up(self, job: Job) -> None:
        """Called once, after the job's last attempt, however that ended."""


class RequestPipeline:
    def __init__(
        self, legs: LegDispatcher, max_retries: int, slots: Slots, quarantine: Quarantine
    ) -> None:
        self.quarantine = quarantine
        self._slots = slots
        self._unsplit_reasons: set[str] = set()  # that have been logged
        self.retries = Retries(legs.router, legs.health, Budget(legs.settings.retry_budget))
        self._legs = legs
        self._watchdogs = Watchdogs(legs.settings.request_timeout, legs.settings.heartbeat_interval)
        self._whole = DecodeOnlyFlow(legs, lambda request: Leg(request.path, request.fields))
        self._split = _flow_for(legs)
        self._max_retries = max_retries
        resumes = max_retries and not isinstance(legs.dialect, GenerationOnly)
        self._max_resumes = legs.settings.max_resumes if resumes else 0

    async def complete(self, request: Request, client: Downstream) -> None:
        """Answer the client, or raise `ApiError`. Cancel this when the client leaves."""
        request, record = self._legs.dialect.interpret(request), client.record
        record.stream = request.stream
        job, crashes, served = None, None, False
        if request.size in self.quarantine.sizes:
            crashes = Crashes(self._legs.health)
            self.quarantine.admit(request, record, crashes)
        try:
            with self._watchdogs.watch(client, request.stream) as watchdog:
                if reason := self._legs.dialect.why_unsplit(request):
                    self._note_unsplit(record, reason)
                if not reason and (request.n > 1 or request.prompts is not None):
                    crashes = crashes or Crashes(self._legs.health)
                    await self._run_parts(request, client, crashes)
                else:
                    job = self._job(record, request, client, await self._prompt(request))
                    job.crashes = crashes
                    try:
                        await self._run(self._whole if reason else self._split, job)
                    except asyncio.CancelledError:
                        if watchdog.expired and not client.paused:
                            address = job.generation_address or job.context_address
                            self._legs.health.timed_out(address)
                        raise
            served = True
        finally:
            if crashes := job.crashes if job else crashes:
                self.quarantine.conclude(request, record, crashes, served=served)

    def _job(
        self, record: RequestRecord, request: Request, sink: Sink, prompt: Prompt | None
    ) -> Job:
        self.retries.budget.requests += 1
        return Job(record, request, sink, prompt, self._max_retries, self._max_resumes)

    async def _run(self, flow: Flow, job: Job) -> None:
        """The one retry loop. Once the client has part of the answer, a retry continues it."""
        try:
            while (failure := await self._attempt(flow, job)) is not None:
                again = await self.retries.allow(job, failure)
                _log_failure(job, failure, again)
                if not again:
                    raise _final_error(job, failure)
                job.note("retry", failure.kind, failure.worker.role)
                if job.delivered:
                    flow.clean_up(job)
                    flow, job = self._split, await self._continuation(job, failure)
        except ApiError as error:
            self._legs.redact(error)
            if job.resumption is None or error.code == "resume_failed":
                raise
            raise _not_resumed("A generation worker was lost.", error.message) from None
        finally:
            flow.clean_up(job)
            job.end_trial()
        self._legs.health.served(job.context_address, job.generation_address, job.suspicions)

    async def _attempt(self, flow: Flow, job: Job) -> LegFailed | None:
        job.begin_attempt(unique_id=self._legs.dialect.adopts_request_id)
        try:
            await self._decide(flow, job).attempt(job)
        except LegFailed as failure:
            drop_tracebacks(failure)
            return failure
        finally:
            if job.reserved is not None:
                job.reserved.release()
                job.reserved = None
        return None

    async def _continuation(self, cut: Job, failure: LegFailed) -> Job:
        assert cut.relay is not None
        legs, dialect = self._legs, self._legs.dialect
        limit = dialect.default_max_tokens(failure.worker.server_info)
        resumption = cut.resumption or Resumption(cut.request, cut.sink, cut.relay, dialect, limit)
        errands = AuxRequests(legs, cut, partial(self._run, self._split))
        try:
            request, splice = await resumption.continuation(errands)
        except ApiError as error:
            raise _not_resumed(failure.error.message, error.message) from None
        cut.note("resume", failure.kind)
        prompt = await self._prompt(request)
        job = Job(cut.record, request, splice, prompt, self._max_retries, cut.resumes_left - 1)
        job.inherit(cut)
        job.resumption, job.suspicions, job.trial = resumption, cut.suspicions, cut.trial
        return job

    def _decide(self, flow: Flow, job: Job) -> Flow:
        """Conditional disaggregation: pick the generation worker first, and perhaps only it."""
        router = self._legs.router
        if flow is self._whole or not router.reserves or job.prefill is not None:
            return flow
        if job.resumption is not None:
            return flow  # its limits come from the context worker's count
        router.generation.require()
        job.reserved, skip_prefill = router.reserve(job.query())
        if skip_prefill:
            job.note("skipped_prefill", skip_prefill, "context")
        return self._whole if skip_prefill else flow

    async def _prompt(self, request: Request) -> Prompt | None:
        reader = self._legs.prompts
        return None if reader is None else await reader.read(request)

    async def _run_parts(self, request: Request, client: Downstream, crashes: Crashes) -> None:
        parts = fan_out(request, self._legs.dialect, self._legs.settings.max_handoffs)
        merge = Merge(request, self._legs.dialect, client, len(parts))
        crashes.parts = len(parts)

        # A prompt is read once for all its samples, with a turn for other requests after each.
        samples, prompts = samples_per_prompt(request), []
        for part in parts[::samples]:
            prompts.append(await self._prompt(part))
            await asyncio.sleep(0)

        async def run(index: int) -> None:
            job = self._job(
                client.record, parts[index], merge.sink(index), prompts[index // samples]
            )
            job.crashes, job.constraints = crashes, (crashes,)
            await crashes.probe()
            await self._run(self._split, job)
            client.active = True  # a worker has answered, although the client may not see it yet

        await run_parts(parts, run, self._slots)
        merge.finish()

    def _note_unsplit(self, record: RequestRecord, reason: str) -> None:
        record.notes.append(Note("unsplit", "context", reason))
        level = logging.DEBUG if reason in self._unsplit_reasons else logging.INFO
        self._unsplit_reasons.add(reason)
        log.log(level, "Requests with %s go whole to a generation worker, with no prefill", reason)


def _flow_for(legs: LegDispatcher) -> Flow:
    dialect = legs.dialect
    if isinstance(dialect, SequentialDialect):
        return ResumingFlow(SequentialFlow(legs, dialect))
    if isinstance(dialect, ConcurrentDialect):
        return ResumingFlow(ConcurrentFlow(legs, dialect))
    assert isinstance(dialect, GenerationOnly)
    return DecodeOnlyFlow(legs, dialect.generation_request)


def _final_error(job: Job, failure: LegFailed) -> ApiError:
    if not job.delivered or failure.kind is Kind.REFUSED:
        return failure.error
    if failure.error.code == POISON:
        return _not_resumed("A generation worker was lost.", failure.error.message)
    return _not_resumed(failure.error.message, job.why_not_resumed() or "too many are failing")


def _not_resumed(what: str, why: str) -> ApiError:
    return ApiError(502, f"{what} The stream could not be resumed: {why}", code="resume_failed")


def _log_failure(job: Job, failure: LegFailed, again: bool) -> None:
    error = failure.error
    routine = failure.kind is Kind.STALE or (error.status < 500 and error.code != POISON)
    cause, source, target = str(failure), job.context_address, job.generation_address
    if failure.kind is Kind.TRANSFER and source and target:
        cause += f" (from {source.url} to {target.url})"  # either may be at fault
    log.log(
        logging.DEBUG if routine else logging.WARNING,
        "The %s worker %s failed a request: %s%s",
        failure.worker.role,
        failure.worker.address.url,
        cause,
        "; trying again" if again else "",
        extra=job.record.log_fields(),
    )
