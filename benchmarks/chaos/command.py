"""The `chaos` command line."""

import statistics
import tempfile
from pathlib import Path

import click
import uvloop

from benchmarks.chaos.havoc import Pace
from benchmarks.chaos.run import Plan, run
from benchmarks.failures import Failed
from benchmarks.machine import allow_open_files
from benchmarks.scorecard import Scorecard, scored
from benchmarks.verdict import Skipped

# Some faults end before the proxy ejects the worker, and some after.
_PACE = Pace(gap=(1, 3), length=(0.5, 14), recovery=8)
_ONE_FAILURE_IN = 10_000
_SHOWN = 10


@click.command()
@click.option("--requests", type=click.IntRange(10, 1_000_000), default=10_000, show_default=True)
@click.option("--rate", type=click.FloatRange(1), default=60, show_default=True, help="A second.")
@click.option("--seed", default=1, show_default=True)
@click.option("--max-retries", type=click.IntRange(0), help="The proxy's default if not given.")
@click.option("--router", help="Likewise.")
@click.option("--schedule-style", help="Likewise.")
@scored
def chaos(card: Scorecard, requests: int, rate: float, seed: int, **options: object) -> None:
    """Send mixed requests through the proxy to 4 context and 4 generation `sim` workers, while
    those are killed, frozen, restarted, hung, made to fail, split into racks and sent poison.

    Needs Linux. Exits with 1 if more than 1 request in 10,000 failed, if an answer differs from a
    single worker's, if a poison request crashed more than two workers, if a tenant's usage is not
    what its clients saw, or if anything is left.
    """
    settings = {key: value for key, value in options.items() if value is not None}
    allow_open_files(4000)
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    click.echo(f"{requests:,} requests in about {requests / rate:.0f} s; logs in {folder}")
    report = uvloop.run(run(Plan(requests, rate, seed, _PACE, settings), folder))
    cuts = statistics.quantiles(report.latencies, n=100)
    click.echo(f"Workers: {dict(report.faults)}")
    click.echo(f"Retries: {report.info['retries']}")
    click.echo(f"Streams resumed: {report.info['resumed_streams']}")
    click.echo(f"Usage that clients saw: {dict(report.usage)}")
    click.echo(
        f"Seconds: median {cuts[49]:.2f}, p99 {cuts[98]:.1f}, max {max(report.latencies):.1f}"
    )
    for kind, found, allowed in (
        ("Failed", report.failed, requests // _ONE_FAILURE_IN),
        ("Wrong", report.wrong, 0),
        ("Poison not stopped", report.escaped, 0),
        ("Usage miscounted", report.miscounted, 0),
        ("Left behind", report.left_over, 0),
    ):
        line = "\n  ".join([f"{kind}: {len(found)}", *found[:_SHOWN]])
        card.add(Failed(line) if len(found) > allowed else line)
    if not (report.info["retries"] and report.info["resumed_streams"]):
        card.add(Skipped("the faults did not cause both retries and resumes. Send more requests."))
