"""The dialect seam: what the pipeline may ask of an engine's hand-off protocol.

A dialect is of one of three kinds, by the order of its legs: `SequentialDialect`,
`ConcurrentDialect` or `GenerationOnly`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec
from msgspec import Raw

from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import ApiError, Headers
from disagg_server.common.core.fields import Fields, encode, without
from disagg_server.common.core.request import COMPLETIONS, Request
from disagg_server.proxy.dialects.continuing import unfinished_chat


class Leg(msgspec.Struct, frozen=True, gc=False):
    """One request to one worker."""

    path: str
    fields: Mapping[str, Any]
    headers: Headers = ()
    handoff_field: str | None = None  # the object in `fields` that `body` may leave keys out of

    def body(self, omit: frozenset[str] = frozenset()) -> bytes:
        name = self.handoff_field
        if omit and name:
            return encode({**self.fields, name: without(self.fields[name], *omit)})
        return encode(self.fields)


class Prefill(msgspec.Struct, frozen=True, gc=False):
    """A context reply that has passed its checks."""

    reply: Fields
    handoff: Fields | None  # good for one use; None if the worker holds no KV
    answer: Fields | None = None  # set if there is nothing left to generate
    unsplit: str | None = None  # why the hand-off is no use, so that the request must go whole


class Dialect(ABC):
    name: ClassVar[str]
    needs_server_info: ClassVar[bool] = False
    # Whether X-Request-Id may become the engine's own id, which no two hand-offs can share.
    adopts_request_id: ClassVar[bool] = True
    # For resuming: the field that asks for token ids in a stream, and the route that tokenises.
    token_ids_field: ClassVar[str | None] = None
    tokenize_path: ClassVar[str | None] = "/tokenize"  # None: a prefill gives the ids
    continues_chat_by_ids: ClassVar[bool] = False  # and in no other way
    # For probes: a route that needs no engine, and whose 503 says that the engine has hung.
    ready_path: ClassVar[str | None] = None
    # The least time that a good /health takes, if it waits for the engine.
    health_seconds: ClassVar[float] = 0
    # The field of a reply, beside its choices, that holds the engine's own additions.
    extension_field: ClassVar[str | None] = None

    def interpret(self, request: Request) -> Request:
        """The request as this engine understands it, which may ignore some of its fields."""
        return request

    def sample_seed(self, seed: int, sample: int) -> int | None:
        """The seed that one server would give this sample, before it wraps to 64 bits."""
        return None if seed == -1 else seed + sample  # vLLM's rule, in which -1 is no seed

    def merge_extensions(self, request: Request, parts: list[Fields]) -> Fields:
        """One `extension_field` from that of each sample of each prompt."""
        return parts[0]

    @abstractmethod
    def why_unsplit(self, request: Request) -> str | None:
        """Why this request must go whole to a generation worker, or None if it can be split.

        The reason is a label from a fixed set.
        """

    def rejected_fields(self, leg: Leg, status: int, body: bytes) -> frozenset[str]:
        """The hand-off fields that a refusal names as unknown, if the leg can do without them."""
        return frozenset()

    def transfer_failed(self, leg: Leg, error: ApiError, body: bytes) -> bool:
        """Whether an error means that the KV did not get across. `body` is empty in a stream."""
        return False

    def own_fault(self, error: ApiError, body: bytes) -> ApiError | None:
        """The 502 for a 4xx that is the worker's own fault. Its message quotes no request."""
        return None

    def canary(self, model: str | None) -> Leg | None:
        """The least request that runs a worker's engine, if its /health does not."""
        named = {} if model is None else {"model": model}
        return Leg(COMPLETIONS, {**named, "prompt": "Hello", "max_tokens": 1})

    def handoff_id(self, leg: Leg) -> object:
        """What both workers' timing records call a generation leg's hand-off."""
        return None

    def default_max_tokens(self, server_info: Mapping[str, Any]) -> int | None:
        """A worker's limit for a text completion that names none."""
        return 16

    def continue_chat(self, request: Request, text: str, ids: Raw | None) -> Fields | None:
        """A chat whose answer starts with `text`. `ids` are of the prompt and that, if known.

        None if the engine cannot be asked for such a chat.
        """
        return unfinished_chat(request, text)

    def prompt_ids(self, context: Fields) -> list[int] | None:
        """The prompt's token ids, where a context reply has them."""
        return None


class SequentialDialect(Dialect):
    """The context worker replies with a hand-off, which the generation request then carries."""

    @abstractmethod
    def context_request(self, request: Request) -> Leg: ...

    @abstractmethod
    def verify(self, request: Request, leg: Leg, reply: Fields) -> Prefill:
        """Check the reply to a context `leg`. Raises `bad_context_reply`, naming what failed."""

    @abstractmethod
    def generation_request(self, request: Request, prefill: Prefill) -> Leg: ...

    @abstractmethod
    def release_request(self, request: Request, prefill: Prefill) -> Leg:
        """The cheapest request to a generation worker that frees the KV of an unused hand-off."""

    def left_unclaimed(self, leg: Leg, status: int, body: bytes) -> bool:
        """Whether a generation worker's refusal proves that its engine never saw the hand-off."""
        return False

    def cancel_strands_kv(self, server_info: Mapping[str, Any]) -> bool:
        """Whether closing a leg to this worker before the KV transfer can leave the KV held."""
        return False


class ConcurrentDialect(Dialect):
    """Both workers get the request together, under an id by which they find each other."""

    needs_server_info = True
    id_field: ClassVar[str | None] = None  # in which a client can set the engine's request id

    @abstractmethod
    def requests(
        self, request: Request, context: Address, server_info: Mapping[str, Any]
    ) -> tuple[Leg, Leg]:
        """The context leg and the generation leg, under a fresh id."""

    def context_always_answers(self, request: Request) -> bool:
        """Whether the generation leg of this request serves only to collect the KV."""
        return False

    def ended_at_context(self, reply: Fields) -> bool:
        """Whether this context reply is the answer, with no KV to follow it."""
        return False

    def as_answer(self, request: Request, reply: Fields) -> Fields:
        """An unstreamed context reply, as a single server would have put it."""
        return reply


class GenerationOnly(Dialect):
    """No context leg: for benchmarks of the generation workers alone."""

    @abstractmethod
    def generation_request(self, request: Request) -> Leg: ...


def bad_context_reply(problem: str) -> ApiError:
    return ApiError(502, f"The context worker's reply {problem}.", code="bad_context_reply")


def only_choice(request: Request, reply: Fields) -> Fields:
    """The choice that holds the hand-off. Only a beam search may return more than one."""
    choices: list[Fields] = reply.get("choices", [])
    if not choices or (len(choices) > 1 and not request.beam_search):
        raise bad_context_reply(f"must have exactly one choice, but has {len(choices)}")
    return choices[0]


def unstreamed(request: Request) -> Fields:
    fields = dict(request.fields)
    fields["stream"] = False
    # Without streaming it is a 400. If that is the client's own mistake, the first leg says so.
    if request.stream:
        fields.pop("stream_options", None)
    return fields
