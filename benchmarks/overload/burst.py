"""A minute at 2.5 times the capacity, from clients that wait 10 s and retry. No setting is set."""

import random
from collections.abc import Iterator, Sequence

from benchmarks.overload.cases import CAPACITY, Fleet, Serve, trace_of
from benchmarks.verdict import Verdict
from disagg_server.planner.simulator.admission import Clients, Result

_CALM_RATE, _BURST_RATE = 2.5, 12.5
_START, _END, _LAST = 15.0, 75.0, 100.0
_TIMEOUT = 10.0
_MIN_GOODPUT, _MAX_RECOVERY = 0.85, 15.0
_NORMAL_MARGIN = 1.0  # seconds beyond the slowest answer before the burst


def burst(serve: Serve, fleet: Fleet, *, stream: bool, seed: int = 0) -> Iterator[str | Verdict]:
    draw = random.Random(seed)
    trace = trace_of(
        fleet.requests(draw, _CALM_RATE, 0, _START),
        fleet.requests(draw, _BURST_RATE, _START, _END),
        fleet.requests(draw, _CALM_RATE, _END, _LAST),
    )
    results = serve(fleet.config(), trace, Clients(_TIMEOUT, stream=stream), _LAST + _TIMEOUT)
    name = f"{fleet.name}, {'streams' if stream else 'whole answers'}"
    refusals, timeouts = sum(r.refusals for r in results), sum(r.timeouts for r in results)
    yield f"{name}: {len(results)} requests, {refusals} 429s and {timeouts} timeouts"

    answered = sum(_START <= each.ended_at < _END for each in results)
    share = answered / (CAPACITY * (_END - _START))
    yield Verdict(
        "Goodput in the burst", f"{share:.0%} of capacity", "85% or more", share >= _MIN_GOODPUT
    )
    seconds = _recovery(results)
    yield Verdict("Normal after it", f"in {seconds:.1f} s", "15 s", seconds <= _MAX_RECOVERY)


def _recovery(results: Sequence[Result]) -> float:
    """From then on, each new request is answered at its first try, as fast as before the burst."""
    before = max(each.ended_at - each.arrived_at for each in results if each.arrived_at < _START)
    abnormal = (
        each.arrived_at
        for each in results
        if each.refusals or each.ended_at - each.arrived_at > before + _NORMAL_MARGIN
    )
    return max(max(abnormal, default=_END) - _END, 0)
