"""The replicas that this one knows of, by their heartbeats. No I/O."""

import logging
from collections.abc import Iterator

from disagg_server.proxy.multiprocess.messages import Heartbeat, ReplicaStatus

log = logging.getLogger(__name__)

_LOST_SECONDS = 600  # for how long a lost replica is reported, as a lost worker is


class Roster:
    """The other replicas. Silence counts against one only while we could have heard it."""

    def __init__(self, expiry: float) -> None:
        self._expiry = expiry
        self._heard: dict[str, tuple[Heartbeat, float]] = {}
        self._listening_since = 0.0
        # Those that went silent, with when each was last heard. A replica that joined after that
        # replaces one of them, even if it came before the silence was noticed.
        self.lost: dict[str, float] = {}
        self._joined_at: dict[str, float] = {}  # of those that have replaced none

    def __iter__(self) -> Iterator[str]:
        return iter(self._heard)

    def __contains__(self, name: str) -> bool:
        return name in self._heard

    def __len__(self) -> int:
        return len(self._heard)

    def listen(self, now: float) -> None:
        """The store is back."""
        self._listening_since = now

    def hear(self, name: str, heartbeat: Heartbeat, now: float) -> bool:
        """Returns whether that replica is new."""
        before, self._heard[name] = self._heard.get(name), (heartbeat, now)
        if before is None:
            log.info("The replica %r has joined, which makes %d", name, len(self) + 1)
            if self.lost.pop(name, None) is None:
                self._joined_at[name] = now
        return before is None

    def drop(self, name: str, how: str, level: int = logging.INFO) -> None:
        self._joined_at.pop(name, None)
        if self._heard.pop(name, None) is not None:
            log.log(level, "The replica %r has %s, which leaves %d", name, how, len(self) + 1)

    def expire(self, now: float) -> None:
        for name, (_, heard_at) in list(self._heard.items()):
            if now - max(heard_at, self._listening_since) > self._expiry:
                self.drop(name, "gone silent", logging.WARNING)
                self.lost[name] = heard_at
        for name, heard_at in list(self.lost.items()):
            later = (each for each, joined_at in self._joined_at.items() if joined_at > heard_at)
            if successor := next(later, None):
                del self._joined_at[successor]
            if successor or now - heard_at > _LOST_SECONDS:
                del self.lost[name]

    def current(self) -> dict[str, Heartbeat]:
        """The heartbeats that have come since the store was last away."""
        heard = self._heard.items()
        return {name: heartbeat for name, (heartbeat, at) in heard if at >= self._listening_since}

    def statuses(self, now: float) -> Iterator[ReplicaStatus]:
        for name, (heartbeat, heard_at) in self._heard.items():
            yield ReplicaStatus(name, now - heard_at, heartbeat)
