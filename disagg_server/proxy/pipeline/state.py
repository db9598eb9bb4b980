"""The state of a request in the pipeline, split by how long each part lives.

A `RequestState` lasts for one answer, across retries and resumes. A `Handoff` lasts for one
prefill, and is reused if its generation leg reached no worker. An `Attempt` lasts for one try.
"""

import secrets
from collections.abc import Callable, Set
from time import monotonic

from msgspec import Struct
from msgspec.structs import replace

from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import Headers
from disagg_server.common.core.fields import Fields
from disagg_server.common.core.reply import prompt_counts
from disagg_server.common.core.request import Request
from disagg_server.proxy.dialects.base import Prefill
from disagg_server.proxy.health.strikes import PendingStrike
from disagg_server.proxy.pipeline.downstream import Sink
from disagg_server.proxy.pipeline.poison.crashes import Crashes
from disagg_server.proxy.pipeline.poison.isolation import Trial
from disagg_server.proxy.pipeline.relay import Relay
from disagg_server.proxy.pipeline.resume.resumption import Resumption
from disagg_server.proxy.routing.lease import Lease
from disagg_server.proxy.routing.pairs import Pair
from disagg_server.proxy.routing.prompt import Prompt
from disagg_server.proxy.routing.request import Constraint, RoutingRequest
from disagg_server.proxy.scheduling.ticket import Ticket
from disagg_server.proxy.telemetry.record import LegRecord, Note, NoteKind, RequestRecord
from disagg_server.proxy.telemetry.usage import Tokens


class RequestState(Struct, eq=False):
    """One answer's budgets, and what its failures have shown about the workers.

    Each sample or prompt of a fanned-out request has its own.
    """

    record: RequestRecord
    ticket: Ticket
    # What is being asked for. A resume replaces these three with its continuation's.
    request: Request
    sink: Sink
    prompt: Prompt | None

    retries_left: int
    resumes_left: int
    stale_retries: int = 0  # after a kept-alive connection had closed. These are free
    moves: int = 0  # how often it was taken from a worker that seemed hung
    refused: bool = False  # a worker has answered with a 4xx, and a second is being asked

    failed: set[Address] = set()
    failed_pairs: Set[Pair] = frozenset()
    strikes: tuple[PendingStrike, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    crashes: Crashes | None = None  # shared by a request's samples. Made when first needed
    trial: Trial | None = None  # set while it is retried after a crash
    resumption: Resumption | None = None  # set once its stream has been cut
    is_auxiliary: bool = False
    last_worker: Address | None = None  # the one to test if the request times out

    def routing_request(self, other_leg: Address | None = None) -> RoutingRequest:
        request = self.request
        return RoutingRequest(
            request.size,
            self.prompt,
            request.conversation,
            request.model,
            request.headers,
            required_model=request.required_model,
            priority=self.ticket.tenant.priority,
            failed=self.failed,
            other_leg=other_leg,
            failed_pairs=self.failed_pairs,
            constraints=self.constraints if self.trial is None else (*self.constraints, self.trial),
        )

    def auxiliary(self, request: Request, sink: Sink) -> "RequestState":
        """The state of a side request, which avoids the same workers and shares the crashes."""
        return replace(
            self,
            request=request,
            sink=sink,
            prompt=None,
            retries_left=max(self.retries_left, 1),
            resumes_left=0,
            strikes=(),
            trial=None,
            resumption=None,
            is_auxiliary=True,
        )

    def note(self, kind: NoteKind, reason: str, role: str = "generation") -> None:
        self.record.notes.append(Note(kind, role, str(reason)))

    def end_trial(self) -> None:
        if self.trial is not None:
            self.trial.end()
            self.trial = None


class Handoff(Struct, eq=False):
    """One prefill, and the KV cache that its context worker may be holding."""

    state: RequestState
    headers: Headers  # for both legs, which some engines pair by their request id
    address: Address | None = None  # of the context worker
    reply: Fields | None = None  # the context worker's
    # Set for just as long as the worker holds KV that no generation worker has been sent for.
    prefill: Prefill | None = None
    expires_at: float = 0.0
    on_release: "Callable[[Handoff, Prefill], None] | None" = None

    def release(self) -> None:
        """Free the KV cache, if any is still held. Safe to repeat."""
        prefill, self.prefill = self.prefill, None
        if prefill is not None and self.on_release is not None:
            self.on_release(self, prefill)


class Attempt(Struct, eq=False):
    """One try at getting the answer: its workers, and the stream that it relays."""

    state: RequestState
    handoff: Handoff
    number: int  # counted over the whole request
    started_at: float
    reserved: Lease | None = None  # a generation worker picked before the context leg
    generation_address: Address | None = None
    relay: Relay | None = None  # if the client wants a stream

    @classmethod
    def begin(cls, state: RequestState, handoff: Handoff | None, *, unique_id: bool) -> "Attempt":
        """`handoff` is an earlier attempt's, which is reused if its KV is still waiting."""
        record = state.record
        number = record.attempts = record.attempts + 1
        if handoff is None or handoff.prefill is None:
            unique_id = unique_id and not (record.own_id and number == 1)
            handoff = _new_handoff(state, unique_id=unique_id)
        return cls(state, handoff, number, monotonic())

    def start_over(self, *, unique_id: bool) -> None:
        """Release the hand-off and begin another, without spending a retry."""
        self.handoff.release()
        self.handoff, self.relay = _new_handoff(self.state, unique_id=unique_id), None

    def context_routing_request(self) -> RoutingRequest:
        return self.state.routing_request(self.reserved.worker.address if self.reserved else None)

    @property
    def pair(self) -> Pair | None:
        """Both workers of the hand-off, once they are chosen."""
        context, generation = self.handoff.address, self.generation_address
        return None if context is None or generation is None else (context, generation)

    @property
    def delivered(self) -> bool:
        """Whether the client has part of this attempt's stream, so that a retry must resume it."""
        return self.relay is not None and self.relay.delivered

    @property
    def progress(self) -> int:
        return 0 if self.relay is None else self.relay.progress

    @property
    def moves(self) -> int:
        return self.state.moves

    def count_move(self) -> None:
        self.state.moves += 1

    def can_move(self) -> bool:
        return self.why_not_resumed() is None if self.delivered else self.state.retries_left > 0

    def why_not_resumed(self) -> str | None:
        assert self.relay is not None
        if not self.state.resumes_left:
            return "it has moved as often as proxy.max_resumes and max_retries allow"
        if not self.relay.showed_output and self.state.resumption is None:
            return None  # the client has only the role, so the answer can simply start again
        return self.relay.why_unsound()

    # While it relays, it is its generation leg's `OpenStream`.

    def update_leg(self, leg: LegRecord) -> None:
        relay = self.relay
        assert relay is not None
        leg.first_output_at, leg.decoding_at = relay.produced_at, relay.decoding_at
        leg.outputs = relay.outputs

    def delivered_tokens(self) -> int:
        if (resumption := self.state.resumption) is not None:
            return resumption.said.tokens  # this leg may repeat some, which the client is spared
        return 0 if self.relay is None else self.relay.delivered_outputs

    def reported_prompt(self) -> tuple[int | None, int | None]:
        resumption = self.state.resumption
        return prompt_counts(resumption.context if resumption else self.handoff.reply or {})

    # The last attempt is the `Answer` by which a request that has no usage is counted.

    def prompt_key(self) -> int:
        resumption = self.state.resumption
        request = self.state.request if resumption is None else resumption.request
        return id(request.fields.get("messages" if request.chat else "prompt"))

    def tokens(self) -> Tokens:
        """If output came with no count of its prompt, routing's estimate stands in."""
        state, relay, output = self.state, self.relay, 0
        if state.resumption is not None:
            output = state.resumption.said.tokens
        elif relay is not None and relay.delivered:
            output = relay.transcript().tokens
        prompt, cached = self.reported_prompt()
        if prompt is None and output:
            prompt = state.routing_request().tokens
        return Tokens(prompt or 0, cached or 0, output)


def _new_handoff(state: RequestState, *, unique_id: bool) -> Handoff:
    record = state.record
    id = record.id + b"-" + secrets.token_hex(4).encode() if unique_id else record.id
    return Handoff(state, ((b"x-request-id", id), *record.passed_on))
