"""The other processes, of `num_workers` and of other replicas, as the quotas see them.

All reports are relayed in one order, so every process agrees on whose claim came first.
"""

import asyncio
from collections import deque
from collections.abc import Callable

from disagg_server.proxy.multiprocess.messages import SharedState, Spending
from disagg_server.proxy.tenants.quotas import Quotas

_REPORT_SECONDS = 0.25  # while no tenant is near a limit
# If the supervisor is this slow, a process decides by what it knows.
_SYNC_SECONDS = 1.0

_Waiters = list[Callable[[], None]]


class QuotaPeers:
    """The quotas' `Peers`. One report serves a whole turn of the event loop."""

    def __init__(
        self,
        quotas: Quotas,
        send: Callable[[Spending], None],
        replica: str,
        number: int,
        processes: int,
    ) -> None:
        quotas.peers, quotas.replica = self, replica
        self.count = self._siblings = processes - 1
        self._quotas = quotas
        self._publish = send
        self._name = replica, number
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

    def on_spending(self, spending: Spending) -> None:
        if (peer := (spending.replica, spending.number)) != self._name:
            self._quotas.merge(peer, spending.usage, urgent=spending.is_awaited)
        elif spending.is_awaited and self._sent:  # or else it is of the process that we replace
            waiters, timer = self._sent.popleft()
            timer.cancel()
            _wake(waiters)

    def on_state(self, state: SharedState) -> None:
        """Report every account too, for replicas that are new or have lost a report."""
        heard = follow_replicas(self._quotas, state)
        others = (each.heartbeat.processes for each in state.replicas if each.name in heard)
        self.count = self._siblings + sum(max(processes, 1) for processes in others)
        if self.count and self._quotas.accounts:
            self._quotas.report_all()

    def _send(self) -> None:
        waiters, self._waiters, self._due, self._is_urgent = self._waiters, [], None, False
        if waiters:
            self._sent.append((waiters, self._loop.call_later(_SYNC_SECONDS, _wake, waiters)))
        self._publish(Spending(*self._name, self._quotas.take_usage(), bool(waiters)))


def follow_replicas(quotas: Quotas, state: SharedState) -> set[str]:
    """Returns the other replicas whose reports arrive."""
    if not state.shares_quotas:
        quotas.share_with(set(), state.count)
        return set()
    heard = {each.name for each in state.replicas} - {state.name}
    quotas.share_with(heard, 1)
    return heard


def _wake(waiters: _Waiters) -> None:
    for done in waiters:
        done()
    waiters.clear()
