"""What one generation leg has streamed, boiled down to its text and token ids."""

from array import array

import msgspec
from msgspec import Raw

from disagg_server.core import sse
from disagg_server.core.fields import BAD_JSON, NULL

_MAX_CHARACTERS = 4 << 20


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Raw] | None = None
    function_call: Raw = NULL


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: Raw = NULL


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] = []
    prompt_token_ids: Raw = NULL


_decode = msgspec.json.Decoder(list[_Chunk]).decode


class Transcript:
    __slots__ = ("_ids", "_said_ids", "prompt_ids", "reasoned", "reasoning", "text", "unsound")

    def __init__(self) -> None:
        self.text = ""
        self.prompt_ids: bytes | None = None  # as JSON
        self.reasoned = False  # there was reasoning, which `text` leaves out
        self.reasoning = False  # and it was the last thing said
        self.unsound: str | None = None  # why it cannot be continued
        self._ids: array[int] | None = array("I")
        self._said_ids = 0

    @property
    def ids(self) -> list[int] | None:
        """Those of what was said. Any after them gave no text yet, and must be made again."""
        return None if self._ids is None else self._ids[: self._said_ids].tolist()

    def add(self, events: bytes | bytearray) -> None:
        """Takes many whole events at once, so that the parser is entered once for all of them."""
        if self.unsound or not events:
            return
        try:
            try:
                chunks = _decode(b"[%b]" % bytes(events[5:]).replace(b"\n\ndata:", b","))
            except BAD_JSON:  # comments, or other line endings
                found = (data for _, data in sse.event_data(bytes(events)) if data)
                chunks = _decode(b"[%b]" % b",".join(found))
            self._read(chunks)
        except (*BAD_JSON, OverflowError):
            self.unsound = "its worker sent an event that is not a completion chunk"
        if len(self.text) > _MAX_CHARACTERS:
            self.text, self._ids, self.unsound = "", None, "it is too long"

    def _read(self, chunks: list[_Chunk]) -> None:
        pieces, ids = [], self._ids
        for chunk in chunks:
            for choice in chunk.choices:
                if self.prompt_ids is None:
                    self._find_prompt(chunk, choice)
                said = text = choice.text
                if (delta := choice.delta) is not None:
                    said = text = delta.content
                    if thought := delta.reasoning or delta.reasoning_content:
                        said, self.reasoned, self.reasoning = thought, True, True
                    if delta.tool_calls or delta.function_call is not NULL:
                        self._note_call(delta)
                if text:
                    pieces.append(text)
                    self.reasoning = False
                if ids is None:
                    continue
                if choice.token_ids:
                    ids.extend(choice.token_ids)
                    if said:
                        self._said_ids = len(ids)
                elif said:
                    ids = self._ids = None
        self.text += "".join(pieces)

    def _find_prompt(self, chunk: _Chunk, choice: _Choice) -> None:
        """They are in the first chunk or nowhere."""
        given = (chunk.prompt_token_ids, choice.prompt_token_ids)
        self.prompt_ids = next((bytes(ids) for ids in given if ids != NULL), b"")

    def _note_call(self, delta: _Delta) -> None:
        if delta.tool_calls or delta.function_call != NULL:
            self.unsound = "a tool call was in progress"
