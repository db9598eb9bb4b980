"""Several choices for one prompt: an engine request for each, and their deltas as one stream."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from disagg_server.worker.engine import Engine, Request, RequestError, Tokenizer
from disagg_server.worker.frontends.text import TextDelta, TextOptions, generate_text

MAX_CHOICES = 1024

Deltas = AsyncGenerator[tuple[int, TextDelta], None]  # each with the index of its choice


def requests_for(request: Request, n: int, *, name: str = "n") -> list[Request]:
    """The requests that give `n` choices: one for each sample, or one for all the beams."""
    sampling = request.sampling
    if not 1 <= n <= MAX_CHOICES:
        raise RequestError(f"{name} must be from 1 to {MAX_CHOICES}", param=name)
    if sampling.beam_width > 1:
        return [replace(request, sampling=replace(sampling, num_beams_returned=n))]
    if n > 1 and request.type != "context_and_generation":
        raise RequestError(f"a {request.type} request takes {name}=1", param=name)
    if sampling.seed is None:
        return [request] * n
    seeds = ((sampling.seed + index) % 2**64 for index in range(1, n))
    return [request, *(replace(request, sampling=replace(sampling, seed=seed)) for seed in seeds)]


def generate_choices(
    engine: Engine, tokenizer: Tokenizer, requests: Sequence[Request], options: TextOptions
) -> Deltas:
    """Merge the deltas of all choices. If one fails, or the stream is closed, all are aborted."""

    async def choice(position: int, request: Request) -> Deltas:
        first = position * request.sampling.num_beams_returned
        async with aclosing(generate_text(engine, tokenizer, request, options)) as deltas:
            async for delta in deltas:
                yield first + delta.index, delta

    choices = [choice(*pair) for pair in enumerate(requests)]
    return choices[0] if len(choices) == 1 else _merge(choices)


async def _merge(choices: Sequence[Deltas]) -> Deltas:
    queue: asyncio.Queue[tuple[int, TextDelta] | Exception | None] = asyncio.Queue(len(choices))

    async def pump(deltas: Deltas) -> None:
        try:
            async with aclosing(deltas):
                async for delta in deltas:
                    await queue.put(delta)
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    pumps = [asyncio.create_task(pump(choice)) for choice in choices]
    try:
        for _ in pumps:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.wait(pumps)
