"""Serves requests on a Dynamo endpoint."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from dynamo.llm.exceptions import EngineShutdown, HttpError, InvalidArgument
from dynamo.runtime import Context

from disagg_server.worker.checks import check_request
from disagg_server.worker.engine import Engine, Handoff, RequestError, Tokenizer, Unavailable
from disagg_server.worker.frontends.choices import generate_choices, requests_for
from disagg_server.worker.frontends.dynamo.wire import Chunk, read_request, write_chunk
from disagg_server.worker.kv.handoff import check_signature, to_params

log = logging.getLogger(__name__)

Send = Callable[[tuple[Chunk, Handoff | None]], None]


class Handler:
    """Streams the chunks of each request, and aborts it when Dynamo stops its context."""

    def __init__(
        self, engine: Engine, tokenizer: Tokenizer, *, prefills: bool, auth_key: str | None
    ) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._prefills = prefills
        self._auth_key = auth_key
        self._answers: set[asyncio.Task[None]] = set()

    @property
    def num_active(self) -> int:
        return len(self._answers)

    async def generate(self, request: object, context: Context) -> AsyncGenerator[Chunk, None]:
        # Answer in a separate task: the runtime may stop reading this generator and not close it.
        chunks: asyncio.Queue[tuple[Chunk, Handoff | None] | None] = asyncio.Queue()
        answer = asyncio.create_task(self._answer(request, context.id(), chunks.put_nowait))
        self._answers.add(answer)
        answer.add_done_callback(self._answers.discard)
        answer.add_done_callback(lambda _: chunks.put_nowait(None))
        stopped = context.async_killed_or_stopped()
        stopped.add_done_callback(lambda _: answer.cancel())
        answer.add_done_callback(lambda _: stopped.cancel())
        try:
            while item := await chunks.get():
                chunk, handoff = item
                if not context.is_stopped():
                    yield chunk
                elif handoff:
                    self._engine.release(handoff)
        finally:
            answer.cancel()
            while not chunks.empty():
                if (unread := chunks.get_nowait()) and unread[1]:
                    self._engine.release(unread[1])
        if not answer.cancelled():
            answer.result()
        elif not context.is_stopped():
            # On this error, a Dynamo frontend with --migration-limit migrates the request.
            raise EngineShutdown("the worker has stopped")

    async def abort_all(self) -> None:
        for answer in self._answers:
            answer.cancel()
        await asyncio.gather(*self._answers, return_exceptions=True)

    async def _answer(self, values: object, id: str, send: Send) -> None:
        try:
            await self._run(values, send)
        except (RequestError, Unavailable) as error:
            refused = isinstance(error, RequestError)
            level = logging.INFO if refused else logging.WARNING
            log.log(level, "Not served: %s", error, extra={"request_id": id})
            if not self._prefills:
                # Dynamo's frontend shows clients an error's text only for InvalidArgument.
                raise (
                    InvalidArgument(str(error)) if refused else HttpError(503, str(error))
                ) from None
            # Send the failure as a chunk. An exception reaches the decode worker as plain text,
            # which cannot distinguish a bad request from a failed worker.
            failure = {"error": str(error)}
            send(({"token_ids": [], "finish_reason": failure, "refused": refused}, None))

    async def _run(self, values: object, send: Send) -> None:
        parsed = read_request(
            values, "context_only" if self._prefills else "context_and_generation"
        )
        # Dynamo carries no signature, so with an auth key any hand-off from a caller is rejected.
        check_signature(
            self._auth_key, to_params(parsed.request.handoff, parsed.request.type), None
        )
        requests = requests_for(parsed.request, parsed.n)
        check_request(requests[0], self._engine.info)
        prompt_tokens, completion_tokens = len(parsed.request.prompt), 0
        choices = generate_choices(self._engine, self._tokenizer, requests, parsed.text)
        async with aclosing(choices):
            async for index, delta in choices:
                completion_tokens += delta.token is not None
                chunk = write_chunk(index, delta, self._tokenizer, prompt_tokens, completion_tokens)
                send((chunk, delta.handoff))
