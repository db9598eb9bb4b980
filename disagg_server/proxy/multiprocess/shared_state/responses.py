"""Stored responses, kept in the store for all replicas, and in the replica that wrote them."""

import asyncio
import hmac
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from disagg_server.common.background import Background
from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.errors import ApiError
from disagg_server.proxy.endpoints.responses.store import MAX_CALL_BYTES, ResponseStore, too_large
from disagg_server.proxy.multiprocess.shared_state.connection import (
    STORE_ERRORS,
    TIMEOUT_SECONDS,
    Connection,
)
from disagg_server.proxy.multiprocess.shared_state.key_derivation import derive
from disagg_server.proxy.multiprocess.shared_state.records import RecordReader, as_record

log = logging.getLogger(__name__)

_ENTRY_BYTES = 512  # what the store spends on an entry, besides its value
_MAX_CALLS = 8  # each takes a connection
_MAX_OWNERS = 16384
_PUT_SECONDS = 1.0  # that the end of an answer waits for the store

# In each script, KEYS[1] orders the entries by their last use, and KEYS[2] has their sizes and
# the total. The other KEYS are entries. ARGV[1] is their time to live, in ms.
_COMMON = """
local order, sizes, ttl = KEYS[1], KEYS[2], ARGV[1]
local time = redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000
local function remove(key)
  local size = redis.call('HGET', sizes, key)
  if size then redis.call('HINCRBY', sizes, 'total', '-' .. size) end
  redis.call('HDEL', sizes, key)
  redis.call('ZREM', order, key)
  redis.call('UNLINK', key)
end
local function keep_index()
  redis.call('PEXPIRE', order, ttl)
  redis.call('PEXPIRE', sizes, ttl)
end
local function touch_entries()
  for i = 3, #KEYS do
    redis.call('PEXPIRE', KEYS[i], ttl)
    redis.call('ZADD', order, 'XX', now, KEYS[i])
  end
  keep_index()
end
"""
# ARGV[2]: the most bytes in all. ARGV[3]: those of an entry's overhead. Then the values.
_PUT = f"""{_COMMON}
if redis.call('EXISTS', order, sizes) < 2 then redis.call('UNLINK', order, sizes) end
for i = 3, #KEYS do
  remove(KEYS[i])
  local size = #ARGV[i + 1] + ARGV[3]
  redis.call('SET', KEYS[i], ARGV[i + 1], 'PX', ttl)
  redis.call('ZADD', order, now, KEYS[i])
  redis.call('HSET', sizes, KEYS[i], size)
  redis.call('HINCRBY', sizes, 'total', size)
end
local expired = redis.call('ZRANGEBYSCORE', order, '-inf', now - ttl, 'LIMIT', 0, 1000)
for _, key in ipairs(expired) do remove(key) end
while tonumber(redis.call('HGET', sizes, 'total')) > tonumber(ARGV[2]) do
  local oldest = redis.call('ZRANGE', order, 0, 0)[1]
  if not oldest then break end
  remove(oldest)
end
keep_index()
"""
# ARGV[2]: the most bytes to return. Beyond that, the reply is nil.
_GET = f"""{_COMMON}
local size, values = 0, {{}}
for i = 3, #KEYS do size = size + redis.call('STRLEN', KEYS[i]) end
if size > tonumber(ARGV[2]) then return false end
for i = 3, #KEYS do values[i - 2] = redis.call('GET', KEYS[i]) end
touch_entries()
return values
"""
_TOUCH = f"{_COMMON} touch_entries()"
_DELETE = f"{_COMMON} for i = 3, #KEYS do remove(KEYS[i]) end"


class DeleteCopies(NamedTuple):
    """Asks the other replicas to delete their own copies of entries."""

    pseudonym: bytes
    keys: Sequence[str]


class SharedResponses:
    """A `ResponseStore`. With its own copies, a replica continues its responses in an outage.

    An owner is a fast hash of an API key, so the store sees only a pseudonym that is slow to make.
    """

    def __init__(
        self,
        settings: ProxySettings,
        copies: ResponseStore,
        store: Connection,
        reader: RecordReader,
        ask_others: Callable[[DeleteCopies], Awaitable[object]],
    ) -> None:
        self._max_bytes = settings.response_store_bytes
        self._ttl_ms = max(int(settings.response_store_ttl * 1000), 1)
        self._copies = copies
        self._store = store
        self._reader = reader
        self._ask_others = ask_others
        self._pseudonyms: OrderedDict[tuple[str, bytes], bytes] = OrderedDict()  # by owner and salt
        self._deriving = asyncio.Lock()  # so that new owners take at most one core
        self._slots = asyncio.Semaphore(_MAX_CALLS)
        self._tasks = Background()
        self._has_warned = False

    async def put(self, owner: str, entries: Mapping[str, bytes]) -> None:
        await self._copies.put(owner, entries)
        size = sum(len(value) + _ENTRY_BYTES for value in entries.values())
        if entries and size <= self._max_bytes and not self._store.problem:
            await asyncio.wait([self._tasks.start(self._put(owner, entries))], timeout=_PUT_SECONDS)

    async def get(self, owner: str, keys: Sequence[str]) -> list[bytes | None]:
        values = await self._copies.get(owner, keys)
        if None not in values:  # the store must learn of the use, but nobody waits for that
            self._tasks.start(self._try(_TOUCH, owner, keys))
            return values
        with suppress(*STORE_ERRORS):
            if (records := await self._run(_GET, owner, keys, MAX_CALL_BYTES)) is None:
                raise too_large()
            for index, record in enumerate(records):
                if values[index] is None and record is not None:
                    values[index] = self._reader.content(record)
        if sum(len(value) for value in values if value) > MAX_CALL_BYTES:
            raise too_large()
        return values

    async def delete(self, owner: str, keys: Sequence[str]) -> None:
        try:
            await self._run(_DELETE, owner, keys)
        except STORE_ERRORS:
            problem = "Nothing was deleted, since the store of responses is away. Try again soon."
            raise ApiError(503, problem, code="not_ready") from None
        await self._copies.delete(owner, keys)
        await self._ask_others(DeleteCopies(await self._pseudonym(owner), keys))

    async def delete_copies(self, asked: DeleteCopies) -> bool:
        for owner in [key[0] for key, its in self._pseudonyms.items() if its == asked.pseudonym]:
            await self._copies.delete(owner, asked.keys)
        return True

    async def aclose(self) -> None:
        await self._tasks.close(0)

    async def _put(self, owner: str, entries: Mapping[str, bytes]) -> None:
        records = map(as_record, entries.values())
        await self._try(_PUT, owner, list(entries), self._max_bytes, _ENTRY_BYTES, *records)

    async def _try(self, script: str, owner: str, keys: Sequence[str], *arguments: object) -> None:
        with suppress(*STORE_ERRORS):
            await self._run(script, owner, keys, *arguments)

    async def _run(self, script: str, owner: str, keys: Sequence[str], *arguments: object) -> Any:
        """Raises one of `STORE_ERRORS`."""
        store = self._store
        if store.problem:
            raise ConnectionError(store.problem)
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                pseudonym = await self._pseudonym(owner)
                # Hashed, since a client chooses the ids that it asks for, and their length.
                hashes = (hmac.digest(pseudonym, key.encode(), "sha256").hex() for key in keys)
                names = [store.key(f"responses:{name}") for name in ("order", "sizes", *hashes)]
                async with self._slots:
                    command = ("EVAL", script, len(names), *names, self._ttl_ms, *arguments)
                    reply = await store.call(*command)
        except STORE_ERRORS as error:
            if not self._has_warned:
                log.warning("Stored responses could not be shared: %s", store.explain(error))
            self._has_warned = True
            raise
        self._has_warned &= script is not _PUT  # a store that is full still answers reads
        return reply

    async def _pseudonym(self, owner: str) -> bytes:
        known, key = self._pseudonyms, (owner, self._store.salt)
        if key not in known:
            async with self._deriving:
                if key not in known:
                    known[key] = await derive(owner, "owner", self._store.prefix, salt=key[1])
                    if len(known) > _MAX_OWNERS:
                        known.popitem(last=False)
        known.move_to_end(key)
        return known[key]
