"""The small requests with which a resumption learns token counts and ids."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from disagg_server.common.core.errors import ApiError, drop_tracebacks
from disagg_server.common.core.fields import Fields, without
from disagg_server.common.core.request import Request
from disagg_server.proxy.dialects.base import Leg
from disagg_server.proxy.health.failure import Kind, LegFailed
from disagg_server.proxy.pipeline.dispatcher import LegDispatcher
from disagg_server.proxy.pipeline.downstream import Source
from disagg_server.proxy.pipeline.state import Attempt, Handoff, RequestState
from disagg_server.proxy.routing.pool import Pool


class AuxRequests:
    """Sends them on behalf of the attempt that was `cut`. `run` is the pipeline's retry loop."""

    def __init__(
        self,
        dispatcher: LegDispatcher,
        generation: Pool,
        cut: Attempt,
        run: Callable[[RequestState], Awaitable[Attempt]],
    ) -> None:
        self._dispatcher = dispatcher
        self._generation = generation
        self._state = cut.state
        self._handoff = Handoff(cut.state, cut.handoff.headers)  # these calls move no KV
        self._run = run

    async def prefill(self, request: Request) -> Fields:
        """Count a prompt's tokens. It takes both legs, or the KV would be left on the worker."""
        fields = without(request.fields, "stream_options", "max_completion_tokens", "min_tokens")
        fields.update(stream=False, max_tokens=1)
        request = replace(request, fields=fields, stream=False, max_tokens=1)
        kept = _Kept()
        attempt = await self._run(self._state.auxiliary(request, kept))
        return attempt.handoff.reply or kept.answer

    async def ask(self, path: str, fields: Fields) -> Fields:
        """Each worker may be tried once: it costs no engine any work, and more may have died."""
        pool, failed = self._generation, set(self._state.failed)
        leg = Leg(path, fields)
        while True:
            try:
                async with self._dispatcher.aux_call(self._handoff, leg, failed) as call:
                    return call.read(await call.body())
            except LegFailed as failure:
                worker, kind, status = failure.worker, failure.kind, failure.error.status
                drop_tracebacks(failure)
            if kind is Kind.STALE:  # which has closed the worker's other idle connections too
                continue
            failed.add(worker.address)
            if kind is Kind.REFUSED or not pool.has_untried(self._state.routing_request(), failed):
                raise ApiError(502, f"{path} failed ({status})")


class _Kept:
    """The sink of an unstreamed request that no client sees."""

    def __init__(self) -> None:
        self.answer: Fields = {}

    def reply(self, reply: Fields) -> None:
        self.answer = reply

    def write(self, events: bytes) -> None:
        raise AssertionError("an auxiliary request does not stream")

    def end(self, events: bytes, usage_chunk: Fields | None) -> None:
        self.write(events)

    def follow(self, source: Source) -> None:
        """Nothing can fall behind."""

    unfollow = follow
