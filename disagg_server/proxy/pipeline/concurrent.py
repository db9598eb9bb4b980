"""Both legs at the same time. Each worker waits for the other, so if one leg fails, both end."""

import asyncio
from contextlib import suppress

from disagg_server.common.background import Background
from disagg_server.common.config.proxy import ProxySettings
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
from disagg_server.common.core.request import Request
from disagg_server.proxy.dialects.base import ConcurrentDialect
from disagg_server.proxy.health.failure import LegFailed
from disagg_server.proxy.pipeline.answers import deliver, deliver_reply, generated
from disagg_server.proxy.pipeline.call import UpstreamCall
from disagg_server.proxy.pipeline.client_id import with_new_id
from disagg_server.proxy.pipeline.corrections import echoes_logprobs
from disagg_server.proxy.pipeline.dispatcher import LegDispatcher
from disagg_server.proxy.pipeline.leg_router import LegRouter
from disagg_server.proxy.pipeline.relay import Relay
from disagg_server.proxy.pipeline.state import Attempt
from disagg_server.proxy.routing.lease import Lease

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
    """The flow of a `ConcurrentDialect`. Closing both connections frees any KV that is held."""

    def __init__(
        self,
        router: LegRouter,
        dispatcher: LegDispatcher,
        dialect: ConcurrentDialect,
        settings: ProxySettings,
        background: Background,
    ) -> None:
        self._router = router
        self._dispatcher = dispatcher
        self._dialect = dialect
        self._context_timeout = _AFTER_WATCHDOG * settings.request_timeout
        self._background = background

    async def run(self, attempt: Attempt) -> None:
        state, dispatcher = attempt.state, self._dispatcher
        request = state.request
        if attempt.number > 1 and (name := self._dialect.id_field) and name in request.fields:
            request, state.sink = with_new_id(request, name, state.sink)
        only_collect = self._dialect.context_always_answers(request)
        context: _Context | None = None
        # The prefill queue needs prefill times, and these replies also wait for generation.
        lease = self._router.context_lease_now(attempt)
        try:
            context_leg, leg = self._dialect.requests(request, lease.worker)
            generation = self._router.generation_lease(attempt)
            with generation:
                if only_collect:
                    call = dispatcher.call(attempt, generation, leg)
                else:
                    call = dispatcher.call_generation(attempt, generation, leg, None)
                    if attempt.relay is not None:
                        attempt.relay.holding = echoes_logprobs(request)
                context_call = dispatcher.call(attempt, lease, context_leg)
                context = self._start_context(attempt, lease, context_call, call)
                answer = await self._generation(attempt, call, only_collect)
                generation.finish()
            await self._finish(attempt, answer, context)
        except BaseException as error:
            try:
                if context is not None and attempt.delivered and isinstance(error, LegFailed):
                    await asyncio.wait([context], timeout=_RESUME_WAIT_SECONDS)
            finally:
                if context is not None:
                    context.cancel()
                lease.release()
            raise

    def _start_context(
        self, attempt: Attempt, lease: Lease, call: UpstreamCall, generation: UpstreamCall
    ) -> _Context:
        """Read the context reply to its end, however late: hanging up would count as an abort."""

        def end(_: object) -> None:
            call.close()
            lease.release()

        task = self._background.start(self._context(attempt, lease, call, generation))
        task.add_done_callback(end)
        return task

    async def _context(
        self, attempt: Attempt, lease: Lease, call: UpstreamCall, generation: UpstreamCall
    ) -> list[Fields] | LegFailed:
        relay = attempt.relay
        try:
            try:
                async with asyncio.timeout(self._context_timeout):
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
        self._router.computed(lease, call, parts[-1])
        attempt.handoff.reply = parts[-1]
        if relay is not None:
            relay.context = parts[-1]
            if relay.holding:
                relay.release(parts[0])
        if ended and not attempt.delivered:
            generation.exchange.fail(_EndedAtContext())
        return parts

    async def _generation(
        self, attempt: Attempt, call: UpstreamCall, only_collect: bool
    ) -> Fields | Relay | None:
        """The generation worker's answer, or None if the context worker has it."""
        with suppress(_EndedAtContext):
            if not only_collect:
                return await generated(attempt, call)
            try:
                await call.body()
            finally:
                call.close()
        return None

    async def _finish(
        self, attempt: Attempt, answer: Fields | Relay | None, context: _Context
    ) -> None:
        request = attempt.state.request
        lost_token = answer is not None and _may_lack_first_token(request, answer)
        if answer is None or lost_token or echoes_logprobs(request):
            parts = await asyncio.shield(context)
            if isinstance(parts, LegFailed):
                raise parts
            if answer is None or (lost_token and any(map(_has_output, parts))):
                self._answer_from_context(attempt, parts)
                return
        elif not context.done() and (not isinstance(answer, Relay) or answer.usage_chunk):
            await asyncio.wait([context], timeout=_USAGE_WAIT_SECONDS)

        outcome = context.result() if context.done() else None
        deliver(attempt, answer, outcome[-1] if isinstance(outcome, list) else None)

    def _answer_from_context(self, attempt: Attempt, parts: list[Fields]) -> None:
        request, relay = attempt.state.request, attempt.relay
        usage_chunk: Fields | None
        if _is_whole(parts, chat=request.chat):
            reply = self._dialect.as_answer(request, parts[0])
            if not attempt.delivered:
                deliver_reply(attempt.state, reply)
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
        attempt.state.sink.end(b"".join(sse.event(encode(chunk)) for chunk in chunks), usage_chunk)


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


def _may_lack_first_token(request: Request, answer: Fields | Relay) -> bool:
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
    return not produced and (finish is None or (finish != "stop" and request.max_tokens == 1))


def _continue_stream(chunk: Fields, first_chunk: Fields) -> None:
    """Make a context worker's chunk follow those that the client has: same id, no second role."""
    chunk.update({name: first_chunk[name] for name in ("id", "created") if name in first_chunk})
    for choice in chunk.get("choices", ()):
        delta = choice.get("delta", NULL)
        if delta != NULL:
            choice["delta"] = without(
                delta if isinstance(delta, dict) else split_object(delta), "role"
            )
