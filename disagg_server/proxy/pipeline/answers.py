"""Waits for a generation worker's answer, and gives it to the client."""

from disagg_server.common.core import sse
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import Fields, encode
from disagg_server.common.core.reply import as_chunks, drop_handoff, was_aborted
from disagg_server.proxy.health.failure import Kind, LegFailed
from disagg_server.proxy.pipeline.call import UpstreamCall
from disagg_server.proxy.pipeline.corrections import correct_reply
from disagg_server.proxy.pipeline.relay import Relay
from disagg_server.proxy.pipeline.state import Attempt, RequestState
from disagg_server.proxy.telemetry import timings
from disagg_server.proxy.telemetry.record import OK


async def generated(attempt: Attempt, call: UpstreamCall) -> Fields | Relay:
    """Wait for a generation leg: its reply, or its stream with all but the end relayed."""
    try:
        if attempt.relay is None:
            reply = call.read(await call.body())
            if was_aborted(reply):
                raise call.failure(ApiError(502, "The generation worker aborted the request."))
            if not reply.get("choices"):
                problem = "The generation worker's reply has no choices."
                raise call.bad_reply(ApiError(502, problem, code="bad_reply"))
            return reply
        await _relay(attempt, attempt.relay, call)
        return attempt.relay
    finally:
        call.close()


async def _relay(attempt: Attempt, relay: Relay, call: UpstreamCall) -> None:
    record, sink = call.record, attempt.state.sink
    assert record is not None
    sink.follow(call)
    record.stream = attempt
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
        record.stream = None
        sink.unfollow(call)
        attempt.update_leg(record)
    if relay.tail:
        record.timing = timings.from_stream_end(relay.tail)


def deliver(attempt: Attempt, answer: Fields | Relay, context: Fields | None) -> None:
    """End the client's answer, with what only the `context` reply knows put into it."""
    if isinstance(answer, Relay):
        answer.context = context
        answer.end()
        return
    if context is not None:
        correct_reply(attempt.state.request, answer, context)
    deliver_reply(attempt.state, answer)


def deliver_reply(state: RequestState, reply: Fields) -> None:
    """Give a whole reply to the client, as a stream if it asked for one."""
    request = state.request
    drop_handoff(reply)
    if not request.stream:
        state.sink.reply(reply)
        return
    chunks, usage_chunk = as_chunks(reply, chat=request.chat)
    if request.continuous_usage and usage_chunk is not None:
        chunks = [chunk | {"usage": usage_chunk["usage"]} for chunk in chunks]
    events = b"".join(sse.event(encode(chunk)) for chunk in chunks)
    state.sink.end(events, usage_chunk if request.include_usage else None)
