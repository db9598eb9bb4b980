"""`scripts/bench stress`: many streams, a long run and large prompts, on one proxy process."""

import asyncio
import os
import statistics
import time
from collections.abc import AsyncIterator

import click
import uvloop

from benchmarks import workloads
from benchmarks.contenders import CONTENDERS
from benchmarks.deployment import Deployment, deploy
from benchmarks.failures import Failed
from benchmarks.load import Load
from benchmarks.machine import allow_open_files, two_cores
from benchmarks.scorecard import Line, Scorecard, scored
from benchmarks.verdict import Skipped, Verdict

_STREAMS = 10_000
_OTHER_FILES = 110  # that the proxy keeps back; the load and the workers need fewer
_POOL_EXPIRY_SECONDS = 6.5
_MB = 1 << 20
_MAX_GROWTH = 1.05
_MAX_RATIO = 15  # for ten times the bytes; a quadratic cost would give 100
_HELD = workloads.chat(1024, num_tokens=18, stream=True)
_MIX = (
    (workloads.chat(1024), 64),
    (workloads.chat(1024, num_tokens=200, stream=True), 32),
    (workloads.chat(128 * 1024, stream=True), 8),
    (workloads.token_ids(32 * 1024), 8),
)


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(["streams", "linear", "soak"]))
@click.option("--minutes", type=click.FloatRange(0.5), default=10, show_default=True, help="Soak.")
@click.option("--dialect", type=click.Choice(["trtllm", "vllm"]), default="trtllm")
@scored
def stress(card: Scorecard, parts: tuple[str, ...], minutes: float, dialect: str) -> None:
    """Measure how the proxy stands up to load: every part, or those named.

    \b
    streams  10,000 open streams, or as many as the limit on open files allows
    linear   CPU and peak memory for a 1 MB and a 10 MB prompt
    soak     Memory and open files over a long run at full load

    Needs Linux and two idle cores. Exits with 1 if an answer was wrong.
    """
    load_core, proxy_core = two_cores()
    max_files = allow_open_files(4000)
    os.sched_setaffinity(0, {load_core})
    contender = CONTENDERS[f"fast-{dialect}"]

    async def run(part: str) -> None:
        if part == "linear":
            costs = []
            for size in (_MB, 10 * _MB):
                async with deploy(contender, proxy_core) as deployment:
                    costs.append(await _cost(deployment, size))
            for what, small, large in zip(("ms of CPU", "MB at the peak"), *costs, strict=True):
                figure = f"{small:.1f} and {large:.1f} {what}, {large / small:.1f}x"
                card.add(Verdict("1 and 10 MB", figure, "linear", large / small <= _MAX_RATIO))
            return
        async with deploy(contender, proxy_core) as deployment:
            lines = (
                _streams(deployment, max_files) if part == "streams" else _soak(deployment, minutes)
            )
            async for line in lines:
                card.add(line)

    for part in parts or ("streams", "linear", "soak"):
        try:
            uvloop.run(run(part))
        except Failed as failure:
            card.add(Failed(f"{part}: {failure}"))


async def _streams(deployment: Deployment, max_files: int) -> AsyncIterator[Verdict]:
    count = min(_STREAMS, (max_files - _OTHER_FILES) // 2)
    with deployment.load(_HELD) as load:
        before = deployment.process.resident_bytes()
        deployment.workers.hold_streams(after_tokens=16)
        await load.open_streams(count - 100, num_events=17)
        # Idle connections to the context worker give up their files, for the last streams.
        await asyncio.sleep(_POOL_EXPIRY_SECONDS)
        await load.open_streams(100, num_events=17, at_once=1)
        grown = deployment.process.resident_bytes() - before
        deployment.workers.release_streams()
        await load.finish_streams()
    figure = f"{count:,} in {grown / _MB:.0f} MB, all answered whole"
    if count < _STREAMS:
        figure += f"; each takes two files, and `ulimit -Hn` is {max_files:,}"
    yield Verdict("Open streams", figure, f"{_STREAMS:,}", count == _STREAMS)


async def _cost(deployment: Deployment, size: int) -> tuple[float, float]:
    process, spent = deployment.process, []
    before = process.resident_bytes()
    with deployment.load(workloads.chat(size, stream=True)) as load:
        for _ in range(20):
            started = process.cpu_seconds()
            await load.closed_loop(1, 0)
            await asyncio.sleep(0.01)
            spent.append(process.cpu_seconds() - started)
    return statistics.median(spent) * 1e3, (process.peak_bytes() - before) / _MB


async def _soak(deployment: Deployment, minutes: float) -> AsyncIterator[Line]:
    process, start = deployment.process, time.monotonic()
    answered, left, samples = 0, 0, []
    while time.monotonic() - start < minutes * 60:
        for workload, at_once in _MIX:
            with deployment.load(workload) as load:
                await load.closed_loop(at_once, 1)
            answered += load.num_answered
        with Load(deployment.port, _HELD) as load:  # these clients leave mid-stream
            deployment.workers.hold_streams(after_tokens=16)
            await load.open_streams(200, num_events=17)
            left += load.num_open_streams
        await asyncio.sleep(0.2)
        deployment.workers.release_streams()
        samples.append((process.resident_bytes() / _MB, process.num_open_files()))

    if not (fifth := len(samples) // 5):
        yield Skipped(f"{len(samples)} samples cannot show whether memory grows. Raise --minutes.")
        return
    fifths = [samples[at : at + fifth] for at in range(len(samples) % 5, len(samples), fifth)]
    memory = [statistics.median(size for size, _ in part) for part in fifths]
    files = [max(count for _, count in part) for part in fifths]
    yield f"{answered:,} answers checked in {minutes:g} minutes, and {left:,} clients left."
    yield f"Open files at most, by fifth of the run: {files}"
    figure = ", ".join(f"{size:.1f}" for size in memory) + " MB"
    yield Verdict("Memory, by fifth", figure, "flat", memory[-1] <= memory[1] * _MAX_GROWTH)
