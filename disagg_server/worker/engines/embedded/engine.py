"""The engine that runs in this process: the life of a request, over a real or simulated model."""

import asyncio
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import asdict, dataclass

from disagg_server import __version__
from disagg_server.worker.cache_events import CacheEvent
from disagg_server.worker.engine import (
    Delta,
    EngineInfo,
    Handoff,
    Load,
    Request,
    Token,
)
from disagg_server.worker.engines.counters import Counters
from disagg_server.worker.engines.embedded.prefix_cache import PrefixCache
from disagg_server.worker.engines.embedded.sequence import SequenceState
from disagg_server.worker.engines.guided import GrammarCompiler, guided_features
from disagg_server.worker.engines.sequence import FEATURES
from disagg_server.worker.engines.settings import Settings
from disagg_server.worker.kv.event_buffer import EventBuffer
from disagg_server.worker.kv.signer import HandoffSigner
from disagg_server.worker.kv.transceiver import Transceiver, as_asked
from disagg_server.worker.model import Model


@dataclass(frozen=True, slots=True)
class _HeldBytes:
    blocks: Sequence[bytes]

    async def send(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.writelines(self.blocks)

    def release(self) -> None:
        """The garbage collector frees them."""


class EmbeddedEngine:
    """An `Engine` in which each request awaits its own steps of a `Model`."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        endpoint: str,
        signer: HandoffSigner | None,
        grammars: GrammarCompiler | None = None,
    ) -> None:
        cache = settings.kv_cache_config
        limit = model.info.max_seq_len
        max_seq_len = min(limit, settings.max_seq_len or limit)
        cache_tokens = cache.max_tokens or model.info.default_cache_tokens
        capacity = max(cache_tokens, max_seq_len)
        timeout = settings.cache_transceiver_config.kv_transfer_timeout_ms / 1000
        self._transceiver = Transceiver(
            model.info.fingerprint, endpoint, signer, max_tokens=capacity, timeout=timeout
        )
        self._model = model
        self._grammars = grammars
        self._gen_only = settings.benchmark_gen_only
        self.info = EngineInfo(
            name=model.info.engine,
            simulated=model.info.simulated,
            vocab_size=model.info.vocab_size,
            max_seq_len=max_seq_len,
            max_batch_size=settings.max_batch_size or model.info.default_batch_size,
            tokens_per_block=cache.tokens_per_block,
            context_endpoint=self._transceiver.endpoint,
            features=FEATURES | model.info.features | guided_features(grammars),
            hidden_size=model.info.hidden_size,
            num_layers=model.info.num_layers,
            num_heads=model.info.num_heads,
            version=__version__,
            backend=model.info.engine,
        )
        reuse = cache.enable_block_reuse
        self._events = EventBuffer(cache.event_buffer_max_size if reuse else 0)
        self._cache = PrefixCache(
            cache.tokens_per_block, cache_tokens if reuse else 0, self._events.add
        )
        self._batch = asyncio.Semaphore(self.info.max_batch_size)
        self._prefill_turn = asyncio.Lock()
        self._counters = Counters()
        self._running: set[SequenceState] = set()
        self._num_blocks = capacity // cache.tokens_per_block

    @asynccontextmanager
    async def running(self, sockets: Sequence[socket.socket]) -> AsyncIterator[None]:
        """Give out KV cache on these sockets, which `endpoint` must lead to."""
        async with aclosing(self._transceiver):
            await self._transceiver.start(sockets)
            yield

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        run = SequenceState(request, self._model, self.info)
        self._counters.requests_active += 1
        try:
            if request.type == "context_only":
                yield await self._transceiver.offer(request, lambda: self._context(run))
                return
            leg = self._generation if request.type == "generation_only" else self._whole
            async with aclosing(leg(run)) as deltas:
                async for delta in deltas:
                    yield delta
        finally:
            self._counters.requests_active -= 1

    def release(self, handoff: Handoff) -> None:
        self._transceiver.release(handoff)

    def take_events(self) -> Sequence[CacheEvent]:
        return self._events.take()

    def stats(self) -> Mapping[str, int | str]:
        return {
            "engine": self.info.name,
            **asdict(self._counters),
            **self._transceiver.stats(),
            "prefix_cache_tokens": self._cache.num_tokens,
        }

    def load(self) -> Load:
        size = self.info.tokens_per_block
        lengths = [self._transceiver.num_tokens, *(len(run.tokens) for run in self._running)]
        used = min(sum(-(-length // size) for length in lengths), self._num_blocks)
        running = len(self._running)
        return Load(used, self._num_blocks, running, self._counters.requests_active - running)

    def fault(self) -> str | None:
        return None  # it lives and dies with the frontend's own process

    async def _whole(self, run: SequenceState) -> AsyncGenerator[Delta, None]:
        await run.compile_guide(self._grammars)
        async with self._batch:
            delta = await self._prefill(run)
            with self._active(run):
                yield delta
                while not delta.finish_reason:
                    yield (delta := await self._step(run))

    async def _context(self, run: SequenceState) -> tuple[Delta, _HeldBytes]:
        await run.compile_guide(self._grammars)
        async with self._batch:
            return await self._prefill(run), _HeldBytes(run.kv())

    async def _generation(self, run: SequenceState) -> AsyncGenerator[Delta, None]:
        request = run.request
        # Pulled before any wait for a place in the batch, during which the lease could expire.
        first_token, kv = self._pretend(request) if self._gen_only else await self._pull(request)
        run.mark_received(sum(map(len, kv)))
        await run.compile_guide(self._grammars)
        run.open(kv)
        with self._active(run, remember=not self._gen_only):
            yield (delta := run.append(first_token))
            if delta.finish_reason:
                return
            async with self._batch:
                while not delta.finish_reason:
                    yield (delta := await self._step(run))

    async def _pull(self, request: Request) -> tuple[Token, list[bytes]]:
        async def receive(reader: asyncio.StreamReader, _: object) -> list[bytes]:
            # Sizes come from our own model and prompt, never from the peer.
            return [await reader.readexactly(size) for size in self._block_sizes(request)]

        received = await self._transceiver.pull(request, receive)
        self._counters.prompt_tokens_received += len(request.prompt)
        return received

    def _pretend(self, request: Request) -> tuple[Token, list[bytes]]:
        """An empty KV cache of the right size: decoding costs the same, and means nothing."""
        sizes = self._block_sizes(request)
        zeros = {size: bytes(size) for size in set(sizes)}
        token = Token(next(iter(request.handoff.first_tokens), 0))
        return as_asked(token, request.sampling.logprobs), [zeros[size] for size in sizes]

    def _block_sizes(self, request: Request) -> list[int]:
        """The bytes in each block of a prompt's KV cache."""
        length, size = len(request.prompt), self.info.tokens_per_block
        per_token = self._model.info.kv_bytes_per_token
        return [min(size, length - start) * per_token for start in range(0, length, size)]

    async def _prefill(self, run: SequenceState) -> Delta:
        # One prompt at a time, and the cache is read only when its turn has come: so it finds
        # what the prompts ahead of it have just computed.
        async with self._prefill_turn:
            # The last token is always computed, because its scores give the first new one.
            run.open(self._cache.match(run.request.prompt[:-1], run.request.cache_salt))
            run.cached_tokens = run.num_computed
            self._counters.prompt_tokens_cached += run.cached_tokens
            chunk = self._model.info.prefill_chunk
            with self._active(run):
                while run.prompt_tokens_left > chunk:
                    await run.prefill(chunk)
                    self._counters.prompt_tokens_computed += chunk
                return await self._step(run)

    async def _step(self, run: SequenceState) -> Delta:
        prompt_tokens = run.prompt_tokens_left
        token = await run.sample()
        self._counters.prompt_tokens_computed += prompt_tokens
        self._counters.tokens_generated += 1
        return run.append(token)

    @contextmanager
    def _active(self, run: SequenceState, *, remember: bool = True) -> Iterator[None]:
        """Count it as running. However it ends, what it has computed is kept for reuse."""
        self._running.add(run)
        try:
            yield
        finally:
            self._running.discard(run)
            if remember:
                self._cache.store(run.tokens, run.request.cache_salt, run.blocks)
