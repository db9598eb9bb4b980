"""LegDispatcher in turn: context, verify, generation. A hand-off is sent once, or else released."""

import asyncio
import logging
from contextlib import suppress
from time import monotonic

from disagg_server.common.core.errors import ApiError, Headers, drop_tracebacks
from disagg_server.common.core.fields import Fields, value
from disagg_server.proxy.dialects.base import Leg, Prefill, SequentialDialect
from disagg_server.proxy.health.failure import LegFailed
from disagg_server.proxy.pipeline.call import UpstreamCall
from disagg_server.proxy.pipeline.decode_only import DecodeOnlyFlow
from disagg_server.proxy.pipeline.dispatcher import LegDispatcher, deliver, generated
from disagg_server.proxy.pipeline.job import Job
from disagg_server.proxy.routing.pool import Lease
from disagg_server.proxy.routing.request import RoutingRequest

log = logging.getLogger(__name__)

# The rest of a lease is for the context reply's way to us, and the hand-off's way on from here.
_USABLE_LEASE = 0.8
# A worker that finishes a prefill just as we hang up holds KV that nobody can name. So an abandoned
# context leg gets a moment to finish, and after the hang-up we listen for a reply that crossed it.
_GRACE_SECONDS, _LINGER_SECONDS = 0.25, 1.75
# Where closing a leg can strand KV, an abandoned one stays open until its prefill ends or its first
# event comes, for at most this long. An unstreamed generation leg gives no sign, so it gets less.
_TRANSFER_SECONDS, _UNSTREAMED_SECONDS = 30.0, 5.0
_SECRET_LENGTH = 8


class SequentialFlow:
    def __init__(self, legs: LegDispatcher, dialect: SequentialDialect) -> None:
        self._legs = legs
        self._dialect = dialect
        self._whole = DecodeOnlyFlow(legs, lambda request: Leg(request.path, request.fields))
        self._usable = _USABLE_LEASE * legs.settings.kv_lease_duration
        # With less than this left to connect in, a healthy worker might be blamed as unreachable.
        self._least_left = min(legs.settings.connect_timeout, self._usable / 2)

    async def attempt(self, job: Job) -> None:
        legs, dialect = self._legs, self._dialect

        # An earlier attempt may have left a hand-off that reached nobody.
        if job.prefill is not None and job.expires_at - monotonic() < self._least_left:
            self.clean_up(job)
            job.name_handoff(unique=dialect.adopts_request_id)
        prefill = job.prefill
        if prefill is None:
            leg = dialect.context_request(job.request)
            prefill = await self._context(job, leg)
            if job.resumption is not None:
                job.request = job.resumption.limited(prefill.reply)
                # One token left is a case of its own.
                prefill = self._verify(job, leg, prefill.reply)
            if prefill.answer is not None:
                job.answer(prefill.answer)
                return
            if prefill.unsplit is not None:
                job.note("unsplit", prefill.unsplit, "context")
                self.clean_up(job)
                await self._whole.attempt(job)
                return

        lease, call = legs.generation_lease(job), None
        try:
            leg = dialect.generation_request(job.request, prefill)
            within = job.expires_at - monotonic()
            call = legs.call_generation(job, lease, leg, prefill.reply, within)
            call.lingers = True
            answer = await generated(job, call)
            lease.finish()
        except LegFailed as failure:
            _hide_handoff(failure.error, prefill)
            raise
        finally:
            if call is not None and call.abandoned and self._may_be_untaken(job, call):
                job.prefill = None
                legs.background.start(self._await_transfer(job, call, lease, prefill))
            else:
                self._end_generation(job, call, lease)
        deliver(job, answer, prefill.reply)

    def clean_up(self, job: Job) -> None:
        if job.prefill is not None:
            leg = self._dialect.release_request(job.request, job.prefill)
            self._legs.background.start(self._release(job, leg, job.headers, job.expires_at))
            job.prefill = None

    async def _context(self, job: Job, leg: Leg) -> Prefill:
        legs = self._legs
        lease = await legs.context_lease(job)
        try:
            job.context_address, job.generation_address = lease.worker.address, None
            call = legs.call(job, lease, leg)
            call.lingers = True
            try:
                reply = call.read(await call.body())
            except asyncio.CancelledError:
                legs.background.start(self._linger(job, call, lease))
                raise
        except Exception:
            lease.release()
            raise
        legs.computed(lease, call, reply)
        lease.release()
        try:
            return self._verify(job, leg, reply)
        except ApiError as error:
            raise call.failure(error) from None

    def _verify(self, job: Job, leg: Leg, reply: Fields) -> Prefill:
        try:
            prefill = self._dialect.verify(job.request, leg, reply)
        except ApiError as error:
            assert job.context_address is not None
            log.warning(
                "%s (%s)", error.message, job.context_address.url, extra=job.record.log_fields()
            )
            raise
        job.context_reply = reply
        if prefill.handoff is not None:
            job.prefill = prefill
            job.expires_at = monotonic() + self._usable
        return prefill

    def _may_be_untaken(self, job: Job, call: UpstreamCall) -> bool:
        """Whether closing this generation leg now could leave the KV on the context worker."""
        if not call.exchange.sent or (job.relay is not None and job.relay.first_chunk is not None):
            return False
        return self._dialect.cancel_strands_kv(call.worker.server_info)

    async def _await_transfer(
        self, job: Job, call: UpstreamCall, lease: Lease, prefill: Prefill
    ) -> None:
        """The client left during the generation leg. Let the worker take the KV, then stop it."""
        try:
            with suppress(TimeoutError, LegFailed):
                async with asyncio.timeout(
                    _TRANSFER_SECONDS if call.streams else _UNSTREAMED_SECONDS
                ):
                    await call.body()
        finally:
            job.prefill = prefill
            self._end_generation(job, call, lease)
        self.clean_up(job)

    def _end_generation(self, job: Job, call: UpstreamCall | None, lease: Lease) -> None:
        """Afterwards the job has its hand-off only if that can still be sent."""
        lease.release()
        if call is None:
            return
        if call.abandoned:
            call.drop()
        if call.exchange.truncated:
            self.clean_up(job)  # the worker cannot have acted on part of a request
        elif self._spent(call):
            job.prefill = None

    def _spent(self, call: UpstreamCall) -> bool:
        exchange = call.exchange
        return exchange.sent and not self._dialect.left_unclaimed(
            call.leg, exchange.status, call.refusal
        )

    async def _linger(self, job: Job, call: UpstreamCall, lease: Lease) -> None:
        """The client left during the context leg. If that makes a hand-off anyway, release it."""

        def hang_up() -> None:
            call.exchange.hang_up()
            lease.release()

        strands = self._dialect.cancel_strands_kv(call.worker.server_info)
        grace = _TRANSFER_SECONDS if strands else _GRACE_SECONDS
        timer = asyncio.get_running_loop().call_later(grace, hang_up)
        try:
            with suppress(TimeoutError, LegFailed, ApiError):
                async with asyncio.timeout(grace + _LINGER_SECONDS):
                    reply = call.read(await call.body())
                self._legs.computed(lease, call, reply)
                self._verify(job, call.leg, reply)
                self.clean_up(job)
        finally:
            timer.cancel()
            call.drop()
            lease.release()

    async def _release(self, job: Job, leg: Leg, headers: Headers, expires_at: float) -> None:
        """`headers` have this hand-off's request id. The job may have gone on to another."""
        legs, pool = self._legs, self._legs.router.generation
        failed = set(job.failed)
        while pool.workers and (within := expires_at - monotonic()) > 0:
            query = RoutingRequest(0, failed=failed, other_leg=job.context_address)
            try:
                async with legs.aux_call(job, leg, query, within, headers) as call:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(call.body(), legs.settings.kv_lease_duration)
            except LegFailed as failure:
                drop_tracebacks(failure)
            except ApiError:  # the request crashes workers
                break
            if self._spent(call):
                return
            failed.add(call.worker.address)
            if not pool.has_other_than(failed):
                break
        log.warning(
            "No generation worker took an unused hand-off; its KV is held until it expires",
            extra=job.record.log_fields(),
        )


def _hide_handoff(error: ApiError, prefill: Prefill) -> None:
    """A refusal may quote the request, and with it where the KV is and how to reach it."""
    handoff = prefill.handoff or {}
    for name in handoff.keys() - {"request_type"}:
        secret = value(handoff, name)
        if isinstance(secret, str) and len(secret) >= _SECRET_LENGTH:
            error.message = error.message.replace(secret, "[hidden]")
