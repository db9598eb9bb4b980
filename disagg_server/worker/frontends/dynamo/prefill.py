"""Remote prefill over Dynamo's request plane."""

import asyncio
from typing import Any

import msgspec
from dynamo.runtime import Client, Context
from msgspec import Struct

from disagg_server.worker.checks import features_of
from disagg_server.worker.engine import (
    Delta,
    FinishReason,
    Logprobs,
    RankedLogprob,
    Request,
    RequestError,
    Token,
    Unavailable,
)
from disagg_server.worker.engines.remote_prefill import PREFILL_SECONDS
from disagg_server.worker.frontends.dynamo.wire import write_context_request
from disagg_server.worker.kv.handoff import Usage, decode_handoff


class _Failure(Struct):
    error: str


class _Reply(Struct):
    token_ids: list[int] = []
    finish_reason: str | _Failure | None = None
    refused: bool = False
    log_probs: list[float] | None = None
    top_logprobs: list[list[RankedLogprob]] | None = None
    stop_reason: int | str | None = None
    completion_usage: Usage | None = None
    disaggregated_params: Any = None


class DynamoPrefill:
    """A PrefillTransport that calls the prefill workers of one endpoint, round robin."""

    def __init__(self, client: Client, endpoint: str) -> None:
        self._client = client
        self._endpoint = endpoint

    def carries(self, request: Request) -> bool:
        return set(features_of(request)) <= {"guided_decoding"}

    async def prefill(self, request: Request, abandoned: asyncio.Event) -> Delta:
        # Use a new Context: stopping the client's would drop the reply, and we need its hand-off to
        # release the KV cache.
        context = Context()

        async def stop_when_abandoned() -> None:
            await abandoned.wait()
            context.stop_generating()

        stopper = asyncio.create_task(stop_when_abandoned())
        try:
            async with asyncio.timeout(PREFILL_SECONDS):
                replies = await self._call(write_context_request(request), context)
        except TimeoutError:
            context.stop_generating()
            raise Unavailable(f"{self._endpoint} took over {PREFILL_SECONDS:g} s") from None
        finally:
            stopper.cancel()
        if len(replies) != 1:
            raise Unavailable(f"{self._endpoint} gave {len(replies)} replies to one prefill")
        try:
            return _delta(msgspec.convert(replies[0], _Reply))
        except msgspec.ValidationError as error:
            raise Unavailable(f"{self._endpoint} is not a prefill worker: {error}") from error

    async def _call(self, body: dict[str, Any], context: Context) -> list[object]:
        if not self._client.instance_ids():
            raise Unavailable(f"no prefill worker serves {self._endpoint}")
        try:
            stream = await self._client.round_robin(body, context=context)
            return [item.data() async for item in stream]
        except Exception as error:  # the runtime raises nothing narrower for a dead worker
            raise Unavailable(f"{self._endpoint}: {error}") from error


def _delta(reply: _Reply) -> Delta:
    ending = reply.finish_reason
    if isinstance(ending, _Failure):
        raise (RequestError if reply.refused else Unavailable)(ending.error)
    if ending == "error":
        raise Unavailable("the prefill worker failed")
    finish_reason: FinishReason = "stop" if ending == "stop" else "length"
    usage, params = reply.completion_usage, reply.disaggregated_params
    delta = Delta(_token(reply), finish_reason, usage.cached_tokens if usage else 0)
    if isinstance(reply.stop_reason, int):
        delta.stop_token_id = reply.stop_reason
    try:
        delta.handoff = None if params is None else decode_handoff(params)[0]
    except RequestError as error:
        raise Unavailable(f"the prefill worker's hand-off cannot be read: {error}") from error
    return delta


def _token(reply: _Reply) -> Token | None:
    if not reply.token_ids:
        return None
    id = reply.token_ids[0]
    if not reply.log_probs:
        return Token(id)
    entries = reply.top_logprobs[0] if reply.top_logprobs else []
    top = tuple((entry.token_id, entry.logprob) for entry in entries)
    # Dynamo's chunks give no rank for a token that is not among the likeliest.
    rank = next((rank for rank, pair in enumerate(top, 1) if pair[0] == id), len(top) + 1)
    return Token(id, Logprobs(reply.log_probs[0], rank, top))
