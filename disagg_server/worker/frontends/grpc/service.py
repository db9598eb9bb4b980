"""The RPCs of `trtllm.TrtllmService`."""

import asyncio
import hashlib
import logging
import secrets
from contextlib import aclosing
from typing import Any

from grpc import StatusCode
from smg_grpc_proto import trtllm_service_pb2 as pb
from smg_grpc_proto.generated import common_pb2

from disagg_server.common.core.signing import SIGNATURE_HEADER
from disagg_server.worker.engine import (
    KV_TRANSFER_FAILED,
    Engine,
    RequestError,
    Unavailable,
    client_message,
)
from disagg_server.worker.engines.load import Loaded
from disagg_server.worker.frontends.choices import generate_choices
from disagg_server.worker.frontends.grpc.kv_events import KvEvents
from disagg_server.worker.frontends.grpc.parse import Message, ParsedRequest, parse_request
from disagg_server.worker.frontends.grpc.replies import Reply
from disagg_server.worker.frontends.grpc.tokenizer_zip import tokenizer_zip
from disagg_server.worker.kv.handoff import check_signature, to_params

log = logging.getLogger(__name__)

Context = Any  # grpc.aio.ServicerContext

INLINE_REQUEST_BYTES = 8192  # a larger request is parsed in a thread
PIECE_BYTES = 1 << 20
MAX_DETAILS = 600  # characters; error details go in a header, which clients limit to 8 KB


class Service:
    """The gRPC servicer: one method for each RPC, over one engine."""

    def __init__(self, engine: Engine, loaded: Loaded, name: str) -> None:
        self._engine = engine
        self._tokenizer = loaded.tokenizer
        self._name = name
        self._sources = loaded.source, loaded.tokenizer_source
        self._auth_key = loaded.settings.internal_request_auth_key
        self._kv_events = KvEvents(engine)
        self._answering: dict[str, asyncio.Task[None]] = {}

    async def aclose(self) -> None:
        """Wait until the requests that the server has cancelled have left the engine."""
        await asyncio.gather(*self._answering.values(), return_exceptions=True)

    async def Generate(self, message: Message, context: Context) -> None:
        request_id = message.request_id or secrets.token_hex(16)
        if request_id in self._answering:
            await context.abort(StatusCode.ALREADY_EXISTS, "this request_id is still in use")
        # Run in a separate task, so that the Abort RPC can cancel it too.
        task = asyncio.create_task(self._answer(request_id, message, context))
        self._answering[request_id] = task
        task.add_done_callback(lambda _: self._answering.pop(request_id))
        try:
            await asyncio.wait([task])
        finally:
            _cancel(task)
        if task.cancelled():
            await context.abort(StatusCode.CANCELLED, "the request was aborted")

    async def Abort(self, message: Message, context: Context) -> Message:
        task = self._answering.get(message.request_id)
        if task is None:
            return pb.AbortResponse(success=False, message="no such request is running")
        _cancel(task)
        await asyncio.wait([task])
        return pb.AbortResponse(success=True, message="the request was aborted")

    async def HealthCheck(self, message: Message, context: Context) -> Message:
        return pb.HealthCheckResponse(status=self._engine.fault() or "OK")

    async def GetModelInfo(self, message: Message, context: Context) -> Message:
        info = self._engine.info
        return pb.GetModelInfoResponse(
            model_id=self._name,
            max_input_len=_int32(info.max_input_len or info.max_seq_len - 1),
            max_seq_len=_int32(info.max_seq_len),
            max_batch_size=_int32(info.max_batch_size),
            vocab_size=_int32(info.vocab_size),
            hidden_size=info.hidden_size,
            num_layers=info.num_layers,
            num_heads=info.num_heads,
            supported_features=sorted(info.features),
        )

    async def GetServerInfo(self, message: Message, context: Context) -> Message:
        info = self._engine.info
        tensor, pipeline = info.tensor_parallel_size, info.pipeline_parallel_size
        return pb.GetServerInfoResponse(
            version=info.version,
            backend=info.backend,
            tensor_parallel_size=tensor,
            pipeline_parallel_size=pipeline,
            context_parallel_size=info.context_parallel_size,
            world_size=tensor * pipeline * info.context_parallel_size,
        )

    async def GetTokenizer(self, message: Message, context: Context) -> None:
        data = None
        if not self._engine.info.simulated:
            data = await asyncio.to_thread(tokenizer_zip, *self._sources)
        if data is None:
            await context.abort(StatusCode.NOT_FOUND, "this worker has no tokenizer.json")
            return
        for start in range(0, len(data), PIECE_BYTES):
            piece = common_pb2.GetTokenizerChunk(data=data[start : start + PIECE_BYTES])
            if start + PIECE_BYTES >= len(data):
                piece.sha256 = hashlib.sha256(data).hexdigest()
            await _write(context, piece)

    async def Embed(self, message: Message, context: Context) -> None:
        await context.abort(StatusCode.UNIMPLEMENTED, "this worker only generates")

    async def SubscribeKvEvents(self, message: Message, context: Context) -> None:
        async with aclosing(self._kv_events.batches(message.start_sequence_number)) as batches:
            async for batch in batches:
                await _write(context, batch)

    async def _answer(self, request_id: str, message: Message, context: Context) -> None:
        try:
            parsed = await self._read(message, context)
            await self._generate(request_id, parsed, context, streaming=message.streaming)
        except Exception as error:
            context.set_code(_status(error))
            context.set_details(client_message(error)[:MAX_DETAILS])

    async def _read(self, message: Message, context: Context) -> ParsedRequest:
        arguments = message, self._engine.info, self._tokenizer
        # Always parse a hand-off inline: a cancellation while waiting for the thread would leave
        # its KV cache unclaimed.
        if message.ByteSize() <= INLINE_REQUEST_BYTES or message.HasField("disaggregated_params"):
            parsed = parse_request(*arguments)
        else:
            parsed = await asyncio.to_thread(parse_request, *arguments)
        request = parsed.requests[0]
        signature = dict(context.invocation_metadata()).get(SIGNATURE_HEADER)
        check_signature(self._auth_key, to_params(request.handoff, request.type), signature)
        return parsed

    async def _generate(
        self, request_id: str, parsed: ParsedRequest, context: Context, *, streaming: bool
    ) -> None:
        reply = Reply(request_id, parsed)
        deltas = generate_choices(self._engine, self._tokenizer, parsed.requests, parsed.text)
        try:
            async with aclosing(deltas):
                async for index, delta in deltas:
                    if delta.handoff:  # the proto cannot return a hand-off, so nobody can claim it
                        self._engine.release(delta.handoff)
                    if reply.add(index, delta) and streaming:
                        await _write(context, reply.chunk(index, delta))
        except asyncio.CancelledError:
            log.info("Request %.100r was aborted after %d tokens", request_id, reply.num_tokens)
            raise
        for complete in reply.completes():
            await _write(context, complete)


def _cancel(task: asyncio.Task[None]) -> None:
    if not task.cancelling():  # a second cancel would cut its clean-up short
        task.cancel()


async def _write(context: Context, response: Message) -> None:
    try:
        await context.write(response)
    except Exception:  # the call has ended, but grpc has not cancelled this task yet
        raise asyncio.CancelledError from None


def _status(error: Exception) -> Any:
    if isinstance(error, RequestError) and error.code != KV_TRANSFER_FAILED:
        return StatusCode.INVALID_ARGUMENT
    if isinstance(error, RequestError):
        return StatusCode.FAILED_PRECONDITION  # only a new hand-off can help
    return StatusCode.UNAVAILABLE if isinstance(error, Unavailable) else StatusCode.INTERNAL


def _int32(value: int) -> int:
    return min(value, 2**31 - 1)
