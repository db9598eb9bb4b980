"""The ended requests that an operator may look for: the latest, the slowest and the failed."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import partial
from heapq import heappush, heappushpop, nsmallest
from itertools import chain, islice
from operator import itemgetter
from typing import Literal

from msgspec import msgpack
from msgspec.structs import replace

from disagg_server.proxy.telemetry.record import CLIENT_LEFT, RequestRecord

Listing = Literal["recent", "running", "slowest", "slowest_first_token", "failed"]
# A request's place in a list, lowest first. It holds across processes and replicas.
Rank = tuple[float, ...]

LISTED = 30
MAX_LEGS = 24  # that are kept of one request
KEPT_SECONDS = 300
_LATEST, _BATCH = 16_384, 32
_PERIOD_SECONDS = 30

_pack = msgpack.Encoder().encode
# The hook is for the fields that are empty once a record is closed, so it is never called.
_unpack = msgpack.Decoder(list[RequestRecord], dec_hook=lambda _, found: found).decode


class _Latest:
    """The latest records, all but the last few as bytes.

    As objects they would fill the CPU's cache several times over, which costs each request 7%.
    """

    def __init__(self) -> None:
        self.last: list[RequestRecord] = []
        self._packed: deque[bytes] = deque(maxlen=_LATEST // _BATCH)

    def add(self, record: RequestRecord) -> None:
        last = self.last
        last.append(record)
        if len(last) == LISTED + _BATCH:
            self._packed.append(_pack(last[:_BATCH]))
            del last[:_BATCH]

    def near(self, request_id: bytes) -> Iterator[RequestRecord]:
        """The latest that have this id, among others."""
        found = (batch for batch in reversed(self._packed) if _pack(request_id) in batch)
        return chain(self.last, *map(_unpack, islice(found, LISTED)))


class _Slowest:
    """The `LISTED` requests with the longest times."""

    __slots__ = ("floor", "heap")

    def __init__(self) -> None:
        self.heap: list[tuple[float, int, RequestRecord]] = []
        self.floor = 0.0  # the time to beat

    def add(self, seconds: float, record: RequestRecord) -> None:
        is_full = len(self.heap) == LISTED
        (heappushpop if is_full else heappush)(self.heap, (seconds, id(record), record))
        if is_full:
            self.floor = self.heap[0][0]


class _Period:
    """The notable requests that ended in one stretch of time, and are forgotten together."""

    __slots__ = ("ends_at", "failed", "first_token", "whole")

    def __init__(self, ends_at: float) -> None:
        self.ends_at = ends_at
        self.whole, self.first_token = _Slowest(), _Slowest()
        # By status, so that a flood of 429s does not push out the one 502.
        self.failed: defaultdict[int, deque[RequestRecord]] = defaultdict(
            partial(deque, maxlen=LISTED)
        )


class History:
    """Keeps a bounded number of closed records. An ordinary one costs a few comparisons."""

    def __init__(self) -> None:
        self._latest = _Latest()
        self._periods = deque([_Period(0.0)], maxlen=KEPT_SECONDS // _PERIOD_SECONDS + 1)

    def add(self, record: RequestRecord) -> None:
        first_token_at = record.stream and record.first_token_at
        if record.asks_timing or record.returned or len(record.legs) > MAX_LEGS:
            record = _trimmed(record)
        self._latest.add(record)
        period, arrived_at, ended_at = self._periods[-1], record.arrived_at, record.ended_at
        if ended_at >= period.ends_at:
            self._periods.append(period := _Period(ended_at + _PERIOD_SECONDS))
        if ended_at - arrived_at > period.whole.floor:
            period.whole.add(ended_at - arrived_at, record)
        if record.stream:
            # A stream that never had a token waited for one all its life.
            waited = (first_token_at or ended_at) - arrived_at
            if waited > period.first_token.floor:
                period.first_token.add(waited, record)
        if record.status != 200 and record.status != CLIENT_LEFT:
            period.failed[record.status].append(record)

    def top(
        self, listing: Listing, running: Iterable[RequestRecord], now: float, only: str | None
    ) -> list[tuple[Rank, RequestRecord]]:
        """The head of a list. Given an id, every list but "running" has all that ended with it."""
        periods = [each for each in self._periods if each.ends_at > now - KEPT_SECONDS]
        ranked: Iterable[tuple[Rank, RequestRecord]]
        if listing == "running":
            found = (record for record in running if only in (None, record.id.decode()))
            ranked = (((record.arrived_at - now,), record) for record in found)
        elif listing == "recent" or only is not None:
            ended = self._latest.last[-LISTED:] if only is None else self._find(only)
            ranked = (((now - record.arrived_at,), record) for record in ended)
        elif listing == "failed":
            ranked = _each_status_in_turn(_failed(periods), now)
        else:
            heaps = (each.whole if listing == "slowest" else each.first_token for each in periods)
            ranked = (((-seconds,), record) for each in heaps for seconds, _, record in each.heap)
        return nsmallest(LISTED, ranked, key=itemgetter(0))

    def _find(self, request_id: str) -> list[RequestRecord]:
        """All that are kept with this id, since a client may use one again."""
        heaps = (each.heap for one in self._periods for each in (one.whole, one.first_token))
        slowest = (record for heap in heaps for _, _, record in heap)
        wanted = request_id.encode()
        kept = chain(self._latest.near(wanted), slowest, _failed(self._periods))
        return list({record.arrived_at: record for record in kept if record.id == wanted}.values())


def _failed(periods: Iterable[_Period]) -> Iterator[RequestRecord]:
    return (record for each in periods for kept in each.failed.values() for record in kept)


def _each_status_in_turn(
    records: Iterable[RequestRecord], now: float
) -> Iterator[tuple[Rank, RequestRecord]]:
    """The latest of each status ranks first, then the one before it, and so on."""
    seen = Counter[int]()
    for record in sorted(records, key=lambda record: -record.ended_at):
        seen[record.status] += 1
        yield (seen[record.status], now - record.ended_at), record


def _trimmed(record: RequestRecord) -> RequestRecord:
    """A copy without what could be large. The response may still need the original's headers."""
    legs = [
        replace(leg, timing=None, headers=None, handoff_id=None) for leg in record.legs[:MAX_LEGS]
    ]
    dropped = len(record.legs) - len(legs)
    return replace(record, legs=legs, notes=record.notes[:MAX_LEGS], dropped_legs=dropped)
