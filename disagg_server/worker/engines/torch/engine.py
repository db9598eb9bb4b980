"""The life of a request in the torch engine, and the step loop that serves them all."""

import asyncio
import logging
import socket
import sys
from array import array
from collections import abc
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import asdict, replace

from disagg_server.worker.cache_events import CacheEvent
from disagg_server.worker.engine import (
    Delta,
    Handoff,
    Load,
    Request,
    RequestError,
    Token,
    Unavailable,
)
from disagg_server.worker.engines.counters import Counters
from disagg_server.worker.engines.guided import GrammarCompiler, guided_features
from disagg_server.worker.engines.settings import Settings
from disagg_server.worker.engines.torch.batch import slots_of
from disagg_server.worker.engines.torch.blocks import BlockManager
from disagg_server.worker.engines.torch.runner import Runner, Step
from disagg_server.worker.engines.torch.scheduler import Scheduler
from disagg_server.worker.engines.torch.sequence import Sequence
from disagg_server.worker.engines.torch.transport import HeldBlocks, KvTransport
from disagg_server.worker.kv.event_buffer import EventBuffer
from disagg_server.worker.kv.signer import HandoffSigner
from disagg_server.worker.kv.transceiver import Transceiver, as_asked

log = logging.getLogger(__name__)


class TorchEngine:
    """An `Engine`. All its state belongs to the event loop; threads only drive the device."""

    def __init__(
        self,
        runner: Runner,
        settings: Settings,
        endpoint: str,
        signer: HandoffSigner | None,
        grammars: GrammarCompiler | None = None,
    ) -> None:
        cache, size = settings.kv_cache_config, runner.info.tokens_per_block
        self._runner = runner
        self._grammars = grammars
        self._reuse = cache.enable_block_reuse
        self._gen_only = settings.benchmark_gen_only
        self._events = EventBuffer(cache.event_buffer_max_size if self._reuse else 0)
        self._blocks = BlockManager(runner.num_blocks, size, self._events.add)
        self._counters = Counters()
        self._scheduler = Scheduler(
            self._blocks, runner.info.max_batch_size, runner.max_num_tokens, self._counters
        )
        self._transport = KvTransport(runner.cache, size, settings.kv_transfer.cuda_ipc)
        timeout = settings.cache_transceiver_config.kv_transfer_timeout_ms / 1000
        # The block manager bounds what hand-offs hold, so their leases need no limit of their own.
        self._transceiver = Transceiver(
            runner.model.fingerprint, endpoint, signer, max_tokens=sys.maxsize, timeout=timeout
        )
        self.info = replace(
            runner.info,
            context_endpoint=self._transceiver.endpoint,
            features=runner.info.features | guided_features(grammars),
        )
        self._num_steps = 0
        self._sequences: set[Sequence] = set()
        self._changed = asyncio.Event()  # there may be something new to schedule
        self._fault: str | None = None

    @asynccontextmanager
    async def running(self, sockets: abc.Sequence[socket.socket]) -> AsyncIterator[None]:
        """Run steps, and give out KV cache on these sockets, which `endpoint` must lead to."""
        async with aclosing(self._transport), aclosing(self._transceiver):
            await self._transceiver.start(sockets)
            steps = asyncio.create_task(self._step_loop())
            try:
                yield
            finally:
                steps.cancel()
                await asyncio.wait([steps])

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        if self._fault:
            raise Unavailable(self._fault)
        sequence = Sequence(request, self.info, self._runner.model.eos_token_ids)
        sequence.reusable = self._reuse
        self._sequences.add(sequence)
        try:
            if request.type == "context_only":
                yield await self._transceiver.offer(request, lambda: self._prefill(sequence))
                return
            if request.type == "generation_only":
                await self._receive(sequence)
            else:
                await self._enqueue(sequence)
            while True:
                yield (delta := await sequence.next_delta())
                if delta.finish_reason:
                    return
        finally:
            self._sequences.remove(sequence)
            self._retire(sequence)

    def release(self, handoff: Handoff) -> None:
        self._transceiver.release(handoff)

    def take_events(self) -> abc.Sequence[CacheEvent]:
        return self._events.take()

    def stats(self) -> Mapping[str, int | str]:
        return {
            "engine": self.info.name,
            **asdict(self._counters),
            "requests_active": len(self._sequences),
            **self._transceiver.stats(),
            "prefix_cache_tokens": self._blocks.num_cached * self.info.tokens_per_block,
            "steps": self._num_steps,
            "preemptions": self._scheduler.num_preemptions,
            "kv_ipc_received_bytes": self._transport.bytes_received["ipc"],
            "kv_tcp_received_bytes": self._transport.bytes_received["tcp"],
        }

    def load(self) -> Load:
        total = self._blocks.num_blocks
        running = min(len(self._scheduler.running), self.info.max_batch_size)
        return Load(total - self._blocks.num_free, total, running, len(self._sequences) - running)

    def fault(self) -> str | None:
        return self._fault

    async def _step_loop(self) -> None:
        try:
            await self._run_steps()
        except Exception as error:  # a CUDA error lasts until the process ends
            log.exception("A step failed, so this worker serves no more requests")
            self._fault = f"the engine failed with {type(error).__name__}; its log has the details"
            for sequence in self._sequences:
                self._scheduler.remove(sequence)
                sequence.output.put_nowait(Unavailable(self._fault))

    async def _run_steps(self) -> None:
        """While decoding, the next forward pass is queued before a step's tokens are read.

        It takes those tokens from the device, so the GPU never waits for the host. A sequence that
        turns out to have ended is computed once more in vain.
        """
        previous: Step | None = None
        while True:
            chunks = self._scheduler.schedule()
            if not chunks:
                self._changed.clear()
                await self._changed.wait()
                continue
            chunks.sort(key=lambda chunk: chunk.end - chunk.start > 1)
            prompt_tokens = 0
            for sequence, start, end in chunks:
                sequence.writers += 1
                prompt_tokens += max(0, min(end, len(sequence.request.prompt)) - start)
            hidden = await self._runner.forward(chunks)
            if previous:
                await self._update(previous)  # before sampling, which may depend on its tokens
            previous = await self._runner.sample(chunks, hidden)
            # A step that is scheduled during a long prefill would miss the requests that come.
            if prompt_tokens or not (self._runner.runs_ahead and self._scheduler.can_run_ahead()):
                await self._update(previous)
                previous = None
            self._counters.prompt_tokens_computed += prompt_tokens

    async def _update(self, step: Step) -> None:
        tokens = await self._runner.tokens_of(step)
        self._num_steps += 1
        for chunk in step.chunks:
            self._done_writing(chunk.sequence)
        for sequence, token in zip(step.sampled, tokens, strict=True):
            sequence.pending = None
            if not sequence.retired:
                self._counters.tokens_generated += 1
                self._emit(sequence, token)

    def _emit(self, sequence: Sequence, token: Token) -> None:
        sequence.output.put_nowait(delta := sequence.append(token))
        if sequence.request.type == "context_only":
            self._scheduler.remove(sequence)  # its blocks stay, for the hand-off
        elif delta.finish_reason:
            self._retire(sequence)
        else:
            try:
                sequence.update_masks()
            except RequestError as error:
                sequence.output.put_nowait(error)
                self._retire(sequence)

    async def _enqueue(self, sequence: Sequence) -> None:
        await sequence.compile_guide(self._grammars)
        self._scheduler.waiting.append(sequence)
        self._changed.set()

    async def _prefill(self, sequence: Sequence) -> tuple[Delta, HeldBlocks]:
        await self._enqueue(sequence)
        delta = await sequence.next_delta()
        blocks, sequence.blocks = sequence.blocks, array("i")
        slots = slots_of(blocks, 0, len(sequence.request.prompt), self.info.tokens_per_block)
        return delta, HeldBlocks(self._transport, blocks, slots, self._free)

    async def _receive(self, sequence: Sequence) -> None:
        """Take a hand-off's KV cache and first token, and join the running sequences."""
        request = sequence.request

        async def reserve() -> bool:
            return not sequence.retired and await self._scheduler.reserve(sequence)

        # This goes on after its request is aborted, and then frees the blocks itself.
        async def receive(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            sequence.writers += 1
            try:
                await self._transport.receive(sequence, reserve, reader, writer)
            finally:
                self._done_writing(sequence)

        if self._gen_only:  # whatever the blocks hold, decoding costs the same
            sequence.reusable = False
            await reserve()
            first = Token(next(iter(request.handoff.first_tokens), 0))
            token = as_asked(first, request.sampling.logprobs)
        else:
            token, _ = await self._transceiver.pull(request, receive)
            self._counters.prompt_tokens_received += len(request.prompt)
        await sequence.compile_guide(self._grammars)
        if self._fault:
            raise Unavailable(self._fault)
        missing = len(request.prompt) - sequence.num_computed
        sequence.mark_received(missing * self._runner.model.kv_bytes_per_token)
        sequence.mark_scheduled()
        sequence.num_computed = len(request.prompt)  # its first step publishes these blocks
        self._scheduler.running.append(sequence)
        self._emit(sequence, token)
        self._changed.set()

    def _retire(self, sequence: Sequence) -> None:
        """End a sequence. If the device is writing to its blocks, they are freed afterwards."""
        if not sequence.retired:
            sequence.retired = True
            self._scheduler.remove(sequence)
            self._changed.set()  # it may have kept others waiting
            if not sequence.writers:
                self._free(sequence.blocks)

    def _done_writing(self, sequence: Sequence) -> None:
        sequence.writers -= 1
        if sequence.retired and not sequence.writers:
            self._free(sequence.blocks)

    def _free(self, blocks: "array[int]") -> None:
        self._blocks.free(blocks)
        self._changed.set()
