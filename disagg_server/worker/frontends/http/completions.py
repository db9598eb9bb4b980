"""The two completion routes, in plain ASGI so that a client's disconnect is noticed at once."""

import asyncio
from contextlib import aclosing
from functools import partial

import msgspec
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from disagg_server.common.core.signing import SIGNATURE_HEADER
from disagg_server.common.core.sse import DONE
from disagg_server.worker.engine import Engine, RequestError, Tokenizer, client_message
from disagg_server.worker.engines.settings import Settings
from disagg_server.worker.frontends.choices import Deltas, generate_choices
from disagg_server.worker.frontends.http.parse import ParsedRequest, Translator
from disagg_server.worker.frontends.http.replies import (
    ChatReply,
    CompletionReply,
    Reply,
    event,
)
from disagg_server.worker.frontends.http.schema import ChatBody, CompletionBody
from disagg_server.worker.frontends.text import TextDelta

INLINE_BODY_BYTES = 8192  # a larger body is parsed and tokenized in a thread
INLINE_TOKEN_IDS_BYTES = 128 << 10  # for token ids, a thread would only delay the hand-off
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Completions:
    """The ASGI app for `/v1/completions` or, with `chat`, for `/v1/chat/completions`."""

    def __init__(
        self, engine: Engine, tokenizer: Tokenizer, settings: Settings, model: str, *, chat: bool
    ) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._translator = Translator(engine.info, tokenizer, settings)
        self._model = model
        self._max_body_bytes = settings.max_body_bytes
        self._body: type[ChatBody | CompletionBody] = ChatBody if chat else CompletionBody
        self._reply = ChatReply if chat else CompletionReply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HttpRequest(scope, receive)
        try:
            data = await _read_body(request, self._max_body_bytes)
        except ClientDisconnect:
            return
        if data is None:
            message = f"the request body is larger than max_body_bytes ({self._max_body_bytes})"
            await JSONResponse({"error": message}, 413)(scope, receive, send)
            return
        signature = request.headers.get(SIGNATURE_HEADER)
        try:
            parsed = await self._parse(data, signature)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            await JSONResponse({"error": str(error)}, 400)(scope, receive, send)
            return
        except RequestError as error:
            await _failure(error)(scope, receive, send)
            return
        # Start the answer before watching for a disconnect. The engine then sees the request even
        # if its client has gone, so a generation request always claims its hand-off.
        answering = asyncio.create_task(self._answer(parsed, scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # the body is read: only a disconnect is left
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()
        if answering.done():
            answering.result()

    async def _parse(self, data: bytes, signature: str | None) -> ParsedRequest:
        decode = partial(msgspec.json.decode, data, type=self._body)
        if len(data) > INLINE_TOKEN_IDS_BYTES:
            return await asyncio.to_thread(lambda: self._translator.parse(decode(), signature))
        body = decode()
        if len(data) <= INLINE_BODY_BYTES or _is_tokenized(body):
            return self._translator.parse(body, signature)
        return await asyncio.to_thread(self._translator.parse, body, signature)

    async def _answer(
        self, parsed: ParsedRequest, scope: Scope, receive: Receive, send: Send
    ) -> None:
        reply = self._reply(parsed, self._model, self._tokenizer)
        deltas = generate_choices(self._engine, self._tokenizer, parsed.requests, parsed.text)
        async with aclosing(deltas):
            try:
                # Send no 200 before the first token, so a failed KV transfer gets an error status.
                first = await anext(deltas)
                if (handoff := first[1].handoff) is not None and _has_left(receive):
                    self._engine.release(handoff)  # the client is gone, so nobody can claim it
                    return
                if parsed.body.stream:
                    await _stream(reply, first, deltas, send)
                    return
                reply.collect(*first)
                async for index, delta in deltas:
                    reply.collect(index, delta)
                response = Response(reply.whole(), media_type="application/json")
            except Exception as error:
                response, handoff = _failure(error), None
        if handoff is None:
            await response(scope, receive, send)
        elif not await _deliver(response, receive, send):
            self._engine.release(handoff)


def _is_tokenized(body: ChatBody | CompletionBody) -> bool:
    if isinstance(body, ChatBody):
        return body.prompt_token_ids is not None or body.prompt_token_ids_b64 is not None
    return bool(body.prompt) and isinstance(body.prompt[0], int) and not body.echo


async def _read_body(request: HttpRequest, limit: int) -> bytes | None:
    """The body, or None if it exceeds `limit`. The server then discards the rest."""
    pieces, size = [], 0
    async with aclosing(request.stream()) as stream:
        async for piece in stream:
            size += len(piece)
            if size > limit:
                return None
            pieces.append(piece)
    return b"".join(pieces)


def _has_left(receive: Receive) -> bool:
    """Whether the client has disconnected.

    This does not yield to the event loop: a disconnect could arrive meanwhile and be missed.
    """
    waiting = receive().__await__()
    try:
        next(waiting)
    except StopIteration as done:
        return bool(done.value["type"] == "http.disconnect")
    waiting.close()
    return False


async def _deliver(response: Response, receive: Receive, send: Send) -> bool:
    """Returns False if the connection was closing already, so that nothing was written.

    The server reports a close one turn of the event loop after it begins. Callbacks run in order,
    so after one turn we know of every close from before the write, and of none from after it.
    """
    await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    await asyncio.sleep(0)
    delivered = not _has_left(receive)
    await send({"type": "http.response.body"})
    return delivered


async def _stream(reply: Reply, first: tuple[int, TextDelta], rest: Deltas, send: Send) -> None:
    async def write(events: bytes) -> None:
        if events:
            await send({"type": "http.response.body", "body": events, "more_body": True})

    await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
    try:
        await write(reply.stream(*first))
        async for index, delta in rest:
            await write(reply.stream(index, delta))
        ending = reply.end_of_stream()
    except Exception as error:
        failure = {
            "message": client_message(error),
            "type": "server_error",
            "code": None,
            "param": None,
        }
        ending = event({"error": failure}) + DONE
    await send({"type": "http.response.body", "body": ending})


def _failure(error: Exception) -> Response:
    status, type, param, code = 500, "InternalServerError", None, None
    if isinstance(error, RequestError):
        status, type, param, code = 400, "BadRequestError", error.param, error.code
    body = {"object": "error", "message": client_message(error), "type": type, "param": param}
    return JSONResponse(body | {"code": code or status}, status)
