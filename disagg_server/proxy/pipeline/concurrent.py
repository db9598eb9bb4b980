"""Legs at once: each worker waits for the other, so neither may be left waiting alone."""

import asyncio
from contextlib import suppress

from disagg_server.common.core import sse
from disagg_server.common.core.errors import ApiError, drop_tracebacks
from disagg_server.common.core.fields import (
    BAD_JSON,
    NULL,
    Fields,
    encode,
    split_object,
    value,
    without,
)
from disagg_server.common.core.reply import as_chunks, drop_handoff, has_output, was_aborted
from disagg_server.proxy.dialects.base import ConcurrentDialect
from disagg_server.proxy.health.failure import LegFailed
from disagg_server.proxy.pipeline.call import UpstreamCall
from disagg_server.proxy.pipeline.client_id import with_new_id
from disagg_server.proxy.pipeline.corrections import echoes_logprobs
from disagg_server.proxy.pipeline.dispatcher import LegDispatcher, deliver, generated
from disagg_server.proxy.pipeline.job import Job
from disagg_server.proxy.pipeline.relay import Relay
from disagg_server.proxy.routing.pool import Lease

# The context reply nearly always comes first. A finished answer waits this long for its usage.
_USAGE_WAIT_SECONDS = 0.25
# A cut stream waits longer. Without that reply it must prefill the prompt again, and the usage
# would then count the hit on its own KV as cached tokens.
_RESUME_WAIT_SECONDS = 2

# The context leg's outcome: its reply, or each chunk of it, or why there is none.
_Context = asyncio.Task[list[Fields] | LegFailed]
# If both legs are silent, the watchdog must end the request before this one fails and is retried.
_AFTER_WATCHDOG = 1.2


class _EndedAtContext(Exception):
    """No KV will come, so the generation leg has nothing to wait for."""


class ConcurrentFlow:
    def __init__(self, legs: LegDispatcher, dialect: ConcurrentDialect) -> None:
        self._legs = legs
        self._dialect = dialect

    async def attempt(self, job: Job) -> None:
        legs, request = self._legs, job.request
        if job.attempt > 1 and (name := self._dialect.id_field) and name in request.fields:
            request, job.sink = with_new_id(request, name, job.sink)
        only_collect = self._dialect.context_always_answers(request)
        context: _Context | None = None
        legs.require_both()
        # Never held back: these replies also wait on generation, so they do not time a prefill.
        lease = legs.router.context.lease(job.context_query())
        try:
            address = job.context_address = lease.worker.address
            context_leg, leg = self._dialect.requests(request, address, lease.worker.server_info)
            generation = legs.generation_lease(job)
            with generation:
                if only_collect:
                    call = legs.call(job, generation, leg)
                else:
                    call = legs.call_generation(job, generation, leg, None)
                    if job.relay is not None:
                        job.relay.holding = echoes_logprobs(request)
                context = self._start_context(job, lease, legs.call(job, lease, context_leg), call)
                answer = await self._generation(job, call, only_collect)
                generation.finish()
            await self._finish(job, answer, context)
        except BaseException as error:
            try:
                if context is not None and job.delivered and isinstance(error, LegFailed):
                    await asyncio.wait([context], timeout=_RESUME_WAIT_SECONDS)
            finally:
                if context is not None:
                    context.cancel()
                lease.release()
            raise

    def clean_up(self, job: Job) -> None:
        """Closing both connections is all that these engines need."""

    def _start_context(
        self, job: Job, lease: Lease, call: UpstreamCall, generation: UpstreamCall
    ) -> _Context:
        """Read the context reply to its end, however late: hanging up would count as an abort."""

        def end(_: object) -> None:
            call.close()
            lease.release()

        task = self._legs.background.start(self._context(job, lease, call, generation))
        task.add_done_callback(end)
        return task

    async def _context(
        self, job: Job, lease: Lease, call: UpstreamCall, generation: UpstreamCall
    ) -> list[Fields] | LegFailed:
        relay = job.relay
        try:
            try:
                async with asyncio.timeout(_AFTER_WATCHDOG * self._legs.settings.request_timeout):
                    parts = _read_parts(call, await call.body())
                if any(map(was_aborted, parts)):
                    raise ApiError(502, "The context worker aborted the request.")
                ended = self._dialect.ended_at_context(parts[-1])
            except TimeoutError:
                raise call.failure(ApiError(504, "The context worker did not answer.")) from None
            except ApiError as error:
                raise call.failure(error) from None
        except LegFailed as failure:
            drop_tracebacks(failure)
            # Output proves that the KV arrived, and then the context worker has done its part.
            if relay is None or not relay.produced or relay.holding:
                generation.exchange.fail(failure)
            return failure
        self._legs.computed(lease, call, parts[-1])
        job.context_reply = parts[-1]
        if relay is not None:
            relay.context = parts[-1]
            if relay.holding:
                relay.release(parts[0])
        if ended and not job.delivered:
            generation.exchange.fail(_EndedAtContext())
        return parts

    async def _generation(
        self, job: Job, call: UpstreamCall, only_collect: bool
    ) -> Fields | Relay | None:
        """The generation worker's answer, or None if the context worker has it."""
        with suppress(_EndedAtContext):
            if not only_collect:
                return await generated(job, call)
            try:
                await call.body()
            finally:
                call.close()
        return None

    async def _finish(self, job: Job, answer: Fields | Relay | None, context: _Context) -> None:
        request = job.request
        lost_token = answer is not None and _may_lack_first_token(job, answer)
        if answer is None or lost_token or echoes_logprobs(request):
            parts = await asyncio.shield(context)
            if isinstance(parts, LegFailed):
                raise parts
            if answer is None or (lost_token and any(map(_has_output, parts))):
                self._answer_from_context(job, parts)
                return
        elif not context.done() and (not isinstance(answer, Relay) or answer.usage_chunk):
            await asyncio.wait([context], timeout=_USAGE_WAIT_SECONDS)

        outcome = context.result() if context.done() else None
        deliver(job, answer, outcome[-1] if isinstance(outcome, list) else None)

    def _answer_from_context(self, job: Job, parts: list[Fields]) -> None:
        request, relay = job.request, job.relay
        usage_chunk: Fields | None
        if _is_whole(parts, chat=request.chat):
            reply = self._dialect.as_answer(request, parts[0])
            if not job.delivered:
                job.answer(reply)
                return
            chunks, usage_chunk = as_chunks(reply, chat=request.chat)
            usage_chunk = usage_chunk if request.include_usage else None
        else:
            chunks = [part for part in parts if part.get("choices")]
            usage_chunk = None if parts[-1].get("choices") else parts[-1]

        for chunk in (*chunks, usage_chunk or {}):
            drop_handoff(chunk)
            if relay is not None and relay.delivered and relay.first_chunk is not None:
                _continue_stream(chunk, relay.first_chunk)
        job.sink.end(b"".join(sse.event(encode(chunk)) for chunk in chunks), usage_chunk)


def _read_parts(call: UpstreamCall, body: bytes) -> list[Fields]:
    if not body.lstrip().startswith(b"{"):
        events = [data for _, data in sse.event_data(body) if data]
        if events:
            return [call.read(data) for data in events if data != sse.DONE_DATA] or [{}]
    reply = call.read(body)
    if not reply.get("choices"):
        raise ApiError(502, "The context worker's reply has no choices.", code="bad_reply")
    return [reply]


def _is_whole(parts: list[Fields], *, chat: bool) -> bool:
    choices = parts[0].get("choices")
    if len(parts) > 1 or not choices:
        return False
    return "message" in choices[0] if chat else True


def _has_output(reply: Fields) -> bool:
    try:
        return any(map(has_output, reply.get("choices", ())))
    except BAD_JSON:
        return False


def _may_lack_first_token(job: Job, answer: Fields | Relay) -> bool:
    """Some generation workers say nothing when the context worker's token was the last.

    An empty answer that stopped, or had room for more, is really empty: its first token may have
    been a stop, or have begun one, which the context worker does not check.
    """
    if isinstance(answer, Relay):
        produced, finish = answer.produced, answer.finish_reason
    else:
        produced = _has_output(answer)
        finish = next(
            (value(choice, "finish_reason") for choice in answer.get("choices", ())), None
        )
    return not produced and (finish is None or (finish != "stop" and job.request.max_tokens == 1))


def _continue_stream(chunk: Fields, first_chunk: Fields) -> None:
    """Make a context worker's chunk follow those that the client has: same id, no second role."""
    chunk.update({name: first_chunk[name] for name in ("id", "created") if name in first_chunk})
    for choice in chunk.get("choices", ()):
        delta = choice.get("delta", NULL)
        if delta != NULL:
            choice["delta"] = without(
                delta if isinstance(delta, dict) else split_object(delta), "role"
            )
