"""The prefix index of one pool: how much of a prompt each worker is believed to hold."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from disagg_server.common.core.kv_events import KvEvent, Removed, Stored
from disagg_server.proxy.routing.cache_view import CacheView
from disagg_server.proxy.routing.holders import Holders
from disagg_server.proxy.routing.prompt import Prompt
from disagg_server.proxy.routing.recent import RecentPrompts
from disagg_server.proxy.routing.worker import Worker

# The most blocks for one worker. Beyond this, growing its dicts would pause for milliseconds.
_MAX_WORKER_BLOCKS = 1 << 17
_PURGE_STEP = 2048


class PrefixIndex:
    """Which workers of a pool hold which prefixes. `max_blocks` is split evenly between them."""

    def __init__(self, workers: Sequence[Worker], block_tokens: int, max_blocks: int) -> None:
        self._block_tokens = block_tokens
        self.max_blocks = max_blocks  # a change applies from the next `set_workers`
        self._worker_blocks = 0
        self._holders = Holders()
        self._views: dict[Worker, CacheView] = {}
        # These outlive a clear: events for the prompts in flight are still to come.
        self._recent: dict[Worker, RecentPrompts] = {}
        self._workers: dict[int, Worker] = {}  # by the length of each one's bit
        self._live_bits = 0
        # Clearing a worker gives it a new bit at once. The old bit is purged a step at a time.
        self._retired: deque[tuple[int, Iterator[int]]] = deque()
        self._retired_bits = 0
        self.set_workers(workers)

    def set_workers(self, workers: Sequence[Worker]) -> None:
        """A view that is over its new share evicts the excess gradually, as it is used."""
        share = min(self.max_blocks // max(len(workers), 1), _MAX_WORKER_BLOCKS)
        self._worker_blocks = share
        for worker in self._views.keys() - set(workers):
            self._retire(self._views.pop(worker))
            del self._recent[worker]
        for worker in workers:
            if worker not in self._views:
                self._recent[worker] = RecentPrompts(share, self._block_tokens)
                self._new_view(worker)
            self._views[worker].resize(share)

    def __len__(self) -> int:
        """Blocks, each counted once for every worker that holds it."""
        return sum(map(len, self._views.values()))

    def view(self, worker: Worker) -> CacheView:
        self._purge()
        return self._views[worker]

    def announces(self, worker: Worker) -> bool:
        """Whether its KV events are arriving."""
        return self._views[worker].announces

    def match(self, prompt: Prompt) -> dict[Worker, int]:
        """How many leading blocks each worker holds. Those that hold none are left out."""
        found, workers = {}, self._workers
        for bits, depth in self._holders.depths(prompt.keys, self._live_bits):
            digits = bin(bits)
            at = digits.find("1")
            while at >= 0:
                found[workers[len(digits) - at]] = depth
                at = digits.find("1", at + 1)
        return found

    def match_one(self, prompt: Prompt, worker: Worker) -> int:
        """How many leading blocks this worker holds."""
        return self._holders.depth(prompt.keys, self._views[worker].bit)

    def match_few(self, prompt: Prompt, best: int, also: Iterable[Worker]) -> dict[Worker, int]:
        """As `match`, for the `best` workers that hold most, and for all of `also`."""
        groups = list(self._holders.depths(prompt.keys, self._live_bits))
        found: dict[Worker, int] = {}
        for bits, depth in reversed(groups):
            while bits and len(found) < best:
                length = bits.bit_length()
                found[self._workers[length]] = depth
                bits ^= 1 << (length - 1)
        for worker in also:
            bit = self._views[worker].bit
            found[worker] = next((depth for bits, depth in groups if bits & bit), 0)
        return found

    def apply(self, worker: Worker, event: KvEvent) -> None:
        if isinstance(event, Stored):
            self.view(worker).store(event)
        elif isinstance(event, Removed):
            self.view(worker).remove(event)
        else:
            self.clear(worker)

    def clear(self, worker: Worker) -> None:
        """Forget all its blocks. A worker that has left the pool is ignored."""
        if worker in self._views and len(view := self.view(worker)):
            self._retire(view)
            self._new_view(worker)

    def _retire(self, view: CacheView) -> None:
        self._live_bits &= ~view.bit
        self._retired_bits |= view.bit
        self._retired.append((view.bit, view.retire()))

    def _new_view(self, worker: Worker) -> None:
        taken = self._live_bits | self._retired_bits
        bit = ~taken & (taken + 1)
        self._live_bits |= bit
        self._workers[bit.bit_length()] = worker
        self._views[worker] = CacheView(
            self._holders, bit, self._worker_blocks, self._block_tokens, self._recent[worker]
        )

    def _purge(self) -> None:
        if self._retired:
            bit, keys = self._retired[0]
            step = list(islice(keys, _PURGE_STEP))
            self._holders.remove(step, bit)
            if len(step) < _PURGE_STEP:
                self._retired.popleft()
                self._retired_bits &= ~bit
