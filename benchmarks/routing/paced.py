"""The simulator's workers behind vLLM's HTTP API, so that any proxy can be put in front of them.

Prompts, answers and time are all `SHRINK` times smaller than those simulated. A proxy therefore
sees the profile's own tokens a second, and its own gap between tokens.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from http import HTTPStatus
from time import monotonic
from typing import NamedTuple

from benchmarks.routing.worker import gpu_worker
from benchmarks.scripted import script
from benchmarks.scripted.dialects import Request
from benchmarks.scripted.workers import STREAM_HEAD, Stream, Workers, response
from disagg_server.planner.simulator.cache import BlockCache
from disagg_server.planner.simulator.clock import SimClock, Timer
from disagg_server.planner.simulator.workers import SimWorker
from disagg_server.planner.trace.model import TraceRequest

SHRINK = 8
_ID_BYTES, _IDS_PER_BLOCK = 16, 16


class Prefill(NamedTuple):
    """One that has ended."""

    worker: SimWorker
    tokens: int
    cached: int


class PacedClock(SimClock):
    """Simulated time that runs `SHRINK` times as fast as the event loop's."""

    def __init__(self) -> None:
        self._start = monotonic()

    def time(self) -> float:
        return SHRINK * (monotonic() - self._start)

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        timer, delay = Timer(callback), (when - self.time()) / SHRINK
        asyncio.get_running_loop().call_later(delay, lambda: timer.callback and timer.callback())
        return timer


def text_of(request: TraceRequest, tokens_per_block: int) -> str:
    """A prompt in which each block is its id, repeated."""
    size, repeats = _bytes(request.prompt_tokens), _bytes(tokens_per_block) // _ID_BYTES
    text = "".join(f"{block:<{_ID_BYTES}}" * repeats for block in request.blocks)
    return text[:size].ljust(size, "0")


def _bytes(tokens: int) -> int:
    return max(tokens * script.BYTES_PER_TOKEN // SHRINK, 1)


class PacedWorkers(Workers):
    """A generation worker computes the prompt itself unless the request has a hand-off."""

    def __init__(self, tokens_per_block: int) -> None:
        super().__init__("vllm")
        self.prefills: list[Prefill] = []
        self._tokens_per_block = tokens_per_block
        self._clock = PacedClock()

    @asynccontextmanager
    async def split(self, context: int, generation: int) -> AsyncIterator["PacedWorkers"]:
        model, pages = gpu_worker(), self._pages(script.MODEL)
        pages[b"/v1/completions/render"] = self._render
        async with AsyncExitStack() as stack:
            for urls in [self.context_urls] * context + [self.generation_urls] * generation:
                cache = BlockCache(
                    model.cache_tokens, self._tokens_per_block, None, model.kv_tokens
                )
                serve = partial(self._serve, SimWorker(model, cache, self._clock))
                urls.append(await stack.enter_async_context(self._listening(serve, pages)))
            yield self

    def _serve(self, worker: SimWorker, request: Request, transport: asyncio.Transport) -> None:
        traced, handoff = self._traced(request), request.body.kv_transfer_params or {}

        def prefilled(cached: int) -> None:
            self.prefills.append(Prefill(worker, traced.prompt_tokens, cached))
            request.cached_tokens = cached // SHRINK
            if handoff.get("do_remote_decode"):
                self._prefill(request, transport)
            else:
                self._decode(worker, traced, request, transport)

        if handoff.get("do_remote_prefill"):
            self._decode(worker, traced, request, transport)
        else:
            worker.prefill(traced, prefilled)

    def _decode(
        self,
        worker: SimWorker,
        traced: TraceRequest,
        request: Request,
        transport: asyncio.Transport,
    ) -> None:
        """A stream's first token is sent at once, and all the others at its end."""
        if not request.body.stream:
            reply = response(HTTPStatus.OK, self._dialect.reply(request, request.num_tokens))
            worker.batch.add(traced, partial(transport.write, reply))
            return
        stream = Stream(transport, list(self._dialect.events(request)))
        transport.write(STREAM_HEAD)
        stream.send(1)
        worker.batch.add(traced, stream.send)

    def _render(self, body: bytes) -> bytes:
        """vllm-router matches prompts by the ids that this route gives. A few a block will do."""
        blocks = self._blocks(json.loads(body)["prompt"].encode())
        ids = [block for block in blocks for _ in range(_IDS_PER_BLOCK)]
        return response(HTTPStatus.OK, [{"token_ids": ids or [0]}])

    def _blocks(self, text: bytes) -> tuple[int, ...]:
        step = _bytes(self._tokens_per_block)
        starts = range(0, len(text) - step + 1, step)
        return tuple(int(text[at : at + _ID_BYTES]) for at in starts)

    def _traced(self, request: Request) -> TraceRequest:
        text = request.prompt[1:-1]
        tokens = len(text) * SHRINK // script.BYTES_PER_TOKEN
        return TraceRequest(0, tokens, 1 + SHRINK * (request.num_tokens - 1), self._blocks(text))
