"""A client's own id for its request, where the engine takes one in the body (SGLang's `rid`).

A worker refuses an id that it still has, and it may still have an earlier attempt. So each later
attempt gets a new id. The worker puts that in its answer, where the client's is put back.
"""

import secrets

from msgspec import Raw
from msgspec.structs import replace

from disagg_server.common.core.fields import Fields, encode, value, without
from disagg_server.common.core.request import Request
from disagg_server.proxy.pipeline.downstream import Sink, Source


def with_new_id(request: Request, name: str, sink: Sink) -> tuple[Request, Sink]:
    """The request with another id in that field, and the sink for its answer."""
    own = value(request.fields, name)
    if not isinstance(own, str):
        return replace(request, fields=without(request.fields, name)), sink
    # Not a suffix: SGLang aborts every request whose id starts with the aborted one's.
    prefix = f"{secrets.token_hex(8)}-"
    renamed = replace(request, fields={**request.fields, name: prefix + own})
    return renamed, _WithoutPrefix(sink, prefix.encode())


class _WithoutPrefix:
    """A `Sink` that takes a random prefix off the answer's id."""

    def __init__(self, sink: Sink, prefix: bytes) -> None:
        self._sink = sink
        self._prefix = prefix

    def reply(self, reply: Fields) -> None:
        self._sink.reply(self._restored(reply))

    def write(self, events: bytes) -> None:
        self._sink.write(events.replace(self._prefix, b""))

    def end(self, events: bytes, usage_chunk: Fields | None) -> None:
        events = events.replace(self._prefix, b"")
        self._sink.end(events, usage_chunk and self._restored(usage_chunk))

    def follow(self, source: Source) -> None:
        self._sink.follow(source)

    def unfollow(self, source: Source) -> None:
        self._sink.unfollow(source)

    def _restored(self, reply: Fields) -> Fields:
        if "id" not in reply:
            return reply
        return reply | {"id": Raw(encode(reply["id"]).replace(self._prefix, b""))}
