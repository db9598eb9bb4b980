"""The built-in cluster store: keys with a time to live, which workers set over HTTP."""

import asyncio
from math import inf
from time import monotonic
from typing import Literal

import msgspec

from disagg_server.common.core.errors import ApiError
from disagg_server.common.registry.members import Member, Report
from disagg_server.common.registry.records import key_prefix, members_of, read_record

_SWEEP_SECONDS = 0.25
_MAX_KEYS = 1 << 14


class StoreCall(msgspec.Struct, frozen=True):
    """One call to the store, as a serving process forwards it to the coordinator."""

    action: Literal["set", "expire", "get", "delete", "get_prefix"]
    key: str
    value: str = ""
    ttl: float = -1  # seconds; with 0 or less the key never expires
    overwrite_if_exists: bool = False
    keys_only: bool = False


class HttpStore:
    """The store's keys. It is also a discovery source, of the workers that register in it."""

    replaces_static = False

    def __init__(self, cluster_name: str) -> None:
        self.expiring = True
        self._prefix = key_prefix(cluster_name)
        self._values: dict[str, str] = {}
        self._expiries: dict[str, float] = {}
        self._records: dict[str, Member | None] = {}
        self._report: Report = lambda _: None

    async def watch(self, report: Report) -> None:
        self._report = report
        report(members_of(self._records))
        swept_at = monotonic()
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            if not self.expiring:
                continue
            # Compare with the previous sweep's time. If this process has stalled, the heartbeats
            # that queued meanwhile are then read before their keys expire.
            self._delete([key for key, due in self._expiries.items() if due <= swept_at])
            swept_at = monotonic()

    def execute(self, call: StoreCall) -> bool | str | dict[str, str] | None:
        key, values = call.key, self._values
        if call.action == "get":
            return values.get(key)
        if call.action == "get_prefix":
            return {k: "" if call.keys_only else v for k, v in values.items() if k.startswith(key)}
        if call.action == "set":
            # Accept a repeated registration: a worker whose heartbeat timed out registers again,
            # and sends no heartbeat until that succeeds.
            again = key in self._records and values[key] == call.value
            if key in values and not (call.overwrite_if_exists or again):
                return False
            self._set(key, call.value)
        elif key not in values:
            return False
        if call.action == "delete":
            self._delete([key])
        else:
            self._expiries[key] = monotonic() + call.ttl if call.ttl > 0 else inf
        return True

    def _set(self, key: str, value: str) -> None:
        if key not in self._values and len(self._values) >= _MAX_KEYS:
            raise ApiError(400, f"The cluster store is full, with {_MAX_KEYS} keys.")
        self._values[key] = value
        if key.startswith(self._prefix):
            self._records[key] = read_record(key, value)
            self._report(members_of(self._records))

    def _delete(self, keys: list[str]) -> None:
        for key in keys:
            del self._values[key], self._expiries[key]
            self._records.pop(key, None)
        if keys:
            self._report(members_of(self._records))
