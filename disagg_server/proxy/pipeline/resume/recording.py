"""What a stream has delivered, kept in the cheapest form until a transcript is wanted."""

from msgspec import Struct, field

from disagg_server.proxy.pipeline.resume.transcript import Transcript
from disagg_server.proxy.pipeline.token_shape import TokenShape

_SHAPE_TRIES = 3  # in a row, since some engines send no two events of one shape
_BATCH_BYTES = 4096  # of events that are kept as they came, before they go into the transcript


class Recording(Struct):
    """From its start, the stream is in the transcript, then the batch, then `shape`."""

    shape: TokenShape | None = None
    _transcript: Transcript = field(default_factory=Transcript)
    _batch: bytearray = bytearray()
    _tries: int = _SHAPE_TRIES
    _size: int = 0  # grows with all but the shape's tokens
    _events: int = 0

    @property
    def events(self) -> int:
        return self._events + (self.shape.count if self.shape else 0)

    @property
    def progress(self) -> int:
        return self._size + (len(self.shape.kept) if self.shape else 0)

    def add(self, events: bytes) -> None:
        self._keep_tokens()
        self._batch += events
        self._size += len(events)
        self._events += events.count(b"\n\n")
        if len(self._batch) > _BATCH_BYTES:
            self.transcript()
            self._tries = self._tries or 1  # events that came in bunches may come singly now

    def learn_shape(self, event: bytes, hide_ids: bool) -> None:
        """From what was just added, which held nothing but output."""
        if self._tries:
            self._tries -= 1
            self.shape = TokenShape.of(event, hide_ids) or self.shape

    def transcript(self) -> Transcript:
        self._keep_tokens()
        self._transcript.add(self._batch)
        self._batch = bytearray()
        return self._transcript

    def _keep_tokens(self) -> None:
        shape = self.shape
        if shape is not None and shape.kept:
            self._events += shape.count
            self._size += len(shape.kept)
            self._batch += shape.as_events()
            self._tries = _SHAPE_TRIES  # it paid, and may only have met a new time stamp
