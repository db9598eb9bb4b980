"""Runs the forward pass off the event loop, with concurrent requests decoding in one batch."""

import asyncio
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from disagg_server.worker.engine import Token
from disagg_server.worker.engines.checkpoint import eos_token_ids
from disagg_server.worker.engines.cpu.config import read_config
from disagg_server.worker.engines.cpu.llama import KvCache, Llama
from disagg_server.worker.engines.cpu.sampling import FEATURES, sample
from disagg_server.worker.engines.cpu.weights import Floats, load_weights
from disagg_server.worker.model import Draw, ModelInfo

PREFIX_CACHE_BYTES = 512 << 20
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True, slots=True)
class _Step:
    sequence: "CpuSequence"
    tokens: Sequence[int]
    draw: Draw | None
    result: asyncio.Future[Token | None]


class CpuModel:
    def __init__(self, folder: Path) -> None:
        self._config = config = read_config(folder)
        weights = load_weights(folder, config)
        self._llama = Llama(config, weights)
        kv_bytes = config.num_hidden_layers * 2 * config.num_kv_heads * config.head_size * 4
        self.info = ModelInfo(
            engine="cpu",
            simulated=False,
            fingerprint=weights.fingerprint,
            vocab_size=config.vocab_size,
            eos_token_ids=frozenset(id for id in eos_token_ids(folder) if id < config.vocab_size),
            kv_bytes_per_token=kv_bytes,
            prefill_chunk=128,
            max_seq_len=config.max_position_embeddings,
            default_batch_size=16,
            default_cache_tokens=PREFIX_CACHE_BYTES // kv_bytes,
            features=FEATURES,
            hidden_size=config.hidden_size,
            num_layers=config.num_hidden_layers,
            num_heads=config.num_attention_heads,
        )
        self._thread = ThreadPoolExecutor(1, "model", initializer=_limit_blas_threads)
        self._waiting: list[_Step] = []
        self._driver: asyncio.Task[None] | None = None

    def open(self, kv: Sequence[bytes]) -> "CpuSequence":
        return CpuSequence(self, KvCache(self._config), kv)

    async def submit(
        self, sequence: "CpuSequence", tokens: Sequence[int], draw: Draw | None
    ) -> Token | None:
        step = _Step(sequence, tokens, draw, asyncio.get_running_loop().create_future())
        self._waiting.append(step)
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        return await step.result

    async def _drive(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            steps = [step for step in self._waiting if not step.result.cancelled()]
            self._waiting.clear()
            try:
                tokens = await loop.run_in_executor(self._thread, self._compute, steps)
            except Exception as error:
                for step in steps:
                    if not step.result.cancelled():
                        step.result.set_exception(error)
            else:
                for step, token in zip(steps, tokens, strict=True):
                    if not step.result.cancelled():
                        step.result.set_result(token)
            await asyncio.sleep(0)  # lets these requests ask again in time for the next batch

    def _compute(self, steps: Sequence[_Step]) -> list[Token | None]:
        logits: dict[CpuSequence, Floats] = {}
        if single := [step for step in steps if len(step.tokens) == 1]:
            caches = [step.sequence.loaded_cache() for step in single]
            rows = self._llama.decode(caches, [step.tokens[0] for step in single])
            logits.update(zip((step.sequence for step in single), rows, strict=True))
        for step in steps:
            if len(step.tokens) > 1:
                cache = step.sequence.loaded_cache()
                logits[step.sequence] = self._llama.prefill(cache, step.tokens)
        return [sample(logits[step.sequence], step.draw) if step.draw else None for step in steps]


class CpuSequence:
    def __init__(self, model: CpuModel, cache: KvCache, kv: Sequence[bytes]) -> None:
        self._model = model
        self._cache = cache
        self._unloaded = kv  # copying it in takes too long for the event loop

    async def prefill(self, tokens: Sequence[int]) -> None:
        await self._model.submit(self, tokens, None)

    async def sample(self, tokens: Sequence[int], draw: Draw) -> Token:
        token = await self._model.submit(self, tokens, draw)
        assert token is not None
        return token

    def export(self, start: int, end: int) -> bytes:
        return self._cache.export(start, end)

    def loaded_cache(self) -> KvCache:
        if self._unloaded:
            self._cache.load(self._unloaded)
            self._unloaded = ()
        return self._cache


def _limit_blas_threads() -> None:
    """Take half the cores: another worker shares the machine, and idle BLAS threads spin."""
    if any(name in os.environ for name in THREAD_VARIABLES):
        return
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    threadpool_limits(max(1, cores // 2), user_api="blas")
