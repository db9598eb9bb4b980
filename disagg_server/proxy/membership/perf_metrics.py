"""`/perf_metrics`: our times for each hand-off, joined with those that its two workers recorded."""

import asyncio
import logging
from collections import OrderedDict, deque
from collections.abc import Iterable
from contextlib import suppress
from time import monotonic
from typing import Any

import httpx
import msgspec
from msgspec import Raw

from disagg_server.common.core.fields import BAD_JSON, split_array
from disagg_server.proxy.telemetry.timings import Entry

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
# A worker may record a request only after it has replied, so we wait this long for the record.
_PATIENCE_SECONDS = 5
_MAX_BYTES = 256 << 20


class _Clock(msgspec.Struct):
    receive_ts: float
    transmit_ts: float


class _RecordId(msgspec.Struct):
    ctx_request_id: int | str


class PerfMetrics:
    """Collects the workers' timing records, and matches them to the proxy's by hand-off id."""

    def __init__(self, http: httpx.AsyncClient, max_requests: int) -> None:
        self._http = http
        self._waiting: deque[tuple[float, Entry]] = deque(maxlen=max_requests)
        # Reading removes records from a worker, so those of unfinished requests are kept here, by
        # worker and hand-off id. A worker in both roles can have two for one id, in leg order.
        self._worker_records: OrderedDict[tuple[str, str], list[Raw]] = OrderedDict()
        self._max_worker_records = 4 * max_requests
        self._lock = asyncio.Lock()

    async def sync_clock(self, url: str) -> None:
        """Have a worker shift its times onto our clock. One that cannot is left as it is."""
        route = url + "/steady_clock_offset"
        with suppress(httpx.HTTPError, ValueError, *BAD_JSON):
            sent = monotonic()
            clock = msgspec.json.decode(await self._get(route), type=_Clock)
            ahead = (clock.receive_ts - sent + clock.transmit_ts - monotonic()) / 2
            await self._http.post(route, json={"offset": -ahead}, timeout=_TIMEOUT_SECONDS)

    async def join(self, entries: Iterable[Entry]) -> list[dict[str, Any]]:
        """Return each request once, with null for a worker that kept no record of it."""
        async with self._lock:
            now = monotonic()
            self._waiting.extend((now, entry) for entry in entries)
            urls = list({url for _, entry in self._waiting for url in entry[:2]})
            answers = await asyncio.gather(*map(self._drain, urls))
            recording = {url for url, records in zip(urls, answers, strict=True) if records}
            joined, waiting = [], list(self._waiting)
            self._waiting.clear()
            for since, entry in waiting:
                keys = [(url, str(entry.ctx_request_id)) for url in entry[:2]]
                late = any(
                    key[0] in recording and len(self._worker_records.get(key, ())) < keys.count(key)
                    for key in keys
                )
                if late and now - since < _PATIENCE_SECONDS:
                    self._waiting.append((since, entry))
                else:
                    joined.append(_joined(entry, *map(self._take, keys)))
            excess = sum(map(len, self._worker_records.values())) - self._max_worker_records
            while excess > 0:
                excess -= len(self._worker_records.popitem(last=False)[1])
            return joined

    def _take(self, key: tuple[str, str]) -> Raw | None:
        records = self._worker_records.get(key)
        if records is None:
            return None
        if len(records) == 1:
            del self._worker_records[key]
        return records.pop(0)

    async def _drain(self, url: str) -> bool:
        """Fetch a worker's records. Returns whether the worker keeps such records at all."""
        try:
            records = split_array(await self._get(url + "/perf_metrics"))
        except (httpx.HTTPStatusError, msgspec.ValidationError):
            return False
        except (httpx.HTTPError, ValueError, *BAD_JSON) as error:
            log.warning("The worker %s gave no /perf_metrics: %s", url, type(error).__name__)
            return True
        for record in records:
            with suppress(*BAD_JSON):
                # Kept as raw JSON, so that deep nesting or a huge number cannot fail to encode.
                id = msgspec.json.decode(str(record, "utf-8"), type=_RecordId).ctx_request_id
                self._worker_records.setdefault((url, str(id)), []).append(record.copy())
        return True

    async def _get(self, url: str) -> bytes:
        headers, body = {"accept-encoding": "identity"}, bytearray()
        async with self._http.stream("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS) as got:
            async for piece in got.raise_for_status().aiter_raw():
                body += piece
                if len(body) > _MAX_BYTES:
                    raise ValueError("the reply is too large")
        return bytes(body)


def _joined(entry: Entry, context: object, generation: object) -> dict[str, Any]:
    return {
        "ctx_server": entry.ctx_server,
        "gen_server": entry.gen_server,
        "disagg_server_arrival_time": entry.arrived_at,
        "disagg_server_first_token_time": entry.first_token_at,
        "ctx_perf_metrics": context,
        "gen_perf_metrics": generation,
    }
