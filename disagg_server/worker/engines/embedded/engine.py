"""The engine that runs in this process: the life of a request, over a real or simulated model."""

import asyncio
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import asdict, dataclass, replace

from disagg_server import __version__
from disagg_server.worker.cache_events import CacheEvent
from disagg_server.worker.engine import (
    Delta,
    EngineInfo,
    Handoff,
    Load,
    PerfMetrics,
    Request,
    RequestError,
    Token,
)
from disagg_server.worker.engines.embedded.prefix_cache import PrefixCache
from disagg_server.worker.engines.embedded.sequence import FEATURES, SequenceState
from disagg_server.worker.engines.settings import Settings
from disagg_server.worker.kv.event_buffer import EventBuffer
from disagg_server.worker.kv.handoff import ranked_logprobs
from disagg_server.worker.kv.leases import Leases, Prefilled
from disagg_server.worker.kv.signer import HandoffSigner
from disagg_server.worker.kv.transfer import Ticket, Transceiver, prompt_digest
from disagg_server.worker.model import Model


@dataclass(slots=True)
class _Counters:
    prompt_tokens_computed: int = 0
    prompt_tokens_cached: int = 0
    prompt_tokens_received: int = 0
    tokens_generated: int = 0
    requests_active: int = 0


class EmbeddedEngine:
    def __init__(
        self, model: Model, settings: Settings, endpoint: str, seal: HandoffSigner | None
    ) -> None:
        cache = settings.kv_cache_config
        limit = model.info.max_seq_len
        self._model = model
        self._gen_only = settings.benchmark_gen_only
        self.info = EngineInfo(
            name=model.info.engine,
            simulated=model.info.simulated,
            vocab_size=model.info.vocab_size,
            max_seq_len=min(limit, settings.max_seq_len or limit),
            max_batch_size=settings.max_batch_size or model.info.default_batch_size,
            tokens_per_block=cache.tokens_per_block,
            context_endpoint=endpoint if seal is None else seal.put_on(endpoint),
            features=FEATURES | model.info.features,
            hidden_size=model.info.hidden_size,
            num_layers=model.info.num_layers,
            num_heads=model.info.num_heads,
            version=__version__,
            backend=model.info.engine,
        )
        cache_tokens = cache.max_tokens or model.info.default_cache_tokens
        timeout = settings.cache_transceiver_config.kv_transfer_timeout_ms / 1000
        reuse = cache.enable_block_reuse
        self._events = EventBuffer(cache.event_buffer_max_size if reuse else 0)
        self._cache = PrefixCache(
            cache.tokens_per_block, cache_tokens if reuse else 0, self._events.add
        )
        self._leases = Leases(max(cache_tokens, self.info.max_seq_len), timeout)
        self._transceiver = Transceiver(model.info, self._leases, timeout, seal)
        self._batch = asyncio.Semaphore(self.info.max_batch_size)
        self._prefill_turn = asyncio.Lock()
        self._counters = _Counters()
        self._running: set[SequenceState] = set()
        self._num_blocks = max(cache_tokens, self.info.max_seq_len) // cache.tokens_per_block

    @asynccontextmanager
    async def transferring(self, sockets: Sequence[socket.socket]) -> AsyncIterator[None]:
        """Give out KV cache on these sockets, which `endpoint` must lead to."""
        async with aclosing(self._transceiver):
            await self._transceiver.start(sockets)
            yield

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        self._counters.requests_active += 1
        try:
            if request.type == "context_only":
                yield await self._context(request)
                return
            leg = self._generation if request.type == "generation_only" else self._whole
            async with aclosing(leg(request)) as deltas:
                async for delta in deltas:
                    yield delta
        finally:
            self._counters.requests_active -= 1

    def release(self, handoff: Handoff) -> None:
        self._leases.release(Ticket.of(handoff).lease)

    def take_events(self) -> Sequence[CacheEvent]:
        return self._events.take()

    def stats(self) -> Mapping[str, int | str]:
        return {
            "engine": self.info.name,
            **asdict(self._counters),
            "handoffs_held": self._leases.held,
            "handoffs_claimed": self._leases.claimed,
            "handoffs_expired": self._leases.expired,
            "prefix_cache_tokens": self._cache.num_tokens,
        }

    def load(self) -> Load:
        size = self.info.tokens_per_block
        lengths = [self._leases.num_tokens, *(len(run.tokens) for run in self._running)]
        used = min(sum(-(-length // size) for length in lengths), self._num_blocks)
        running = len(self._running)
        return Load(used, self._num_blocks, running, self._counters.requests_active - running)

    def fault(self) -> str | None:
        return None  # it lives and dies with the frontend's own process

    async def _whole(self, request: Request) -> AsyncGenerator[Delta, None]:
        arrival = time.time()
        async with self._batch:
            run, delta = await self._prefill(request, arrival)
            with self._active(run):
                yield delta
                while not delta.finish_reason:
                    yield (delta := await self._step(run))

    async def _context(self, request: Request) -> Delta:
        asked, arrival = request.handoff, time.time()
        ticket = Ticket.issue(self.info.context_endpoint, asked)
        await self._leases.reserve(ticket.lease, len(request.prompt))
        try:
            async with self._batch:
                run, delta = await self._prefill(request, arrival)
        except BaseException:
            self._leases.release(ticket.lease)
            raise
        # A generation leg that started first needs the first token, even one that ends it.
        if delta.finish_reason == "stop" and not asked.generation_first:
            self._leases.release(ticket.lease)
            return delta
        assert delta.token
        prefilled = Prefilled(prompt_digest(request.prompt), delta.token, run.kv())
        self._leases.fill(ticket.lease, prefilled)
        delta.finish_reason = delta.finish_reason or "length"
        delta.handoff = Handoff(
            asked.shared_id,
            (delta.token.id,),
            ticket.encode(),
            disagg_request_id=asked.disagg_request_id,
            first_logprobs=ranked_logprobs(delta.token),
        )
        return delta

    async def _generation(self, request: Request) -> AsyncGenerator[Delta, None]:
        arrival = time.time()
        # Pulled before any wait for a place in the batch, during which the lease could expire.
        first_token, kv = self._pretend(request) if self._gen_only else await self._pull(request)
        first_token = _as_asked(first_token, request.sampling.logprobs)
        perf = PerfMetrics(
            arrival_time=arrival,
            kv_cache_transfer_start=arrival,
            kv_cache_transfer_end=time.time(),
            kv_cache_size=sum(map(len, kv)),
        )
        run = SequenceState(request, self._model, self.info, kv, perf)
        with self._active(run, remember=not self._gen_only):
            yield (delta := run.append(first_token))
            if delta.finish_reason:
                return
            async with self._batch:
                while not delta.finish_reason:
                    yield (delta := await self._step(run))

    async def _pull(self, request: Request) -> tuple[Token, list[bytes]]:
        size = self.info.tokens_per_block
        received = await self._transceiver.pull(request.handoff, request.prompt, size)
        self._counters.prompt_tokens_received += len(request.prompt)
        return received

    def _pretend(self, request: Request) -> tuple[Token, list[bytes]]:
        """An empty KV cache of the right size: decoding costs the same, and means nothing."""
        size, per_token = self.info.tokens_per_block, self._model.info.kv_bytes_per_token
        whole, rest = divmod(len(request.prompt), size)
        kv = [bytes(size * per_token)] * whole + [bytes(rest * per_token)]
        return Token(next(iter(request.handoff.first_tokens), 0)), kv

    async def _prefill(self, request: Request, arrival: float) -> tuple[SequenceState, Delta]:
        # One prompt at a time, and the cache is read only when its turn has come: so it finds
        # what the prompts ahead of it have just computed.
        async with self._prefill_turn:
            # The last token is always computed, because its scores give the first new one.
            cached = self._cache.match(request.prompt[:-1], request.cache_salt)
            run = SequenceState(request, self._model, self.info, cached, PerfMetrics(arrival))
            run.cached_tokens = run.num_computed
            self._counters.prompt_tokens_cached += run.cached_tokens
            chunk = self._model.info.prefill_chunk
            with self._active(run):
                while run.prompt_tokens_left > chunk:
                    await run.prefill(chunk)
                    self._counters.prompt_tokens_computed += chunk
                return run, await self._step(run)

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


def _as_asked(token: Token, num_logprobs: int | None) -> Token:
    """A context worker may have been asked for more logprobs than this one."""
    if num_logprobs is None:
        return Token(token.id)
    if token.logprobs is None:
        raise RequestError("logprobs must be asked of the context worker too", param="logprobs")
    return Token(token.id, replace(token.logprobs, top=token.logprobs.top[:num_logprobs]))
