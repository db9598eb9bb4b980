"""Durations in narrow buckets, which the status page reads and Prometheus gets in wider ones."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence

# TensorRT-LLM's bounds, in seconds.
SHORT = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0, 2560.0),
)
LONG = (
    *(0.1, 0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0),
    *(20.0, 30.0, 40.0, 50.0, 60.0, 120.0, 240.0, 480.0, 960.0, 1920.0),
)
# Prometheus interpolates within a bucket, so these have more bounds where latency targets lie.
FIRST_TOKEN = tuple(sorted((*SHORT, 0.15, 0.2, 0.3, 0.4, 1.5, 2.0, 3.0, 4.0, 15.0, 30.0)))
INTER_TOKEN = tuple(
    sorted((*SHORT, 0.0075, 0.0125, 0.015, 0.025, 0.03, 0.05, 0.07, 0.125, 0.15, 0.2))
)

# From 0.1 ms, each at most 5% above the last. Every bound above is among them.
_STEPS = (*range(100, 200, 5), *range(200, 500, 10), *range(500, 1000, 25))
_ROUND = (float(f"{step}e{exponent}") for exponent in range(-6, 2) for step in _STEPS)
_BOUNDS = tuple(sorted({*_ROUND, *SHORT, *LONG, *FIRST_TOKEN, *INTER_TOKEN}))

# The sum under "sum", and the count of each bucket that has any under its number.
HistogramTotals = dict[int | str, float]


class Histogram:
    """Counts durations. Its totals add up across processes."""

    __slots__ = ("_counts", "_sum")

    def __init__(self) -> None:
        self._counts = [0] * (len(_BOUNDS) + 1)
        self._sum = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self._counts[bisect_left(_BOUNDS, seconds)] += times
        self._sum += seconds * times

    def totals(self) -> HistogramTotals:
        return {"sum": self._sum} | {at: count for at, count in enumerate(self._counts) if count}


def counts_within(bounds: Sequence[float], totals: Mapping[int | str, float]) -> list[float]:
    """The counts of wider buckets, not cumulative. The last is of all beyond the `bounds`."""
    ends = [bisect_left(_BOUNDS, bound) + 1 for bound in bounds]
    counts: list[float] = [0] * (len(bounds) + 1)
    for at, count in totals.items():
        if isinstance(at, int):
            counts[bisect_right(ends, at)] += count
    return counts


def counts_by_middle(totals: Mapping[int | str, float]) -> list[tuple[float, float]]:
    """Each occupied bucket's middle and count, in order. A middle is within 2.5% of its values."""
    occupied = sorted(at for at in totals if isinstance(at, int))
    edges = (0.0, *_BOUNDS, _BOUNDS[-1])
    return [(round((edges[at] + edges[at + 1]) / 2, 7), totals[at]) for at in occupied]
