"""What routing is told about one leg of a request."""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple, Protocol

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from disagg_server.common.core.address import Address
from disagg_server.proxy.routing.pairs import Pair
from disagg_server.proxy.routing.prompt import Prompt
from disagg_server.proxy.routing.worker import Worker

BYTES_PER_TOKEN = 4  # of a body, until its tokens have been counted


class AffinityTarget(NamedTuple):
    """The worker to which other replicas would send a prompt.

    Its hit is a guess, so it steers the choice of worker but never lets a request skip prefill.
    """

    worker: Worker
    hit: int  # the tokens that it is presumed to hold


class Constraint(Protocol):
    """One request's preference for where its legs go. Unlike a `Filter`, it can be waived."""

    def keep(self, workers: Sequence[Worker]) -> Sequence[Worker]:
        """`workers` are of one role. If none is kept, the constraint is waived."""

    def on_assigned(self, worker: Worker) -> None: ...

    def on_released(self, worker: Worker) -> None: ...


class SameWorker(NamedTuple):
    """The constraint that keeps a retry on a worker whose leg succeeded."""

    address: Address

    def keep(self, workers: Sequence[Worker]) -> Sequence[Worker]:
        return [worker for worker in workers if worker.address == self.address]

    def on_assigned(self, worker: Worker) -> None:
        """It has no state."""

    def on_released(self, worker: Worker) -> None:
        """It has no state."""


def conversation_key(conversation: str | int) -> int:
    """The hash of an id, whose length and text a client decides."""
    if isinstance(conversation, int):
        return conversation
    return xxh3_64_intdigest(conversation.encode(errors="replace"))


class RequestFacts(Struct):
    """The fields of a `RoutingRequest` that describe the client's request."""

    size: int  # of the request's body, in bytes
    prompt: Prompt | None = None  # None unless a pool has a prefix index
    conversation: str | int | None = None  # its id, or a peer's `conversation_key` of that
    model: str | None = None
    headers: Mapping[str, str] | None = None  # only those that a filter or scorer asks for
    # An auxiliary call adds no load, so it has no size. This is the prompt that it serves.
    parent_tokens: int = 0
    prefills_locally: bool = False  # a generation leg that has no context leg, by `Placement`


class RoutingRequest(RequestFacts, kw_only=True):
    """One leg to be routed: the request's facts, and state that stays in this process."""

    required_model: str | None = None  # a name, such as an adapter's, that the worker must list
    priority: int = 0  # its tenant's
    failed: Set[Address] = frozenset()  # workers that have failed this request
    other_leg: Address | None = None
    failed_pairs: Set[Pair] = frozenset()
    constraints: Sequence[Constraint] = ()
    mirrored: bool = False  # another process has routed it
    remote: bool = False  # that process is of another replica
    # `CacheTracker.match` fills in the rest.
    matches: Mapping[Worker, int] = {}  # how many leading blocks each worker holds
    shortlisted: bool = False  # `matches` has all the workers worth comparing, and no others
    affinity: AffinityTarget | None = None  # only while some replica is unheard

    @property
    def tokens(self) -> int:
        return self.prompt.tokens if self.prompt else self.size // BYTES_PER_TOKEN

    def hit(self, worker: Worker) -> int:
        """The prompt tokens that this worker is believed to hold."""
        blocks = self.matches.get(worker)
        return self.prompt.tokens_in(blocks) if blocks and self.prompt else 0

    def hits(self) -> dict[Worker, int]:
        """`hit` for every worker that has one."""
        if self.prompt is None:
            return {}
        tokens = {blocks: self.prompt.tokens_in(blocks) for blocks in set(self.matches.values())}
        return {worker: tokens[blocks] for worker, blocks in self.matches.items()}

    def likely_hits(self) -> dict[Worker, int]:
        """`hits`, plus what other replicas have probably sent to the affinity target."""
        hits = self.hits()
        if self.affinity is not None:
            hits[self.affinity.worker] = self.affinity.hit
        return hits
