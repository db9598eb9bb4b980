"""Whose fault a failed leg was. That shows only later, in how its request fares elsewhere."""

import logging
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.address import Address
from disagg_server.proxy.health.failure import Kind, LegFailed
from disagg_server.proxy.health.worker_health import WorkerHealth
from disagg_server.proxy.routing.pairs import FailingPairs, Pair

log = logging.getLogger(__name__)

_ENOUGH_PARTNERS = 8


class PendingStrike(NamedTuple):
    """A failed leg. It counts against this worker only if the retry succeeds elsewhere.

    Even then it is dropped if the worker served another request meanwhile, or if either worker of
    the hand-off was ejected, which explains the failure.
    """

    health: WorkerHealth
    successes: int
    ejections: dict[WorkerHealth, int]
    kind: Kind
    pair: Pair | None
    ejects: bool  # or else it only makes new requests back off


class Strikes:
    """Turns failed legs into strikes against workers, and into pairs to avoid. No I/O."""

    def __init__(
        self, settings: ProxySettings, workers: Mapping[Address, WorkerHealth], pairs: FailingPairs
    ) -> None:
        self._settings = settings
        self._workers = workers
        self._pairs = pairs
        # The pairs that are yet to be logged, with their workers' successes when they failed.
        self._unreported: dict[Pair, list[int]] = {}

    def pending(
        self, failure: LegFailed, pair: Pair | None, now: float, *, of_request: bool
    ) -> list[PendingStrike]:
        kind, addresses = failure.kind, pair or (failure.worker.address,)
        if not all(address in self._workers for address in addresses):
            return []  # a worker has been removed, which explains the failure
        ejections = {self._workers[each]: self._workers[each].ejections for each in addresses}
        if pair is not None and not of_request:
            self._pair_failed(pair, failure, now)
        return [
            PendingStrike(
                health,
                health.successes,
                ejections,
                kind,
                pair,
                # A worker may lack one client's adapter, or be full, and still be healthy.
                ejects=not of_request and not (kind is Kind.OVERLOADED and health.traffic.calls),
            )
            for health in ejections
            if kind is Kind.TRANSFER or health.address == failure.worker.address
        ]

    def is_alone_at_fault(self, address: Address, pair: Pair | None) -> bool:
        """Whether a failure points at this worker, and not at the pair.

        It does once the worker has failed with all its partners, or with many. Routing may give it
        few, so repeated trials of one pair are enough too.
        """
        if pair is None:
            return True
        breaker = self._pairs.breakers.get(pair)
        if breaker is not None and breaker.trials >= self._settings.unhealthy_threshold - 1:
            return True
        pools = self._workers[address].roles.values()
        partners = max(len(pool.partners.addresses) if pool.partners else 0 for pool in pools)
        return self._pairs.partners(address) >= min(partners, _ENOUGH_PARTNERS)

    def served(
        self,
        context: Address | None,
        generation: Address | None,
        despite: Iterable[PendingStrike],
        now: float,
    ) -> None:
        if context is not None and generation is not None:
            self._pair_served((context, generation))
        for health, successes, ejections, kind, pair, ejects in despite:
            if not health.roles or any(each.ejections != n for each, n in ejections.items()):
                continue
            if pair in self._pairs.breakers:
                self._pairs.breakers[pair].confirmed = True
            if kind is Kind.STALE:
                continue  # healthy workers close idle connections, so it counts only for the pair
            if health.successes != successes or health.down is not None:
                continue
            if not ejects:
                health.back_off(now)
            elif self.is_alone_at_fault(health.address, pair):
                health.strike(now, hung=kind is Kind.STALLED)

    def dismiss(self, strikes: Iterable[PendingStrike]) -> None:
        for strike in strikes:
            strike.health.acquit()
            breaker = self._pairs.breakers.get(strike.pair) if strike.pair else None
            if strike.pair and breaker and not breaker.confirmed:
                del self._pairs.breakers[strike.pair]

    def tick(self, now: float) -> None:
        """Logs a pair once both its workers have served with others, which shows them healthy."""
        self._pairs.tick(now)
        for pair, then in list(self._unreported.items()):
            breaker = self._pairs.breakers.get(pair)
            if breaker is None:
                del self._unreported[pair]
            elif breaker.confirmed and breaker.wait and self._both_served(pair, then):
                del self._unreported[pair]
                breaker.reported = True
                log.warning(
                    "Hand-offs from %s to %s fail, though each works with other workers (%s). "
                    "The pair is avoided, and tried again now and then",
                    *(address.url for address in pair),
                    breaker.cause,
                )

    def _pair_failed(self, pair: Pair, failure: LegFailed, now: float) -> None:
        breaker = self._pairs.failed(pair, str(failure), now)
        if not breaker.reported:
            self._unreported.setdefault(pair, self._successes(pair))
        # Other errors seldom come from the hand-off, so it takes several.
        if failure.kind is Kind.TRANSFER or breaker.failures >= self._settings.unhealthy_threshold:
            self._pairs.avoid(pair, self._settings.health_interval, now)

    def _pair_served(self, pair: Pair) -> None:
        breaker = self._pairs.breakers.pop(pair, None)
        if breaker is not None and breaker.reported:
            log.info("Hand-offs from %s to %s work again", *(address.url for address in pair))

    def _successes(self, pair: Pair) -> list[int]:
        return [self._workers[address].successes for address in pair]

    def _both_served(self, pair: Pair, then: list[int]) -> bool:
        return all(now > before for now, before in zip(self._successes(pair), then, strict=True))
