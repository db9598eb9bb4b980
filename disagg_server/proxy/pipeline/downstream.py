"""Where an answer goes: to a client, or into the merged answer of a fanned-out request."""

from abc import ABC, abstractmethod
from typing import Protocol

from disagg_server.common.core import sse
from disagg_server.common.core.errors import ApiError, Headers
from disagg_server.common.core.fields import Fields, encode
from disagg_server.proxy.pipeline.call import UpstreamCall
from disagg_server.proxy.telemetry import timings
from disagg_server.proxy.telemetry.record import RequestRecord


class Sink(Protocol):
    """Takes one `reply`, or any number of `write`s and then one `end`."""

    def reply(self, reply: Fields) -> None: ...

    def write(self, events: bytes) -> None:
        """`events` are whole, and never include `[DONE]`."""

    def end(self, events: bytes, usage_chunk: Fields | None) -> None: ...

    def follow(self, call: UpstreamCall) -> None:
        """Until `unfollow`, pause this call whenever the client falls behind."""

    def unfollow(self, call: UpstreamCall) -> None: ...


class Downstream(ABC):
    """A client's response. No method waits: a slow client pauses the workers that feed it."""

    __slots__ = ("_sources", "active", "paused", "record", "streaming")

    record: RequestRecord  # set before anything is sent

    def __init__(self) -> None:
        self.streaming = False  # the 200 has gone out, so an error can only be an event
        self.paused = False
        self.active = False  # set by `write`, and cleared by the watchdog
        self._sources: list[UpstreamCall] = []

    @abstractmethod
    def respond(self, status: int, body: bytes, headers: Headers = ()) -> None:
        """Send a whole JSON response."""

    @abstractmethod
    def write(self, events: bytes) -> None:
        """Send whole events, after the stream's 200 if that has not gone out yet."""

    @abstractmethod
    def finish(self, events: bytes) -> None:
        """As `write`, and end the response."""

    def reply(self, reply: Fields) -> None:
        record = self.record
        record.usage = reply.get("usage")
        self.respond(200, encode(reply), timings.as_headers(record) if record.wants_timing else ())

    def end(self, events: bytes, usage_chunk: Fields | None) -> None:
        record = self.record
        if usage_chunk is not None:
            record.usage = usage_chunk.get("usage")
            events += sse.event(encode(usage_chunk))
        self.finish(events + sse.DONE + (timings.as_event(record) if record.wants_timing else b""))

    def fail(self, error: ApiError) -> None:
        if self.streaming:
            self.finish(sse.event(error.body()))  # with no [DONE], so that it cannot look finished
        else:
            self.respond(error.status, error.body(), error.headers)

    def follow(self, call: UpstreamCall) -> None:
        self._sources.append(call)
        if self.paused:
            call.pause()

    def unfollow(self, call: UpstreamCall) -> None:
        self._sources.remove(call)

    def pause(self) -> None:
        self.paused = True
        for call in self._sources:
            call.pause()

    def resume(self) -> None:
        self.paused = False
        for call in self._sources:
            call.resume()
