"""A queue in which higher priority goes first, and equal priorities share by weight.

Sharing follows the Virtual Token Counter (Sheng et al., OSDI 2024): each tenant has a counter of
the service that it has received, and the waiting tenant with the least goes next.
"""

from collections import OrderedDict
from collections.abc import Iterator
from operator import attrgetter
from typing import Generic, TypeVar

from disagg_server.common.core.tenant import Tenant

T = TypeVar("T")

# Service is counted in prompt tokens. An output token costs this many, as in the paper.
OUTPUT_PRICE = 2
# Against starvation: a priority that has waited this long gets a turn after so many of others'.
_AGING_SECONDS, _MAX_PASSES = 2.0, 10

_counter = attrgetter("counter")


class _Flow(Generic[T]):
    """One tenant's items, in order of arrival, and its service divided by its weight."""

    __slots__ = ("band", "counter", "items", "tenant")

    def __init__(self, tenant: Tenant, band: "_Band[T]") -> None:
        self.tenant = tenant
        self.band = band
        self.counter = 0.0
        self.items: OrderedDict[T, None] = OrderedDict()


class _Band(Generic[T]):
    """The tenants of one priority."""

    def __init__(self) -> None:
        self.waiting: dict[_Flow[T], None] = {}
        self.size = 0
        self.weight = 0.0  # of the waiting tenants
        self.last_counter = 0.0  # of the tenant that was served last, at that moment
        self.waiting_since = 0.0
        self.passes = 0

    def catch_up(self, flow: _Flow[T]) -> None:
        """A tenant earns no credit while it is idle."""
        if not flow.items:
            least = min(map(_counter, self.waiting)) if self.waiting else self.last_counter
            flow.counter = max(flow.counter, least)


class FairQueue(Generic[T]):
    """With one tenant, it is first in, first out."""

    def __init__(self) -> None:
        self.size = 0  # the request path reads this, since `len` costs a call
        self._flows: dict[Tenant, _Flow[T]] = {}
        self._bands: dict[int, _Band[T]] = {}  # highest priority first

    def __len__(self) -> int:
        return self.size

    @property
    def has_rivals(self) -> bool:
        """Whether several tenants are waiting."""
        return sum(len(band.waiting) for band in self._bands.values()) > 1

    def push(self, tenant: Tenant, item: T, now: float, *, first: bool = False) -> None:
        flow = self._flow(tenant)
        band = flow.band
        if not band.size:
            band.waiting_since, band.passes = now, 0
        if not flow.items:
            band.catch_up(flow)
            band.waiting[flow] = None
            band.weight += tenant.weight
        flow.items[item] = None
        if first:
            flow.items.move_to_end(item, last=False)
        band.size += 1
        self.size += 1

    def discard(self, tenant: Tenant, item: T) -> None:
        flow = self._flow(tenant)
        if item in flow.items:
            del flow.items[item]
            flow.band.size -= 1
            self.size -= 1
            if not flow.items:
                del flow.band.waiting[flow]
                flow.band.weight -= tenant.weight

    def next_tenant(self, now: float) -> Tenant:
        """Whose turn it is. The queue must not be empty."""
        chosen, *lower = (band for band in self._bands.values() if band.size)
        for band in lower:
            starved = band.passes >= _MAX_PASSES and now - band.waiting_since >= _AGING_SECONDS
            if starved and band.passes > chosen.passes:
                chosen = band
        return min(chosen.waiting, key=_counter).tenant

    def head(self, tenant: Tenant) -> T | None:
        """The tenant's next item."""
        return next(iter(self._flow(tenant).items), None)

    def items(self, tenant: Tenant) -> Iterator[T]:
        return iter(self._flow(tenant).items)

    def waiting_tenants(self) -> Iterator[Tenant]:
        return (flow.tenant for band in self._bands.values() for flow in band.waiting)

    def serve(self, tenant: Tenant, item: T, tokens: float) -> None:
        """Give the item its turn, whether it has queued or not, and charge its tenant."""
        flow = self._flow(tenant)
        flow.band.catch_up(flow)
        flow.band.last_counter, flow.band.passes = flow.counter, 0
        flow.counter += tokens / tenant.weight
        if self.size:
            self.discard(tenant, item)
            for priority, band in self._bands.items():
                band.passes += priority < tenant.priority

    def charge(self, tenant: Tenant, tokens: float) -> None:
        """Add service that became known later. A negative amount corrects an estimate."""
        self._flow(tenant).counter += tokens / tenant.weight

    def lead(self, tenant: Tenant, other: Tenant) -> float:
        """How many tokens `tenant` has had beyond its share, compared with `other`."""
        return (self._flow(tenant).counter - self._flow(other).counter) * tenant.weight

    def is_first_of_priority(self, tenant: Tenant) -> bool:
        return not self._flow(tenant).band.size

    def ahead(self, tenant: Tenant) -> float:
        """About how many of the waiting items would go before a new one of this tenant."""
        flow = self._flow(tenant)
        band, own = flow.band, len(flow.items)
        others = (band.weight - tenant.weight * bool(own)) / tenant.weight
        equal = min(own + (own + 1) * others, band.size)
        higher = sum(each.size for level, each in self._bands.items() if level > tenant.priority)
        return equal + min(higher, _MAX_PASSES * (equal + 1))

    def displaced_by(self, tenant: Tenant) -> tuple[Tenant, T] | None:
        """The item that should give its place in a full queue to this tenant, if any should.

        It is the newest of the lowest priority's longest line, for that tenant's weight.
        """
        band = next((each for each in reversed(self._bands.values()) if each.size), None)
        if band is None:
            return None
        longest = max(band.waiting, key=lambda flow: len(flow.items) / flow.tenant.weight)
        own = (len(self._flow(tenant).items) + 1) / tenant.weight
        other = longest.tenant
        if (other.priority, own) < (tenant.priority, len(longest.items) / other.weight):
            return other, next(reversed(longest.items))
        return None

    def _flow(self, tenant: Tenant) -> _Flow[T]:
        flow = self._flows.get(tenant)
        if flow is None:
            if tenant.priority not in self._bands:
                bands = self._bands | {tenant.priority: _Band[T]()}
                self._bands = {level: bands[level] for level in sorted(bands, reverse=True)}
            flow = self._flows[tenant] = _Flow(tenant, self._bands[tenant.priority])
        return flow
