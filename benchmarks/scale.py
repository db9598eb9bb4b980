"""`scripts/bench scale`: what more workers, and more processes, cost the proxy."""

import asyncio
import os
import statistics
import time
from collections.abc import Sequence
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
_PARTS = ("workers", "processes", "models", "tenants")
_FLEETS = (2, 100, 1000)
_IDLE_SECONDS = 6
_SETTLE_SECONDS = 2  # one process may have been ready before the other
_ROUNDS = 31  # short ones, since the machine's speed drifts within seconds
_MAX_PROCESSES_RATIO, _MAX_MODELS_RATIO = 1.15, 1.10
_MAX_TENANTS_RATIO = 1.15
_SMALL = workloads.chat(1024)


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(_PARTS))
@scored
def scale(card: Scorecard, parts: tuple[str, ...]) -> None:
    """Measure the proxy as a fleet grows: every part, or those named.

    \b
    workers    CPU and memory with up to 1,000 scripted workers
    processes  CPU for a request with `num_workers: 2`, beside one process
    models     CPU for a request with 100 models on 1,000 workers, beside one model on as many
    tenants    CPU for a request with 1,000 tenants and `num_workers: 2`, beside no tenants

    Needs Linux and two idle cores. Exits with 1 if an answer was wrong.
    """
    load_core, proxy_core = two_cores()
    allow_open_files(12000)
    os.sched_setaffinity(0, {load_core})
    measures = dict(zip(_PARTS, (_workers, _processes, _models, _tenants), strict=True))
    for part in parts or _PARTS:
        try:
            uvloop.run(measures[part](card, proxy_core))
        except Failed as failure:
            card.add(Failed(f"{part}: {failure}"))


async def _workers(card: Scorecard, core: int) -> None:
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
        pair = [Ours("fast", "vllm", router=router, num_workers=count) for count in (1, 2)]
        for contender in pair:
            contender.fleet_size = 4
        one, two, ratio = await _compare(pair, core)
        figure = f"{one:.0f} µs in one process and {two:.0f} µs in two, {ratio:.2f}x"
        card.add(Verdict(router, figure, f"{_MAX_PROCESSES_RATIO}x", ratio <= _MAX_PROCESSES_RATIO))


async def _models(card: Scorecard, core: int) -> None:
    for router in _ROUTERS:
        pair = [Ours("fast", "vllm", router=router) for _ in range(2)]
        for contender, count in zip(pair, (1, 100), strict=True):
            contender.fleet_size, contender.num_models = _FLEETS[-1] // 2, count
        one, many, ratio = await _compare(pair, core)
        figure = f"{one:.0f} µs with one model and {many:.0f} µs with 100, {ratio:.2f}x"
        card.add(Verdict(router, figure, f"{_MAX_MODELS_RATIO}x", ratio <= _MAX_MODELS_RATIO))


async def _tenants(card: Scorecard, core: int) -> None:
    """The processes share each tenant's quotas. `overhead` has the figure for one process."""
    plain = Ours("fast", "vllm", num_workers=2)
    none, many, ratio = await _compare([plain, plain.with_tenants(1000, quotas=True)], core)
    figure = f"{none:.0f} µs with no tenants and {many:.0f} µs with 1,000, {ratio:.2f}x"
    card.add(Verdict("tenants", figure, f"{_MAX_TENANTS_RATIO}x", ratio <= _MAX_TENANTS_RATIO))


async def _compare(pair: Sequence[Ours], core: int) -> tuple[float, float, float]:
    """Each one's median CPU for a request, and the median of the second's ratio to the first's."""
    async with AsyncExitStack() as stack:
        deployed = [await stack.enter_async_context(deploy(each, core)) for each in pair]
        await asyncio.sleep(_SETTLE_SECONDS)
        rounds = [[await _request_cpu(each) for each in deployed] for _ in range(_ROUNDS)]
    first, second = map(statistics.median, zip(*rounds, strict=True))
    return first, second, statistics.median(b / a for a, b in rounds)


async def _request_cpu(deployment: Deployment) -> float:
    with deployment.load(workloads.across_models(_SMALL, deployment.contender.num_models)) as load:
        await load.closed_loop(64, 0.1)
        before = deployment.process.cpu_seconds()
        answered = len(await load.closed_loop(64, 0.4))
        return (deployment.process.cpu_seconds() - before) / answered * 1e6
