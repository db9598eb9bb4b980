"""The tokens a second that one generation rank can give, learnt from the answers at each load.

A rank's throughput rises with its load until its batch is full, and its answers slow down. Its
capacity is the highest throughput at which they are still fast enough. An answer's time includes
its wait for a place in the batch, since an unstreamed one does not tell the two apart.
"""

from dataclasses import dataclass
from math import inf, log
from typing import NamedTuple

from disagg_server.proxy.rebalancing.samples import Sample

_STEP = 1.25  # loads are grouped in steps of this factor
_MIN_ANSWERS, _MAX_ANSWERS = 4, 100  # in a group. Newer ones displace the older
# The curve is extended to this multiple of the highest load that was seen, or to a small batch.
_REACH, _SMALL_BATCH = 1.5, 8
# With no `itl_target`, a token may take this long, or this multiple of the fastest time.
_DEFAULT_ITL, _DEFAULT_SLOWDOWN = 0.025, 2.0
_LEAST_SLOWDOWN = 1.2  # no number of workers would meet a target below the fastest time
_HANDOFF_SECONDS = 0.5  # allowed to each answer, or a short one would always seem slow


class Capacity(NamedTuple):
    """The most that one rank should be given."""

    load: float
    tokens_per_second: float


@dataclass(slots=True)
class _Point:
    """The answers at about one load."""

    answers: float = 0.0
    tokens: float = 0.0
    seconds: float = 0.0
    load_seconds: float = 0.0
    seen_at: float = 0.0

    @property
    def load(self) -> float:
        return self.load_seconds / self.seconds

    @property
    def itl(self) -> float:
        return self.seconds / self.tokens

    @property
    def throughput(self) -> float:
        return self.load / self.itl

    def meets(self, itl: float) -> bool:
        return self.seconds <= itl * self.tokens + _HANDOFF_SECONDS * self.answers


class DecodeCurve:
    """One curve for all the generation ranks of a pool."""

    def __init__(self, itl_target: float | None, memory: float) -> None:
        """A load that has not been seen for `memory` seconds is forgotten."""
        self._itl_target = itl_target
        self._memory = memory
        self._points: dict[int, _Point] = {}
        self._latest = _Point()

    @property
    def highest_load(self) -> float:
        return max((point.load for point in self._known()), default=0.0)

    def add(self, now: float, load: float, sample: Sample) -> None:
        """The sample's answers ran at a mean of `load` requests on each rank."""
        load = max(load, 1)
        point = self._latest = self._points.setdefault(round(log(load, _STEP)), _Point())
        kept = _MAX_ANSWERS / max(point.answers + sample.answers, _MAX_ANSWERS)
        point.answers = kept * (point.answers + sample.answers)
        point.tokens = kept * (point.tokens + sample.output_tokens)
        point.seconds = kept * (point.seconds + sample.decode_seconds)
        point.load_seconds = kept * (point.load_seconds + load * sample.decode_seconds)
        point.seen_at = now
        self._points = {k: p for k, p in self._points.items() if now - p.seen_at < self._memory}

    def capacity(self, batch_size: float = inf) -> Capacity | None:
        """None until there have been a few answers."""
        if not (points := self._known()):
            return None
        fastest = min(point.itl for point in points)
        itl = self._itl_target or max(_DEFAULT_ITL, _DEFAULT_SLOWDOWN * fastest)
        itl = max(itl, _LEAST_SLOWDOWN * fastest)
        best = max((point for point in points if point.meets(itl)), key=lambda p: p.throughput)
        latest = self._latest
        if latest in points and not latest.meets(itl) and latest.load < best.load:
            best = latest  # the requests have become harder since that load was seen
        elif best is points[-1]:
            return _extended(points, itl, batch_size)
        return Capacity(best.load, best.throughput)

    def _known(self) -> list[_Point]:
        points = (self._points[step] for step in sorted(self._points))
        return [point for point in points if point.answers >= _MIN_ANSWERS]


def _extended(points: list[_Point], itl: float, batch_size: float) -> Capacity:
    """No load so far has been too much, so suppose that answers go on slowing at the same rate."""
    last = points[-1]
    steepest = last.itl / last.load  # at which more load adds no throughput
    slope = last.itl / (last.load + _SMALL_BATCH)
    if lower := [point for point in points if point.load <= last.load - 1]:
        slope = min(max((last.itl - lower[-1].itl) / (last.load - lower[-1].load), 0), steepest)
    more = min(max(_REACH * last.load, _SMALL_BATCH), batch_size) - last.load
    more = max(min(more, (itl - last.itl) / slope) if slope else more, 0)
    return Capacity(last.load + more, (last.load + more) / (last.itl + slope * more))
