"""The work behind one hand-off, and what its attempts have learnt so far."""

from disagg_server.core import sse
from disagg_server.core.address import Address
from disagg_server.core.fields import Fields, encode
from disagg_server.core.reply import as_chunks, drop_handoff
from disagg_server.core.request import Request
from disagg_server.dialects.base import Prefill
from disagg_server.service.downstream import Sink
from disagg_server.service.relay import Relay


class Job:
    __slots__ = ("context_address", "expires_at", "failed", "prefill", "relay", "request", "sink")

    def __init__(self, request: Request, sink: Sink) -> None:
        self.request = request
        self.sink = sink
        self.failed: set[Address] = set()
        self.relay: Relay | None = None  # of the latest attempt, if the client wants a stream
        # Set for just as long as a context worker holds KV that no generation worker was sent.
        self.prefill: Prefill | None = None
        self.expires_at = 0.0
        self.context_address: Address | None = None

    @property
    def delivered(self) -> bool:
        return self.relay is not None and self.relay.delivered

    def answer(self, reply: Fields) -> None:
        """Give a whole reply to the client, in the form that it asked for."""
        drop_handoff(reply)
        if not self.request.stream:
            self.sink.reply(reply)
            return
        chunks, usage_chunk = as_chunks(reply, chat=self.request.chat)
        events = b"".join(sse.event(encode(chunk)) for chunk in chunks)
        self.sink.end(events, usage_chunk if self.request.include_usage else None)
