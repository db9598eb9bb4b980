"""The order of the measurements, and where they stop."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Protocol

from disagg_server import __version__
from disagg_server.planner.profile.client import Answer, Refused
from disagg_server.planner.profile.model import (
    PHASES,
    DecodePoint,
    Phase,
    PrefillPoint,
    Profile,
    WorkerFacts,
)
from disagg_server.planner.profile.timing import decode_point, first_token_seconds, prefill_point

Point = PrefillPoint | DecodePoint

_SHORTEST_PROMPT, _LONGEST_PROMPT = 128, 1 << 20
_ANSWER_TOKENS, _LONGEST_ANSWER = 40, 1024
_WARM_UPS = _REPEATS = 3
_BURST_SECONDS, _LARGEST_BURST = 1.0, 32
# Nobody plans for slower than these, and measuring it would take most of the time.
_SLOW_FIRST_TOKEN, _SLOW_STEP = 4.0, 1.0
_FILL_SECONDS = 10.0  # of prefill for one batch, where no KV capacity bounds it
_MAX_CLIENT_CPU = 0.85  # of a core. Above it, the profiler itself may be what limits the speed


class Completer(Protocol):
    """The part of `WorkerClient` that a sweep uses."""

    async def complete(self, seed: int, prompt_tokens: int, max_tokens: int) -> Answer: ...


@dataclass(frozen=True)
class Limits:
    """The user's bounds on a sweep."""

    phases: Sequence[Phase] = PHASES
    max_prompt_tokens: int | None = None  # None: until the first token is slow
    max_concurrency: int = 256


class Sweep:
    """Measures both phases at each prompt length, shortest first, so a partial run is usable."""

    def __init__(
        self,
        worker: Completer,
        facts: WorkerFacts,
        limits: Limits,
        measured: Callable[[Profile, Point], object],
    ) -> None:
        self._worker = worker
        self._facts = facts
        self._limits = limits
        self._measured = measured
        # Not fixed, or a second run would find the prompts of the first in the cache.
        self._seeds = itertools.count(random.getrandbits(64))
        self._profile = Profile(
            written_by=f"disagg-server {__version__}",
            measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
            complete=False,
            worker=facts,
        )

    async def run(self) -> Profile:
        lengths = self._lengths()
        for _ in range(_WARM_UPS):
            await self._worker.complete(next(self._seeds), lengths[0], 2)
        for index, length in enumerate(lengths):
            try:
                first = await self._worker.complete(next(self._seeds), length, 1)
                seconds = first_token_seconds(first)
                slow = seconds > _SLOW_FIRST_TOKEN and not self._limits.max_prompt_tokens
                if "prefill" in self._limits.phases:
                    await self._prefill(length, first)
                last = slow or length == lengths[-1]
                if "decode" in self._limits.phases and (index % 2 == 0 or last):
                    await self._decode(length, seconds)
            except Refused as error:
                if not index:
                    raise
                self._note(f"Prompts of {length:,} tokens were refused: {error}")
                break
            if slow and length != lengths[-1]:
                self._note(
                    f"Prompts stop at {length:,} tokens, which took {seconds:.1f} s. "
                    "--max_prompt_tokens goes further."
                )
                break
        return self._profile.model_copy(update={"complete": True})

    def _lengths(self) -> list[int]:
        longest = self._limits.max_prompt_tokens or _LONGEST_PROMPT
        if room := self._facts.longest_sequence:
            # Engines keep a few tokens and a block of the cache for themselves.
            longest = min(longest, max(room - room // 32 - _ANSWER_TOKENS, room // 2, 1))
        return list(_doubling(min(_SHORTEST_PROMPT, max(longest // 4, 1)), longest))

    async def _prefill(self, length: int, first: Answer) -> None:
        alone = [first]
        for _ in range(_REPEATS - 1):
            alone.append(await self._worker.complete(next(self._seeds), length, 1))
        # An engine batches short prompts, so one alone does not show what it can take.
        wanted = math.ceil(_BURST_SECONDS / min(map(first_token_seconds, alone)))
        count = min(max(wanted, 2), _LARGEST_BURST) * self._facts.attention_ranks
        seeds = itertools.islice(self._seeds, min(count, self._limits.max_concurrency))
        point = prefill_point(alone, await self._together(list(seeds), length, 1))
        self._add("prefill", point)

    async def _decode(self, length: int, prefill_seconds: float) -> None:
        facts = self._facts
        most = min(self._limits.max_concurrency, facts.max_batch_size or math.inf)
        if facts.kv_tokens:
            most = min(most, facts.kv_tokens // (length + 2 * _ANSWER_TOKENS))
        else:
            most = min(most, max(_FILL_SECONDS // prefill_seconds, 2))
        seeds: list[int] = []
        reached = 0
        for count in _doubling(1, max(int(most), 1)):
            # Each has a prompt of its own, put in the cache first so that all start together.
            new = list(itertools.islice(self._seeds, count - len(seeds)))
            if count > 1:
                await self._together(new, length, 1)
            seeds += new
            point = await self._batch(length, seeds)
            if point and point.concurrency > reached:
                reached = point.concurrency
                self._add("decode", point)
            if not point or point.concurrency < count:
                self._note(
                    f"With prompts of {length:,} tokens, {count} "
                    + ("answers did not run at once." if reached else "answer was over too soon.")
                )
                return
            if point.inter_token_seconds > _SLOW_STEP:
                return

    async def _batch(self, length: int, seeds: Sequence[int]) -> DecodePoint | None:
        """If the first answer ends before the last begins, longer ones are tried."""
        facts = self._facts
        room = min(
            (facts.longest_sequence or math.inf) - length - 1,
            (facts.kv_tokens or math.inf) / len(seeds) - length,
            _LONGEST_ANSWER,
        )
        best: DecodePoint | None = None
        tokens = _ANSWER_TOKENS
        while True:
            began, cpu = time.monotonic(), time.thread_time()
            answers = await self._together(seeds, length, max(int(min(tokens, room)), 2))
            if time.thread_time() - cpu > _MAX_CLIENT_CPU * max(time.monotonic() - began, 0.5):
                self._note("This process could not keep up, so the largest batches look too slow.")
            point = decode_point(length, answers)
            if point and best and point.concurrency <= best.concurrency:
                self._found_limit(length, best.concurrency)
                return point
            best = point or best
            if tokens >= room or (best and best.concurrency == len(seeds)):
                return best
            tokens *= 4

    def _found_limit(self, length: int, concurrency: int) -> None:
        # With longer prompts, the KV capacity may be the cause.
        if length == self._lengths()[0] and concurrency > 1:
            self._facts = self._facts.model_copy(update={"max_batch_size": concurrency})
            self._profile = self._profile.model_copy(update={"worker": self._facts})

    async def _together(self, seeds: Sequence[int], length: int, tokens: int) -> list[Answer]:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._worker.complete(s, length, tokens)) for s in seeds]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [task.result() for task in tasks]

    def _add(self, phase: Phase, point: Point) -> None:
        points = (*getattr(self._profile, phase), point)
        self._profile = self._profile.model_copy(update={phase: points})
        self._measured(self._profile, point)

    def _note(self, note: str) -> None:
        if note not in (notes := self._profile.notes):
            self._profile = self._profile.model_copy(update={"notes": (*notes, note)})


def _doubling(first: int, last: int) -> Iterator[int]:
    """Up to `last` itself, without a step that is too near it to add anything."""
    value = first
    while value < last and (value == first or value * 1.25 < last):
        yield value
        value *= 2
    yield last
