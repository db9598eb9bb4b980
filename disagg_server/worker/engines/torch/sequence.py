"""One request in the torch engine."""

import asyncio
from array import array
from typing import Any, NamedTuple

from disagg_server.worker.engine import Delta, EngineInfo, Request
from disagg_server.worker.engines.guided import GrammarCompiler
from disagg_server.worker.engines.sequence import BaseSequence


class Sequence(BaseSequence):
    """A request's tokens, the blocks that hold their KV cache, and its unread output."""

    def __init__(self, request: Request, info: EngineInfo, eos_token_ids: frozenset[int]) -> None:
        super().__init__(request, info, eos_token_ids)
        self.blocks = array("i")  # the block table
        self.keys: list[bytes] = []  # of its whole blocks, as far as they have been needed
        self.num_published = 0  # leading blocks that have been offered for reuse
        self.reusable = True  # whether it reads from and adds to the prefix cache
        self.preempted = False
        self.retired = False  # it has finished, or was aborted
        self.writers = 0  # steps and transfers that are writing to its blocks
        # While its newest token is still on the device: its place among that step's tokens.
        self.pending: int | None = None
        self.update_masks()
        self.bias: Any = None  # `embedding_bias` on the device; the sampler fills it in
        self.output: asyncio.Queue[Delta | Exception] = asyncio.Queue()

    @property
    def num_tokens(self) -> int:
        """With the one that is pending."""
        return len(self.tokens) + (self.pending is not None)

    async def compile_guide(self, grammars: GrammarCompiler | None) -> None:
        await super().compile_guide(grammars)
        if self._matcher:
            self.update_masks()

    def update_masks(self) -> None:
        """Work out which tokens the sampler may choose next. Raises RequestError."""
        self.banned_next = self.banned()
        self.allowed_next = self.allowed(self.banned_next)

    async def next_delta(self) -> Delta:
        item = await self.output.get()
        if isinstance(item, Exception):
            raise item
        return item


class Chunk(NamedTuple):
    """The tokens of one sequence that a step computes, from `start` to `end`."""

    sequence: Sequence
    start: int
    end: int
