"""Where responses are kept: a cache of bytes by owner and key, which may forget any entry."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Protocol

from disagg_server.common.clock import Clock
from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.errors import ApiError

MAX_CALL_BYTES = 32 << 20  # of the values in one `put` or `get`

_ENTRY_BYTES = 320  # what Python spends on an entry, besides its value


class ResponseStore(Protocol):
    """No `owner` can see another's entries. An owner is an opaque name, and never a secret."""

    async def put(self, owner: str, entries: Mapping[str, bytes]) -> None:
        """Once this returns, every process that shares the store can read the entries."""

    async def get(self, owner: str, keys: Sequence[str]) -> list[bytes | None]:
        """None for each missing key. Raises `too_large` if the values pass `MAX_CALL_BYTES`."""

    async def delete(self, owner: str, keys: Sequence[str]) -> None: ...


def too_large() -> ApiError:
    problem = f"The stored items that the request names are larger than {MAX_CALL_BYTES} bytes."
    return ApiError(413, problem, code="body_too_large")


class MemoryStore:
    """A `ResponseStore` in this process. The entry that was used longest ago goes first."""

    def __init__(self, settings: ProxySettings, clock: Clock) -> None:
        self.size = 0
        self._max_bytes = settings.response_store_bytes
        self._ttl = settings.response_store_ttl  # from when an entry was last written or read
        self._clock = clock
        self._entries: OrderedDict[tuple[str, str], tuple[float, bytes]] = OrderedDict()
        self._sweep_scheduled = False

    async def put(self, owner: str, entries: Mapping[str, bytes]) -> None:
        if sum(len(value) + _ENTRY_BYTES for value in entries.values()) > self._max_bytes:
            return  # it would push out everything else, and then itself
        expires_at = self._clock.time() + self._ttl
        for key, value in entries.items():
            self._remove((owner, key))
            self._entries[owner, key] = expires_at, value
            self.size += len(value) + _ENTRY_BYTES
        self._evict()

    async def get(self, owner: str, keys: Sequence[str]) -> list[bytes | None]:
        self._evict()
        expires_at = self._clock.time() + self._ttl
        values: list[bytes | None] = []
        for key in keys:
            _, value = self._entries.pop((owner, key), (0, None))
            if value is not None:
                self._entries[owner, key] = expires_at, value
            values.append(value)
        if sum(len(value) for value in values if value) > MAX_CALL_BYTES:
            raise too_large()
        return values

    async def delete(self, owner: str, keys: Sequence[str]) -> None:
        for key in keys:
            self._remove((owner, key))

    def _remove(self, key: tuple[str, str]) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self.size -= len(entry[1]) + _ENTRY_BYTES

    def _evict(self) -> None:
        """A timer does this too, so that an idle proxy keeps no prompt beyond its time."""
        now = self._clock.time()
        while self._entries:
            key, (expires_at, _) = next(iter(self._entries.items()))
            if expires_at > now and self.size <= self._max_bytes:
                if not self._sweep_scheduled:
                    self._sweep_scheduled = True
                    self._clock.call_at(max(expires_at, now + 1), self._sweep)
                return
            self._remove(key)

    def _sweep(self) -> None:
        self._sweep_scheduled = False
        self._evict()
