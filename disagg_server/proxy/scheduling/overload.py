"""Notices that clients give up before their answer, and finds the load at which they would not.

In a long FIFO queue, workers spend all their time on requests whose clients are about to leave.
Clients leave for other reasons too, so it counts as overload only if many do at one age, or nearly
all do, and if the answers that still arrive are nearly as late. That age is their *patience*.

The remedy is a concurrency limit from Little's law: the rate of answers, times the latency that we
aim at. Below capacity the latency is lower than that aim, so the limit grows by itself.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence
from math import inf
from operator import itemgetter
from statistics import median
from typing import NamedTuple

from disagg_server.common.core.tenant import Tenant

_HISTORY = 1024
_MIN_PATIENCE = 1.0  # a client that leaves sooner has changed its mind
# The evidence is the last 2 s, or the last 16 requests to end if those go further back.
_RECENT_SECONDS, _RECENT_REQUESTS, _MIN_ABANDONED = 2.0, 16, 4
# A timeout strikes at one age, within this factor. Users who press stop do so at any age.
_SAME_AGE = 1.03
_NEARLY_ALL = 0.75
PROVEN_PATIENT = 1.25  # a client that has waited this multiple of the patience has another
_JUDGING_INTERVAL = 0.02
_QUICK_SECONDS = 0.1  # of such answers, one in each interval is enough to show that all is well
# The workers' latency should be twice the unloaded one, which fills their batches. But it should
# lie within these bounds, on a scale from the unloaded latency (0) to the patience (1).
_LEAST_AIM, _MOST_AIM = 0.1, 0.35
_MIN_LIMIT = 2
# The impatient clients may have gone, so an estimate of patience holds for only so many times
# itself. It then doubles in so many, until clients leave again.
_TRUSTED, _DOUBLING = 6, 2
# A limit is dropped if it has not met its aim for this many times the patience. The requests are
# then simply slow. A worker that ignores disconnects needs several to work off its queue.
_FUTILE = 5

_time = itemgetter(0)
# When it came, the seconds since the request started and since it arrived, and whose it was.
_Answer = tuple[float, float, float, Tenant]


class _Patience(NamedTuple):
    seconds: float
    seen_at: float

    def at(self, now: float) -> float:
        doublings = max((now - self.seen_at) / self.seconds - _TRUSTED, 0) / _DOUBLING
        return float(self.seconds * 2 ** min(doublings, 30))


class Overload:
    """Watches one kind of answer: a request's first output, or its end."""

    def __init__(self, max_patience: float, *, mid_stream: bool) -> None:
        """`mid_stream` is for clients that leave during their output. That is usually by choice,
        so it takes more evidence: most must leave, and all at about the same age.
        """
        self.active = False  # there is a limit, or some tenant's patience is known
        self._max_patience = max_patience
        self._mid_stream = mid_stream
        self._answers: deque[_Answer] = deque(maxlen=_HISTORY)
        self._abandoned: deque[tuple[float, float, Tenant]] = deque(maxlen=_HISTORY)
        self._unloaded: float | None = None  # the least mean latency of any group of answers
        self._group_seconds, self._group_size = 0.0, 0
        self._tenants: dict[Tenant, _Patience] = {}
        self._limiting: _Patience | None = None  # set while the workers' queues are to blame
        self._met_aim_at = self._saturated_rate = 0.0
        self._judged_at = self._sample_at = -inf

    def answered(self, tenant: Tenant, now: float, latency: float, waited: float) -> None:
        """`latency` is the time at the workers. `waited` includes the proxy's queue."""
        if waited < _QUICK_SECONDS and now < self._sample_at and not self.active:
            return
        self._sample_at = now + _JUDGING_INTERVAL
        self._answers.append((now, latency, waited, tenant))
        self._group_seconds += latency
        self._group_size += 1
        if self._group_size == _RECENT_REQUESTS:
            mean = self._group_seconds / _RECENT_REQUESTS
            self._unloaded = min(mean, self._unloaded or inf)
            self._group_seconds, self._group_size = 0.0, 0
        if self._limiting is not None and latency <= self._aim(self._limiting.seconds):
            self._met_aim_at = now

    def abandoned(self, tenant: Tenant, now: float, waited: float) -> float | None:
        """Returns the tenant's patience, if this shows that the workers' queues are too long."""
        if waited < _MIN_PATIENCE or not self._answers:  # with none, nothing shows a queue
            return None
        self._abandoned.append((now, waited, tenant))
        if len(self._abandoned) < _MIN_ABANDONED or now - self._judged_at < _JUDGING_INTERVAL:
            return None
        self._judged_at = now
        patience = self._patience_shown(tenant, now)
        if patience is None:
            return None
        self.active = True
        self._tenants[tenant] = _Patience(patience, now)
        recent = self._answers_since(now - patience / 2)
        if self._limiting is None and not self._are_late([each[1] for each in recent], patience):
            return None  # they waited in the proxy's queue
        if self._limiting is None:
            self._met_aim_at = now
        self._limiting = _Patience(patience, now)
        return patience

    def limit(self, now: float) -> float:
        """How many requests the workers should have that are still without this answer."""
        if self._limiting is None:
            return inf
        if now - self._met_aim_at > _FUTILE * self._limiting.seconds:
            self._unloaded, self._limiting = self._limiting.seconds, None
        elif self._limiting.at(now) >= 2 * self._max_patience:
            self._limiting = None
        else:
            return _MIN_LIMIT + self.rate(now) * self._aim(self._limiting.seconds)
        return inf

    def rate(self, now: float) -> float:
        """The answers that the workers can give a second, as far as is known."""
        return max(self._measured_rate(now), self._saturated_rate)

    def refused(self, now: float) -> None:
        """The workers have all that they can take, so their rate now is their capacity."""
        self._saturated_rate = self._measured_rate(now)

    def _measured_rate(self, now: float) -> float:
        """It covers the latency twice, since a batch may finish all at once."""
        seconds = _RECENT_SECONDS
        if self._limiting is not None:
            seconds = max(seconds, 2 * self._aim(self._limiting.seconds))
        answers = self._answers
        if len(answers) == _HISTORY:
            seconds = max(min(seconds, now - answers[0][0]), _JUDGING_INTERVAL)
        return (len(answers) - bisect_left(answers, now - seconds, key=_time)) / seconds

    def slack(self, tenant: Tenant, now: float) -> float:
        """How much longer than usual the tenant's clients will wait. Infinite if none has left."""
        known = self._tenants.get(tenant)
        if known is None or (patience := known.at(now)) >= 2 * self._max_patience:
            return inf
        slack = patience - self._usual
        return slack if slack > 0 else inf  # refusing would not help

    @property
    def least_patience(self) -> float:
        return min((each.seconds for each in self._tenants.values()), default=0.0)

    def clear(self) -> None:
        """The overload is over."""
        self.active, self._limiting, self._saturated_rate = False, None, 0.0
        self._tenants.clear()
        self._abandoned.clear()

    @property
    def _usual(self) -> float:
        """The latency of an unloaded fleet, as far as it is known."""
        return self._unloaded or self._group_seconds / max(self._group_size, 1)

    def _aim(self, patience: float) -> float:
        slack = max(patience - self._usual, 0)
        return self._usual + min(max(self._usual, _LEAST_AIM * slack), _MOST_AIM * slack)

    def _answers_since(self, start: float) -> list[_Answer]:
        return [each for each in self._answers if each[0] >= start]

    def _patience_shown(self, tenant: Tenant, now: float) -> float | None:
        left = [each for each in self._abandoned if each[2] == tenant]
        answers = [each for each in self._answers if each[3] == tenant]
        ends = sorted(map(_time, (*left[-_RECENT_REQUESTS:], *answers[-_RECENT_REQUESTS:])))
        start = min(now - _RECENT_SECONDS, ends[-_RECENT_REQUESTS:][0])
        ages = [age for at, age, _ in left if at >= start]
        ended = len(ages) + sum(each[0] >= start for each in answers)
        enough = max(_MIN_ABANDONED, ended * (0.5 if self._mid_stream else 0.25))
        if len(ages) < enough:
            return None
        nearly_all = len(ages) >= _NEARLY_ALL * max(ended, _RECENT_REQUESTS)
        if not (self._mid_stream or nearly_all) and len(ages := _most_alike(ages)) < enough:
            return None
        latest = ages[-_RECENT_REQUESTS // 2 :]
        patience = median(latest)
        waits = [each[2] for each in answers if each[0] >= now - patience / 2]
        if self._mid_stream and (max(latest) > 1.1 * min(latest) or not waits):
            return None
        if waits and not nearly_all and median(waits) > PROVEN_PATIENT * patience:
            return None  # the workers are busy with clients that do wait
        return patience if self._are_late(waits, patience) else None

    def _are_late(self, seconds: Sequence[float], patience: float) -> bool:
        """Whether three in four answers are nearer to the patience than to the usual latency."""
        usual = self._usual
        if usual > (0.5 if self._mid_stream else 0.8) * patience:
            return False
        return not seconds or sorted(seconds)[len(seconds) // 4] >= (usual + patience) / 2


def _most_alike(ages: Sequence[float]) -> list[float]:
    """The largest group that one timeout would explain."""
    ordered = sorted(ages)
    groups = (range(i, bisect_right(ordered, age * _SAME_AGE)) for i, age in enumerate(ordered))
    return [ordered[i] for i in max(groups, key=len)]
