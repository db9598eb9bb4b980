"""Requests' deadlines and heartbeats, kept by one timer for all of them."""

import asyncio
from typing import Any, Self

from msgspec import Struct

from disagg_server.common.clock import Clock
from disagg_server.common.core.errors import ApiError
from disagg_server.proxy.pipeline.downstream import Recipient

# The time between ticks, as a share of the shorter limit. A limit may be noticed two ticks late.
_PRECISION = 0.05
_MIN_INTERVAL, _MAX_INTERVAL = 0.001, 1.0  # uvloop would round less to 0, and spin


class Watchdog(Struct, eq=False):
    """Turns a silence of `timeout` seconds into a 504, by cancelling the task inside it."""

    _watched: set["Watchdog"]
    _client: Recipient
    _task: asyncio.Task[Any]
    _timeout: float
    _heartbeat: float | None
    _active_at: float
    _beat_at: float = 0.0
    expired: bool = False
    _error: ApiError | None = None

    def __enter__(self) -> Self:
        self._watched.add(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._watched.discard(self)
        error, self._error = self._error, None
        if error and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise error

    def abort(self, error: ApiError) -> None:
        """End the request with this error."""
        self._watched.discard(self)
        if self._error is None:
            self._error = error
            self._task.cancel()

    def suspend(self) -> None:
        """While the request is queued. A heartbeat would send the 200, and so rule out a 429."""
        self._watched.discard(self)

    def restart(self, now: float) -> None:
        self._active_at = now
        self._watched.add(self)

    def check(self, now: float) -> None:
        client, active_at = self._client, self._active_at
        if client.active:
            client.active, self._active_at = False, now
        elif now >= active_at + self._timeout:
            self.expired = True
            late = "The client read nothing" if client.paused else "No worker answered"
            self.abort(ApiError(504, f"{late} for {self._timeout:g} s.", code="timeout"))
        elif self._heartbeat and now >= max(active_at, self._beat_at) + self._heartbeat:
            self._beat_at = now
            if not client.paused:
                client.heartbeat()
                client.active = False  # a heartbeat is no sign of life from a worker


class Watchdogs:
    """The watchdogs of all running requests. Their timer runs only while there are any."""

    def __init__(self, timeout: float, heartbeat: float | None, clock: Clock) -> None:
        self._clock = clock
        self._timeout = timeout
        self._heartbeat = heartbeat
        interval = _PRECISION * min(timeout, heartbeat or timeout)
        self._interval = min(max(interval, _MIN_INTERVAL), _MAX_INTERVAL)
        self._watched: set[Watchdog] = set()
        self._ticking = False

    def watch(self, client: Recipient, stream: bool) -> Watchdog:
        """For a `with` block in the request's own task."""
        task = asyncio.current_task()
        assert task is not None
        if not self._ticking:
            self._tick_later()
        heartbeat = self._heartbeat if stream else None
        return Watchdog(self._watched, client, task, self._timeout, heartbeat, self._clock.time())

    def resume(self, watchdog: Watchdog) -> None:
        """Undo its `suspend`."""
        if not self._ticking:
            self._tick_later()
        watchdog.restart(self._clock.time())

    def _tick_later(self) -> None:
        self._ticking = True
        self._clock.call_at(self._clock.time() + self._interval, self._tick)

    def _tick(self) -> None:
        self._ticking = False
        if self._watched:
            self._tick_later()
        now = self._clock.time()
        for watchdog in list(self._watched):
            watchdog.check(now)
