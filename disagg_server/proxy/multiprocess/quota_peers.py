"""The other processes of `num_workers`, as the quotas see them.

The supervisor relays all reports in one order, so every process agrees on whose claim came first.
"""

import asyncio
from collections import deque
from collections.abc import Callable

from disagg_server.proxy.multiprocess.link import Link
from disagg_server.proxy.multiprocess.messages import Spending
from disagg_server.proxy.tenants.quotas import Quotas

_REPORT_SECONDS = 0.25  # while no tenant is near a limit
# If the supervisor is this slow, a process decides by what it knows.
_SYNC_SECONDS = 1.0

_Waiters = list[Callable[[], None]]


class QuotaPeers:
    """`Peers` over the link to the supervisor. One report serves a whole turn of the event loop."""

    def __init__(self, quotas: Quotas, link: Link, number: int, processes: int) -> None:
        self.count = processes - 1
        self._quotas = quotas
        self._link = link
        self._number = number
        self._loop = asyncio.get_running_loop()
        self._due: asyncio.Handle | None = None
        self._is_urgent = False
        self._waiters: _Waiters = []  # for the next report
        self._sent: deque[tuple[_Waiters, asyncio.TimerHandle]] = deque()

    def report(self, urgent: bool) -> None:
        if urgent and not self._is_urgent:
            if self._due is not None:
                self._due.cancel()
            self._due, self._is_urgent = self._loop.call_soon(self._send), True
        elif self._due is None:
            self._due = self._loop.call_later(_REPORT_SECONDS, self._send)

    def sync(self, done: Callable[[], None]) -> None:
        self._waiters.append(done)
        self.report(True)

    def on_relayed(self) -> None:
        waiters, timer = self._sent.popleft()
        timer.cancel()
        _wake(waiters)

    def _send(self) -> None:
        waiters, self._waiters, self._due, self._is_urgent = self._waiters, [], None, False
        self._link.send(Spending(self._number, self._quotas.take_totals(), bool(waiters)))
        if waiters:
            self._sent.append((waiters, self._loop.call_later(_SYNC_SECONDS, _wake, waiters)))


def _wake(waiters: _Waiters) -> None:
    for done in waiters:
        done()
    waiters.clear()
