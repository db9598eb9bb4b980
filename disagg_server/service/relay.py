"""A generation worker's stream, on its way to the client.

Most events pass as bytes, unread. The first few are parsed, because no 200 may go out before a
good one, and after that only those in which a search finds something that concerns us.
"""

import re

from disagg_server.core import sse
from disagg_server.core.errors import ApiError
from disagg_server.core.fields import BAD_JSON, Fields, encode, is_set
from disagg_server.core.reply import drop_handoff, has_output, is_error, read_refusal, split_reply
from disagg_server.core.request import HANDOFF_FIELDS, Request
from disagg_server.service.corrections import add_prompt_logprobs, correct_usage
from disagg_server.service.downstream import Sink

# A match inside generated text does no harm: that event is parsed, and then passed on as it was.
_NOTABLE_KEYS = [rb'usage":\s*\{', rb'finish_reason":\s*"', b'error"']
_NOTABLE_KEYS += [name.encode() for name in sorted(HANDOFF_FIELDS)]
_has_notable_key = re.compile(b'"(?:%b)' % b"|".join(_NOTABLE_KEYS)).search
_D = ord("d")


class Relay:
    __slots__ = (
        "_done",
        "_framer",
        "_held",
        "_request",
        "_sink",
        "context",
        "delivered",
        "finishes",
        "first_chunk",
        "produced",
        "usage_chunk",
    )

    def __init__(self, request: Request, sink: Sink, context: Fields | None) -> None:
        self.context = context  # the context worker's reply, once there is one
        self.first_chunk: Fields | None = None
        self.delivered = False  # the sink has had an event, so this attempt cannot be repeated
        self.produced = False  # an event has held generated output
        self.finishes = 0
        self.usage_chunk: Fields | None = None
        self._request = request
        self._sink = sink
        self._framer = sse.Framer()
        self._held = b""
        self._done = False

    def feed(self, data: bytes) -> bool:
        """Take the worker's next bytes. True at `[DONE]`; raises `ApiError` at an error event."""
        events = self._framer.feed(data)
        if not events:
            return False
        if (
            self.produced
            and events[0] == _D
            and not _has_notable_key(events)
            and events.find(sse.DONE_DATA) < 0
        ):
            self._sink.write(events)
            return False
        return self._inspect(events)

    def check_complete(self) -> None:
        """Call when the worker's reply has ended. Raises `ApiError` if that was too soon."""
        if not self._done and (rest := self._framer.rest()):
            if rest.startswith(b"{"):
                raise read_refusal(None, rest) if b'"error"' in rest else _cut("did not stream")
            if sse.DONE.strip() == rest.strip():
                return
        request = self._request
        whole = self.finishes >= request.n * len(request.prompts or (None,))
        if not self._done and not (whole and (self.usage_chunk or not request.include_usage)):
            raise _cut("ended its stream before the answer was finished")

    def end(self) -> None:
        if self.first_chunk is None:
            raise _cut("sent an empty stream")
        if self.usage_chunk is not None and self.context is not None:
            correct_usage(self.usage_chunk, self.context, chunk=True)
        self._sink.end(self._held, self.usage_chunk)

    def _inspect(self, events: bytes) -> bool:
        try:
            for whole, data in sse.event_data(events):
                if data == sse.DONE_DATA:
                    # What is held goes out with our own [DONE], in one write.
                    self._done = True
                    return True
                if data:  # a worker's comment proves nothing, and the client gets ours
                    self._held += self._edit(whole, data)
        except ApiError:
            if self.delivered:
                self._flush()
            raise
        # The end of an answer with no output waits: the context worker may have the only token.
        if self.produced or not self.finishes:
            self._flush()
        return False

    def _flush(self) -> None:
        if self._held:
            self.delivered = True
            events, self._held = self._held, b""
            self._sink.write(events)

    def _edit(self, whole: bytes, data: bytes) -> bytes:
        try:
            chunk = split_reply(data)
            choices = chunk.get("choices", ())
            self.produced = self.produced or any(map(has_output, choices))
        except BAD_JSON:
            raise _cut("sent an event that is not a completion chunk") from None
        if is_error(chunk):
            raise read_refusal(None, data)

        changed = drop_handoff(chunk)
        if self.first_chunk is None:
            self.first_chunk = chunk
            if self.context is not None:
                changed |= add_prompt_logprobs(chunk, self.context)
        for choice in choices:
            self.finishes += is_set(choice, "finish_reason")
        if is_set(chunk, "usage"):
            if not choices:
                self.usage_chunk = chunk
                return b""
            if self.context is not None:
                changed |= correct_usage(chunk, self.context, chunk=True)
        return sse.event(encode(chunk)) if changed else whole


def _cut(problem: str) -> ApiError:
    return ApiError(502, f"The generation worker {problem}.", code="bad_stream")
