"""The interface between an API format and the code that serves it as a chat."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from msgspec import Struct

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import Fields


class Usage(Struct, frozen=True, gc=False):
    """Token counts. `prompt` includes `cached`, and `output` includes `reasoning`."""

    prompt: int = 0
    cached: int = 0
    output: int = 0
    reasoning: int = 0


class ToolCall(Struct, frozen=True, gc=False):
    """A whole tool call, whose `arguments` are a valid JSON object."""

    id: str | None  # None if the worker gave none
    name: str
    arguments: str


class Ending(Struct, frozen=True, gc=False):
    """All that is known only once an answer has finished."""

    reason: str  # "stop", "length" or "content_filter"
    stop_sequence: str | None
    calls: list[ToolCall]
    usage: Usage


class AnswerWriter(ABC):
    """Writes one answer in a client's format. Each method returns the events to send.

    The order is `start`, any `reasoning` and `text`, and then `end` or `failure`. A `heartbeat` or
    a `failure` may also come first. For an unstreamed answer the events are discarded, and `whole`
    follows `end`.
    """

    # Whether clients notice a context overflow only if it comes as a stream's event.
    streams_overflow: ClassVar[bool] = False

    @abstractmethod
    def start(self, usage: Usage) -> bytes:
        """`usage` counts the prompt if the context worker has replied by now, and else is zero."""

    @abstractmethod
    def reasoning(self, delta: str) -> bytes: ...

    @abstractmethod
    def text(self, delta: str) -> bytes: ...

    @abstractmethod
    def end(self, ending: Ending) -> bytes: ...

    @abstractmethod
    def whole(self) -> bytes:
        """The body of an unstreamed response."""

    @abstractmethod
    def heartbeat(self) -> bytes:
        """An event, since agents' idle timers ignore comments."""

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """The last event of a failed stream, on which every SDK must raise."""


class Translation(NamedTuple):
    """A client's request as a chat."""

    chat: Fields  # every value is `Raw`
    stream: bool
    parallel_calls: bool  # false: only the first tool call is passed on
    conversation: str | None = None  # an id from the body, for routing
