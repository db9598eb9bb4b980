"""One request in the embedded engine: its tokens and KV cache, and the rules for ending it."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from disagg_server.worker.engine import (
    Delta,
    EngineInfo,
    FinishReason,
    PerfMetrics,
    Report,
    Request,
    RequestError,
    Token,
)
from disagg_server.worker.model import Draw, Model

FEATURES = frozenset(["bad_token_ids", "bad_words", "no_repeat_ngram_size", "return_perf_metrics"])


class SequenceState:
    def __init__(
        self,
        request: Request,
        model: Model,
        info: EngineInfo,
        kv: Sequence[bytes],
        perf: PerfMetrics,
    ) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self._sequence = model.open(kv)
        self.num_computed = sum(map(len, kv)) // model.info.kv_bytes_per_token
        self.blocks = list(kv[: self.num_computed // info.tokens_per_block])  # whole ones only
        self.cached_tokens = 0
        self._tokens_per_block = info.tokens_per_block
        self._vocab_size = info.vocab_size
        self._perf = replace(perf, first_scheduled_time=time.time())
        sampling = request.sampling
        room = info.max_seq_len - len(request.prompt)
        self._max_tokens = min(room, sampling.max_tokens or room)
        eos = frozenset[int]() if sampling.ignore_eos else model.info.eos_token_ids
        self._stop_token_ids = sampling.stop_token_ids | eos
        ruled_out = {id for id, bias in enumerate(sampling.embedding_bias) if bias == -math.inf}
        self._never = sampling.bad_token_ids | ruled_out

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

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
        draw = Draw(self.request.sampling, self.tokens, len(self.request.prompt), self._banned())
        token = await self._sequence.sample(self.tokens[self.num_computed :], draw)
        self._advance(len(self.tokens))
        return token

    def append(self, token: Token) -> Delta:
        self.tokens.append(token.id)
        finish_reason: FinishReason | None = None
        if token.id in self._stop_token_ids:
            finish_reason = "stop"
        elif self.num_generated >= self._max_tokens:
            finish_reason = "length"
        delta = Delta(token, finish_reason, self.cached_tokens)
        if self.request.sampling.return_perf_metrics:
            now = time.time()
            first = self._perf.first_token_time or now
            perf = self._perf = replace(self._perf, first_token_time=first, last_token_time=now)
            delta.report = lambda: Report(perf_metrics=perf)
        return delta

    def _banned(self) -> frozenset[int]:
        sampling, tokens = self.request.sampling, self.tokens
        banned = self._never
        if self.num_generated < sampling.min_tokens:
            banned |= self._stop_token_ids
        for word in sampling.bad_words:
            *start, last = word.ids
            if not start or tokens[-len(start) :] == start:
                banned |= {last}
        if size := sampling.no_repeat_ngram_size:
            start = tokens[len(tokens) - size + 1 :]
            ends = range(size - 1, len(tokens))
            banned |= {tokens[end] for end in ends if tokens[end - size + 1 : end] == start}
        if len(banned) >= self._vocab_size:  # sampling would fail, and the whole batch with it
            raise RequestError("the request rules out every token")
        return banned

    def _advance(self, num_computed: int) -> None:
        self.num_computed = num_computed
        size = self._tokens_per_block
        for index in range(len(self.blocks), num_computed // size):
            self.blocks.append(self._sequence.export(index * size, (index + 1) * size))
