"""The CPU time of a choice (match, pick and charge), and of reading the prompt for it."""

import asyncio
import random
import statistics
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import closing
from itertools import pairwise
from typing import Any

import msgspec

from benchmarks.failures import Failed
from benchmarks.routing.placement_cost import placement_cost
from benchmarks.routing.pools import context_pool
from benchmarks.verdict import Verdict
from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.request import CHAT, COMPLETIONS, Request, read_fields, request_of
from disagg_server.planner.simulator.clock import SimClock
from disagg_server.proxy.pipeline.prompts import PromptReader
from disagg_server.proxy.routing.lease import Lease
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.tuning import tune_process

_WORKERS, _BUSY = 1000, 500
_TOKENS, _SYSTEM_TOKENS, _TURN_TOKENS, _HUGE_TOKENS = 32_768, 512, 512, 1_000_000
_TOKENS_PER_SECOND = 20_000
_SAMPLES, _HUGE_SAMPLES = 300, 7
_MAX_CHOICE_MS, _MAX_BLOCK_MS = 2, 5
_VOCABULARY = 150_000
_MAX_JSON_DEPTH = ProxySettings().max_json_depth

Body = tuple[str, bytes]  # with its path
_Cost = tuple[float, float]  # ms to read a prompt, and to choose for it


def _as_ids(tokens: list[int]) -> Body:
    return COMPLETIONS, msgspec.json.encode({"model": "m", "prompt": tokens})


def _as_chat(tokens: list[int]) -> Body:
    """Four bytes a token."""
    turns = (tokens[at : at + _TURN_TOKENS] for at in range(0, len(tokens), _TURN_TOKENS))
    texts = ("".join([f"{token % 4096:03x} " for token in turn]) for turn in turns)
    messages = [{"role": "user", "content": text} for text in texts]
    return CHAT, msgspec.json.encode({"model": "m", "messages": messages})


def cost() -> Iterator[str | Verdict]:
    yield (
        f"{_WORKERS:,} context workers, {_BUSY} of them busy. All hold the system prompt, and the "
        "index is full. Times are CPU, and medians."
    )
    for kind, encode in (("token ids", _as_ids), ("text", _as_chat)):
        for replicas, among in ((1, ""), (2, ", with replicas")):
            with closing(PromptReader(32)) as reader:
                yield from _Trial(reader, encode, replicas).verdicts(kind + among)
    yield from placement_cost()


class _Trial:
    def __init__(
        self, reader: PromptReader, encode: Callable[[list[int]], Body], replicas: int
    ) -> None:
        self._reader = reader
        self._encode = encode
        self._clock = SimClock()
        self._pool, self._queue = context_pool(_WORKERS, self._clock, replicas)
        # As it learns under load. Prompts then pass through the queue.
        self._queue.backlog.concurrency = 1
        self._random = random.Random(0)
        self._corpus = self._random.choices(range(_VOCABULARY), k=2 * _HUGE_TOKENS)

    def verdicts(self, kind: str) -> Iterator[Verdict]:
        tune_process()  # the proxy's own settings of malloc and the garbage collector
        _blocks(self._share_system_prompt())
        for name, samples in zip(("new prompt", "follow-up"), self._choices(), strict=True):
            choices = [choice for _, choice in samples]
            median, p99 = statistics.median(choices), statistics.quantiles(choices, n=100)[-1]
            in_all = statistics.median(map(sum, samples))
            yield Verdict(
                f"Choosing for a 32k-token {name}, as {kind}",
                f"{median:.2f} ms, p99 {p99:.2f} ms; {in_all:.2f} ms from the request's bytes",
                f"under {_MAX_CHOICE_MS} ms",
                median < _MAX_CHOICE_MS,
            )
        huge = [self._route(self._prompt(_HUGE_TOKENS))[1] for _ in range(_HUGE_SAMPLES)]
        longest = statistics.median(max(*each[:-2], sum(each[-2:])) for each in huge)
        yield Verdict(
            f"Longest block of the event loop for {_HUGE_TOKENS:,} tokens, as {kind}",
            f"{longest:.2f} ms, of {statistics.median(map(sum, huge)):.2f} ms in all",
            f"under {_MAX_BLOCK_MS} ms",
            longest < _MAX_BLOCK_MS,
        )

    async def _share_system_prompt(self) -> None:
        request = await _parse(*self._encode(self._prompt(2 * _SYSTEM_TOKENS)))
        prompt = await self._reader.read(request)
        for worker in self._pool.workers:
            lease = self._pool.charge(worker, RoutingRequest(request.size, prompt))
            self._clock.run(self._clock.time() + prompt.tokens / _TOKENS_PER_SECOND)
            lease.finish()

    def _choices(self) -> tuple[list[_Cost], list[_Cost]]:
        """For new prompts, and for follow-ups of prompts that have just finished."""
        new, follow_ups = [], []
        busy: deque[tuple[Lease, list[int]]] = deque()
        # Long enough for every worker to have had a prompt, and for the samples after that.
        for _ in range(_WORKERS + _BUSY + _SAMPLES):
            self._clock.run(self._clock.time() + _TOKENS / _TOKENS_PER_SECOND / _BUSY)
            if len(busy) == _BUSY:
                lease, tokens = busy.popleft()
                lease.finish(_TOKENS, lease.hit)
                # A worker's share of the index is one prompt, and it may have had a later one.
                if not lease.worker.in_flight:
                    follow_ups.append(self._follow_up(lease, tokens))
            tokens = self._prompt(_TOKENS)
            lease, blocks = self._route(tokens)
            busy.append((lease, tokens))
            new.append(_cost(blocks))
        return new[-_SAMPLES:], follow_ups[-_SAMPLES:]

    def _follow_up(self, first: Lease, tokens: list[int]) -> _Cost:
        again, blocks = self._route(tokens[:-_TURN_TOKENS] + self._tokens(_TURN_TOKENS))
        if again.worker is not first.worker:
            raise Failed("a follow-up was not sent to the worker that holds its prefix")
        again.release()
        return _cost(blocks)

    def _prompt(self, length: int) -> list[int]:
        unique = self._random.choices(range(_VOCABULARY), k=4)
        rest = self._tokens(length - _SYSTEM_TOKENS - len(unique))
        return self._corpus[:_SYSTEM_TOKENS] + unique + rest

    def _tokens(self, count: int) -> list[int]:
        start = self._random.randrange(len(self._corpus) - count)
        return self._corpus[start : start + count]

    def _route(self, tokens: list[int]) -> tuple[Lease, list[float]]:
        leases: list[Lease] = []
        held: list[tuple[RoutingRequest, Callable[[], None]]] = []

        async def route(path: str, body: bytes) -> None:
            request = await _parse(path, body)
            routed = RoutingRequest(request.size, await self._reader.read(request))
            await asyncio.sleep(0)  # so that the choice is timed apart
            if withdraw := self._queue.submit(routed, leases.append):
                held.append((routed, withdraw))

        blocks = _blocks(route(*self._encode(tokens)))
        for routed, withdraw in held:
            if routed.affinity is None:
                raise Failed("a prompt was held back while workers were idle")
            withdraw()  # it waits for its affinity target, so the time is that of both choices
            start = time.thread_time()
            leases.append(self._pool.lease(routed))
            blocks[-1] += 1000 * (time.thread_time() - start)
        return leases[0], blocks


async def _parse(path: str, body: bytes) -> Request:
    """As the proxy does, so a long body is scanned a slice at a time."""
    return request_of(path, await read_fields(body, _MAX_JSON_DEPTH), len(body))


def _cost(blocks: list[float]) -> _Cost:
    return sum(blocks[:-1]), blocks[-1]


def _blocks(task: Coroutine[Any, Any, None]) -> list[float]:
    """Run a coroutine that only ever gives way, and time each stretch in between, in ms."""
    marks = [time.thread_time()]
    for _ in task.__await__():
        marks.append(time.thread_time())
    marks.append(time.thread_time())
    return [1000 * (end - start) for start, end in pairwise(marks)]
