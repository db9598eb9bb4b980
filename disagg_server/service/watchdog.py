"""A request's one timer, which keeps its deadline and sends its heartbeats."""

import asyncio
from time import monotonic
from typing import Any, Self

from disagg_server.core import sse
from disagg_server.core.errors import ApiError
from disagg_server.service.downstream import Downstream

# The event loop's timers count whole milliseconds, and may fire that much early.
_SLACK = 0.002


class Watchdog:
    """Turns a silence of `timeout` seconds into a 504, by cancelling the task inside it.

    A chunk only notes its time. The timer finds that out when it fires, and sets itself again.
    """

    __slots__ = ("_beat_at", "_client", "_heartbeat", "_task", "_timeout", "_timer", "expired")

    _task: asyncio.Task[Any]
    _timer: asyncio.TimerHandle

    def __init__(self, client: Downstream, timeout: float, heartbeat: float | None) -> None:
        self._client = client
        self._timeout = timeout
        self._heartbeat = timeout if heartbeat is None else min(heartbeat, timeout)
        self._beat_at = 0.0
        self.expired = False

    def __enter__(self) -> Self:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._client.active_at = monotonic()
        self._timer = task.get_loop().call_later(self._heartbeat, self._check)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._timer.cancel()
        if self.expired and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            late = "The client read nothing" if self._client.paused else "No worker answered"
            raise ApiError(504, f"{late} for {self._timeout:g} s.", code="timeout")

    def _check(self) -> None:
        client, now = self._client, monotonic() + _SLACK
        active_at = client.active_at
        if now >= active_at + self._timeout:
            self.expired = True
            self._task.cancel()
            return
        if now >= max(active_at, self._beat_at) + self._heartbeat:
            self._beat_at = now
            if not client.paused:
                client.write(sse.HEARTBEAT)
                client.active_at = active_at  # a heartbeat is no sign of life from a worker
        due = min(active_at + self._timeout, max(active_at, self._beat_at) + self._heartbeat)
        self._timer = self._task.get_loop().call_later(due - now + _SLACK, self._check)
