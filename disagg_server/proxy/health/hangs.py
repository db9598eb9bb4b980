"""Finds workers that accept requests and answer none, although their probes pass.

Silence alone proves nothing: a long prefill or a long unstreamed answer is silent too. So a worker
is *overdue* only once it has been silent for longer than its role usually is, while a peer has
answered. New requests then avoid it, apart from a few trials. It is ejected if a canary gets no
answer either, or if other workers serve the requests that are moved away from it.
"""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from math import inf
from operator import itemgetter

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.roles import ROLES
from disagg_server.proxy.health.traffic import PendingCall, patience
from disagg_server.proxy.health.worker_health import WorkerHealth

SAMPLES = 64
# A slow prefill, of about 5,000 tokens a second. A worker gets that long for its largest prompt.
_BYTES_PER_SECOND = 20_000


@dataclass(slots=True)
class _Silence:
    """One worker's time without an answer."""

    ejections: int
    began_at: float
    seconds: float = 0  # for which it has had requests
    limit: float = inf  # on its requests in flight
    trial_at: float = 0  # in `seconds`. 0 until it is overdue
    moved_at: float = 0  # likewise


class Hangs:
    """Tracks each worker's silence, once in every health sweep. No I/O."""

    def __init__(
        self, settings: ProxySettings, stall: float, start_canary: Callable[[WorkerHealth], None]
    ) -> None:
        self._settings = settings
        self._stall = stall
        self._start_canary = start_canary
        self._silences: dict[WorkerHealth, _Silence] = {}
        # How long each role's latest silences were, of those that ended in an answer.
        self._usual = {role: deque[float](maxlen=SAMPLES) for role in ROLES}

    def sweep(
        self,
        fleet: Collection[WorkerHealth],
        canaries: dict[WorkerHealth, float],
        now: float,
        gap: float,
    ) -> list[tuple[WorkerHealth, str]]:
        """Returns the hung workers, and why. `canaries` has the start of each unanswered one."""
        for health in [each for each in self._silences if not each.roles]:
            del self._silences[health]
        answered_at = dict.fromkeys(ROLES, 0.0)
        for health in fleet:
            self._measure(health, now, gap)
            for worker in health.roles:
                answered_at[worker.role] = max(answered_at[worker.role], health.answered_at)
        usual = {role: usual_wait(samples) for role, samples in self._usual.items()}
        hung = []
        for health, silence in self._silences.items():
            roles = [worker.role for worker in health.roles]
            if health.replaceable and all(answered_at[role] >= silence.began_at for role in roles):
                canary = now - canaries.get(health, now)
                if self._judge(health, silence, max(usual[role] for role in roles), canary):
                    why = f"it has answered nothing for {silence.seconds:.0f} s, unlike its peers"
                    hung.append((health, why))
        return hung

    def _measure(self, health: WorkerHealth, now: float, gap: float) -> None:
        silence = self._silences.get(health)
        answered = health.answered_at == now
        if silence is not None and (answered or silence.ejections != health.ejections):
            del self._silences[health]
            health.limit("overdue", None)
        if answered and health.down is None and not health.doubtful:
            for role in {worker.role for worker in health.roles}:
                self._usual[role].append(silence.seconds if silence else 0)
        elif health.traffic.calls and health.down is None:
            fresh = _Silence(health.ejections, now)
            self._silences.setdefault(health, fresh).seconds += gap

    def _judge(self, health: WorkerHealth, silence: _Silence, usual: float, canary: float) -> bool:
        """Whether it has hung. `canary` is how long its canary request has waited."""
        seconds, calls = silence.seconds, health.traffic.calls
        if not silence.trial_at and seconds < max(self._settings.health_interval, 2 * usual):
            return False
        in_flight = max(worker.in_flight for worker in health.roles)
        if not silence.trial_at:
            silence.trial_at, silence.limit = 2 * seconds, in_flight
            self._start_canary(health)
        silence.limit = min(silence.limit, in_flight + 1)
        if seconds >= silence.trial_at or not in_flight:
            silence.trial_at, silence.limit = 2 * seconds, in_flight + 1
        health.limit("overdue", int(silence.limit))

        prompts = [call.size for call in calls if call.worker.role == "context"]
        limit = max(self._stall, 4 * usual) + max(prompts, default=0) / _BYTES_PER_SECOND
        # A request that was slow on another worker too may be what holds this one up.
        if seconds - silence.moved_at < limit * max(map(patience, calls), default=1):
            return False
        if canary >= limit / 2:
            return True
        silence.moved_at = seconds
        for call in movable(calls, self._settings.unhealthy_threshold):
            call.presume_hung(f"it has answered nothing for {seconds:.0f} s")
        return False


def movable(calls: Collection[PendingCall], enough: int) -> list[PendingCall]:
    """The calls to move as a test: the newest, which have the least work to lose.

    Fewer than `enough` unstreamed answers may simply be long ones, and stay.
    """
    chosen = [
        (call.started_at, call)
        for call in calls
        if call.started_at is not None
        and (len(calls) >= enough or call.streams or call.worker.role == "context")
    ]
    return [call for _, call in sorted(chosen, key=itemgetter(0))[-enough:]]


def usual_wait(samples: Collection[float]) -> float:
    """The 90th percentile."""
    return sorted(samples)[len(samples) * 9 // 10] if samples else 0
