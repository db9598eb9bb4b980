"""A generation worker's stream, on its way to the client.

Most events pass as bytes, unread. The first few are parsed, because no 200 may go out before a
good one, and after that only those in which a search finds something that concerns us. Even the
search is skipped for an event that differs from an earlier one only in its tokens.
"""

import re
from collections.abc import Callable
from time import monotonic

from disagg_server.common.core import sse
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import BAD_JSON, NULL, Fields, encode, is_set, value
from disagg_server.common.core.reply import (
    drop_handoff,
    has_output,
    is_error,
    read_refusal,
    split_reply,
    was_aborted,
)
from disagg_server.common.core.request import HANDOFF_FIELDS, Request
from disagg_server.proxy.pipeline.corrections import (
    add_echoed_logprobs_to_chunk,
    add_prompt_logprobs,
    correct_usage,
)
from disagg_server.proxy.pipeline.downstream import Sink
from disagg_server.proxy.pipeline.resume.recording import Recording
from disagg_server.proxy.pipeline.resume.rules import why_unsound
from disagg_server.proxy.pipeline.resume.tool_calls import CALL_PATTERN, HeldCalls, has_call
from disagg_server.proxy.pipeline.resume.transcript import Transcript
from disagg_server.proxy.pipeline.token_shape import TokenShape

# A match inside generated text does no harm: that event is parsed, and then passed on as it was.
_NOTABLE_KEYS = [rb'usage":\s*\{', rb'finish_reason":\s*"', b'error"']
_NOTABLE_KEYS += [name.encode() for name in sorted(HANDOFF_FIELDS)]
# By whether token ids are hidden, and whether tool calls are held.
_IS_NOTABLE = {
    (ids, calls): re.compile(
        b'"(?:%b)'
        % b"|".join(_NOTABLE_KEYS + [rb'token_ids":\s*\['] * ids + [CALL_PATTERN] * calls)
    ).search
    for ids in (False, True)
    for calls in (False, True)
}
_D = ord("d")
# Inside a JSON string these quotes would be escaped, so generated text cannot match.
_replace_ids = re.compile(rb'"token_ids":\[[\d,]*\]').sub
_ID_FIELDS = ("token_ids", "prompt_token_ids")


class Relay:
    """Passes one leg's events to the sink, and records them in case the stream is cut."""

    __slots__ = (
        "_calls",
        "_done",
        "_echoed",
        "_framer",
        "_held",
        "_held_raw",
        "_hide_ids",
        "_hold_calls",
        "_is_notable",
        "_max_bytes",
        "_recording",
        "_request",
        "_safe",
        "_shape",
        "_silent",
        "_sink",
        "context",
        "decoding_at",
        "delivered",
        "finish_reason",
        "finishes",
        "first_chunk",
        "holding",
        "on_decoding",
        "produced",
        "produced_at",
        "tail",
        "usage_chunk",
    )

    def __init__(
        self,
        request: Request,
        sink: Sink,
        context: Fields | None,
        max_event_bytes: int,
        *,
        hide_ids: bool = False,
        safe: tuple[str, ...] = (),
        hold_calls: float = 0,
    ) -> None:
        """`hide_ids` if the token ids in the stream are ours, and the client did not ask.

        `safe` are the request fields that the operator allows in a resumed stream. Tool calls are
        held back for up to `hold_calls` seconds.
        """
        self.context = context  # the context worker's reply, once there is one
        self.first_chunk: Fields | None = None  # only what names the stream
        self.delivered = False  # the sink has had an event, so this attempt cannot be repeated
        self.produced = False  # an event has held generated output
        self.produced_at = 0.0
        # Called at the first event after the first output. Some workers send the hand-off's token
        # at once, and only then wait for a place in their batch.
        self.on_decoding: Callable[[], object] | None = None
        self.decoding_at = 0.0
        self.holding = False  # every event, until the prompt's logprobs have come
        self.tail = b""  # from `[DONE]` on, if that is read
        self.finishes = 0
        self.finish_reason: object = None  # the latest
        self.usage_chunk: Fields | None = None
        self._echoed: Fields | None = None  # what `release` was given
        self._request = request
        self._safe = safe
        self._sink = sink
        self._framer = sse.Framer(max_event_bytes)
        self._max_bytes = max_event_bytes
        self._hide_ids = hide_ids
        self._is_notable = _IS_NOTABLE[hide_ids, hold_calls > 0]
        self._hold_calls = hold_calls
        self._calls: HeldCalls | None = None
        self._held = self._held_raw = b""
        self._recording = Recording()
        self._silent = 0  # events that had no output
        self._done = False
        self._shape: TokenShape | None = None  # if one is known, and the last bytes ended an event

    def feed(self, data: bytes) -> bool:
        """Take the worker's next bytes. True at `[DONE]`; raises `ApiError` at an error event."""
        shape = self._shape
        if shape is not None and (shown := shape.take(data)):
            self._sink.write(shown)
            return False
        if calls := self._calls:
            if not calls.is_too_long and calls.take(data):
                return False
            calls.shape = None
        events = self._framer.feed(data)
        done = self._pass_on(events, events is data) if events else False
        self._shape = None
        if data.endswith(b"\n\n") and not self._calls:
            self._shape = self._recording.shape
        return done

    def feed_to_the_end(self, data: bytes) -> bool:
        """As `feed`, but keep what follows `[DONE]`: a worker may put its timings there."""
        if self._done or self.feed(data):
            self.tail += data
        return len(self.tail) > self._max_bytes

    def release(self, context: Fields) -> None:
        """Stop `holding`. `context` is the context worker's reply, or its first chunk."""
        self.holding, self._echoed = False, context
        if self._held:
            first, _, rest = self._held.partition(b"\n\n")
            [(_, data)] = sse.event_data(first)
            chunk = split_reply(data or b"")
            add_echoed_logprobs_to_chunk(chunk, context)
            self._held = sse.event(encode(chunk)) + rest
            self._flush_if_due()

    @property
    def outputs(self) -> int:
        """About how many events have held output."""
        held = self._held_raw.count(b"\n\n") + (self._calls.events if self._calls else 0)
        return self._recording.events + held - self._silent

    @property
    def delivered_outputs(self) -> int:
        return max(self._recording.events - self._silent, 0)

    @property
    def progress(self) -> int:
        held = len(self._calls.raw) if self._calls else 0
        return self._recording.progress + held if self.produced else 0

    @property
    def showed_output(self) -> bool:
        """Whether the sink has had more than a role."""
        return self._calls.after_output if self._calls else self.produced

    @property
    def whole(self) -> bool:
        """Whether all has come that the client asked for, if perhaps not `[DONE]`."""
        request = self._request
        finished = self.finishes >= request.n * len(request.prompts or (None,))
        return finished and (self.usage_chunk is not None or not request.include_usage)

    def transcript(self) -> Transcript:
        """All that the sink has had."""
        return self._recording.transcript()

    def why_unsound(self) -> str | None:
        """Why this stream could not be resumed, if it were cut now."""
        return why_unsound(self._request, self._safe) or self.transcript().unsound

    def check_complete(self) -> None:
        """Call when the worker's reply has ended. Raises `ApiError` if that was too soon."""
        done = self._done
        if not done and (rest := self._framer.rest()):
            if rest.startswith(b"{"):
                raise read_refusal(None, rest) if b'"error"' in rest else _cut("did not stream")
            done = sse.DONE.strip() == rest.strip()
        if self.first_chunk is None:
            raise _cut("sent an empty stream")
        if (self.produced and not self.finishes) if done else not self.whole:
            raise _cut("ended its stream before the answer was finished")

    def cut_short(self) -> None:
        """The leg has failed. Give the sink what is held, if that adds to what it has."""
        if self.delivered:
            self._flush()

    def end(self) -> None:
        self._release_calls()
        if self.usage_chunk is not None and self.context is not None:
            correct_usage(self.usage_chunk, self.context, chunk=True)
        self._sink.end(self._held, self.usage_chunk)

    def _pass_on(self, events: bytes, came_whole: bool) -> bool:
        if self.produced and (decoding := self.on_decoding) is not None:
            self.on_decoding, self.decoding_at = None, monotonic()
            decoding()
        calls = self._calls
        shown = _replace_ids(b'"token_ids":null', events) if self._hide_ids else events
        if (
            self.produced
            and not (self.holding or (calls and calls.is_too_long))
            and shown[0] == _D
            and not self._is_notable(shown)
            and shown.find(sse.DONE_DATA) < 0
        ):
            if calls:
                calls.add(shown, events)
                calls.shape = TokenShape.of(events, self._hide_ids) if came_whole else None
            else:
                self._sink.write(shown)
                self._recording.add(events)
                self._recording.learn_shape(events, self._hide_ids)
            return False
        return self._inspect(events)

    def _inspect(self, events: bytes) -> bool:
        for whole, data in sse.event_data(events):
            if data == sse.DONE_DATA:
                # What is held goes out with our own [DONE], in one write.
                self._done = True
                return True
            # A worker's comment proves nothing, and the client gets ours.
            if data and (edited := self._edit(whole, data)):
                if self._calls:
                    self._calls.add(edited, whole)
                else:
                    self._held += edited
                    self._held_raw += whole
        if self._calls and (self.whole or self._calls.is_too_long):
            self._release_calls()
        self._flush_if_due()
        if len(self._held) > self._max_bytes:
            raise sse.event_too_large()
        return False

    def _start_holding_calls(self) -> None:
        seconds, self._hold_calls = self._hold_calls, 0
        self._is_notable = _IS_NOTABLE[self._hide_ids, False]
        # Holding is no use once the client has output that could not be continued anyway.
        if not (self.produced and why_unsound(self._request, self._safe)):
            self._calls = HeldCalls(seconds, self._max_bytes, after_output=self.produced)

    def _release_calls(self) -> None:
        if calls := self._calls:
            self._calls = None
            self._held += calls.shown
            self._held_raw += calls.raw

    def _flush_if_due(self) -> None:
        # The end of an answer with no output waits: the context worker may have the only token.
        if not self.holding and (self.produced or not self.finishes):
            self._flush()

    def _flush(self) -> None:
        if self._held:
            self.delivered = True
            events, self._held = self._held, b""
            self._recording.add(self._held_raw)
            self._held_raw = b""
            self._sink.write(events)

    def _edit(self, whole: bytes, data: bytes) -> bytes:
        try:
            chunk = split_reply(data)
            choices = chunk.get("choices", ())
            output = any(map(has_output, choices))
            if self._hold_calls and any(map(has_call, choices)):
                self._start_holding_calls()
        except BAD_JSON:
            raise _cut("sent an event that is not a completion chunk") from None
        if is_error(chunk):
            raise read_refusal(None, data)

        if was_aborted(chunk):
            raise _cut("aborted the request")

        if output and not self.produced:
            self.produced, self.produced_at = True, monotonic()
        changed = drop_handoff(chunk)
        for part in (chunk, *choices) if self._hide_ids else ():
            for name in _ID_FIELDS:
                if part.get(name, NULL) != NULL:
                    part[name], changed = NULL, True  # as the worker has it, when not asked
        if self.first_chunk is None:
            # Copies, since a `Raw` would keep the whole of a large first event alive.
            self.first_chunk = {
                name: chunk[name].copy() for name in ("id", "created") if name in chunk
            }
            if self.context is not None:
                changed |= add_prompt_logprobs(chunk, self.context)
            if self._echoed is not None:
                add_echoed_logprobs_to_chunk(chunk, self._echoed)
                changed = True
        for choice in choices:
            if is_set(choice, "finish_reason"):
                self.finishes += 1
                self.finish_reason = value(choice, "finish_reason")
        if is_set(chunk, "usage"):
            if not choices:
                self.usage_chunk = chunk
                return b""
            if self.context is not None:
                changed |= correct_usage(chunk, self.context, chunk=True)
        self._silent += not output
        return sse.event(encode(chunk)) if changed else whole


def _cut(problem: str) -> ApiError:
    return ApiError(502, f"The generation worker {problem}.", code="bad_stream")
