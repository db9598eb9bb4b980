"""The worker that every replica prefers for a prompt, found without communication."""

from collections.abc import Sequence
from itertools import repeat

from xxhash import xxh3_64_intdigest

from disagg_server.proxy.routing.index import PrefixIndex
from disagg_server.proxy.routing.prompt import Prompt
from disagg_server.proxy.routing.replicas.branch_points import BranchPoints
from disagg_server.proxy.routing.request import AffinityTarget, RoutingRequest
from disagg_server.proxy.routing.worker import Worker

# The target is presumed to hold this share of the tokens that no worker is known to hold.
# A higher share gains reuse, but lengthens the queues.
_PRESUMED_SHARE = 0.5
_SEED_MASK = (1 << 64) - 1


def rendezvous(key: int, workers: Sequence[Worker]) -> Worker:
    """The same in any process and order. A worker that joins or leaves moves only its own keys."""
    return _highest(key, workers, _names(workers))


def _names(workers: Sequence[Worker]) -> list[bytes]:
    # With the role, or a mixed worker would be first for both legs of a request.
    return [
        f"{worker.role} {worker.address.url}{f' {worker.rank}' if worker.rank else ''}".encode()
        for worker in workers
    ]


def _highest(key: int, workers: Sequence[Worker], names: Sequence[bytes]) -> Worker:
    scores = list(map(xxh3_64_intdigest, names, repeat(key & _SEED_MASK)))
    return workers[scores.index(max(scores))]


class Affinity:
    """Finds a prompt's affinity target: the rendezvous hash of its first distinctive block."""

    def __init__(self, index: PrefixIndex) -> None:
        self.needed = False  # some replica is unheard
        self._index = index
        self._branch_points = BranchPoints()
        self._workers: Sequence[Worker] = ()
        self._names: Sequence[bytes] = ()

    def set_workers(self, usable: Sequence[Worker]) -> None:
        self._workers, self._names = usable, _names(usable)

    def learn(self, request: RoutingRequest, prompt: Prompt) -> None:
        self._branch_points.learn(prompt.keys, max(request.matches.values(), default=0))

    def find(self, request: RoutingRequest, prompt: Prompt) -> AffinityTarget | None:
        """`request.matches` must be current."""
        at = self._branch_points.first_distinctive(prompt.keys)
        if at == len(prompt.keys) or not self._workers:
            return None
        worker = _highest(prompt.keys[at], self._workers, self._names)
        if self._index.announces(worker):
            return None  # its KV events cover every replica's prompts, so we need not guess
        unknown = prompt.tokens - prompt.tokens_in(max(request.matches.values(), default=0))
        return AffinityTarget(worker, request.hit(worker) + int(_PRESUMED_SHARE * unknown))
