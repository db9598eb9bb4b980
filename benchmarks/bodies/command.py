"""`scripts/bench bodies`: what each odd body costs the proxy, and a stream beside it."""

import asyncio
import os
import signal
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import click
import httpx
import uvloop

from benchmarks import workloads
from benchmarks.bodies import timed_proxy
from benchmarks.bodies.shapes import SHAPES, Shape, text
from benchmarks.bodies.workers import TOKEN_SECONDS, PacedWorker
from benchmarks.contenders import Launch, Ours
from benchmarks.deployment import Deployment, deploy
from benchmarks.failures import Failed
from benchmarks.machine import allow_open_files, two_cores
from benchmarks.scorecard import Scorecard, scored
from benchmarks.scripted.workers import Workers
from benchmarks.verdict import Verdict

_MB = 1_000_000
_CAP_MB = 500
_MAX_SECONDS = 60  # for one body
_PIECE_BYTES = 1 << 18
_STREAM = workloads.chat(100, num_tokens=round(_MAX_SECONDS / TOKEN_SECONDS), stream=True)
_ROW = "{:<35}{:>7}{:>8}{:>16}{:>16}{:>16}{:>17}"
_MAX_TURN_MS, _MAX_TURN_BYTES = 5, 8 * _MB


class Cost(NamedTuple):
    """What serving or refusing one body took."""

    cpu_ms: float
    peak_mb: float  # of the whole process
    gap_ms: float  # the longest between two tokens of the stream
    turn_ms: float  # the most CPU time for which the event loop ran no timer


class Capped(Ours):
    """Our proxy, in a process that cannot allocate more than the cap."""

    def launch(self, workers: Workers, folder: Path) -> Launch:
        launch = super().launch(workers, folder)
        limit = f'ulimit -d {_CAP_MB * _MB // 1024} && exec "$@"'
        python, _, _, *arguments = launch.command
        command = ["sh", "-c", limit, "sh", python, "-P", timed_proxy.__file__, *arguments]
        return replace(launch, command=command)


@click.command()
@click.argument("words", nargs=-1)
@click.option(
    "--megabytes",
    type=click.IntRange(8, 67),
    default=55,
    show_default=True,
    help="The size of most bodies. 55 MB is 5 million keys.",
)
@scored
def bodies(card: Scorecard, words: tuple[str, ...], megabytes: int) -> None:
    """Send bodies of odd shapes to a proxy with a 500 MB memory cap, beside a paced stream.

    Each body, or each with one of WORDS in its name, gets a new proxy process. The figures in
    brackets are for one sample of plain text of the same size.

    Needs Linux and two idle cores. Exits with 1 if the proxy dies, the stream is wrong, or a body
    gets an unexpected status.
    """
    shapes = [shape for shape in SHAPES if not words or any(word in shape.name for word in words)]
    if not shapes:
        raise click.UsageError(f"no body has such a name: {', '.join(s.name for s in SHAPES)}")
    load_core, proxy_core = two_cores()
    allow_open_files(4000)
    os.sched_setaffinity(0, {load_core})
    click.echo(f"The stream has a token every {TOKEN_SECONDS * 1e3:g} ms.")
    click.echo(
        _ROW.format(
            "Body", "MB", "Status", "CPU ms", "Peak MB", "Longest gap ms", "Longest turn ms"
        )
    )
    plain: dict[int, Cost] = {}
    for shape in shapes:
        size = shape.size or megabytes * _MB
        try:
            if size not in plain:
                plain[size] = uvloop.run(_measure(Shape("text", text, 200), size, proxy_core))
            cost = uvloop.run(_measure(shape, size, proxy_core))
        except Failed as failure:
            card.add(Failed(f"{shape.name}: {failure}"))
            continue
        pairs = (f"{own:.0f} ({other:.0f})" for own, other in zip(cost, plain[size], strict=True))
        click.echo(_ROW.format(shape.name, f"{size / _MB:g}", shape.status, *pairs))
        if size <= _MAX_TURN_BYTES and cost.turn_ms > _MAX_TURN_MS:
            what = f"the longest turn for {shape.name}"
            card.add(Verdict(what, f"{cost.turn_ms:.1f} ms", f"≤ {_MAX_TURN_MS} ms", False))


async def _measure(shape: Shape, size: int, core: int) -> Cost:
    body, worker = shape.body(size), PacedWorker()
    async with worker.listening() as context, worker.listening() as generation:
        urls = {
            "context_servers": {"urls": [context]},
            "generation_servers": {"urls": [generation]},
        }
        async with deploy(Capped("fast", "vllm", **urls, **shape.settings), core) as proxy:
            try:
                async with asyncio.timeout(_MAX_SECONDS):
                    return await _beside_a_stream(shape, body, worker, proxy)
            except (httpx.HTTPError, TimeoutError) as error:
                raise Failed(proxy.process.obituary() or repr(error)) from None


async def _beside_a_stream(
    shape: Shape, body: bytes, worker: PacedWorker, proxy: Deployment
) -> Cost:
    process, arrivals, received = proxy.process, [], []
    headers = {"content-length": str(len(body))}
    if shape.gzipped:
        headers["content-encoding"] = "gzip"
    url = f"http://127.0.0.1:{proxy.port}"
    async with (
        httpx.AsyncClient(base_url=url, trust_env=False, timeout=None) as http,
        http.stream("POST", _STREAM.path.decode(), content=_STREAM.body(1)) as stream,
    ):

        async def listen() -> None:
            async for events in stream.aiter_raw():
                received.append(events)
                if not worker.hurry:
                    arrivals.append(time.perf_counter())

        async def send() -> Cost:
            process.signal(signal.SIGUSR1)
            started = process.cpu_seconds()
            answers = await asyncio.gather(
                *(
                    http.post(shape.path, content=_in_pieces(body), headers=headers)
                    for _ in range(shape.at_once)
                )
            )
            await asyncio.sleep(3 * TOKEN_SECONDS)  # for the token that ends the last gap
            worker.hurry = True
            gap = max(b - a for a, b in pairwise([*arrivals, time.perf_counter()]))
            cpu, peak = process.cpu_seconds() - started, process.peak_bytes()
            turn = float((proxy.folder / timed_proxy.FILE).read_text())
            cost = Cost(cpu * 1e3, peak / _MB, gap * 1e3, turn * 1e3)
            for answer in answers:
                if answer.status_code != shape.status:
                    spent = f"{cost.cpu_ms:.0f} ms of CPU and {cost.peak_mb:.0f} MB"
                    raise Failed(f"status {answer.status_code} after {spent}: {answer.text[:200]}")
            return cost

        cost, _ = await asyncio.gather(send(), listen())
    _STREAM.check(1, stream.status_code, b"".join(received))
    return cost


async def _in_pieces(body: bytes) -> AsyncIterator[bytes]:
    """Copying a whole large body at once would make a gap of our own."""
    for start in range(0, len(body), _PIECE_BYTES):
        yield body[start : start + _PIECE_BYTES]
