"""The changes to a prefix cache that nobody has read yet."""

from collections import deque

from disagg_server.worker.cache_events import BlocksRemoved, BlocksStored, CacheChange, CacheEvent

# Limit bytes as well as events, since one event can hold a long prompt. About four million tokens.
MAX_BYTES = 2**24


class EventBuffer:
    """A bounded queue of KV events. When full it drops the oldest, leaving a gap in the ids."""

    def __init__(self, max_events: int) -> None:
        self._max_events = max_events
        self._events: deque[CacheEvent] = deque()
        self._bytes = 0
        self._next_id = 0

    def add(self, change: CacheChange) -> None:
        events = self._events
        events.append(CacheEvent(self._next_id, change))
        self._next_id += 1
        self._bytes += _size(change)
        while len(events) > self._max_events or (self._bytes > MAX_BYTES and len(events) > 1):
            self._bytes -= _size(events.popleft().change)

    def take(self) -> list[CacheEvent]:
        events = list(self._events)
        self._events.clear()
        self._bytes = 0
        return events


def _size(change: CacheChange) -> int:
    if isinstance(change, BlocksStored):
        return 8 * len(change.hashes) + 4 * len(change.tokens) + len(change.cache_salt or "")
    return 8 * len(change.hashes) if isinstance(change, BlocksRemoved) else 0
