"""One request in the embedded engine, with its KV cache as bytes."""

from collections.abc import Sequence

from disagg_server.worker.engine import EngineInfo, Request, Token
from disagg_server.worker.engines.sequence import BaseSequence
from disagg_server.worker.model import Draw, Model


class SequenceState(BaseSequence):
    """Call `open` when its turn has come, and then `prefill` and `sample`."""

    def __init__(self, request: Request, model: Model, info: EngineInfo) -> None:
        super().__init__(request, info, model.info.eos_token_ids)
        self._model = model
        self._tokens_per_block = info.tokens_per_block
        self.blocks: list[bytes] = []  # whole ones only

    def open(self, kv: Sequence[bytes]) -> None:
        """Start from this KV cache: blocks, of which only the last may be short."""
        self._sequence = self._model.open(kv)
        self.num_computed = sum(map(len, kv)) // self._model.info.kv_bytes_per_token
        self.blocks = list(kv[: self.num_computed // self._tokens_per_block])
        self.mark_scheduled()

    @property
    def prompt_tokens_left(self) -> int:
        return max(0, len(self.request.prompt) - self.num_computed)

    def kv(self) -> list[bytes]:
        start = len(self.blocks) * self._tokens_per_block
        if start == self.num_computed:
            return self.blocks
        return [*self.blocks, self._sequence.export(start, self.num_computed)]

    async def prefill(self, num_tokens: int) -> None:
        await self._sequence.prefill(
            self.tokens[self.num_computed : self.num_computed + num_tokens]
        )
        self._advance(self.num_computed + num_tokens)

    async def sample(self) -> Token:
        """Compute every token that is left, and choose the next."""
        request, banned = self.request, self.banned()
        draw = Draw(
            request.sampling, self.tokens, len(request.prompt), banned, self.allowed(banned)
        )
        token = await self._sequence.sample(self.tokens[self.num_computed :], draw)
        self._advance(len(self.tokens))
        return token

    def _advance(self, num_computed: int) -> None:
        self.num_computed = num_computed
        size = self._tokens_per_block
        for index in range(len(self.blocks), num_computed // size):
            self.blocks.append(self._sequence.export(index * size, (index + 1) * size))
