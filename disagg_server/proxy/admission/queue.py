"""The cap on requests in flight, and the queue in front of it."""

import asyncio
from collections import OrderedDict

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.open_files import ShortageLog
from disagg_server.proxy.admission.refusals import Refusals


class Admission:
    """Concurrency slots with a FIFO queue. A freed slot goes straight to the first in the queue."""

    def __init__(self, settings: ProxySettings, refusals: Refusals) -> None:
        self.in_flight = 0
        self._limit = self._configured_limit = settings.max_concurrent_requests
        self._max_queued = settings.max_queued_requests
        self._timeout = min(settings.queue_timeout, settings.request_timeout)
        self._refusals = refusals
        self._shortage = ShortageLog()
        self._queue: OrderedDict[asyncio.Future[None], None] = OrderedDict()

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

    def check_room(self) -> None:
        """Raises a 429 if a request could neither start nor queue."""
        if self.in_flight >= self._limit and len(self._queue) >= self._max_queued:
            if self._limit < self._configured_limit:
                self._shortage.warn(f"requests beyond {self._limit} at once get a 429")
                raise self._refusals.out_of_files()
            raise self._refusals.refuse(
                "queue_full", "The server has too many requests. Try again shortly."
            )

    def enter(self) -> bool:
        """Take a slot if one is free. Whoever has one must `leave`."""
        if self.in_flight >= self._limit:
            return False
        self.in_flight += 1
        return True

    async def wait(self) -> None:
        """Queue for a slot, after `enter` has failed."""
        self.check_room()
        waiter = asyncio.get_running_loop().create_future()
        self._queue[waiter] = None
        try:
            async with asyncio.timeout(self._timeout):
                await waiter
        except BaseException as error:
            self._queue.pop(waiter, None)
            if waiter.done() and not waiter.cancelled():  # it got a slot in the same moment
                self.leave()
            if isinstance(error, TimeoutError):
                raise self._refusals.refuse(
                    "queue_timeout",
                    f"The server had no room for {self._timeout:g} s. Try again shortly.",
                ) from None
            raise

    def leave(self) -> None:
        while self._queue and self.in_flight <= self._limit:  # `resize` may have lowered it
            waiter, _ = self._queue.popitem(last=False)
            if not waiter.done():
                waiter.set_result(None)
                return
        self.in_flight -= 1
