"""Each tenant's requests and tokens a minute, and its requests at once.

A request takes its share when it arrives, with an estimate for its tokens, and settles when it
ends. Every process keeps all the accounts, and adds the `Usage` that its `Peers` report.
"""

import asyncio
import math
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Protocol

from msgspec import Struct

from disagg_server.common.clock import Clock
from disagg_server.common.config.tenants import TenantSettings
from disagg_server.common.core.errors import ApiError
from disagg_server.proxy.admission.refusals import Refusals
from disagg_server.proxy.routing.request import BYTES_PER_TOKEN
from disagg_server.proxy.telemetry.record import RequestRecord
from disagg_server.proxy.tenants.accounts import Account, Peer, Room, Totals, Usage

# A process reports before it has admitted more than this many of a tenant's requests unreported.
_MAX_UNREPORTED = 128


class Peers(Protocol):
    """The other processes that share the quotas."""

    count: int

    def report(self, urgent: bool) -> None:
        """Give them `Quotas.take_usage` soon."""

    def sync(self, done: Callable[[], None]) -> None:
        """Report at once. Call `done` when all earlier reports are merged, and no later one is."""


class Permit(Struct, gc=False):
    """One request's share of its tenant's quotas. Whoever has one must `Quotas.close` it."""

    account: Account
    tokens: int  # the estimate
    is_taken: bool = False  # if not, await `Quotas.confirm`
    is_near_limit: bool = False  # so other processes must hear of it at once


class Quotas:
    """The accounts of the tenants that have a quota."""

    def __init__(self, clock: Clock, refusals: Refusals) -> None:
        # An account outlives its tenant's removal, so that its totals never start again.
        self.accounts: dict[str, Account] = {}
        self.peers: Peers | None = None
        self.replica = ""  # the name of this process's
        self._weight = 1.0
        self._now = clock.time
        self._refusals = refusals
        self._limited: dict[str, Account] = {}
        self._unreported: dict[Account, int] = {}  # with the number of requests admitted

    def configure(self, tenants: Mapping[str, TenantSettings]) -> None:
        """What has been spent stays spent, under the new limits."""
        now, self._limited = self._now(), {}
        for name, each in tenants.items():
            if each.requests_per_minute or each.tokens_per_minute or each.max_concurrent_requests:
                account = self._limited[name] = self.accounts.setdefault(name, Account(name))
                account.requests.resize(each.requests_per_minute, now)
                account.tokens.resize(each.tokens_per_minute, now)
                account.max_in_flight = each.max_concurrent_requests or math.inf
                account.weight = self._weight

    def open(self, record: RequestRecord, headers: Iterable[tuple[bytes, bytes]]) -> Permit | None:
        """None if the tenant has no quota. Raises a 429."""
        if (account := self._limited.get(record.tenant.name)) is None:
            return None
        tokens = 0
        if limit := account.tokens.limit:
            for name, value in headers:
                if name == b"content-length":  # `int` refuses thousands of zeros
                    tokens = min(int(value.lstrip(b"0") or 0) // BYTES_PER_TOKEN, limit)
        room = account.room(self._now())
        if self.peers is not None and not self._is_ample(account, room, tokens, self.peers):
            # Refuse now only for what no peer can give back.
            slots = room[2] + account.others[2] * account.weight
            self._check(account, (room[0], math.inf, slots), record)
            return Permit(account, tokens, is_near_limit=True)
        self._check(account, room, record)
        self._take(permit := Permit(account, tokens), record)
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
        claimed = ((a - b) * account.weight for a, b in zip(after, before, strict=True))
        requests, tokens, slots = (left - gone for left, gone in zip(room, claimed, strict=True))
        if min(requests, tokens, slots) < 1:
            self._give_back(permit)
            self._check(account, (requests, tokens, slots), record)

    def close(self, permit: Permit, record: RequestRecord) -> None:
        """Call with a closed record. A request that the proxy had no room for costs nothing."""
        if not permit.is_taken:
            return
        if record.status in (429, 503) and not record.legs:
            self._give_back(permit)
            return
        account, more = permit.account, record.prompt_tokens + record.output_tokens - permit.tokens
        account.settle(more, self._now())
        if (peers := self.peers) is not None:
            self._unreported.setdefault(account, 0)
            is_large = 0 < account.tokens.limit < more * _MAX_UNREPORTED
            peers.report(permit.is_near_limit or is_large)

    def take_usage(self) -> dict[str, Usage]:
        """This process's, for the tenants where it has changed since the last call."""
        changed, self._unreported, now = self._unreported, {}, self._now()
        return {account.name: account.take_usage(now) for account in changed}

    def report_all(self) -> None:
        assert self.peers is not None
        self._unreported = dict.fromkeys(self._limited.values(), 0) | self._unreported
        self.peers.report(True)

    def merge(self, peer: Peer, usage: Mapping[str, Usage], *, urgent: bool) -> None:
        """`urgent` if that peer is near a limit, and so must hear what we have taken of it."""
        now = self._now()
        for name, each in usage.items():
            if (account := self.accounts.get(name)) is not None:
                account.merge(peer, each, now, is_remote=peer[0] != self.replica)
                if urgent and self.peers is not None and account in self._unreported:
                    self.peers.report(True)

    def forget(self, peer: Peer) -> None:
        """That peer has gone, and with it its requests in flight."""
        for account in self.accounts.values():
            account.forget(peer)

    def share_with(self, heard: Set[str], weight: int) -> None:
        """Count only the `heard` of the other replicas, and each use `weight` times."""
        self._weight, kept = float(weight), {self.replica, *heard}
        for account in self.accounts.values():
            account.weight = self._weight
            for peer in [peer for peer in account.reported if peer[0] not in kept]:
                account.forget(peer)

    def _is_ample(self, account: Account, room: Room, tokens: int, peers: Peers) -> bool:
        """Whether there is room even if every process has admitted all it may leave unreported."""
        unknown = _MAX_UNREPORTED * (peers.count + 1) * account.weight
        return not peers.count or (
            room[0] > unknown
            and room[1] > unknown * tokens
            and room[2] > unknown
            and self._unreported.get(account, 0) < _MAX_UNREPORTED
        )

    async def _sync(self, account: Account) -> Totals:
        """The peers' totals, as of the moment at which ours reached them."""
        assert self.peers is not None
        result: asyncio.Future[Totals] = asyncio.get_running_loop().create_future()
        self.peers.sync(lambda: None if result.done() else result.set_result(account.others))
        return await result

    def _take(self, permit: Permit, record: RequestRecord) -> None:
        account, permit.is_taken = permit.account, True
        account.take(permit.tokens)
        record.reply_lines = account.header_lines()
        if self.peers is not None:
            self._unreported[account] = self._unreported.get(account, 0) + 1
            self.peers.report(False)

    def _give_back(self, permit: Permit) -> None:
        permit.is_taken = False
        permit.account.give_back(permit.tokens, self._now())
        if self.peers is not None:
            self._unreported.setdefault(permit.account, 0)
            self.peers.report(permit.is_near_limit)

    def _check(self, account: Account, room: Room, record: RequestRecord) -> None:
        if room[0] < 1.0 or room[1] < 1.0 or room[2] < 1:
            record.reply_lines = account.header_lines()
            raise self._refusal(account, room)

    def _refusal(self, account: Account, room: Room) -> ApiError:
        """Names the quota that takes longest to have room again."""
        spent = [
            (bucket.seconds_until_room(), f"{bucket.limit} {bucket.unit} a minute")
            for bucket, left in ((account.requests, room[0]), (account.tokens, room[1]))
            if left < 1 and bucket.limit
        ]
        wait, quota = max(spent, default=(0, f"{account.max_in_flight} requests at once"))
        seconds = max(math.ceil(wait), 1)
        error = self._refusals.refuse(
            "rate_limit_exceeded",
            f"The tenant {account.name} is at its limit of {quota}. Try again in {seconds} s.",
        )
        error.headers = ((b"retry-after", b"%d" % seconds),)
        return error
