"""What a stream has delivered, reduced to its text, reasoning, token ids and counts."""

from array import array
from dataclasses import dataclass, field

import msgspec
from msgspec import Raw

from disagg_server.common.core import sse
from disagg_server.common.core.fields import BAD_JSON, NULL

REASONING_KEYS = ("reasoning", "reasoning_content")
_MAX_CHARACTERS = 4 << 20


class _Delta(msgspec.Struct, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Raw] | None = None
    function_call: Raw = NULL


class _Logprobs(msgspec.Struct, gc=False):
    content: list[Raw] | None = None  # a chat's
    token_logprobs: list[Raw] | None = None

    def count(self) -> int:
        return len(self.content or self.token_logprobs or ())


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: Raw = NULL
    merged_events: int = 1  # see `TokenShape.as_events`
    merged_logprobs: int = 0


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] = []
    prompt_token_ids: Raw = NULL


_decode = msgspec.json.Decoder(list[_Chunk]).decode
_decode_logprobs = msgspec.json.Decoder(_Logprobs).decode


def count_logprobs(logprobs: bytes) -> int | None:
    """The tokens in a choice's `logprobs`, or None if that is not their JSON."""
    try:
        return _decode_logprobs(logprobs).count()
    except BAD_JSON:
        return None


@dataclass(slots=True)
class Transcript:
    """One answer, as far as its client has had it."""

    text: str = ""
    reasoning: str = ""
    reasoning_keys: tuple[str, ...] = ()  # what this worker's deltas call it
    in_reasoning: bool = False  # the last output was reasoning
    called_tool: bool = False
    finish_reason: str | None = None

    prompt_ids: bytes | None = None  # as JSON; empty if the worker gave none
    ids: "array[int] | None" = field(default_factory=lambda: array("I"))
    ids_with_output: int = 0  # how many of them, up to the last event that had output
    several_ids: bool = False  # that event had more than one token
    reasoning_tokens: int = 0
    events: int = 0  # each stands for one token or more
    events_with_output: int = 0  # up to the last that had any
    logprobs: int = 0  # tokens that came with them
    _unreadable: str | None = None

    @property
    def unsound(self) -> str | None:
        """Why the answer cannot be continued."""
        if self.called_tool and self.finish_reason is None:
            return "a tool call was in progress"
        return self._unreadable

    @property
    def tokens(self) -> int:
        """Exact where the stream has ids. Otherwise each event is taken for one token."""
        events = self.events if self.called_tool else self.events_with_output
        return max(len(self.ids or ()), events)

    def add(self, events: bytes | bytearray) -> None:
        """Takes many whole events at once, so that the parser is entered once for all of them."""
        if self._unreadable or not events:
            return
        try:
            try:
                chunks = _decode(b"[%b]" % bytes(events[5:]).replace(b"\n\ndata:", b","))
            except BAD_JSON:  # comments, or other line endings
                found = (data for _, data in sse.event_data(bytes(events)) if data)
                chunks = _decode(b"[%b]" % b",".join(found))
            self._read(chunks)
        except (*BAD_JSON, OverflowError):
            self._unreadable = "its worker sent an event that is not a completion chunk"
        if len(self.text) + len(self.reasoning) > _MAX_CHARACTERS:
            self.text, self.reasoning, self.ids, self._unreadable = "", "", None, "it is too long"

    def _read(self, chunks: list[_Chunk]) -> None:
        """Runs for each event that `TokenShape` did not take, so plain content makes no call."""
        texts: list[str] = []
        thoughts: list[str] = []
        for chunk in chunks:
            for choice in chunk.choices:
                if self.prompt_ids is None:  # they are in the first chunk or nowhere
                    given = (chunk.prompt_token_ids, choice.prompt_token_ids)
                    self.prompt_ids = next((bytes(ids) for ids in given if ids != NULL), b"")
                output = text = choice.text
                if (delta := choice.delta) is not None:
                    output = text = delta.content
                    if thought := delta.reasoning or delta.reasoning_content:
                        thoughts.append(output := thought)
                        self._note_reasoning(choice, delta)
                    if delta.tool_calls or delta.function_call is not NULL:
                        self.called_tool |= bool(delta.tool_calls) or delta.function_call != NULL
                if text:
                    texts.append(text)
                    self.in_reasoning = False
                if choice.finish_reason or choice.logprobs or choice.merged_logprobs:
                    self._note_finish_and_logprobs(choice)

                ids, new_ids = self.ids, choice.token_ids
                if ids is not None and new_ids:
                    ids.extend(new_ids)
                if output:
                    self.events = self.events_with_output = self.events + choice.merged_events
                    if ids is not None and new_ids:
                        self.ids_with_output = len(ids)
                        self.several_ids = len(new_ids) > choice.merged_events
                    else:
                        self.ids = None
                elif delta is None or not delta.role:
                    self.events += choice.merged_events
        self.text += "".join(texts)
        self.reasoning += "".join(thoughts)

    def _note_reasoning(self, choice: _Choice, delta: _Delta) -> None:
        self.in_reasoning = True
        self.reasoning_tokens += len(choice.token_ids or ())
        if not self.reasoning_keys:
            self.reasoning_keys = tuple(key for key in REASONING_KEYS if getattr(delta, key))

    def _note_finish_and_logprobs(self, choice: _Choice) -> None:
        self.finish_reason = choice.finish_reason or self.finish_reason
        self.logprobs += choice.logprobs.count() if choice.logprobs else choice.merged_logprobs
