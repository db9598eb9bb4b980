"""`/perf_metrics`: our times for each hand-off, joined with those that its two workers recorded."""

import asyncio
import logging
from collections import OrderedDict, deque
from collections.abc import Iterable
from contextlib import suppress
from time import monotonic
from typing import Any

import httpx

from disagg_server.telemetry.timings import Entry

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
# A worker may note a request only after its reply. After this long, it never will.
_PATIENCE_SECONDS = 5


class PerfMetrics:
    def __init__(self, http: httpx.AsyncClient, max_requests: int) -> None:
        self._http = http
        self._waiting: deque[tuple[float, Entry]] = deque(maxlen=max_requests)
        # Reading takes a worker's records away, so those of unfinished requests wait here.
        self._theirs: OrderedDict[tuple[str, str, str], object] = OrderedDict()
        self._max_theirs = 4 * max_requests
        self._lock = asyncio.Lock()

    async def sync_clock(self, url: str) -> None:
        """Have a worker shift its times onto our clock. One that cannot is left as it is."""
        route = url + "/steady_clock_offset"
        with suppress(httpx.HTTPError, ValueError, KeyError, TypeError):
            sent = monotonic()
            said = (await self._http.get(route, timeout=_TIMEOUT_SECONDS)).json()
            ahead = (said["receive_ts"] - sent + said["transmit_ts"] - monotonic()) / 2
            await self._http.post(route, json={"offset": -ahead}, timeout=_TIMEOUT_SECONDS)

    async def join(self, entries: Iterable[Entry]) -> list[dict[str, Any]]:
        """Each entry is given out once, with null for a worker that kept no record of it."""
        async with self._lock:
            now = monotonic()
            self._waiting.extend((now, entry) for entry in entries)
            urls = list({url for _, entry in self._waiting for url in entry[:2]})
            recording = {
                u
                for u, r in zip(urls, await asyncio.gather(*map(self._drain, urls)), strict=True)
                if r
            }
            joined, waiting = [], list(self._waiting)
            self._waiting.clear()
            for since, entry in waiting:
                keys = _keys(entry)
                late = any(key[0] in recording and key not in self._theirs for key in keys)
                if late and now - since < _PATIENCE_SECONDS:
                    self._waiting.append((since, entry))
                else:
                    joined.append(_joined(entry, *(self._theirs.pop(key, None) for key in keys)))
            while len(self._theirs) > self._max_theirs:
                self._theirs.popitem(last=False)
            return joined

    async def _drain(self, url: str) -> bool:
        """Says whether the worker has such records at all."""
        try:
            reply = await self._http.get(url + "/perf_metrics", timeout=_TIMEOUT_SECONDS)
            records = reply.json() if reply.status_code == 200 else None
        except (httpx.HTTPError, ValueError) as error:
            log.warning("The worker %s gave no /perf_metrics: %s", url, type(error).__name__)
            return True
        if not isinstance(records, list):
            return False
        for record in records:
            if isinstance(record, dict):
                id = str(record.get("ctx_request_id"))
                # A mixed worker can have both legs of one hand-off, in their order.
                for leg in ("ctx", "gen") if (url, "ctx", id) not in self._theirs else ("gen",):
                    self._theirs[url, leg, id] = record
        return True


def _keys(entry: Entry) -> list[tuple[str, str, str]]:
    id = str(entry.ctx_request_id)
    return [(entry.ctx_server, "ctx", id), (entry.gen_server, "gen", id)]


def _joined(entry: Entry, context: object, generation: object) -> dict[str, Any]:
    return {
        "ctx_server": entry.ctx_server,
        "gen_server": entry.gen_server,
        "disagg_server_arrival_time": entry.arrived_at,
        "disagg_server_first_token_time": entry.first_token_at,
        "ctx_perf_metrics": context,
        "gen_perf_metrics": generation,
    }
