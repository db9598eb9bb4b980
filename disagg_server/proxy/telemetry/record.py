"""What happened to one request. It holds no prompt, no answer and no worker's message.

Times are on the monotonic clock, and 0 for what never happened.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from msgspec import Struct

from disagg_server.common.core.errors import ApiError, Headers
from disagg_server.common.core.tenant import NO_TENANT, Tenant
from disagg_server.proxy.telemetry.usage import Answer

OK, CANCELLED = "ok", "cancelled"  # any other outcome of a leg is a kind of failure
CLIENT_LEFT = 499  # nginx's status for it

_is_name = re.compile(r"\w{1,40}", re.ASCII).fullmatch
_is_text = re.compile(r"[ -~]{1,8192}").fullmatch

NoteKind = Literal["retry", "retry_denied", "resume", "skipped_prefill", "unsplit"]


class OpenStream(Protocol):
    """A leg's stream while it runs. Telemetry reads it when asked, so a chunk costs nothing."""

    def update_leg(self, leg: "LegRecord") -> None:
        """Bring the leg's times and its count of outputs up to date."""

    def delivered_tokens(self) -> int:
        """Of its answer, with those before a resume. Never more than the usage will have."""

    def reported_prompt(self) -> tuple[int | None, int | None]:
        """The tokens of the client's prompt and those cached, if a worker has counted them."""


class LegRecord(Struct, array_like=True, gc=False):
    """One request to a worker: why routing chose it, its times and its outcome."""

    role: str
    worker: str
    attempt: int  # shared by the legs of one hand-off
    waited_at: float  # when its attempt began
    started_at: float
    # What routing knew.
    load: int  # the worker's other requests
    estimate: int  # the prompt's length in tokens, as routing estimated it
    predicted: int | None  # the expected cache hit in tokens, or None with no prefix index
    avoided: int  # workers that had failed this request
    by_name: bool  # chosen by conversation id, or by the hash that replicas share

    rank: int | None = None  # the data-parallel rank, if the worker has several
    outcome: str = CANCELLED
    first_output_at: float = 0  # only in a stream
    decoding_at: float = 0  # the next event's time. A worker may queue the request in between
    ended_at: float = 0
    outputs: int = 0  # stream events that held output
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    handoff_id: object = None
    timing: dict[str, str] | None = None  # the worker's own timing headers, if it was asked
    headers: dict[str, str] | None = None  # all of the reply's, if some may go to the client
    stream: OpenStream | None = None  # it refers to the record, so it must be cleared

    # How much of it is in the metrics.
    is_counted: bool = False
    counted_outputs: int = 0
    counted_until: float = 0


class Note(Struct, frozen=True, gc=False):
    """An event in a request's life, such as a retry or a skipped prefill."""

    kind: NoteKind
    role: str
    reason: str  # from a fixed set


class PromptOutline(Struct, eq=False, gc=False):
    """What `proxy.record_dir` needs of a prompt."""

    tokens: int  # an estimate, for text
    keys: Sequence[int]  # some of routing's, at even steps. They are not salted yet
    hashed_share: float  # of the prompt, up to the last of them
    conversation: str | None  # the client's id for it


class Trace(Protocol):
    """The open spans of one request."""

    def leg(self, leg: LegRecord) -> Headers:
        """Open the leg's span, and give the headers that name it."""

    def close(self, record: "RequestRecord") -> None: ...


class RequestRecord(Struct, array_like=True, gc=False):
    """All that telemetry knows of one client request. The pipeline fills it in as it goes."""

    id: bytes
    route: str
    arrived_at: float
    legs: list[LegRecord]
    notes: list[Note]
    own_id: bool  # the proxy made the id, so it is unique
    passed_on: Headers = ()  # the headers that workers get besides the id
    wants_timing: bool = False  # the client asked for timing headers
    asks_timing: bool = False  # we ask the workers for their timing headers
    trace: Trace | None = None
    tenant: Tenant = NO_TENANT
    priority: int | None = None  # for the engines, if the body has none
    answers: list[Answer] | None = None  # kept only for a tenant, until the record is closed
    outlines: Sequence[PromptOutline] = ()  # one for each sample if recorded, until it is closed
    hides_usage: bool = False  # we asked for the stream's usage, and the client did not
    reply_lines: bytes = b""  # headers for the client, whatever the response, as HTTP has them
    returned: tuple[str, ...] = ()  # the names of the workers' headers that go with them

    stream: bool | None = None  # None until the body has been understood
    model: str | None = None  # as its workers name it, and so never a client's text
    revision: str = ""  # empty until one is chosen
    attempts: int = 0
    is_fanned_out: bool = False
    # The client has had part of the answer. Set when the request fails, or is fanned out.
    delivered: bool = False
    usage: object = None  # as the client got it, until the record is closed
    # Until the record is closed, these three are as the metrics last saw them.
    prompt_tokens: int = 0  # these two only for a tenant
    cached_tokens: int = 0
    output_tokens: int = 0
    status: int = CLIENT_LEFT  # for a stream, the status of its last event
    code: str | None = None
    ended_at: float = 0
    dropped_legs: int = 0  # left out of the copy that the history keeps

    # How much of it is in the metrics.
    counted_notes: int = 0
    is_queue_counted: bool = False
    is_first_token_counted: bool = False

    @property
    def first_token_at(self) -> float:
        """When the first token was sent, or 0. Only a stream has this time."""
        first = 0.0
        for leg in self.legs:
            if (at := leg.first_output_at) and (not first or at < first):
                first = at
        return first or (self.ended_at if self.stream and self.status == 200 else 0)

    def update_legs(self) -> None:
        """For a request that is still running."""
        for leg in self.legs:
            if leg.stream is not None:
                leg.stream.update_leg(leg)

    def fail(self, error: ApiError) -> None:
        """Record the error. Its code may come from a worker, so only a plain name is kept."""
        self.status, code = error.status, str(error.code)
        self.code = code if error.code is not None and _is_name(code) else None

    def last_leg(self, role: str) -> LegRecord | None:
        return next((leg for leg in reversed(self.legs) if leg.role == role), None)

    def lines_for_client(self) -> bytes:
        """Where both legs have a header, the generation worker's is taken."""
        if not self.returned:
            return self.reply_lines
        legs = [leg for leg in self.legs if leg.outcome in (OK, CANCELLED)] or self.legs[-1:]
        found: dict[str, str] = {}
        for leg in sorted(legs, key=lambda leg: leg.role == "generation"):
            found |= leg.headers or {}
        return self.reply_lines + self.pick_returned(found)

    def headers_for_client(self) -> Headers:
        lines = (line.partition(b": ") for line in self.lines_for_client().splitlines())
        return tuple((name, value) for name, _, value in lines)

    def pick_returned(self, headers: Mapping[str, str]) -> bytes:
        values = ((name, headers.get(name, "").strip()) for name in self.returned)
        return "".join(f"{name}: {text}\r\n" for name, text in values if _is_text(text)).encode()

    def log_fields(self) -> dict[str, str]:
        return {"request_id": self.id.decode()}
