"""The interface between the request pipeline and an engine's hand-off protocol.

A dialect is of one of three kinds, by the order of its legs: `SequentialDialect`,
`ConcurrentDialect` or `GenerationOnly`.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import msgspec
from msgspec import Raw

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import ApiError, Headers
from disagg_server.common.core.fields import Fields, encode, encode_in_pieces, without
from disagg_server.common.core.labels import Labels
from disagg_server.common.core.request import COMPLETIONS, Request
from disagg_server.common.core.roles import Role
from disagg_server.proxy.dialects.continuing import unfinished_chat


class Leg(msgspec.Struct, frozen=True, gc=False):
    """One request to one worker."""

    path: str
    fields: Mapping[str, Any]
    headers: Headers = ()
    handoff_field: str | None = None  # the object in `fields` that `body` may leave keys out of
    handoff: Fields | None = None  # of a context leg, where the proxy and not the worker makes it
    optional: tuple[str, ...] = ()  # the proxy's own fields that `body` may leave out

    def body(self, omit: frozenset[str] = frozenset()) -> bytes:
        return encode(self._without(omit) if omit else self.fields)

    def pieces(self, omit: frozenset[str]) -> list[bytes | memoryview]:
        """As `body`, for a large request."""
        return encode_in_pieces(self._without(omit) if omit else self.fields)

    def _without(self, omit: frozenset[str]) -> Fields:
        fields = without(self.fields, *omit.intersection(self.optional))
        if name := self.handoff_field:
            fields[name] = without(fields[name], *omit)
        return fields


class Prefill(msgspec.Struct, frozen=True, gc=False):
    """A context reply that has passed its checks."""

    reply: Fields
    handoff: Fields | None  # good for one use; None if the worker holds no KV
    answer: Fields | None = None  # set if there is nothing left to generate
    unsplit: str | None = None  # set if the hand-off cannot serve the request: the reason why


class Target(Protocol):
    """The worker that a leg is for."""

    @property
    def address(self) -> Address: ...

    @property
    def rank(self) -> int | None:
        """Its data-parallel rank, or None if it has only one."""

    @property
    def version(self) -> str | None: ...

    @property
    def server_info(self) -> Mapping[str, Any]: ...


class Candidate(NamedTuple):
    """A worker that is being described, for `Dialect.inspect`."""

    address: Address
    role: Role
    labels: Labels
    server_info: Mapping[str, Any]  # all of it
    get: Callable[[Address, str], Awaitable[bytes | None]]  # a path's body. None unless it is a 200


class Inspection(NamedTuple):
    """What a dialect has found out about a worker."""

    ranks: int = 1
    server_info: Mapping[str, Any] = {}  # added to what `Target.server_info` has


class Dialect(ABC):
    """What the proxy must know of an engine, whatever the order of its legs."""

    name: ClassVar[str]
    needs_server_info: ClassVar[bool] = False
    # Whether a generation worker can compute a prompt, and so spare it the context leg.
    decoders_prefill: ClassVar[bool] = True
    # Whether X-Request-Id may become the engine's own id, which no two hand-offs can share.
    adopts_request_id: ClassVar[bool] = True
    # For resuming: the field that asks for token ids in a stream, and the route that tokenises.
    token_ids_field: ClassVar[str | None] = None
    tokenize_path: ClassVar[str | None] = "/tokenize"  # None: the context reply has the ids
    # Whether a chat can be continued only from token ids, and not from its messages.
    continues_chat_by_ids: ClassVar[bool] = False
    # For probes: a route that needs no engine, and whose 503 says that the engine has hung.
    ready_path: ClassVar[str | None] = None
    # The least time that a good /health takes, if it waits for the engine.
    health_seconds: ClassVar[float] = 0
    # The field of a reply, beside its choices, that holds the engine's own additions.
    extension_field: ClassVar[str | None] = None

    # The routes that load and unload a LoRA adapter.
    adapter_paths: ClassVar[tuple[str, str] | None] = None

    async def inspect(self, worker: Candidate) -> Inspection:
        """Raises `ValueError` if the worker cannot be used yet."""
        return Inspection()

    def on_rank(self, leg: Leg, rank: int) -> Leg:
        """The leg, addressed to one of the ranks that `inspect` has counted."""
        return leg

    def with_priority(self, leg: Leg, priority: int, worker: Target) -> Leg:
        """The leg with a tenant's priority, in the engine's sign and range, if it accepts one."""
        return leg

    def serves_whole(self, server_info: Mapping[str, Any]) -> bool:
        """Whether this generation worker takes a request that has had no context leg."""
        return True

    def why_role_is_fixed(
        self, server_info: Mapping[str, Any], settings: ProxySettings
    ) -> str | None:
        """None if this worker can take the other role without a restart."""
        return None

    def role_switch(self, role: Role, peers: Sequence[Mapping[str, Any]]) -> Leg | None:
        """The request that gives a drained worker `role`. None where each leg says its role.

        `peers` is the server info of the workers that have that role.
        """
        return None

    def switch_refusal(self, status: int, reply: Mapping[str, Any]) -> tuple[str | None, bool]:
        """Why a `role_switch` failed, if it did, and whether the worker can serve as before."""
        return None, True

    def asking_for_prompt_ids(self, leg: Leg, worker: Target) -> Leg:
        """A whole request, changed where possible so that `prompt_ids` works on its reply."""
        return leg

    def adapter_model(self, base: str, adapter: str) -> str:
        """The `model` by which a request chooses an adapter."""
        return adapter

    def interpret(self, request: Request) -> Request:
        """The request as this engine understands it, which may ignore some of its fields."""
        return request

    def sample_seed(self, seed: int, sample: int) -> int | None:
        """The seed that one server would give this sample, before it wraps to 64 bits."""
        return None if seed == -1 else seed + sample  # vLLM's rule, in which -1 is no seed

    def merge_extensions(self, request: Request, parts: list[Fields]) -> Fields:
        """Merge the `extension_field` of every sample of every prompt into one."""
        return parts[0]

    @abstractmethod
    def why_unsplit(self, request: Request) -> str | None:
        """Why this request must go whole to a generation worker, or None if it can be split.

        The reason is a label from a fixed set.
        """

    def rejected_fields(self, leg: Leg, status: int, body: bytes) -> frozenset[str]:
        """The proxy's fields that a refusal names as unknown, if the leg can do without them."""
        return frozenset()

    def transfer_failed(self, leg: Leg, error: ApiError, body: bytes) -> bool:
        """Whether an error means that the KV did not get across. `body` is empty in a stream."""
        return False

    def own_fault(self, error: ApiError, body: bytes) -> ApiError | None:
        """A 502 to replace a 4xx that is the worker's own fault. It never quotes the request."""
        return None

    def canary(self, model: str | None) -> Leg | None:
        """The cheapest request that runs a worker's engine. None if its /health does that."""
        named = {} if model is None else {"model": model}
        return Leg(COMPLETIONS, {**named, "prompt": "Hello", "max_tokens": 1})

    def handoff_id(self, leg: Leg) -> object:
        """The id under which both workers' timing records list this generation leg's hand-off."""
        return None

    def default_max_tokens(self, server_info: Mapping[str, Any]) -> int | None:
        """A worker's limit for a text completion that names none."""
        return 16

    def continue_chat(self, request: Request, text: str, ids: Raw | None) -> Fields | None:
        """The fields of a chat that continues an answer from `text`, or None if there is no way.

        `ids` are the token ids of the prompt followed by those of `text`, if they are known.
        """
        return unfinished_chat(request, text)

    def prompt_ids(self, context: Fields) -> list[int] | None:
        """The prompt's token ids, where a context reply has them."""
        return None


class SequentialDialect(Dialect):
    """The context worker replies with a hand-off, which the generation request then carries."""

    @abstractmethod
    def context_request(self, request: Request, worker: Target) -> Leg: ...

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
    def requests(self, request: Request, context: Target) -> tuple[Leg, Leg]:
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
    # Engines refuse `stream_options` without `stream`. If the client sent it that way, keep it,
    # so that the context worker refuses the request before it holds any KV.
    if request.stream:
        fields.pop("stream_options", None)
    return fields
