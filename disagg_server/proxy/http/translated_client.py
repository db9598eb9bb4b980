"""A client of a translated API, as the pipeline sees it: one that takes a chat's answer."""

from time import monotonic

from disagg_server.common.core.fields import Fields, encode
from disagg_server.proxy.endpoints.answer import AnswerReader
from disagg_server.proxy.endpoints.base import AnswerWriter, Usage
from disagg_server.proxy.pipeline.downstream import Downstream, Source


class TranslatedClient:
    """A `Recipient` that passes an answer on as it comes, except for its end.

    The handler sends that, since a response must be in the store before its client has its end.
    """

    __slots__ = (
        *("_beat_at", "_client", "_interval", "_reader", "_writer"),
        *("active", "record", "started", "unsent"),
    )

    def __init__(
        self, client: Downstream, reader: AnswerReader, writer: AnswerWriter, interval: float
    ) -> None:
        """`interval` is the time between heartbeats."""
        self.record = client.record
        self.active = False
        self.started = False  # some of the answer has come, so the request cannot be changed
        self.unsent = b""  # the events that came together with the end
        self._client = client
        self._reader = reader
        self._writer = writer
        self._interval = interval
        self._beat_at = monotonic()

    @property
    def paused(self) -> bool:
        return self._client.paused

    @property
    def streaming(self) -> bool:
        return self._client.streaming

    def reply(self, reply: Fields) -> None:
        self.record.usage = reply.get("usage")
        self._reader.reply(encode(reply))

    def write(self, events: bytes) -> None:
        self.active = True
        if not self.started:
            self._client.write(self._start() + self._reader.events(events))
        elif translated := self._reader.events(events):
            self._client.write(translated)
        elif monotonic() >= self._beat_at + self._interval:
            self.heartbeat()  # a long tool call is arriving, which the watchdog takes for output

    def end(self, events: bytes, usage_chunk: Fields | None) -> None:
        self.unsent = (b"" if self.started else self._start()) + self._reader.events(events)
        if usage_chunk is not None:
            self.reply(usage_chunk)

    def heartbeat(self) -> None:
        self._beat_at = monotonic()
        self._client.write(self._writer.heartbeat())

    def follow(self, source: Source) -> None:
        self._client.follow(source)

    def unfollow(self, source: Source) -> None:
        self._client.unfollow(source)

    def _start(self) -> bytes:
        self.started = True
        leg = self.record.last_leg("context")
        prompt, cached = (leg.prompt_tokens or 0, leg.cached_tokens or 0) if leg else (0, 0)
        return self._writer.start(Usage(prompt, min(cached, prompt)))
