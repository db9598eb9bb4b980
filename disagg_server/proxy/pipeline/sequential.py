"""The legs one after the other: prefill, verify the hand-off, decode."""

import asyncio
import logging
from contextlib import suppress
from time import monotonic

from disagg_server.common.background import Background
from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import Fields, value
from disagg_server.proxy.dialects.base import Leg, Prefill, SequentialDialect
from disagg_server.proxy.health.failure import LegFailed
from disagg_server.proxy.pipeline.answers import deliver, deliver_reply, generated
from disagg_server.proxy.pipeline.call import UpstreamCall
from disagg_server.proxy.pipeline.decode_only import DecodeOnlyFlow
from disagg_server.proxy.pipeline.dispatcher import LegDispatcher
from disagg_server.proxy.pipeline.leg_router import LegRouter
from disagg_server.proxy.pipeline.releases import Releases
from disagg_server.proxy.pipeline.state import Attempt, Handoff
from disagg_server.proxy.routing.lease import Lease

log = logging.getLogger(__name__)

# The share of `kv_lease_duration` in which a hand-off may be sent. The rest allows for the network.
_USABLE_LEASE = 0.8
# If we disconnect just as prefill ends, we never get the hand-off id, and cannot free its KV. So an
# abandoned context leg gets a moment to finish, and we then listen for a reply already on its way.
_GRACE_SECONDS, _LINGER_SECONDS = 0.25, 1.75
# Where closing a leg can strand KV, an abandoned one stays open until its prefill ends or its first
# event comes, for at most this long. An unstreamed generation leg gives no sign, so it gets less.
_TRANSFER_SECONDS, _UNSTREAMED_SECONDS = 30.0, 5.0
_SECRET_LENGTH = 8


class SequentialFlow:
    """The flow of a `SequentialDialect`. A hand-off is sent at most once, or else released."""

    def __init__(
        self,
        router: LegRouter,
        dispatcher: LegDispatcher,
        dialect: SequentialDialect,
        releases: Releases,
        unsplit: DecodeOnlyFlow,
        settings: ProxySettings,
        background: Background,
    ) -> None:
        self._router = router
        self._dispatcher = dispatcher
        self._dialect = dialect
        self._releases = releases
        self._unsplit = unsplit
        self._background = background
        self._usable = _USABLE_LEASE * settings.kv_lease_duration
        # With less than this left to connect in, a healthy worker might be blamed as unreachable.
        self._least_left = min(settings.connect_timeout, self._usable / 2)

    async def run(self, attempt: Attempt) -> None:
        state, dialect, handoff = attempt.state, self._dialect, attempt.handoff

        # An earlier attempt may have left a hand-off that reached nobody.
        if handoff.prefill is not None and handoff.expires_at - monotonic() < self._least_left:
            attempt.start_over(unique_id=dialect.adopts_request_id)
            handoff = attempt.handoff
        prefill = handoff.prefill
        if prefill is None:
            leg, prefill = await self._prefill(attempt)
            if state.resumption is not None:
                state.request = state.resumption.limited(prefill.reply)
                # Again, because a request with one token left is a special case.
                prefill = self._verify(handoff, leg, prefill.reply)
            if prefill.answer is not None:
                deliver_reply(state, prefill.answer)
                return
            if prefill.unsplit is not None:
                state.note("unsplit", prefill.unsplit, "context")
                handoff.release()
                attempt.handoff = Handoff(state, handoff.headers)
                await self._unsplit.run(attempt)
                return

        lease, call = self._router.generation_lease(attempt), None
        try:
            leg = dialect.generation_request(state.request, prefill)
            within = handoff.expires_at - monotonic()
            call = self._dispatcher.call_generation(attempt, lease, leg, prefill.reply, within)
            call.lingers = True
            answer = await generated(attempt, call)
            if attempt.relay is not None:
                self._router.decoded(lease, call)
            lease.finish()
        except LegFailed as failure:
            _hide_handoff(failure.error, prefill)
            raise
        finally:
            if call is not None and call.abandoned and self._may_be_untaken(attempt, call):
                handoff.prefill = None
                self._background.start(self._await_transfer(handoff, call, lease, prefill))
            else:
                self._end_generation(handoff, call, lease)
        deliver(attempt, answer, prefill.reply)

    async def _prefill(self, attempt: Attempt) -> tuple[Leg, Prefill]:
        lease = await self._router.context_lease(attempt)
        try:
            leg = self._dialect.context_request(attempt.state.request, lease.worker)
            call = self._dispatcher.call(attempt, lease, leg)
            call.lingers = True
            try:
                reply = call.read(await call.body())
            except asyncio.CancelledError:
                self._background.start(self._linger(attempt.handoff, call, lease))
                raise
        except Exception:
            lease.release()
            raise
        self._router.computed(lease, call, reply)
        try:
            return leg, self._verify(attempt.handoff, leg, reply)
        except ApiError as error:
            raise call.bad_reply(error) from None

    def _verify(self, handoff: Handoff, leg: Leg, reply: Fields) -> Prefill:
        state = handoff.state
        try:
            prefill = self._dialect.verify(state.request, leg, reply)
        except ApiError as error:
            assert handoff.address is not None
            fields = state.record.log_fields()
            log.warning("%s (%s)", error.message, handoff.address.url, extra=fields)
            raise
        handoff.reply, handoff.expires_at = reply, monotonic() + self._usable
        if prefill.handoff is not None:
            handoff.prefill, handoff.on_release = prefill, self._releases.start
        return prefill

    def _may_be_untaken(self, attempt: Attempt, call: UpstreamCall) -> bool:
        """Whether closing this generation leg now could leave the KV on the context worker."""
        relay = attempt.relay
        if not call.exchange.sent or (relay is not None and relay.first_chunk is not None):
            return False
        return self._dialect.cancel_strands_kv(call.worker.server_info)

    async def _await_transfer(
        self, handoff: Handoff, call: UpstreamCall, lease: Lease, prefill: Prefill
    ) -> None:
        """The client left during the generation leg. Let the worker take the KV, then stop it."""
        try:
            with suppress(TimeoutError, LegFailed):
                async with asyncio.timeout(
                    _TRANSFER_SECONDS if call.streams else _UNSTREAMED_SECONDS
                ):
                    await call.body()
        finally:
            handoff.prefill = prefill
            self._end_generation(handoff, call, lease)
        handoff.release()

    def _end_generation(self, handoff: Handoff, call: UpstreamCall | None, lease: Lease) -> None:
        """Afterwards the hand-off keeps its prefill only if that can still be sent."""
        lease.release()
        if call is None:
            return
        if call.abandoned:
            call.drop()
        if call.exchange.truncated:
            handoff.release()  # the worker cannot have acted on part of a request
        elif self._releases.was_claimed(call):
            handoff.prefill = None

    async def _linger(self, handoff: Handoff, call: UpstreamCall, lease: Lease) -> None:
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
                self._router.computed(lease, call, reply)
                self._verify(handoff, call.leg, reply)
                handoff.release()
        finally:
            timer.cancel()
            call.drop()
            lease.release()


def _hide_handoff(error: ApiError, prefill: Prefill) -> None:
    """A refusal may quote the request, and with it where the KV is and how to reach it."""
    handoff = prefill.handoff or {}
    for name in handoff.keys() - {"request_type"}:
        secret = value(handoff, name)
        if isinstance(secret, str) and len(secret) >= _SECRET_LENGTH:
            error.message = error.message.replace(secret, "[hidden]")
