"""The store between simulated replicas: it brings each one's messages to all, after a delay."""

from collections.abc import Sequence
from functools import partial

from disagg_server.common.config.models import Config
from disagg_server.planner.simulator.clock import SimClock
from disagg_server.proxy.routing.replicas.mirror import TICK_SECONDS, Mirror
from disagg_server.proxy.routing.router import Router

DEFAULT_MESSAGE_DELAY = 0.002  # seconds: two hops inside a data centre, and the store's turn


class SimStore:
    """Runs a `Mirror` for each router. They tick only under load, or a replay would never end."""

    def __init__(
        self, config: Config, routers: Sequence[Router], clock: SimClock, delay: float
    ) -> None:
        self.mirrors = [Mirror(config, clock) for _ in routers]
        self._pools = [pool for each in routers for pool in (each.context, each.generation)]
        self._clock = clock
        self._delay = delay
        self._ticking = True
        for mirror, router in zip(self.mirrors, routers, strict=True):
            mirror.add((), router)
            mirror.to_replicas = self._deliver  # they have met before the replay begins
        for mirror in self.mirrors:
            mirror.tick()
        for mirror in self.mirrors:
            mirror.to_replicas = self._publish
        self._ticking = False

    def _publish(self, data: bytes) -> None:
        self._clock.call_at(self._clock.time() + self._delay, partial(self._deliver, data))
        if not self._ticking:
            self._tick_later()

    def _deliver(self, data: bytes) -> None:
        for mirror in self.mirrors:
            mirror.receive(data)

    def _tick_later(self) -> None:
        self._ticking = True
        self._clock.call_at(self._clock.time() + TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        for mirror in self.mirrors:
            mirror.tick()
        self._ticking = False
        if any(worker.in_flight for pool in self._pools for worker in pool.workers):
            self._tick_later()
