"""Messages and calls between replicas, as `Link` carries them between processes."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from msgspec import Raw, Struct
from msgspec.msgpack import encode

from disagg_server.common.background import Background
from disagg_server.common.core.errors import ApiError
from disagg_server.proxy.multiprocess.shared_state.records import RecordReader, as_record

_ANSWER_SECONDS = 1.0
_ANSWER = "Answer"

_Handler = Callable[..., Any]
_Handlers = dict[str, tuple[type, _Handler]]  # by kind


class _Envelope(Struct, array_like=True):
    sender: str
    kind: str  # the name of the body's class, which is therefore part of the format
    body: Raw
    call: int = 0  # not 0 in a question and its answers
    asker: str = ""  # in an answer


class _Call(NamedTuple):
    answers: dict[str, Raw]
    awaited: set[str]
    done: asyncio.Event


class Channel:
    """Every message goes to all replicas. Only the types that have a handler are decoded."""

    def __init__(self, name: str, publish: Callable[[bytes], None], reader: RecordReader) -> None:
        self._name = name
        self._publish = publish
        self._reader = reader
        self._handlers: _Handlers = {}
        self._answerers: _Handlers = {}
        self._ids = count(1)
        self._calls: dict[int, _Call] = {}
        self._tasks = Background()

    def on(self, kind: type, handler: Callable[[str, Any], None]) -> None:
        """`handler` gets the sender and the message. This replica hears its own too."""
        self._handlers[kind.__name__] = kind, handler

    def answer(self, kind: type, answerer: Callable[[Any], Awaitable[object]]) -> None:
        self._answerers[kind.__name__] = kind, answerer

    def record(self, message: object, call: int = 0) -> bytes:
        body = Raw(encode(message))
        return as_record(encode(_Envelope(self._name, type(message).__name__, body, call)))

    def send(self, message: object) -> None:
        self._publish(self.record(message))

    async def ask(self, replicas: Iterable[str], question: object, type: Any) -> Mapping[str, Any]:
        """The answers that come in time, by replica."""
        id, call = next(self._ids), _Call({}, set(replicas), asyncio.Event())
        if not call.awaited:
            return {}
        self._calls[id] = call
        try:
            self._publish(self.record(question, id))
            with suppress(TimeoutError):
                async with asyncio.timeout(_ANSWER_SECONDS):
                    await call.done.wait()
        finally:
            del self._calls[id]
        decode = self._reader.decode
        answers: dict[str, Any] = {
            name: decode(it, type | None) for name, it in call.answers.items()
        }
        return {name: answer for name, answer in answers.items() if answer is not None}

    def receive(self, record: bytes) -> None:
        reader = self._reader
        if (content := reader.content(record)) is None:
            return
        if (envelope := reader.decode(content, _Envelope)) is None:
            return
        if envelope.kind == _ANSWER:
            self._on_answer(envelope)
        elif envelope.call:
            if envelope.sender != self._name:
                self._tasks.start(self._serve(envelope))
        elif found := self._open(envelope, self._handlers):
            handler, message = found
            handler(envelope.sender, message)

    async def aclose(self) -> None:
        await self._tasks.close(0)

    def _on_answer(self, envelope: _Envelope) -> None:
        call = self._calls.get(envelope.call) if envelope.asker == self._name else None
        if call is not None:
            call.answers[envelope.sender] = envelope.body
            if call.awaited <= call.answers.keys():
                call.done.set()

    def _open(self, envelope: _Envelope, by_kind: _Handlers) -> tuple[_Handler, object] | None:
        if envelope.kind not in by_kind:
            self._reader.skip("its kind is unknown. Do the replicas run other releases?")
            return None
        kind, handler = by_kind[envelope.kind]
        message: object = self._reader.decode(envelope.body, kind)
        return None if message is None else (handler, message)

    async def _serve(self, question: _Envelope) -> None:
        """A question that cannot be answered gets None, so that its asker need not wait."""
        body = None
        if found := self._open(question, self._answerers):
            answerer, asked = found
            with suppress(ApiError):
                body = await answerer(asked)
        reply = _Envelope(self._name, _ANSWER, Raw(encode(body)), question.call, question.sender)
        self._publish(as_record(encode(reply)))
