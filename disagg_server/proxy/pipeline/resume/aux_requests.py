"""The small requests with which a resumption learns token counts and ids."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from disagg_server.common.core.errors import ApiError, drop_tracebacks
from disagg_server.common.core.fields import Fields, without
from disagg_server.common.core.request import Request
from disagg_server.proxy.dialects.base import Leg
from disagg_server.proxy.health.failure import Kind, LegFailed
from disagg_server.proxy.pipeline.call import UpstreamCall
from disagg_server.proxy.pipeline.dispatcher import LegDispatcher
from disagg_server.proxy.pipeline.job import Job
from disagg_server.proxy.routing.request import RoutingRequest


class AuxRequests:
    def __init__(
        self, legs: LegDispatcher, cut: Job, run: Callable[[Job], Awaitable[None]]
    ) -> None:
        self._legs = legs
        self._cut = cut
        self._run = run

    async def prefill(self, request: Request) -> Fields:
        """Through both legs, since no engine computes a prompt's KV without wanting it taken."""
        fields = without(request.fields, "stream_options", "max_completion_tokens", "min_tokens")
        fields.update(stream=False, max_tokens=1)
        request = replace(request, fields=fields, stream=False, max_tokens=1)
        kept = _Kept()
        job = Job(self._cut.record, request, kept, None, max(self._cut.retries_left, 1), 0)
        job.inherit(self._cut)
        await self._run(job)
        return job.context_reply or kept.answer

    async def ask(self, path: str, fields: Fields) -> Fields:
        """Each worker may be tried once: it costs no engine any work, and more may have died."""
        pool, failed = self._legs.router.generation, set(self._cut.failed)
        while True:
            query = RoutingRequest(0, failed=failed)
            try:
                async with self._legs.aux_call(self._cut, Leg(path, fields), query) as call:
                    return call.read(await call.body())
            except LegFailed as failure:
                worker, kind, status = failure.worker, failure.kind, failure.error.status
                drop_tracebacks(failure)
            if kind is Kind.STALE:  # which has closed the worker's other idle connections too
                continue
            failed.add(worker.address)
            if kind is Kind.REFUSED or not pool.has_other_than(failed):
                raise ApiError(502, f"{path} failed ({status})")


class _Kept:
    """The sink of an unstreamed request that no client sees."""

    def __init__(self) -> None:
        self.answer: Fields = {}

    def reply(self, reply: Fields) -> None:
        self.answer = reply

    def write(self, events: bytes) -> None:
        raise AssertionError("an errand does not stream")

    def end(self, events: bytes, usage_chunk: Fields | None) -> None:
        self.write(events)

    def follow(self, call: UpstreamCall) -> None:
        """Nothing can fall behind."""

    unfollow = follow
