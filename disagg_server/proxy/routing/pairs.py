"""Pairs of workers whose hand-offs fail although each worker is healthy.

That happens across racks with no route between them, or across engine versions. Each such pair
has a circuit breaker: it is avoided for a while, and then one request tries it again.
"""

from dataclasses import dataclass

from disagg_server.common.core.address import Address

Pair = tuple[Address, Address]  # a context worker, and a generation worker

_MAX_WAIT_SECONDS = 60


@dataclass(slots=True)
class Breaker:
    """The state of one pair, from its first failed hand-off until one succeeds."""

    cause: str
    failed_at: float
    failures: int = 0
    trials: int = 0
    wait: float = 0  # between trials. 0 until the pair has failed often enough to be avoided
    retry_at: float = 0
    trial_due: bool = False
    confirmed: bool = False  # another pair has served a request that this one failed
    reported: bool = False


class FailingPairs:
    """The breakers of all pairs that are failing. No I/O."""

    def __init__(self) -> None:
        self.breakers: dict[Pair, Breaker] = {}
        self.avoiding = False  # whether routing needs to look at all

    def avoids(self, pair: Pair, *, retry: bool) -> bool:
        """A request that has failed already is never the one that tries a pair again."""
        breaker = self.breakers.get(pair)
        return breaker is not None and breaker.wait > 0 and (retry or not breaker.trial_due)

    def failed(self, pair: Pair, cause: str, now: float) -> Breaker:
        breaker = self.breakers.setdefault(pair, Breaker(cause, now))
        breaker.cause, breaker.failed_at = cause, now
        breaker.failures += 1
        return breaker

    def avoid(self, pair: Pair, seconds: float, now: float) -> None:
        breaker = self.breakers[pair]
        breaker.wait = breaker.wait or seconds
        breaker.retry_at, breaker.trial_due = now + breaker.wait, False
        self.avoiding = True

    def chosen(self, pair: Pair, now: float) -> None:
        """Routing has picked this pair. If that is its trial, the next waits twice as long."""
        breaker = self.breakers.get(pair)
        if breaker is not None and breaker.trial_due:
            breaker.trials += 1
            breaker.wait = min(2 * breaker.wait, _MAX_WAIT_SECONDS)
            self.avoid(pair, breaker.wait, now)

    def tick(self, now: float) -> None:
        for pair, breaker in list(self.breakers.items()):
            breaker.trial_due = breaker.wait > 0 and now >= breaker.retry_at
            proven = breaker.wait > 0 and breaker.confirmed
            if not proven and now - breaker.failed_at > _MAX_WAIT_SECONDS:
                del self.breakers[pair]
        self.avoiding = any(breaker.wait for breaker in self.breakers.values())

    def partners(self, address: Address) -> int:
        """The number of workers with which this one's last hand-off failed."""
        return sum(address in pair for pair in self.breakers)

    def forget(self, address: Address) -> None:
        for pair in [pair for pair in self.breakers if address in pair]:
            del self.breakers[pair]
