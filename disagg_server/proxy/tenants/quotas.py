"""Each tenant's requests and tokens a minute, and its requests at once.

A request takes its share when it arrives, with an estimate for its tokens, and settles when it
ends. Every process keeps all the accounts, and adds the `Totals` that its `Peers` report.
"""

import asyncio
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Protocol

from msgspec import Struct, field

from disagg_server.common.clock import Clock
from disagg_server.common.config.tenants import TenantSettings
from disagg_server.common.core.errors import ApiError, Headers
from disagg_server.proxy.admission.refusals import Refusals
from disagg_server.proxy.telemetry.record import RequestRecord

_BYTES_PER_TOKEN = 4
_MINUTE = 60
# A process reports at least this often, counted in one tenant's requests.
_MAX_UNREPORTED = 128

# One process's requests and tokens since it started, and its requests in flight. These are sums
# and not changes, so a later report makes up for one that was lost.
Totals = tuple[int, int, int]
_NOTHING: Totals = (0, 0, 0)


class Peers(Protocol):
    """The other processes that share the quotas."""

    count: int

    def report(self, *, urgent: bool) -> None:
        """Give them `Quotas.take_totals` soon."""

    def sync(self, done: Callable[[], None]) -> None:
        """Report at once. Call `done` when all earlier reports are merged, and no later one is."""


class Bucket(Struct, gc=False):
    """A token bucket that holds a minute's quota. It may be overdrawn."""

    limit: int | None = None
    used: float = 0
    at: float = 0

    def spend(self, amount: float, now: float) -> float:
        """Returns what is left. A negative amount is given back."""
        if (limit := self.limit) is None:
            return math.inf
        used = max(self.used - (now - self.at) * limit / _MINUTE, 0) + amount
        self.used, self.at = max(used, 0), now
        return limit - self.used

    def seconds_until(self, left: float) -> float:
        assert self.limit is not None
        return max(self.used + left - self.limit, 0) * _MINUTE / self.limit


class Account(Struct, eq=False):
    """One tenant's quotas, and what all the processes have taken of them."""

    name: str
    requests: Bucket = field(default_factory=Bucket)
    tokens: Bucket = field(default_factory=Bucket)
    max_in_flight: float = math.inf
    own: Totals = _NOTHING
    others: Totals = _NOTHING  # the sum of `reported`, and the spending of peers that have gone
    reported: dict[Hashable, Totals] = {}  # by peer

    def room(self, now: float) -> tuple[float, float, float]:
        """What is left of each quota, in the order of `Totals`."""
        in_flight = self.own[2] + self.others[2]
        return (
            self.requests.spend(0, now),
            self.tokens.spend(0, now),
            self.max_in_flight - in_flight,
        )

    def headers(self) -> Headers:
        """OpenAI's."""
        headers: Headers = ()
        for bucket, names in ((self.requests, _REQUEST_HEADERS), (self.tokens, _TOKEN_HEADERS)):
            if (limit := bucket.limit) is not None:
                headers += (
                    (names[0], b"%d" % limit),
                    (names[1], b"%d" % max(limit - bucket.used, 0)),
                    (names[2], _duration(bucket.used * _MINUTE / limit)),
                )
        return headers


_REQUEST_HEADERS, _TOKEN_HEADERS = (
    [b"x-ratelimit-%b-%b" % (what, unit) for what in (b"limit", b"remaining", b"reset")]
    for unit in (b"requests", b"tokens")
)
RATE_LIMIT_HEADERS = (*_REQUEST_HEADERS, *_TOKEN_HEADERS)


class Permit(Struct, gc=False):
    """One request's share of its tenant's quotas. Whoever has one must `Quotas.close` it."""

    account: Account
    tokens: int  # the estimate
    is_taken: bool = False  # if not, await `Quotas.confirm`


class Quotas:
    """The accounts of the tenants that have a quota."""

    def __init__(self, clock: Clock, refusals: Refusals) -> None:
        # An account outlives its tenant's removal, so that its totals never start again.
        self.accounts: dict[str, Account] = {}
        self.peers: Peers | None = None
        self._now = clock.time
        self._refusals = refusals
        self._limited: dict[str, Account] = {}
        self._unreported: dict[Account, int] = {}  # with the number of changes

    def configure(self, tenants: Mapping[str, TenantSettings]) -> None:
        """What has been spent stays spent, under the new limits."""
        now, self._limited = self._now(), {}
        for name, each in tenants.items():
            if each.requests_per_minute or each.tokens_per_minute or each.max_concurrent_requests:
                account = self._limited[name] = self.accounts.setdefault(name, Account(name))
                account.room(now)
                account.requests.limit = each.requests_per_minute
                account.tokens.limit = each.tokens_per_minute
                account.max_in_flight = each.max_concurrent_requests or math.inf

    def open(self, record: RequestRecord, headers: Iterable[tuple[bytes, bytes]]) -> Permit | None:
        """None if the tenant has no quota. Raises a 429."""
        if (account := self._limited.get(record.tenant.name)) is None:
            return None
        limit = account.tokens.limit
        permit = Permit(
            account, min(_body_bytes(headers) // _BYTES_PER_TOKEN, limit) if limit else 0
        )
        room = account.room(self._now())
        if self.peers is None or self._is_ample(permit, room, self.peers):
            self._check(account, room, record)
            self._take(permit, record)
        else:  # only what no peer can give back is certain
            self._check(account, (room[0], math.inf, room[2] + account.others[2]), record)
        return permit

    async def confirm(self, permit: Permit, record: RequestRecord) -> None:
        """Near a limit, claim a share, and keep it if the claims that came first left room."""
        account = permit.account
        if min(account.room(self._now())) < 1:
            await self._sync(account)  # a request may have just ended in another process
        room, before = account.room(self._now()), account.others
        self._check(account, room, record)
        self._take(permit, record)
        after = await self._sync(account)
        requests, tokens, slots = (r - (a - b) for r, a, b in zip(room, after, before, strict=True))
        if min(requests, tokens, slots) < 1:
            self._give_back(permit)
            self._check(account, (requests, tokens, slots), record)

    def close(self, permit: Permit, record: RequestRecord) -> None:
        """Call with a closed record. A request that the proxy had no room for costs nothing."""
        if not permit.is_taken:
            return
        if record.status in (429, 503) and not record.legs:
            self._give_back(permit)
        else:
            used = record.prompt_tokens + record.output_tokens
            self._spend(permit.account, 0, used - permit.tokens, -1)

    def take_totals(self) -> dict[str, Totals]:
        """This process's, for the tenants where they have changed since the last call."""
        changed, self._unreported = self._unreported, {}
        return {account.name: account.own for account in changed}

    def merge(self, peer: Hashable, totals: Mapping[str, Totals]) -> None:
        now = self._now()
        for name, new in totals.items():
            if (account := self.accounts.get(name)) is not None:
                old, account.reported[peer] = account.reported.get(peer, _NOTHING), new
                change = new[0] - old[0], new[1] - old[1], new[2] - old[2]
                account.others = _add(account.others, change)
                account.requests.spend(change[0], now)
                account.tokens.spend(change[1], now)

    def forget(self, peer: Hashable) -> None:
        """That peer has gone, and with it its requests in flight."""
        for account in self.accounts.values():
            in_flight = account.reported.pop(peer, _NOTHING)[2]
            account.others = _add(account.others, (0, 0, -in_flight))

    def _is_ample(self, permit: Permit, room: tuple[float, float, float], peers: Peers) -> bool:
        """Whether there is room even if every process has admitted all it may leave unreported."""
        unknown = _MAX_UNREPORTED * (peers.count + 1)
        return (
            min(room[0], room[2], room[1] / (permit.tokens + 1)) > unknown
            and self._unreported.get(permit.account, 0) < _MAX_UNREPORTED
        )

    async def _sync(self, account: Account) -> Totals:
        """The peers' totals, as of the moment at which ours reached them."""
        assert self.peers is not None
        result: asyncio.Future[Totals] = asyncio.get_running_loop().create_future()
        self.peers.sync(lambda: None if result.done() else result.set_result(account.others))
        return await result

    def _take(self, permit: Permit, record: RequestRecord) -> None:
        permit.is_taken = True
        self._spend(permit.account, 1, permit.tokens, 1)
        record.reply_headers = permit.account.headers()

    def _give_back(self, permit: Permit) -> None:
        permit.is_taken = False
        self._spend(permit.account, -1, -permit.tokens, -1)

    def _spend(self, account: Account, requests: int, tokens: int, in_flight: int) -> None:
        now = self._now()
        account.own = _add(account.own, (requests, tokens, in_flight))
        account.requests.spend(requests, now)
        tokens_left = account.tokens.spend(tokens, now)
        if self.peers is not None:
            self._unreported[account] = self._unreported.get(account, 0) + 1
            # The client's next request may go to another process, and depend on this.
            is_full = account.own[2] + account.others[2] + _MAX_UNREPORTED > account.max_in_flight
            self.peers.report(urgent=is_full or min(tokens_left, tokens_left + tokens) < 1)

    def _check(
        self, account: Account, room: tuple[float, float, float], record: RequestRecord
    ) -> None:
        if min(room) < 1:
            record.reply_headers = account.headers()
            raise self._refusal(account, room)

    def _refusal(self, account: Account, room: tuple[float, float, float]) -> ApiError:
        """Names the quota that takes longest to have room again."""
        buckets = zip(
            ("requests", "tokens"), (account.requests, account.tokens), room, strict=False
        )
        spent = [
            (bucket.seconds_until(1), f"{bucket.limit} {unit} a minute")
            for unit, bucket, left in buckets
            if left < 1 and bucket.limit is not None
        ]
        wait, quota = max(spent, default=(0, f"{account.max_in_flight} requests at once"))
        seconds = max(math.ceil(wait), 1)
        error = self._refusals.refuse(
            "rate_limit_exceeded",
            f"The tenant {account.name} is at its limit of {quota}. Try again in {seconds} s.",
        )
        error.headers = ((b"retry-after", b"%d" % seconds),)
        return error


def _add(one: Totals, other: Totals) -> Totals:
    return one[0] + other[0], one[1] + other[1], one[2] + other[2]


def _body_bytes(headers: Iterable[tuple[bytes, bytes]]) -> int:
    for name, value in headers:
        if name == b"content-length":
            return int(value.lstrip(b"0") or 0)  # `int` refuses thousands of digits
    return 0


def _duration(seconds: float) -> bytes:
    """As OpenAI writes it: `20ms`, `1s` or `6m0s`."""
    if seconds <= 0.999:
        return b"%dms" % math.ceil(seconds * 1000)
    minutes, rest = divmod(math.ceil(seconds), _MINUTE)
    return b"%dm%ds" % (minutes, rest) if minutes else b"%ds" % rest
