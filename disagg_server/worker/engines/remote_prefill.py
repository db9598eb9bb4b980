"""Decode-first disaggregation: an engine wrapper that sends prefill to a context worker.

    prefill, over a transport -> a first token that ends the answer: relayed as it is
                              -> a hand-off -> the local engine claims it, and gives every token

Nothing is relayed until the claim succeeds, so any earlier failure is retried from the start, with
a new hand-off. Context workers have no route that frees KV cache, so an unneeded hand-off is freed
by claiming it in the background, for one token.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

from disagg_server.common.core.handoff_ids import new_disagg_request_id
from disagg_server.worker.cache_events import CacheEvent
from disagg_server.worker.engine import (
    KV_TRANSFER_FAILED,
    Delta,
    Engine,
    Handoff,
    Load,
    PerfMetrics,
    Report,
    Request,
    RequestError,
    Unavailable,
)

log = logging.getLogger(__name__)

T = TypeVar("T")
Deltas = AsyncGenerator[Delta, None]

PAUSES = (0.0, 0.05, 0.25)  # seconds before each attempt
PREFILL_SECONDS = 180.0  # timeout of one attempt; the same as the proxy's default for a leg
GRACE_SECONDS = 0.25  # how long an abandoned prefill may run before we disconnect
# TensorRT-LLM notices a disconnect up to 1 s late, and keeps the KV cache of a prefill that ends in
# that time. So wait for its reply, and then free the hand-off.
TRTLLM_GRACE_SECONDS = 30.0
CLEAN_UP_SECONDS = 60.0  # after this, a context worker drops a hand-off anyway
SHUTDOWN_SECONDS = 2.0


class PrefillTransport(Protocol):
    """Sends context requests to a context worker."""

    def carries(self, request: Request) -> bool:
        """Whether this transport can express the whole request. If not, prefill runs locally."""

    async def prefill(self, request: Request, abandoned: asyncio.Event) -> Delta:
        """Run a `context_only` request. Its delta has a hand-off unless it ends with `stop`.

        Raises RequestError if the worker rejects the request, and Unavailable if a retry may
        succeed. Once `abandoned` is set, ask the worker to stop, but still return a reply that is
        already in flight, so that the caller can release its hand-off.
        """


@dataclass(frozen=True, slots=True)
class _Started:
    rest: Deltas
    first: Delta | None = None  # already taken from `rest`
    cached_tokens: int | None = None  # the context worker's


class RemotePrefill:
    """An Engine that prefills on a context worker and decodes on the `local` engine.

    Close it before the local engine, which it needs to release the last hand-offs.
    """

    def __init__(self, local: Engine, transport: PrefillTransport) -> None:
        self._local = local
        self._transport = transport
        self.info = local.info
        self._prefilling = 0
        self._tasks: set[asyncio.Task[Any]] = set()

    async def aclose(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(SHUTDOWN_SECONDS):
                while self._tasks:
                    await asyncio.wait(self._tasks)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def generate(self, request: Request) -> Deltas:
        start = await self._start(request)
        if isinstance(start, Delta):
            yield start
            return
        async with aclosing(start.rest) as rest:
            delta = start.first or await anext(rest, None)
            while delta:
                if start.cached_tokens is not None:
                    delta.cached_tokens = start.cached_tokens
                yield delta
                delta = await anext(rest, None)

    def release(self, handoff: Handoff) -> None:
        self._local.release(handoff)

    def take_events(self) -> Sequence[CacheEvent]:
        return self._local.take_events()

    def stats(self) -> Mapping[str, int | str]:
        return {**self._local.stats(), "remote_prefills_active": self._prefilling}

    def load(self) -> Load:
        load = self._local.load()
        return replace(load, requests_waiting=load.requests_waiting + self._prefilling)

    def fault(self) -> str | None:
        return self._local.fault()

    def _is_remote(self, request: Request) -> bool:
        sampling = request.sampling
        # These need local prefill: a hand-off does not bring logits or prompt logprobs back, and
        # the context worker's single delta holds only one beam.
        local = sampling.prompt_logprobs is not None or sampling.return_context_logits
        local = local or sampling.return_generation_logits or sampling.beam_width > 1
        whole = request.type == "context_and_generation"
        return whole and not local and self._transport.carries(request)

    async def _start(self, request: Request) -> _Started | Delta:
        """Start the request, with retries. Returns a Delta if the first token ends the answer."""
        failure: Exception | None = None
        for pause in PAUSES:
            if failure:
                log.warning("Remote prefill is tried again: %s", failure)
                await asyncio.sleep(pause)
            try:
                return await self._attempt(request)
            except (Unavailable, RequestError) as error:
                if isinstance(error, RequestError) and error.code != KV_TRANSFER_FAILED:
                    raise
                failure = error
        raise Unavailable(f"remote prefill failed {len(PAUSES)} times: {failure}") from failure

    async def _attempt(self, request: Request) -> _Started | Delta:
        # Checked on each attempt: a rejection can change `carries`.
        if not self._is_remote(request):
            return _Started(self._local.generate(request))
        sampling, arrival = request.sampling, time.time()
        reply = await self._prefill(request)
        handoff, token = reply.handoff, reply.token
        if handoff is None and reply.finish_reason != "stop":
            raise Unavailable("the context worker gave no hand-off; is its transceiver configured?")
        if sampling.logprobs is not None and token and token.logprobs is None:
            self._discard(request, handoff)  # the context worker is too old to send logprobs
            return _Started(self._local.generate(request))
        last = sampling.max_tokens == 1 or len(request.prompt) + 1 == self.info.max_seq_len
        if handoff is None or reply.finish_reason == "stop" or (last and token):
            self._discard(request, handoff)
            answer = replace(reply, handoff=None, finish_reason=reply.finish_reason or "length")
            if sampling.return_perf_metrics:
                perf = PerfMetrics(arrival, 0.0, now := time.time(), now)
                answer.report = lambda: Report(perf_metrics=perf)
            return answer
        rest = self._local.generate(replace(request, type="generation_only", handoff=handoff))
        return _Started(rest, await self._claim(rest), reply.cached_tokens)

    async def _prefill(self, request: Request) -> Delta:
        asked = Handoff(disagg_request_id=new_disagg_request_id())
        leg, abandoned = replace(request, type="context_only", handoff=asked), asyncio.Event()
        task = self._spawn(self._transport.prefill(leg, abandoned))

        async def clean_up() -> None:
            # The context worker runs the same engine as this one.
            grace = TRTLLM_GRACE_SECONDS if self.info.name == "trtllm" else GRACE_SECONDS
            await asyncio.wait([task], timeout=grace)
            abandoned.set()
            self._discard(request, (await task).handoff)

        self._prefilling += 1
        try:
            return await self._result(task, clean_up)
        finally:
            self._prefilling -= 1

    async def _claim(self, deltas: Deltas) -> Delta:
        """Wait for the first delta. If we are cancelled, the claim goes on, to free the lease."""

        async def first() -> Delta:
            return await anext(deltas)

        async def clean_up() -> None:
            async with aclosing(deltas):
                await task

        task = self._spawn(first())
        return await self._result(task, clean_up)

    def _discard(self, request: Request, handoff: Handoff | None) -> None:
        async def claim(leg: Request) -> None:
            async with aclosing(self._local.generate(leg)) as deltas:
                await anext(deltas)

        if handoff is not None:
            sampling = replace(request.sampling, max_tokens=1, min_tokens=0, logprobs=None)
            leg = replace(request, sampling=sampling, type="generation_only", handoff=handoff)
            self._spawn(_bounded(claim(leg)))

    async def _result(
        self, task: asyncio.Task[T], clean_up: Callable[[], Coroutine[Any, Any, None]]
    ) -> T:
        """Await `task`. If the caller is cancelled, run `clean_up` in the background."""
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            self._spawn(_bounded(clean_up()))
            raise
        return task.result()

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


async def _bounded(clean_up: Coroutine[Any, Any, None]) -> None:
    try:
        async with asyncio.timeout(CLEAN_UP_SECONDS):
            await clean_up
    except (RequestError, Unavailable, TimeoutError) as error:
        log.debug("A request that nobody waits for has failed: %r", error)
    except Exception:
        log.exception("A hand-off could not be released")
