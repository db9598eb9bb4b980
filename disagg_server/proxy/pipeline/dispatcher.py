"""What every order of legs shares: leasing a worker, calling it, and delivering its answer."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from time import monotonic

from msgspec.structs import replace

from disagg_server.common.background import Background
from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.errors import ApiError, Headers
from disagg_server.common.core.fields import Fields, value
from disagg_server.common.core.reply import prompt_counts, was_aborted
from disagg_server.common.net.upstream.exchange import Receiver, Transport
from disagg_server.proxy.dialects.base import Dialect, Leg
from disagg_server.proxy.health.failure import Kind, LegFailed
from disagg_server.proxy.health.monitor import Monitor
from disagg_server.proxy.pipeline.call import UpstreamCall
from disagg_server.proxy.pipeline.corrections import correct_reply
from disagg_server.proxy.pipeline.downstream import Sink
from disagg_server.proxy.pipeline.job import Job
from disagg_server.proxy.pipeline.poison.crashes import HARMLESS, Crashes, FailedLeg
from disagg_server.proxy.pipeline.prompts import PromptReader
from disagg_server.proxy.pipeline.relay import Relay
from disagg_server.proxy.pipeline.resume.rules import why_unsound
from disagg_server.proxy.routing.pool import Lease
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.telemetry import timings
from disagg_server.proxy.telemetry.record import OK, LegRecord


@dataclass(frozen=True, slots=True)
class LegDispatcher:
    router: Router
    prompts: PromptReader | None  # None where no policy looks at prompts
    dialect: Dialect
    transport: Transport
    settings: ProxySettings
    background: Background
    health: Monitor
    redact: Callable[[ApiError], None]
    names_handoffs: bool  # for /perf_metrics

    async def context_lease(self, job: Job) -> Lease:
        """Waits, if the pool holds prompts back until a worker has room."""
        pool, query = self.router.context, job.context_query()
        self.require_both()
        if job.crashes is not None:
            job.crashes.check()
        if not pool.holds:
            return pool.lease(query)
        leases: list[Lease] = []
        granted = asyncio.Event()

        def grant(lease: Lease) -> None:
            leases.append(lease)
            granted.set()

        withdraw = pool.request(query, grant)
        try:
            await granted.wait()
            if job.crashes is not None:  # the room may have come from a crash of a sibling's worker
                await job.crashes.probe()
                job.crashes.check()
            self.require_both()
        except (asyncio.CancelledError, ApiError):
            if leases:
                leases[0].release()
            elif withdraw is not None:
                withdraw()
            raise
        return leases[0]

    def require_both(self) -> None:
        """A prefill with no worker to collect it would only strand its KV."""
        self.router.context.require()
        self.router.generation.require()

    def generation_lease(self, job: Job) -> Lease:
        if job.crashes is not None:
            job.crashes.check()
        lease, job.reserved = job.reserved, None
        if lease is not None and not self.router.generation.can_use(lease.worker):
            lease.release()
            lease = None
        if lease is None:
            self.router.generation.require()
            lease = self.router.generation.lease(job.query(job.context_address))
        job.generation_address = lease.worker.address
        if self.router.pairs.avoiding and job.context_address is not None:
            self.router.pairs.chosen((job.context_address, lease.worker.address), monotonic())
        return lease

    def computed(self, lease: Lease, call: UpstreamCall, reply: Fields | None) -> None:
        """The leased worker has computed the prompt, and routing may learn from its `reply`."""
        tokens, cached = prompt_counts(reply or {})
        if call.record is not None:
            call.record.prompt_tokens, call.record.cached_tokens = tokens, cached
        prompt = lease.query.prompt
        if prompt is not None and self.prompts is not None:
            if tokens:
                self.prompts.calibrate(prompt, tokens)
            lease.finish(tokens, cached)

    def call(
        self,
        job: Job,
        lease: Lease,
        leg: Leg,
        receiver: Receiver | None = None,
        within: float = 1e9,
    ) -> UpstreamCall:
        """`within` shortens the time allowed for connecting."""
        worker, record, headers = lease.worker, job.record, job.headers
        entry = _leg_record(job, lease, self.router.pool(worker.role).index is not None)
        record.legs.append(entry)
        if record.asks_timing:
            entry.timing = {}
        if record.trace is not None:
            headers += record.trace.leg(entry)
        if self.names_handoffs and worker.role == "generation":
            entry.handoff_id = value({"id": self.dialect.handoff_id(leg)}, "id")
        limit = min(self.settings.connect_timeout, within)
        traffic = self.health.vitals[worker.address].traffic
        return UpstreamCall(
            self.transport, self.dialect, worker, traffic, job, leg, headers, limit, receiver, entry
        )

    @asynccontextmanager
    async def aux_call(
        self, job: Job, leg: Leg, query: RoutingRequest, within: float = 1e9, headers: Headers = ()
    ) -> AsyncIterator[UpstreamCall]:
        """A call to a generation worker that is no part of the job's answer.

        It carries the client's text all the same, so it shares the request's allowance of crashes.
        Raises `ApiError` if that is used up.
        """
        crashes = job.crashes = job.crashes or Crashes(self.health)
        await crashes.probe()
        crashes.check()
        query.failed_pairs, query.constraints = job.failed_pairs, job.constraints
        headers = headers or job.headers
        limit, started_at = min(self.settings.connect_timeout, within), monotonic()
        with self.router.generation.lease(query) as worker:
            vitals = self.health.vitals[worker.address]
            call = UpstreamCall(
                self.transport, self.dialect, worker, vitals.traffic, None, leg, headers, limit
            )
            try:
                yield call
            except LegFailed as failure:
                if failure.kind not in (*HARMLESS, Kind.REFUSED):
                    crashes.add(FailedLeg(worker.role, vitals, started_at, monotonic(), outputs=0))
                raise
            finally:
                call.close()

    def call_generation(
        self, job: Job, lease: Lease, leg: Leg, context: Fields | None, within: float = 1e9
    ) -> UpstreamCall:
        """A stream flows to the job's sink from here on. Follow this with `generated`."""
        if not job.request.stream:
            return self.call(job, lease, leg, None, within)
        field, safe = self.dialect.token_ids_field, self.settings.resume_safe_fields
        ask = field is not None and field not in leg.fields and _resumes_by_ids(job, safe)
        if ask:
            leg = replace(leg, fields={**leg.fields, field: True})
        limit = self.settings.max_event_bytes
        relay = job.relay = Relay(job.request, job.sink, context, limit, hide_ids=ask, safe=safe)
        receiver = relay.feed_to_the_end if job.record.asks_timing else relay.feed
        return self.call(job, lease, leg, receiver, within)


def _leg_record(job: Job, lease: Lease, indexed: bool) -> LegRecord:
    worker, query = lease.worker, lease.query
    at_home = query.home is not None and query.home.worker is worker
    return LegRecord(
        worker.role,
        worker.address.url,
        job.attempt,
        job.attempt_at,
        monotonic(),
        worker.in_flight - 1,
        query.tokens,
        lease.hit if indexed else None,
        len(query.failed),
        indexed and (query.conversation is not None or at_home),
    )


def _resumes_by_ids(job: Job, safe: tuple[str, ...]) -> bool:
    request = job.request
    return job.resumes_left > 0 and not request.echo and why_unsound(request, safe) is None


async def generated(job: Job, call: UpstreamCall) -> Fields | Relay:
    """Wait for a generation leg: its reply, or its stream with all but the end relayed."""
    try:
        if job.relay is None:
            reply = call.read(await call.body())
            if was_aborted(reply):
                raise call.failure(ApiError(502, "The generation worker aborted the request."))
            if not reply.get("choices"):
                problem = "The generation worker's reply has no choices."
                raise call.failure(ApiError(502, problem, code="bad_reply"))
            return reply
        await _relay(job.relay, job.sink, call)
        return job.relay
    finally:
        call.close()


async def _relay(relay: Relay, sink: Sink, call: UpstreamCall) -> None:
    record = call.record
    assert record is not None
    sink.follow(call)
    try:
        try:
            await call.body()
            relay.check_complete()
        except ApiError as error:
            raise call.failure(error) from None
    except LegFailed as failure:
        if not (relay.produced and relay.whole and failure.kind in (Kind.LOST, Kind.STALLED)):
            relay.cut_short()
            raise
        record.outcome = OK
    finally:
        sink.unfollow(call)
        record.first_output_at, record.outputs = relay.produced_at, relay.outputs
    if relay.tail:
        record.timing = timings.from_stream_end(relay.tail)


def deliver(job: Job, answer: Fields | Relay, context: Fields | None) -> None:
    if isinstance(answer, Relay):
        answer.context = context
        answer.end()
        return
    if context is not None:
        correct_reply(job.request, answer, context)
    job.answer(answer)
