"""The work behind one hand-off, and what its attempts have learnt so far."""

import secrets
from collections.abc import Set
from time import monotonic

from msgspec import Struct

from disagg_server.common.core import sse
from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import Headers
from disagg_server.common.core.fields import Fields, encode
from disagg_server.common.core.reply import as_chunks, drop_handoff
from disagg_server.common.core.request import Request
from disagg_server.proxy.dialects.base import Prefill
from disagg_server.proxy.health.strikes import PendingStrike
from disagg_server.proxy.pipeline.downstream import Sink
from disagg_server.proxy.pipeline.poison.crashes import Crashes
from disagg_server.proxy.pipeline.poison.isolation import Trial
from disagg_server.proxy.pipeline.relay import Relay
from disagg_server.proxy.pipeline.resume.resumption import Resumption
from disagg_server.proxy.routing.pairs import Pair
from disagg_server.proxy.routing.pool import Lease
from disagg_server.proxy.routing.prompt import Prompt
from disagg_server.proxy.routing.request import Constraint, RoutingRequest
from disagg_server.proxy.telemetry.record import Note, NoteKind, RequestRecord


class Job(Struct, eq=False):
    record: RequestRecord
    request: Request
    sink: Sink
    prompt: Prompt | None
    retries_left: int
    resumes_left: int

    attempt: int = 0
    attempt_at: float = 0.0
    headers: Headers = ()  # for every leg of the latest hand-off
    stale: int = 0  # retries that cost nothing
    failed: set[Address] = set()
    failed_pairs: Set[Pair] = frozenset()
    presumed_hung: bool = False  # see `Call.presume_hung`
    refused: bool = False  # a worker has answered with a 4xx, and a second is being asked
    crashes: Crashes | None = None  # shared by all jobs of a request. Made when first needed
    trial: Trial | None = None  # set while it is retried after a crash
    constraints: tuple[Constraint, ...] = ()
    suspicions: list[PendingStrike] | None = None
    resumption: Resumption | None = None  # set if this continues a cut stream
    reserved: Lease | None = None  # a generation worker picked before the context leg
    relay: Relay | None = None  # of the latest attempt, if the client wants a stream
    # Set for just as long as a context worker holds KV that no generation worker was sent.
    prefill: Prefill | None = None
    expires_at: float = 0.0
    context_address: Address | None = None
    context_reply: Fields | None = None
    generation_address: Address | None = None

    def begin_attempt(self, *, unique_id: bool) -> None:
        record = self.record
        self.attempt = record.attempts = record.attempts + 1
        self.attempt_at = monotonic()
        if self.prefill is None:
            self.name_handoff(unique=unique_id)

    def name_handoff(self, *, unique: bool) -> None:
        record = self.record
        id = record.id
        if unique and not (record.own_id and self.attempt == 1):
            id += b"-" + secrets.token_hex(4).encode()
        self.headers = ((b"x-request-id", id), *record.passed_on)

    def note(self, kind: NoteKind, reason: str, role: str = "generation") -> None:
        self.record.notes.append(Note(kind, role, str(reason)))

    @property
    def delivered(self) -> bool:
        return self.relay is not None and self.relay.delivered

    @property
    def progress(self) -> int:
        return 0 if self.relay is None else self.relay.progress

    def can_move(self) -> bool:
        return self.why_not_resumed() is None if self.delivered else self.retries_left > 0

    def why_not_resumed(self) -> str | None:
        assert self.relay is not None
        if not self.resumes_left:
            return "it has moved as often as proxy.max_resumes and max_retries allow"
        if not self.relay.produced and self.resumption is None:
            return None  # with only a role said, it can simply start again
        return self.relay.why_unsound()

    def suspect(self, suspicions: list[PendingStrike]) -> None:
        self.suspicions = [*(self.suspicions or ()), *suspicions]

    def query(self, other_leg: Address | None = None) -> RoutingRequest:
        request = self.request
        return RoutingRequest(
            request.size,
            self.prompt,
            request.conversation,
            self.failed,
            other_leg,
            self.failed_pairs,
            self.constraints if self.trial is None else (*self.constraints, self.trial),
        )

    def inherit(self, earlier: "Job") -> None:
        """Take over what an earlier job of the same stream has learnt about the workers."""
        self.failed, self.failed_pairs = earlier.failed, earlier.failed_pairs
        self.crashes, self.constraints = earlier.crashes, earlier.constraints

    def end_trial(self) -> None:
        if self.trial is not None:
            self.trial.end()
            self.trial = None

    def context_query(self) -> RoutingRequest:
        return self.query(self.reserved.worker.address if self.reserved else None)

    def answer(self, reply: Fields) -> None:
        """Give a whole reply to the client, in the form that it asked for."""
        request = self.request
        drop_handoff(reply)
        if not request.stream:
            self.sink.reply(reply)
            return
        chunks, usage_chunk = as_chunks(reply, chat=request.chat)
        if request.continuous_usage and usage_chunk is not None:
            chunks = [chunk | {"usage": usage_chunk["usage"]} for chunk in chunks]
        events = b"".join(sse.event(encode(chunk)) for chunk in chunks)
        self.sink.end(events, usage_chunk if request.include_usage else None)
