"""Sends legs to workers, and records each for telemetry and the health checks."""

from collections.abc import AsyncIterator, Set
from contextlib import asynccontextmanager
from functools import partial
from math import inf
from time import monotonic

from msgspec.structs import replace

from disagg_server.common.config.models import Config
from disagg_server.common.core.address import Address
from disagg_server.common.core.fields import LONG_BYTES, Fields, value
from disagg_server.common.core.request import Request
from disagg_server.common.core.roles import ROLES
from disagg_server.common.net.upstream.exchange import Receiver, Transport
from disagg_server.proxy.dialects.base import ConcurrentDialect, Dialect, Leg
from disagg_server.proxy.health.failure import Kind, LegFailed
from disagg_server.proxy.health.monitor import Monitor
from disagg_server.proxy.pipeline.call import UpstreamCall
from disagg_server.proxy.pipeline.poison.crashes import HARMLESS, Crashes, FailedLeg
from disagg_server.proxy.pipeline.relay import Relay
from disagg_server.proxy.pipeline.resume.rules import why_unsound
from disagg_server.proxy.pipeline.state import Attempt, Handoff, RequestState
from disagg_server.proxy.routing.lease import Lease
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.scheduling.scheduler import Scheduler
from disagg_server.proxy.telemetry.record import LegRecord


class LegDispatcher:
    """Starts the `UpstreamCall` for a leg. `within` shortens the time allowed for connecting."""

    def __init__(
        self,
        config: Config,
        transport: Transport,
        dialect: Dialect,
        router: Router,
        scheduler: Scheduler,
        monitor: Monitor,
    ) -> None:
        self._settings = config.proxy
        self._records_handoff_ids = config.perf_metrics_max_requests > 0
        # Held events do not reach the client, so the request's watchdog takes them for silence.
        self._tool_call_hold = min(config.proxy.tool_call_hold, config.proxy.request_timeout / 2)
        self._connect_timeout = config.proxy.connect_timeout
        self._transport = transport
        self._dialect = dialect
        self._router = router
        self._indexed = {role: router.pool(role).index is not None for role in ROLES}
        self._scheduler = scheduler
        self._monitor = monitor
        self._legs_overlap = isinstance(dialect, ConcurrentDialect)

    def call(
        self,
        attempt: Attempt,
        lease: Lease,
        leg: Leg,
        receiver: Receiver | None = None,
        within: float | None = None,
    ) -> UpstreamCall:
        worker, record, headers = lease.worker, attempt.state.record, attempt.handoff.headers
        entry = _leg_record(attempt, lease, self._indexed[worker.role])
        record.legs.append(entry)
        if (ticket := attempt.state.ticket).request is not None:
            shows_start = attempt.state.request.stream and not self._legs_overlap
            self._scheduler.sent(ticket, lease, shows_start=shows_start)
        if record.asks_timing:
            entry.timing = {}
        if record.trace is not None:
            headers += record.trace.leg(entry)
        if self._records_handoff_ids and worker.role == "generation":
            entry.handoff_id = value({"id": self._dialect.handoff_id(leg)}, "id")
        if record.returned:
            entry.headers = {}
        if record.priority is not None and "priority" not in leg.fields:
            leg = self._dialect.with_priority(leg, record.priority, worker)
        if worker.rank is not None:
            leg, entry.rank = self._dialect.on_rank(leg, worker.rank), worker.rank
        limit, traffic = self._connect_timeout, self._monitor.workers[worker.address].traffic
        if within is not None and within < limit:
            limit = within
        return UpstreamCall(
            self._transport,
            self._dialect,
            worker,
            traffic,
            attempt,
            leg,
            headers,
            limit,
            receiver,
            entry,
            lease.request.size > LONG_BYTES,
        )

    def call_generation(
        self,
        attempt: Attempt,
        lease: Lease,
        leg: Leg,
        context: Fields | None,
        within: float | None = None,
    ) -> UpstreamCall:
        """A stream flows to the request's sink from here on. Follow this with `generated`."""
        state = attempt.state
        if not state.request.stream:
            return self.call(attempt, lease, leg, None, within)
        field, safe = self._dialect.token_ids_field, self._settings.resume_safe_fields
        ask = field is not None and field not in leg.fields and _resumes_by_ids(state, safe)
        if ask:
            leg = replace(leg, fields={**leg.fields, field: True})
        limit = self._settings.max_event_bytes
        hold = self._tool_call_hold if state.resumes_left and _may_call_tools(state.request) else 0
        relay = Relay(
            state.request, state.sink, context, limit, hide_ids=ask, safe=safe, hold_calls=hold
        )
        attempt.relay = relay
        relay.on_decoding = partial(self._scheduler.first_output, state.ticket)
        receiver = relay.feed_to_the_end if state.record.asks_timing else relay.feed
        return self.call(attempt, lease, leg, receiver, within)

    @asynccontextmanager
    async def aux_call(
        self, handoff: Handoff, leg: Leg, avoid: Set[Address], within: float | None = None
    ) -> AsyncIterator[UpstreamCall]:
        """A call to a generation worker that is no part of the answer, such as a release.

        It carries the client's text all the same, so it shares the request's allowance of crashes.
        Raises `ApiError` if that is used up.
        """
        state = handoff.state
        crashes = state.crashes = state.crashes or Crashes(self._monitor)
        await crashes.probe()
        crashes.check()
        parent = state.routing_request(handoff.address)
        routing = replace(
            parent,
            parent_tokens=parent.tokens,
            size=0,
            prompt=None,
            conversation=None,
            failed=avoid,
            constraints=state.constraints,
        )
        started_at = monotonic()
        with self._router.generation.lease(routing) as worker:
            health = self._monitor.workers[worker.address]
            limit = min(self._connect_timeout, inf if within is None else within)
            call = UpstreamCall(
                self._transport,
                self._dialect,
                worker,
                health.traffic,
                None,
                leg,
                handoff.headers,
                limit,
            )
            try:
                yield call
            except LegFailed as failure:
                if failure.kind not in (*HARMLESS, Kind.REFUSED):
                    crashes.add(FailedLeg(worker.role, health, started_at, monotonic(), outputs=0))
                raise
            finally:
                call.close()


def _leg_record(attempt: Attempt, lease: Lease, indexed: bool) -> LegRecord:
    worker, request = lease.worker, lease.request
    by_affinity = request.affinity is not None and request.affinity.worker is worker
    return LegRecord(
        worker.role,
        worker.address.url,
        attempt.number,
        attempt.started_at,
        monotonic(),
        worker.in_flight - 1,
        request.tokens,
        lease.hit if indexed else None,
        len(request.failed),
        indexed and (request.conversation is not None or by_affinity),
    )


def _may_call_tools(request: Request) -> bool:
    return "tools" in request.fields or "functions" in request.fields


def _resumes_by_ids(state: RequestState, safe: tuple[str, ...]) -> bool:
    request = state.request
    return state.resumes_left > 0 and not request.echo and why_unsound(request, safe) is None
