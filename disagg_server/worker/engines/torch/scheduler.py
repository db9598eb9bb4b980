"""Which tokens each step computes: continuous batching, chunked prefill and preemption."""

import asyncio
from collections import deque

from disagg_server.worker.engines.counters import Counters
from disagg_server.worker.engines.torch.blocks import BlockManager
from disagg_server.worker.engines.torch.sequence import Chunk, Sequence


class Scheduler:
    """First come, first served. When the cache is full, the newest sequence is preempted."""

    def __init__(
        self, blocks: BlockManager, max_batch_size: int, max_num_tokens: int, counters: Counters
    ) -> None:
        self._counters = counters
        self._blocks = blocks
        self._max_batch_size = max_batch_size
        self._max_num_tokens = max_num_tokens  # at least `max_batch_size`
        self.waiting: deque[Sequence] = deque()  # they hold no blocks
        # They hold blocks. Only hand-offs take this past `max_batch_size`, and then wait here.
        self.running: list[Sequence] = []
        self._transfers: dict[Sequence, asyncio.Future[bool]] = {}  # waiting for blocks
        self.num_preemptions = 0

    def schedule(self) -> list[Chunk]:
        """The next step. Every sequence in the batch gets a token, and prompts share the rest."""
        self._grow_running()
        self.grant_transfers()
        batch = self.running[: self._max_batch_size]
        budget = self._max_num_tokens - len(batch)
        chunks = []
        for sequence in batch:
            chunks.append(chunk := self._chunk(sequence, budget + 1))
            budget -= chunk.end - chunk.start - 1
        while budget and len(self.running) < self._max_batch_size and (new := self._admit()):
            chunks.append(chunk := self._chunk(new, budget))
            budget -= chunk.end - chunk.start
        return chunks

    def can_run_ahead(self) -> bool:
        """Whether a next step follows that preempts nobody, and so need not wait for this one."""
        return 0 < len(self.running) <= self._blocks.num_free

    def reserve(self, sequence: Sequence) -> asyncio.Future[bool]:
        """Ask for blocks to receive a hand-off into. The result is False after `remove`."""
        granted = self._transfers[sequence] = asyncio.get_running_loop().create_future()
        self.grant_transfers()
        return granted

    def grant_transfers(self) -> None:
        """Hand-offs go ahead of new prompts, since they hold memory on a context worker too."""
        if self.running and self.waiting and self.waiting[0].preempted:
            return
        for sequence, granted in list(self._transfers.items()):
            if granted.cancelled():
                del self._transfers[sequence]
            elif self._blocks.allocate(sequence, reuse_up_to=len(sequence.tokens), spare=0):
                self._transfers.pop(sequence).set_result(True)
            elif self.running:
                # It keeps its turn while blocks are bound to come free. Otherwise they may all be
                # held for hand-offs of this same worker, whose claims are further back.
                return

    def remove(self, sequence: Sequence) -> None:
        """Stop scheduling a sequence. Its blocks are the caller's to free."""
        if sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        elif (granted := self._transfers.pop(sequence, None)) and not granted.cancelled():
            granted.set_result(False)

    def _grow_running(self) -> None:
        index = 0
        while index < min(len(self.running), self._max_batch_size):
            if self._blocks.grow(self.running[index]):
                index += 1
                continue
            # It is computed again later, less whatever the prefix cache still has of it.
            victim = self.running.pop()
            victim.preempted = True
            self._blocks.free(victim.blocks)
            self.waiting.appendleft(victim)
            self.num_preemptions += 1

    def _admit(self) -> Sequence | None:
        if not self.waiting:
            return None
        sequence = self.waiting[0]
        # The last token is always computed, because its logits give the next one. The spare block
        # lets a worker whose cache is full of hand-offs claim one of them itself.
        if not self._blocks.allocate(sequence, reuse_up_to=len(sequence.tokens) - 1, spare=1):
            return None
        if not sequence.preempted:
            sequence.mark_scheduled()
            sequence.cached_tokens = sequence.num_computed
            self._counters.prompt_tokens_cached += sequence.num_computed
        self.running.append(self.waiting.popleft())
        return sequence

    def _chunk(self, sequence: Sequence, most: int) -> Chunk:
        start = sequence.num_computed
        end = sequence.num_computed = min(sequence.num_tokens, start + most)
        # Each layer stores the whole step's KV before it attends, so a prompt later in this very
        # step can already reuse these blocks.
        self._blocks.publish(sequence, min(end, len(sequence.tokens)))
        return Chunk(sequence, start, end)
