"""What happened to one request. It holds no prompt, no answer and no worker's message.

Times are on the monotonic clock, and 0 for what never happened.
"""

import re
from typing import Literal, Protocol

from msgspec import Struct

from disagg_server.common.core.errors import ApiError, Headers

OK, CANCELLED = "ok", "cancelled"  # any other outcome of a leg is a kind of failure
CLIENT_LEFT = 499  # nginx's status for it

_is_name = re.compile(r"\w{1,40}", re.ASCII).fullmatch

NoteKind = Literal["retry", "retry_denied", "resume", "skipped_prefill", "unsplit"]


class LegRecord(Struct, gc=False):
    role: str
    worker: str
    attempt: int  # shared by the legs of one hand-off
    waited_at: float  # when its attempt began
    started_at: float
    # What routing knew.
    load: int  # the worker's other requests
    estimate: int  # of the prompt's tokens
    predicted: int | None  # of those, cached. None where there is no index
    avoided: int  # workers that had failed this request
    by_name: bool  # by a conversation's id, or by the hash that replicas share

    outcome: str = CANCELLED
    first_output_at: float = 0  # only in a stream
    ended_at: float = 0
    outputs: int = 0  # events that held some
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    handoff_id: object = None
    timing: dict[str, str] | None = None  # the worker's own timing headers, if it was asked


class Note(Struct, frozen=True, gc=False):
    kind: NoteKind
    role: str
    reason: str  # from a fixed set


class Trace(Protocol):
    def leg(self, leg: LegRecord) -> Headers:
        """Open the leg's span, and give the headers that name it."""

    def close(self, record: "RequestRecord") -> None: ...


class RequestRecord(Struct, gc=False):
    id: bytes
    route: str
    arrived_at: float
    legs: list[LegRecord]
    notes: list[Note]
    own_id: bool  # made here, and so unique
    passed_on: Headers = ()  # to workers, beside the id
    wants_timing: bool = False  # the client does
    asks_timing: bool = False  # we ask the workers for theirs
    trace: Trace | None = None

    stream: bool | None = None  # None until the body has been understood
    attempts: int = 0
    usage: object = None  # as the client got it, until the record is closed
    output_tokens: int = 0
    status: int = CLIENT_LEFT  # a stream's is that of its last event
    code: str | None = None
    ended_at: float = 0

    @property
    def first_token_at(self) -> float:
        """Only a stream shows it."""
        times = [leg.first_output_at for leg in self.legs if leg.first_output_at]
        return min(times) if times else self.ended_at if self.stream and self.status == 200 else 0

    def fail(self, error: ApiError) -> None:
        """A worker chooses its own codes, so one that is not a plain name is not kept."""
        self.status, code = error.status, str(error.code)
        self.code = code if error.code is not None and _is_name(code) else None

    def last_leg(self, role: str) -> LegRecord | None:
        return next((leg for leg in reversed(self.legs) if leg.role == role), None)

    def log_fields(self) -> dict[str, str]:
        return {"request_id": self.id.decode()}
