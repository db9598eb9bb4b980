"""The cap on requests in flight, and the queue in front of it."""

import asyncio
from time import monotonic
from typing import NamedTuple

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.open_files import ShortageLog
from disagg_server.common.core.tenant import Tenant
from disagg_server.proxy.admission.refusals import Refusals
from disagg_server.proxy.routing.request import BYTES_PER_TOKEN
from disagg_server.proxy.scheduling.fair_queue import OUTPUT_PRICE, FairQueue


class _Waiter(NamedTuple):
    outcome: asyncio.Future[ApiError | None]  # None: it has a slot
    size: int  # of its body


class Admission:
    """Concurrency slots, for all models together. A freed slot goes to the next in line."""

    def __init__(self, settings: ProxySettings, refusals: Refusals) -> None:
        self.in_flight = 0
        self._limit = self._configured_limit = settings.max_concurrent_requests
        self._max_queued = settings.max_queued_requests
        self._timeout = min(settings.queue_timeout, settings.request_timeout)
        self._refusals = refusals
        self._shortage = ShortageLog()
        self._queue = FairQueue[_Waiter]()

    @property
    def queued(self) -> int:
        return len(self._queue)

    def configure(self, settings: ProxySettings) -> None:
        """Take the limits of a reloaded config. Follow this with `resize`."""
        self._configured_limit = settings.max_concurrent_requests
        self._timeout = min(settings.queue_timeout, settings.request_timeout)

    def resize(self, limit: int, max_queued: int) -> None:
        """Set both limits to what the open files allow."""
        self._limit, self._max_queued = limit, max_queued
        while self._queue and self.enter():
            self.leave()  # which passes the new slot on

    def check_room(self, tenant: Tenant) -> None:
        """Raises a 429 if a request could neither start, nor queue, nor displace another."""
        if (
            self.in_flight >= self._limit
            and self._is_full()
            and self._queue.displaced_by(tenant) is None
        ):
            raise self._full()

    def enter(self) -> bool:
        """Take a slot if one is free. Whoever has one must `leave`."""
        if self.in_flight >= self._limit:
            return False
        self.in_flight += 1
        return True

    async def wait(self, tenant: Tenant, size: int) -> None:
        """Queue for a slot, after `enter` has failed. `size` is that of the request's body."""
        if self._is_full():
            if (displaced := self._queue.displaced_by(tenant)) is None:
                raise self._full()
            self._queue.discard(*displaced)
            if not displaced[1].outcome.done():
                displaced[1].outcome.set_result(self._full())
        waiter = _Waiter(outcome := asyncio.get_running_loop().create_future(), size)
        self._queue.push(tenant, waiter, monotonic())
        try:
            async with asyncio.timeout(self._timeout):
                refusal = await outcome
        except BaseException as error:
            self._queue.discard(tenant, waiter)
            if outcome.done() and not outcome.cancelled() and outcome.result() is None:
                self.leave()  # it got a slot in the same moment
            if isinstance(error, TimeoutError):
                raise self._refusals.refuse(
                    "queue_timeout",
                    f"The server had no room for {self._timeout:g} s. Try again shortly.",
                ) from None
            raise
        if refusal is not None:
            raise refusal

    def leave(self) -> None:
        queue = self._queue
        while queue.size and self.in_flight <= self._limit:  # `resize` may have lowered it
            tenant = queue.next_tenant(monotonic())
            waiter = queue.head(tenant)
            assert waiter is not None
            queue.serve(tenant, waiter, waiter.size / BYTES_PER_TOKEN)
            if not waiter.outcome.done():
                waiter.outcome.set_result(None)
                return
        self.in_flight -= 1

    def charge_output(self, tenant: Tenant, tokens: int) -> None:
        """A request has ended. Its answer counts towards its tenant's share while others wait."""
        if self._queue.size:
            self._queue.charge(tenant, OUTPUT_PRICE * tokens)

    def _is_full(self) -> bool:
        return self.in_flight >= self._limit and len(self._queue) >= self._max_queued

    def _full(self) -> ApiError:
        if self._limit < self._configured_limit:
            self._shortage.warn(f"requests beyond {self._limit} at once get a 429")
            return self._refusals.out_of_files()
        message = "The server has too many requests. Try again shortly."
        return self._refusals.refuse("queue_full", message)
