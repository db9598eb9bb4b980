"""What routing is told about one leg of a request."""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple, Protocol

from msgspec import Struct

from disagg_server.common.core.address import Address
from disagg_server.proxy.routing.pairs import Pair
from disagg_server.proxy.routing.prompt import Prompt
from disagg_server.proxy.routing.worker import Worker


class AffinityTarget(NamedTuple):
    """Where the other replicas would send a prompt. A guess, and so only ever used to choose."""

    worker: Worker
    hit: int  # the tokens that it is presumed to hold


class Constraint(Protocol):
    """A request's own rule for where its legs may go."""

    def keep(self, workers: Sequence[Worker]) -> Sequence[Worker]:
        """`workers` are of one role. If none is kept, the rule is waived."""

    def on_assigned(self, worker: Worker) -> None: ...

    def on_released(self, worker: Worker) -> None: ...


class SameWorker(NamedTuple):
    """The constraint that keeps a retry on a worker that has done its part."""

    address: Address

    def keep(self, workers: Sequence[Worker]) -> Sequence[Worker]:
        return [worker for worker in workers if worker.address == self.address]

    def on_assigned(self, worker: Worker) -> None:
        """It has no state."""

    def on_released(self, worker: Worker) -> None:
        """It has no state."""


class RoutingRequest(Struct):
    size: int  # bytes of the request
    prompt: Prompt | None = None  # only where some policy needs it
    conversation: str | None = None
    failed: Set[Address] = frozenset()  # workers that have failed this request
    other_leg: Address | None = None
    failed_pairs: Set[Pair] = frozenset()
    constraints: Sequence[Constraint] = ()
    mirrored: bool = False  # another process of this proxy has routed it
    # Filled in by a pool that has an index: the leading blocks that each worker holds.
    matches: Mapping[Worker, int] = {}
    shortlisted: bool = False  # `matches` has all the workers worth comparing, and no others
    home: AffinityTarget | None = None  # likewise, if there are replicas

    @property
    def tokens(self) -> int:
        return self.prompt.tokens if self.prompt else self.size // 4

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
        """`hits`, with what other replicas may have sent to the prompt's home."""
        hits = self.hits()
        if self.home is not None:
            hits[self.home.worker] = self.home.hit
        return hits
