"""Agent conversations in a closed loop, through real proxies to the same simulated workers."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import httpx

from benchmarks.contenders import Contender, Ours, RustRouter, Smg, VllmRouter
from benchmarks.deployment import deploy
from benchmarks.envs import InstallError
from benchmarks.failures import Failed
from benchmarks.routing.paced import SHRINK, PacedClock, PacedWorkers, text_of
from benchmarks.routing.rules import COLUMNS, cells, half_of
from benchmarks.scorecard import Line
from benchmarks.scripted import script
from benchmarks.verdict import Skipped
from disagg_server.planner.parallel import run_all
from disagg_server.planner.simulator.closed_loop import ClosedLoop, Conversations
from disagg_server.planner.simulator.replay import Outcome
from disagg_server.planner.trace.model import Trace, TraceRequest

_WORKERS, _CONVERSATIONS, _WARM_UP, _DURATION = 7, 40, 600, 700
_TIMEOUT = 60


class Entry(NamedTuple):
    """With no context workers, every worker does both phases."""

    proxy: type[RustRouter] | None  # None: ours, with the recommended config
    context_workers: int
    flags: str = ""

    def contender(self) -> Contender:
        if self.proxy is None:
            return Ours("fast", "vllm", proxy={"local_prefill": "auto"})
        peer = self.proxy().routing_by_cache()
        peer.flags = tuple(self.flags.split())
        return peer


# A peer runs with its defaults, and with the best flags and split of three tried on the first half.
_STRICT = "--cache-threshold 0.8"
_ENTRIES = (
    Entry(None, 1),
    Entry(None, 4),
    Entry(VllmRouter, 4),
    Entry(VllmRouter, 4, "--cache-threshold 0.5 --balance-abs-threshold 6"),
    Entry(Smg, 4),
    Entry(Smg, 5, _STRICT),
    Entry(None, 0),
    Entry(VllmRouter, 0, _STRICT),
    Entry(Smg, 0, _STRICT),
)


def peers(whole: Trace, *, first_half: bool) -> Iterator[Line]:
    yield from compare(half_of(whole, first=first_half), _ENTRIES)


def compare(trace: Trace, entries: tuple[Entry, ...]) -> Iterator[Line]:
    """Each has a process of its own and they run side by side, since each needs little CPU."""
    try:
        for entry in entries:
            entry.contender().install()
    except InstallError as error:
        yield Skipped(str(error))
        return
    yield f"{_CONVERSATIONS} conversations on {_WORKERS} workers. Times are as simulated.\n"
    yield f"| Proxy | Flags | Split | Turns/s | Prefills on the busiest | {COLUMNS}"
    yield from run_all([partial(_measure, trace, each) for each in entries], len(entries), int)


def _measure(trace: Trace, entry: Entry, progress: object) -> str | Failed:
    name, count = entry.proxy.name if entry.proxy else "ours", entry.context_workers
    try:
        figures = asyncio.run(_replay(trace, entry))
    except (Failed, ExceptionGroup) as error:
        return Failed(f"{name}: {error!r}")
    return f"| {name} | {entry.flags} | {count} + {_WORKERS - count} | {figures}"


async def _replay(trace: Trace, entry: Entry) -> str:
    contender, count = entry.contender(), entry.context_workers
    contender.install()
    async with (
        PacedWorkers(trace.tokens_per_block).split(count, _WORKERS - count) as workers,
        deploy(contender, None, workers) as proxy,
        httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{proxy.port}",
            limits=httpx.Limits(max_connections=None),
            timeout=_TIMEOUT,
            trust_env=False,
        ) as http,
        asyncio.TaskGroup() as tasks,
    ):
        clock, turns = PacedClock(), list[asyncio.Task[tuple[float, float]]]()

        def send(request: TraceRequest, prompt: object, done: Callable[[], None]) -> None:
            text = text_of(request, trace.tokens_per_block)
            turns.append(tasks.create_task(_turn(http, clock, text, request.output_tokens, done)))

        loop = ClosedLoop(_CONVERSATIONS, 1, _WARM_UP, _DURATION)
        conversations = Conversations(trace, loop, clock, send)
        conversations.start()
        await asyncio.sleep(_WARM_UP / SHRINK)
        workers.prefills.clear()
        await asyncio.sleep(_DURATION / SHRINK)
        prefills = workers.prefills.copy()
    reused = sum(each.cached for each in prefills) / sum(each.tokens for each in prefills)
    busiest = max(Counter(each.worker for each in prefills).values()) / len(prefills)
    times = [turns[number].result() for number in conversations.measured()]
    first_token, inter_token = map(sorted, zip(*times, strict=True))
    outcome = Outcome(1, reused, 0, first_token, inter_token, conversations.turns_per_second)
    return f"{outcome.turns_per_second:.2f} | {busiest:.0%} | {cells(outcome)}"


async def _turn(
    http: httpx.AsyncClient, clock: PacedClock, text: str, tokens: int, done: Callable[[], None]
) -> tuple[float, float]:
    """Its TTFT and mean ITL."""
    steps = max(round((tokens - 1) / SHRINK), 1)
    body = {"model": script.MODEL, "prompt": text, "max_tokens": 1 + steps, "stream": True}
    body["stream_options"] = {"include_usage": True}
    sent_at, first_at, answer = clock.time(), math.inf, b""
    async with http.stream("POST", "/v1/completions", json=body) as reply:
        async for chunk in reply.aiter_bytes():
            first_at, answer = min(first_at, clock.time()), answer + chunk
    if not answer.rstrip().endswith(b"[DONE]"):
        raise Failed(f"status {reply.status_code}: {answer[-200:]!r}")
    done()
    return first_at - sent_at, (clock.time() - first_at) / (SHRINK * steps)
