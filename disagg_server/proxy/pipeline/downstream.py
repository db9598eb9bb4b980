"""Where an answer goes: to a client, or into the merged answer of a fanned-out request."""

from abc import ABC, abstractmethod
from typing import Protocol

from disagg_server.common.core import sse
from disagg_server.common.core.errors import Headers
from disagg_server.common.core.fields import Fields, encode
from disagg_server.proxy.telemetry import timings
from disagg_server.proxy.telemetry.record import RequestRecord


class Source(Protocol):
    """What feeds a stream, such as a call to a worker."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...


class Sink(Protocol):
    """Takes one `reply`, or any number of `write`s and then one `end`."""

    def reply(self, reply: Fields) -> None: ...

    def write(self, events: bytes) -> None:
        """`events` are whole, and never include `[DONE]`."""

    def end(self, events: bytes, usage_chunk: Fields | None) -> None: ...

    def follow(self, source: Source) -> None:
        """Until `unfollow`, pause this source whenever the client falls behind."""

    def unfollow(self, source: Source) -> None: ...


class Recipient(Sink, Protocol):
    """The sink of a whole request: its client, or a translation in front of that."""

    record: RequestRecord
    active: bool  # set by `write`, and cleared by the watchdog

    @property
    def paused(self) -> bool: ...

    @property
    def streaming(self) -> bool: ...

    def heartbeat(self) -> None:
        """Show the client of a stream that the request is still alive."""


class Downstream(ABC):
    """A client's response. No method waits: a slow client pauses the workers that feed it."""

    __slots__ = ("_sources", "active", "paused", "record", "streaming")

    record: RequestRecord  # set before anything is sent

    def __init__(self) -> None:
        self.streaming = False  # the 200 has gone out, so an error can only be an event
        self.paused = False
        self.active = False
        self._sources: list[Source] = []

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
            if not record.hides_usage:
                events += sse.event(encode(usage_chunk))
        self.finish(events + sse.DONE + (timings.as_event(record) if record.wants_timing else b""))

    def heartbeat(self) -> None:
        self.write(sse.HEARTBEAT)

    def follow(self, source: Source) -> None:
        self._sources.append(source)
        if self.paused:
            source.pause()

    def unfollow(self, source: Source) -> None:
        self._sources.remove(source)

    def pause(self) -> None:
        self.paused = True
        for source in self._sources:
            source.pause()

    def resume(self) -> None:
        self.paused = False
        for source in self._sources:
            source.resume()
