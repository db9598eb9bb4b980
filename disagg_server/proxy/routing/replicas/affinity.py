"""The worker that every replica prefers for a prompt, found with no word between them."""

from collections.abc import Sequence
from itertools import repeat

from xxhash import xxh3_64_intdigest

from disagg_server.proxy.routing.index import PrefixIndex
from disagg_server.proxy.routing.prompt import Prompt
from disagg_server.proxy.routing.replicas.branch_points import BranchPoints
from disagg_server.proxy.routing.request import AffinityTarget, RoutingRequest
from disagg_server.proxy.routing.worker import Worker

# Of the tokens that no worker is known to hold. More gains reuse, and lengthens the queues.
_PRESUMED_SHARE = 0.5
_SEED_MASK = (1 << 64) - 1


def rendezvous(key: int, workers: Sequence[Worker]) -> Worker:
    """The same in any process and order. A worker that joins or leaves moves only its own keys."""
    return _highest(key, workers, _names(workers))


def _names(workers: Sequence[Worker]) -> list[bytes]:
    # With the role, or a mixed worker would be first for both legs of a request.
    return [f"{worker.role} {worker.address.url}".encode() for worker in workers]


def _highest(key: int, workers: Sequence[Worker], names: Sequence[bytes]) -> Worker:
    scores = list(map(xxh3_64_intdigest, names, repeat(key & _SEED_MASK)))
    return workers[scores.index(max(scores))]


class Affinity:
    def __init__(self, index: PrefixIndex) -> None:
        self._index = index
        self._forks = BranchPoints()
        self._workers: Sequence[Worker] = ()
        self._names: Sequence[bytes] = ()

    def set_workers(self, usable: Sequence[Worker]) -> None:
        self._workers, self._names = usable, _names(usable)

    def learn(self, query: RoutingRequest, prompt: Prompt) -> None:
        self._forks.learn(prompt.keys, max(query.matches.values(), default=0))

    def find(self, query: RoutingRequest, prompt: Prompt) -> AffinityTarget | None:
        """`query.matches` must be current."""
        at = self._forks.anchor(prompt.keys)
        if at == len(prompt.keys) or not self._workers:
            return None
        worker = _highest(prompt.keys[at], self._workers, self._names)
        if self._index.announces(worker):
            return None  # its events tell of every replica's prompts, so there is no need to guess
        unknown = prompt.tokens - prompt.tokens_in(max(query.matches.values(), default=0))
        return AffinityTarget(worker, query.hit(worker) + int(_PRESUMED_SHARE * unknown))
