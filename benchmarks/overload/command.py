"""The `overload` command line."""

import logging
from collections.abc import Iterator
from pathlib import Path

import click

from benchmarks.corpus import corpus_option, find_trace
from benchmarks.overload.burst import burst
from benchmarks.overload.cases import PREFILL_BOUND, Serve, decode_bound, simulated
from benchmarks.overload.fairness import fairness
from benchmarks.overload.flood import flood
from benchmarks.overload.live import live
from benchmarks.scorecard import Line, Scorecard, scored
from benchmarks.verdict import Skipped
from disagg_server.planner.trace.read import read_trace

_PARTS = ("burst", "flood", "fairness")


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(_PARTS))
@click.option("--simulated", "simulate", is_flag=True, help="On simulated time, which is quick.")
@click.option("--seed", type=int, default=0, help="Of the arrivals.")
@corpus_option
@scored
def overload(
    card: Scorecard, parts: tuple[str, ...], simulate: bool, seed: int, corpus: Path | None
) -> None:
    """Measure the scheduler against its targets: every part, or those named.

    \b
    burst     Goodput through 2.5 times the capacity, and the time to recover (8 minutes)
    flood     An interactive tenant's TTFT beside a batch tenant's flood (11 minutes)
    fairness  Sharing beside the VTC rule, on vtc_tenants.csv. It is always simulated
    """
    logging.getLogger("disagg_server").setLevel(logging.ERROR)
    for part in parts or _PARTS:
        click.echo(f"\n== {part} ==")
        for line in _run(part, simulated if simulate else live, seed, corpus):
            card.add(line)


def _run(part: str, serve: Serve, seed: int, corpus: Path | None) -> Iterator[Line]:
    if part == "burst":
        # A whole answer must be possible within the clients' 10 s, so the batches are small.
        for fleet in (PREFILL_BOUND, decode_bound(10)):
            yield from burst(serve, fleet, stream=True, seed=seed)
            yield from burst(serve, fleet, stream=False, seed=seed)
    elif part == "flood":
        for fleet in (PREFILL_BOUND, decode_bound(32)):
            yield from flood(serve, fleet, seed)
    elif isinstance(path := find_trace(corpus, "vtc_tenants.csv"), Skipped):
        yield path
    else:
        yield from fairness(read_trace(path))
