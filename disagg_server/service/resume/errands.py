"""The small requests with which a resumption learns token counts and ids."""

from collections.abc import Awaitable, Callable

from disagg_server.core.errors import ApiError
from disagg_server.core.fields import Fields
from disagg_server.core.request import Request
from disagg_server.dialects.base import Leg
from disagg_server.service.call import Call
from disagg_server.service.failure import LegFailed
from disagg_server.service.job import Job
from disagg_server.service.legs import Legs


class Errands:
    def __init__(self, legs: Legs, cut: Job, run: Callable[[Job], Awaitable[None]]) -> None:
        self._legs = legs
        self._cut = cut
        self._run = run

    async def prefill(self, request: Request) -> Fields:
        """Through both legs, since no engine computes a prompt's KV without wanting it taken."""
        kept = _Kept()
        job = Job(request, kept, None, max(self._cut.retries_left, 1), 0)
        job.failed = self._cut.failed
        await self._run(job)
        return job.context_reply or kept.answer

    async def ask(self, path: str, fields: Fields) -> Fields:
        with self._legs.router.generation.lease(self._cut.query()) as worker:
            call = self._legs.call(None, worker, Leg(path, fields))
            try:
                return await call.reply()
            except LegFailed as failure:
                raise ApiError(502, f"{path} failed ({failure.error.status})") from None
            finally:
                call.close()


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

    def follow(self, call: Call) -> None:
        """Nothing can fall behind."""

    unfollow = follow
