"""One tenant's quotas, and what has been taken of them. Each of its requests runs this."""

import math
from typing import NamedTuple

from msgspec import Struct, field

_MINUTE = 60
_PARTS = ("limit", "remaining", "reset")
RATE_LIMIT_HEADERS = tuple(
    f"x-ratelimit-{part}-{unit}" for unit in ("requests", "tokens") for part in _PARTS
)

# One process's requests and tokens since it started, and its requests in flight. These are sums
# and not changes, so a later report shows that one was lost.
Totals = tuple[int, int, int]
NOTHING: Totals = (0, 0, 0)
Room = tuple[float, float, float]  # what is left of each quota, in the same order
Peer = tuple[str, int]  # a process: its replica's name, and its number there


class Usage(NamedTuple):
    """One process's report on one account."""

    totals: Totals
    previous: Totals  # as in its last report
    used: tuple[float, float]  # of the requests and the tokens, by all, as far as it knows


# As OpenAI writes a time: `20ms`, `1s` or `6m0s`.
_MILLISECONDS = [b"%dms" % count for count in range(1000)]


class Bucket(Struct, gc=False):
    """A token bucket that holds a minute's quota."""

    unit: str
    may_owe: bool  # if not, any use beyond the limit is other processes' claims, soon given back
    limit: int = 0  # 0: none
    # All floats, with no call to `max`: either would double the cost of these methods.
    used: float = 0.0
    _size: float = math.inf
    _rate: float = 0.0  # a second
    _at: float = 0.0
    _lines: bytes = b""

    def resize(self, limit: int | None, now: float) -> None:
        self.spend(0.0, now)
        if not self.limit:
            self.used = 0.0
        elif limit:  # a lower limit is spent at worst, and does not turn the past into a debt
            self.used = min(self.used, limit + max(self.used - self._size, 0.0))
        self.limit = limit or 0
        self._size, self._rate = float(limit or math.inf), self.limit / _MINUTE
        values = zip(_PARTS, (limit, "%d", "%b"), strict=True)
        lines = (f"x-ratelimit-{part}-{self.unit}: {text}\r\n" for part, text in values)
        self._lines = "".join(lines).encode()

    def spend(self, amount: float, now: float) -> float:
        """Returns what is left. A negative amount is given back."""
        used = self.used - (now - self._at) * self._rate
        used = used + amount if used > 0.0 else amount
        self.used = used = used if used > 0.0 else 0.0
        self._at = now
        return self._size - used

    def catch_up(self, used: float) -> None:
        """Another replica knows of this much use. Call `spend` just before."""
        if self.limit and used > self.used:
            self.used = used if self.may_owe else min(used, self._size)

    def seconds_until_room(self) -> float:
        return max(self._spent() + 1 - self._size, 0) / self._rate

    def header_lines(self) -> bytes:
        """OpenAI's, as of the last `spend`."""
        if not self.limit:
            return b""
        left = self._size - self.used
        milliseconds = int((self.used if left > 0.0 else self._spent()) * 60_000.0 / self._size)
        reset = _MILLISECONDS[milliseconds] if milliseconds < 1000 else _seconds(milliseconds)
        return self._lines % (int(left) if left > 0.0 else 0, reset)

    def _spent(self) -> float:
        return self.used if self.may_owe else min(self.used, self._size)


class Account(Struct, eq=False):
    """It counts the requests of all the processes."""

    name: str
    requests: Bucket = field(default_factory=lambda: Bucket("requests", may_owe=False))
    tokens: Bucket = field(default_factory=lambda: Bucket("tokens", may_owe=True))
    max_in_flight: float = math.inf
    # How many times each use counts. While other replicas cannot be heard, each is taken to use
    # as much as this one, which so keeps to its share.
    weight: float = 1.0
    own: Totals = NOTHING
    previous: Totals = NOTHING  # `own`, as last reported
    others: Totals = NOTHING  # the peers' spending since we have heard them, and their requests
    reported: dict[Peer, Totals] = {}

    def room(self, now: float) -> Room:
        slots = self.max_in_flight - (self.own[2] + self.others[2]) * self.weight
        return self.requests.spend(0.0, now), self.tokens.spend(0.0, now), slots

    def header_lines(self) -> bytes:
        return self.requests.header_lines() + self.tokens.header_lines()

    def take(self, tokens: int) -> None:
        """For a request of this process. Call `room` just before."""
        own = self.own
        self.own = own[0] + 1, own[1] + tokens, own[2] + 1
        self.requests.used += self.weight
        self.tokens.used += tokens * self.weight

    def settle(self, tokens: int, now: float) -> None:
        """Such a request has ended, with so many tokens more than it took."""
        own = self.own
        self.own = own[0], own[1] + tokens, own[2] - 1
        self.tokens.spend(tokens * self.weight, now)

    def give_back(self, tokens: int, now: float) -> None:
        """Undo a `take`."""
        self.settle(-tokens, now)
        self.own = self.own[0] - 1, *self.own[1:]
        self.requests.spend(-self.weight, now)

    def take_usage(self, now: float) -> Usage:
        self.room(now)
        previous, self.previous = self.previous, self.own
        return Usage(self.own, previous, (self.requests.used, self.tokens.used))

    def merge(self, peer: Peer, usage: Usage, now: float, *, is_remote: bool = False) -> None:
        """Reports that we have missed may be hours old, so they are not charged now.

        If the peer is of another replica, its own level of use stands in for them.
        """
        new, old = usage.totals, usage.previous
        known, self.reported[peer], others = self.reported.get(peer), new, self.others
        requests, tokens = new[0] - old[0], new[1] - old[1]
        in_flight = others[2] + new[2] - (known or NOTHING)[2]
        self.others = others[0] + requests, others[1] + tokens, in_flight
        if is_remote and known != old:
            # That level includes this report's use, for which `weight` may have charged us already.
            self.room(now)
            self.requests.catch_up(usage.used[0])
            self.tokens.catch_up(usage.used[1])
        else:
            self.requests.spend(requests * self.weight, now)
            self.tokens.spend(tokens * self.weight, now)

    def forget(self, peer: Peer) -> None:
        in_flight = self.reported.pop(peer, NOTHING)[2]
        self.others = *self.others[:2], self.others[2] - in_flight


def _seconds(milliseconds: int) -> bytes:
    minutes, rest = divmod(math.ceil(milliseconds / 1000), _MINUTE)
    return b"%dm%ds" % (minutes, rest) if minutes else b"%ds" % rest
