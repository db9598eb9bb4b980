"""Turns a pool's samples into the number of ranks that its load would keep busy in each role.

A saturated pool serves only what it can, and starves the other role. So demand is not the work
that was done. It is the rate at which requests came, refused ones included, times what each costs,
plus what it would take to clear the queues within a dwell time.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from statistics import fmean
from typing import NamedTuple

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.proxy.rebalancing.decode_curve import DecodeCurve
from disagg_server.proxy.rebalancing.samples import Sample

_MEMORY = 10  # dwell times
_MIN_REQUESTS = 10  # a cost is the mean of at least so many, however long ago they were
_FULL = 0.9
_NOISE = 1.2  # by which a short count of answers may fall below the true rate


class Demand(NamedTuple):
    """In ranks that would be busy all the time."""

    context: float
    generation: float


class _Entry(NamedTuple):
    sample: Sample
    blocked: bool  # its prefills may have been waiting for a place on a generation worker


class LoadHistory:
    """One pool's samples, newest first."""

    def __init__(self, settings: ProxySettings, *, legs_overlap: bool) -> None:
        self.now = 0.0  # the seconds that have been sampled
        self._dwell = settings.rebalance_dwell
        # With shared state, each sample is that of all replicas already.
        self._replicas = settings.replicas if settings.shared_state is None else 1
        self._legs_overlap = legs_overlap
        self._entries: deque[_Entry] = deque()
        self._kept_seconds = 0.0
        self._curve = DecodeCurve(settings.itl_target, _MEMORY * self._dwell)

    def add(self, sample: Sample) -> None:
        self.now += sample.seconds
        available = sample.context_ranks * sample.seconds
        if self._replicas > 1:  # the others are taken to send as much
            busy = min(sample.busy_seconds * self._replicas, available)
            sample = sample._replace(
                busy_seconds=busy, batch_size=sample.batch_size / self._replicas
            )
        blocked = (
            self._legs_overlap
            and sample.busy_seconds >= _FULL * available
            and _load(sample) >= _FULL * self._curve.highest_load
        )
        self._entries.appendleft(_Entry(sample, blocked))
        self._kept_seconds += sample.seconds
        while self._kept_seconds > _MEMORY * self._dwell and len(self._entries) > 1:
            self._kept_seconds -= self._entries.pop().sample.seconds
        if sample.output_tokens and sample.decode_seconds:
            lifetime = sample.seconds + sample.decode_seconds / sample.answers
            during = [each.sample for each in _span(self._entries, lifetime)]
            self._curve.add(self.now, _load_of_answers(during), sample)

    def demand(self, seconds: float, ago: float = 0.0) -> Demand | None:
        """In the `seconds` that ended `ago`. None while there is too little to go by."""
        skipped = len(list(_span(self._entries, ago)))
        entries = list(islice(self._entries, skipped, None))
        window = list(_span(entries, seconds))
        if self.now < ago + seconds or not window:
            return None
        last = window[0].sample
        rate = max(sum(e.sample.arrivals for e in window), 0) / sum(
            e.sample.seconds for e in window
        )
        rate += last.waiting / self._dwell
        if not rate and not last.decoding:
            return Demand(0.0, 0.0)
        is_full = 2 * sum(each.blocked for each in window) > len(window)
        capacity = self._curve.capacity(0 if is_full else last.batch_size)
        answered = _enough((each.sample for each in entries), seconds, lambda s: s.answers)
        if capacity is None or not answered.answers:
            return None
        queued = max(last.decoding - capacity.load * last.generation_ranks, 0)
        tokens = (rate + queued / self._dwell) * answered.output_tokens / answered.answers
        prefilled = self._prefilled(entries, seconds)
        return Demand(
            rate * prefilled.busy_seconds / max(prefilled.prefills, 1),
            tokens / capacity.tokens_per_second,
        )

    def requests(self, seconds: float) -> int:
        """Those that came in the last `seconds`, and those that wait."""
        window = [each.sample for each in _span(self._entries, seconds)]
        return sum(each.arrivals for each in window) + window[0].waiting

    def seconds_per_prompt_token(self) -> float:
        prefilled = self._prefilled(list(self._entries), self._dwell)
        return prefilled.busy_seconds / max(prefilled.prefilled_tokens, 1)

    def _prefilled(self, entries: list[_Entry], seconds: float) -> Sample:
        """Prefills that waited for the other role are used only if there are no others."""
        free = _enough((e.sample for e in entries if not e.blocked), seconds, lambda s: s.prefills)
        if free.prefills or not self._legs_overlap:
            return free
        return _enough((each.sample for each in entries), seconds, lambda s: s.prefills)


def _load(sample: Sample) -> float:
    return sample.decoding / max(sample.generation_ranks, 1)


def _load_of_answers(during: list[Sample]) -> float:
    """The load on a rank at which the newest answers ran, from the samples of their lifetime.

    Two kinds of request add to the load but not to the throughput: those that queued behind these
    answers, and those that gave up. Little's law, over the answers that ended, leaves them out.
    """
    loads = list(map(_load, during))
    rank_seconds = sum(each.seconds * max(each.generation_ranks, 1) for each in during)
    answered = sum(each.decode_seconds for each in during) / rank_seconds
    return min(fmean(loads), fmean(loads[-2:]), _NOISE * answered)


def _span(entries: Iterable[_Entry], seconds: float) -> Iterator[_Entry]:
    """The newest entries that cover `seconds`."""
    for entry in entries:
        if seconds <= 0:
            return
        seconds -= entry.sample.seconds
        yield entry


def _enough(samples: Iterable[Sample], seconds: float, count: Callable[[Sample], int]) -> Sample:
    """The sum of the newest samples that cover `seconds` and `_MIN_REQUESTS`."""
    taken, missing = [Sample(0.0)], _MIN_REQUESTS
    for sample in samples:
        if seconds <= 0 and missing <= 0:
            break
        seconds, missing = seconds - sample.seconds, missing - count(sample)
        taken.append(sample)
    return Sample(*map(sum, zip(*taken, strict=True)))
