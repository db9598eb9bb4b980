"""`scripts/bench scale`: what more workers, and more processes, cost the proxy."""

import asyncio
import os
import statistics
import time
from contextlib import AsyncExitStack

import click
import uvloop

from benchmarks import workloads
from benchmarks.contenders import Ours
from benchmarks.deployment import Deployment, deploy
from benchmarks.failures import Failed
from benchmarks.machine import allow_open_files, two_cores
from benchmarks.scorecard import Scorecard, scored
from benchmarks.verdict import Verdict

_ROUTERS = ("round_robin", "kv_cache_aware")
_FLEETS = (2, 100, 1000)
_IDLE_SECONDS = 6
_SETTLE_SECONDS = 2  # one process may have been ready before the other
_ROUNDS = 9
_MAX_RATIO = 1.15
_SMALL = workloads.chat(1024)


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(["workers", "processes"]))
@scored
def scale(card: Scorecard, parts: tuple[str, ...]) -> None:
    """Measure the proxy as a fleet grows: both parts, or the one named.

    \b
    workers    CPU and memory with up to 1,000 scripted workers
    processes  CPU for a request with `num_workers: 2`, beside one process

    Needs Linux and two idle cores. Exits with 1 if an answer was wrong.
    """
    load_core, proxy_core = two_cores()
    allow_open_files(8000)
    os.sched_setaffinity(0, {load_core})
    for part in parts or ("workers", "processes"):
        try:
            uvloop.run(_workers(proxy_core) if part == "workers" else _processes(card, proxy_core))
        except Failed as failure:
            card.add(Failed(f"{part}: {failure}"))


async def _workers(core: int) -> None:
    click.echo("| Workers | Router | Ready (s) | Idle CPU | Memory (MB) | CPU a request (µs) |")
    click.echo("|---:|---|---:|---:|---:|---:|")
    for size in _FLEETS:
        for router in _ROUTERS:
            contender, started = Ours("fast", "vllm", router=router), time.monotonic()
            contender.fleet_size = size // 2
            async with deploy(contender, core) as deployment:
                ready, process = time.monotonic() - started, deployment.process
                await asyncio.sleep(3)
                before = process.cpu_seconds()
                await asyncio.sleep(_IDLE_SECONDS)
                idle = (process.cpu_seconds() - before) / _IDLE_SECONDS
                cpu = statistics.median([await _request_cpu(deployment) for _ in range(3)])
                figures = f"{ready:.1f} | {idle:.1%} | {process.resident_bytes() >> 20} | {cpu:.0f}"
                click.echo(f"| {size:,} | `{router}` | {figures} |")


async def _processes(card: Scorecard, core: int) -> None:
    """All of a proxy's processes share one core, and the supervisor's CPU counts."""
    for router in _ROUTERS:
        async with AsyncExitStack() as stack:
            pair = []
            for count in (1, 2):
                contender = Ours("fast", "vllm", router=router, num_workers=count)
                contender.fleet_size = 4
                pair.append(await stack.enter_async_context(deploy(contender, core)))
            await asyncio.sleep(_SETTLE_SECONDS)
            rounds = [[await _request_cpu(each) for each in pair] for _ in range(_ROUNDS)]
        one, two = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median(second / first for first, second in rounds)
        figure = f"{one:.0f} µs in one process and {two:.0f} µs in two, {ratio:.2f}x"
        card.add(Verdict(router, figure, f"{_MAX_RATIO}x", ratio <= _MAX_RATIO))


async def _request_cpu(deployment: Deployment) -> float:
    with deployment.load(_SMALL) as load:
        await load.closed_loop(64, 0.2)
        before = deployment.process.cpu_seconds()
        answered = len(await load.closed_loop(64, 1))
        return (deployment.process.cpu_seconds() - before) / answered * 1e6
