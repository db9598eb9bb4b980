"""What a request may generate and when it ends: the same in every engine in this process."""

import math
import time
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
from disagg_server.worker.engines.guided import GrammarCompiler, Matcher

FEATURES = frozenset(["bad_token_ids", "bad_words", "no_repeat_ngram_size", "return_perf_metrics"])


class BaseSequence:
    """A request's tokens so far. Make it when the request arrives; a subclass adds the KV cache."""

    def __init__(self, request: Request, info: EngineInfo, eos_token_ids: frozenset[int]) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.num_computed = 0  # leading tokens whose KV cache it has
        self.cached_tokens = 0
        self._vocab_size = info.vocab_size
        self._perf = PerfMetrics(arrival_time=time.time())
        sampling = request.sampling
        room = info.max_seq_len - len(request.prompt)
        self._max_tokens = min(room, sampling.max_tokens or room)
        # A finished grammar allows only EOS, so a guided request cannot ignore it.
        ignores_eos = sampling.ignore_eos and not sampling.guided_decoding
        eos = frozenset[int]() if ignores_eos else eos_token_ids
        self._stop_token_ids = sampling.stop_token_ids | eos
        ruled_out = {id for id, bias in enumerate(sampling.embedding_bias) if bias == -math.inf}
        self._never = sampling.bad_token_ids | ruled_out
        self._matcher: Matcher | None = None

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    async def compile_guide(self, grammars: GrammarCompiler | None) -> None:
        """Await this before the first token. Raises RequestError.

        A generation request claims its hand-off first, since it may be aborted while it waits here.
        """
        if guide := self.request.sampling.guided_decoding:
            assert grammars is not None  # or the engine would not have offered the feature
            self._matcher = await grammars.compile(guide)

    def mark_scheduled(self) -> None:
        self._perf = replace(self._perf, first_scheduled_time=time.time())

    def mark_received(self, num_bytes: int) -> None:
        """The transfer that began on arrival has ended."""
        self._perf = replace(
            self._perf,
            kv_cache_transfer_start=self._perf.arrival_time,
            kv_cache_transfer_end=time.time(),
            kv_cache_size=num_bytes,
        )

    def append(self, token: Token) -> Delta:
        self.tokens.append(token.id)
        if self._matcher:
            self._matcher.accept(token.id)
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

    def banned(self) -> frozenset[int]:
        """The tokens that must not come next. Raises RequestError if that is all of them."""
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

    def allowed(self, banned: frozenset[int]) -> bytearray | None:
        """The grammar's mask for the next token, if there is a grammar. Raises RequestError."""
        return self._matcher.allowed(banned) if self._matcher else None
