"""The `rebalance` command line."""

import logging
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait

import click
import httpx

from benchmarks.overload.live import send
from benchmarks.rebalance.cases import (
    DECODE_HEAVY,
    EVEN,
    ITL_TARGET,
    PREFILL_HEAVY,
    RATE,
    TTFT_TARGET,
    WORKERS,
    config_of,
    goodput,
    phases,
    simulated,
)
from benchmarks.scorecard import Line, Scorecard, scored
from benchmarks.verdict import Verdict
from disagg_server.launcher.cluster import LocalCluster
from disagg_server.launcher.plan import plan_workers
from disagg_server.planner.simulator.admission import Clients

_MIN_GAIN = 1.25
_PHASE_SECONDS, _STEADY_SECONDS = 300, 1800
# The live run is four times as quick, in its phases and in its dwell time.
_LIVE_PHASE_SECONDS, _LIVE_DWELL, _LIVE_TAIL_SECONDS = 75, 15, 30
_SETTINGS: dict[str, dict[str, float]] = {
    "no other setting": {},
    "latency targets": {"ttft_target": TTFT_TARGET, "itl_target": ITL_TARGET},
}


def _swing(seed: int) -> Iterator[Line]:
    trace = phases([PREFILL_HEAVY, DECODE_HEAVY] * 2, _PHASE_SECONDS, seed)
    for name, settings in _SETTINGS.items():
        fixed = {
            f"{count}+{WORKERS - count}": goodput(simulated(config_of(count, **settings), trace)[0])
            for count in range(1, WORKERS)
        }
        results, moves = simulated(config_of(WORKERS // 2, rebalance=True, **settings), trace)
        splits = ", ".join(f"{split} {share:.1%}" for split, share in fixed.items())
        yield f"With {name}: {splits}; rebalanced {goodput(results):.1%}, in {len(moves)} moves"
        gain = goodput(results) / max(fixed.values())
        yield Verdict(
            "Goodput", f"{gain:.2f}x the best fixed split", f"{_MIN_GAIN}x", gain >= _MIN_GAIN
        )


def _steady(seed: int) -> Iterator[Line]:
    for load in (PREFILL_HEAVY, EVEN, DECODE_HEAVY):
        config = config_of(load.context_workers, rebalance=True)
        for share in (0.5, 1, 1.5):
            _, moves = simulated(config, phases([load], _STEADY_SECONDS, seed, share * RATE))
            what = f"Moves under a steady {load.name} load of {share * RATE:g} requests a second"
            yield Verdict(what, str(len(moves)), "0", not moves)


def _live(seed: int) -> Iterator[Line]:
    """The clients are patient and never retry, so every request must be answered at once."""
    trace = phases([PREFILL_HEAVY, DECODE_HEAVY, PREFILL_HEAVY], _LIVE_PHASE_SECONDS, seed)
    config = config_of(WORKERS // 2, rebalance=True, rebalance_dwell=_LIVE_DWELL)
    clients, seconds = Clients(retries=0), trace.duration + _LIVE_TAIL_SECONDS
    splits = [WORKERS // 2]
    # Each process picks a free port and reports it, so every address here is our own.
    with LocalCluster(config, plan_workers(config), "warning") as cluster:
        cluster.start()
        with ThreadPoolExecutor(1) as thread, httpx.Client(trust_env=False) as http:
            sending = thread.submit(send, cluster.url, trace, clients, seconds)
            while wait([sending], timeout=1).not_done:
                info = http.get(f"{cluster.url}/cluster_info").json()
                if (count := len(info["server_lists"]["context"])) != splits[-1]:
                    splits.append(count)
    results = sending.result()
    retries = sum(info["retries"].values())
    yield f"Context workers: {', '.join(map(str, splits))}. Legs that were retried: {retries}"
    predicted = goodput(simulated(config, trace, clients)[0])
    yield f"Goodput: {goodput(results):.1%}, and {predicted:.1%} when simulated"
    both_ways = max(splits) > WORKERS // 2 > min(splits)
    yield Verdict("Workers moved both ways", "yes" if both_ways else "no", "yes", both_ways)
    lost = sum(each.ended_at == math.inf for each in results)
    yield Verdict("Requests lost", f"{lost} of {len(results):,}", "0", not lost)


_PARTS = {"swing": _swing, "steady": _steady, "live": _live}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(_PARTS)))
@click.option("--seed", type=int, default=0, help="Of the arrivals.")
@scored
def rebalance(card: Scorecard, parts: tuple[str, ...], seed: int) -> None:
    """Measure `proxy.rebalance` against its targets: every part, or those named.

    \b
    swing   Goodput beside every fixed split, as the load swings. Simulated
    steady  Moves under steady loads. Simulated
    live    A swinging load on real processes (5 minutes)
    """
    logging.getLogger("disagg_server").setLevel(logging.ERROR)
    for part in parts or _PARTS:
        click.echo(f"\n== {part} ==")
        for line in _PARTS[part](seed):
            card.add(line)
