"""All that is remembered about one model and revision in order to rebalance it. No I/O."""

from collections.abc import Callable, Iterator
from math import exp, inf

from disagg_server.common.config.models import Config
from disagg_server.common.core.roles import Role
from disagg_server.proxy.membership.desired import minimal_workers
from disagg_server.proxy.rebalancing.demand import LoadHistory
from disagg_server.proxy.rebalancing.plan import (
    SUSTAINED,
    URGENT,
    Limits,
    Move,
    Standing,
    Trigger,
    next_move,
    other,
    wanted_workers,
)
from disagg_server.proxy.rebalancing.samples import Report, Sample

_BARRED = 10  # dwell times for which a worker whose move failed is left alone
_SAMPLES_PER_DWELL, _MAX_SAMPLE_SECONDS = 40, 1.0
_MAX_SHARE_MOVING = 0.25


def sample_seconds(config: Config) -> float:
    return min(config.proxy.rebalance_dwell / _SAMPLES_PER_DWELL, _MAX_SAMPLE_SECONDS)


def limits_of(config: Config) -> Limits:
    """No minimum is below what readiness needs."""
    given, ready = config.proxy.rebalance_minimum, minimal_workers(config)
    minimum: dict[Role, int] = {
        "context": ready["context"] and max(given.context_servers, ready["context"]),
        "generation": max(given.generation_servers, ready["generation"]),
    }
    return Limits(config.proxy.rebalance_dwell, minimum)


class Balance:
    """Give it every report, carry out its `moves`, and tell it how each one ended."""

    def __init__(self, config: Config, *, legs_overlap: bool) -> None:
        self.moving: dict[str, Standing] = {}
        self._limits = limits_of(config)
        self._window = SUSTAINED.window * self._limits.dwell
        self._history = LoadHistory(config.proxy, legs_overlap=legs_overlap)
        self._report = Report(Sample(0.0), {})
        # By url: the tokens that hit its cache in about the last dwell time, and the cache's size.
        self._caches: dict[str, tuple[float, int]] = {}
        self._moved_at: dict[str, float] = {}
        self._failed_at: dict[str, float] = {}
        self._last_move_worked = False

    @property
    def has_samples(self) -> bool:
        return self._history.now > 0

    def add(self, report: Report) -> None:
        self._report = report
        self._history.add(report.sample)
        dwell, now = self._limits.dwell, self._history.now
        kept, caches = exp(-report.sample.seconds / dwell), {}
        for url, _ in report.ranks:
            hits, size = self._caches.get(url, (0.0, 0))
            hits = kept * hits + report.cache_hits.get(url, 0)
            caches[url] = hits, report.cache_sizes.get(url, size)
        self._caches = caches
        self._moved_at = {url: at for url, at in self._moved_at.items() if now - at < dwell}
        self._failed_at = {u: at for u, at in self._failed_at.items() if now - at < _BARRED * dwell}

    def wanted(self) -> dict[Role, int]:
        workers = self._workers(lambda _: False)
        return wanted_workers(self._history.demand(self._window), workers, self._limits.minimum)

    def moves(self, can_move: Callable[[str], bool]) -> Iterator[Move]:
        """The moves to begin now.

        Workers go one at a time until a move has worked. After a failure none goes for a while.
        """
        if all(self._history.now - at >= self._limits.dwell for at in self._failed_at.values()):
            for trigger in (SUSTAINED, URGENT):
                yield from self._triggered(trigger, can_move)

    def _triggered(self, trigger: Trigger, can_move: Callable[[str], bool]) -> Iterator[Move]:
        history, half = self._history, trigger.window * self._limits.dwell / 2
        latest, earlier = history.demand(half), history.demand(half, ago=half)
        if latest is None or earlier is None or history.requests(2 * half) < trigger.requests:
            return
        workers = {(each.url, each.role): each for each in self._workers(can_move)}
        most = max(_MAX_SHARE_MOVING * len(workers) * self._last_move_worked, 1)
        while len(self.moving) + 1 <= most and (
            move := next_move((latest, earlier), list(workers.values()), self._limits, trigger)
        ):
            [old] = [workers.pop(key) for key in list(workers) if key[0] == move.url]
            new = Standing(move.url, move.role, old.ranks, movable=False, moved_ago=0)
            workers[move.url, move.role] = self.moving[move.url] = new
            yield move

    def is_missed(self, move: Move) -> bool:
        """Whether the worker's old role has fallen below its minimum since the move began."""
        old = other(move.role)
        left = sum(role == old and url not in self.moving for url, role in self._report.ranks)
        return left < max(self._limits.minimum[old], 1)

    def ended(self, url: str, *, worked: bool) -> None:
        del self.moving[url]
        self._caches.pop(url, None)
        self._last_move_worked = worked
        (self._moved_at if worked else self._failed_at)[url] = self._history.now

    def _workers(self, can_move: Callable[[str], bool]) -> list[Standing]:
        """A lost cache is computed again only once, however often it would have been hit."""
        now, per_token = self._history.now, self._history.seconds_per_prompt_token()
        staying = (
            Standing(
                url,
                role,
                ranks,
                url not in self._failed_at and can_move(url),
                now - self._moved_at.get(url, -inf),
                per_token * min(self._caches.get(url, (0.0, 0))),
            )
            for (url, role), ranks in self._report.ranks.items()
            if url not in self.moving
        )
        return [*staying, *self.moving.values()]
