"""The replicas that this one knows of, by their heartbeats. No I/O."""

import logging
from collections.abc import Iterator

from disagg_server.proxy.multiprocess.messages import Heartbeat, ReplicaStatus

log = logging.getLogger(__name__)


class Roster:
    """The other replicas. Silence counts against one only while we could have heard it."""

    def __init__(self, expiry: float) -> None:
        self._expiry = expiry
        self._heard: dict[str, tuple[Heartbeat, float]] = {}
        self._listening_since = 0.0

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
        return before is None

    def drop(self, name: str, how: str) -> None:
        if self._heard.pop(name, None) is not None:
            log.info("The replica %r has %s, which leaves %d", name, how, len(self) + 1)

    def expire(self, now: float) -> None:
        for name, (_, heard_at) in list(self._heard.items()):
            if now - max(heard_at, self._listening_since) > self._expiry:
                self.drop(name, "gone silent")

    def statuses(self, now: float) -> Iterator[ReplicaStatus]:
        for name, (heartbeat, heard_at) in self._heard.items():
            yield ReplicaStatus(name, now - heard_at, heartbeat)
