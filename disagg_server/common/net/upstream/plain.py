"""The plain transport: httpx, for ruling out the fast one when something looks wrong."""

import asyncio
import ssl
import sys
from collections import defaultdict

import httpx

from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import Headers
from disagg_server.common.core.open_files import ShortageLog
from disagg_server.common.net.upstream.exchange import (
    IDLE_SECONDS,
    Exchange,
    Receiver,
    TransportError,
)
from disagg_server.common.net.write_batch import Pieces


class HttpxTransport:
    """A `Transport` over httpx, with one task for each request."""

    def __init__(self, tls: ssl.SSLContext, headers: Headers, max_reply_bytes: int) -> None:
        self.max_connections = sys.maxsize
        self._shortage = ShortageLog()
        self._tls = tls
        self._headers = headers
        self._max_reply_bytes = max_reply_bytes
        # A pool for each connection. httpx scans a whole pool for every request that it has
        # waiting, which at hundreds of connections takes seconds.
        self._idle: defaultdict[Address, list[httpx.AsyncHTTPTransport]] = defaultdict(list)
        self._running: set[asyncio.Task[None]] = set()

    def send(
        self,
        address: Address,
        path: str,
        headers: Headers,
        body: bytes | Pieces | None,
        *,
        connect_timeout: float,
        receiver: Receiver | None = None,
    ) -> Exchange:
        request = httpx.Request(
            "GET" if body is None else "POST",
            address.url + path,
            headers=[(b"content-type", b"application/json"), *headers, *self._headers],
            content=body if body is None or isinstance(body, bytes) else b"".join(body),
            extensions={"timeout": {"connect": connect_timeout}},
        )
        exchange = Exchange(receiver, self._max_reply_bytes)
        transfer = _Transfer(exchange, self._shortage)
        transfer.task = asyncio.create_task(self._carry(address, transfer, request))
        self._running.add(transfer.task)
        transfer.task.add_done_callback(self._running.discard)
        exchange.attach(transfer)
        return exchange

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        for idle in self._idle.values():
            while idle:
                await idle.pop().aclose()

    async def _carry(self, address: Address, transfer: "_Transfer", request: httpx.Request) -> None:
        idle = self._idle[address]
        limits = httpx.Limits(max_connections=None, keepalive_expiry=IDLE_SECONDS)
        if not idle:
            await self._make_room()
        pool = idle.pop() if idle else httpx.AsyncHTTPTransport(verify=self._tls, limits=limits)
        try:
            await transfer.run(pool, request)
        finally:
            idle.append(pool)

    async def _make_room(self) -> None:
        pools = self._idle.values()
        if len(self._running) + sum(map(len, pools)) > self.max_connections and any(pools):
            await max(pools, key=len).pop(0).aclose()


class _Transfer:
    """The wire of one exchange."""

    task: asyncio.Task[None]

    def __init__(self, exchange: Exchange, shortage: ShortageLog) -> None:
        self._exchange = exchange
        self._shortage = shortage
        self._reused = True
        self._reading = asyncio.Event()
        self._reading.set()

    def pause_reading(self) -> None:
        self._reading.clear()

    def resume_reading(self) -> None:
        self._reading.set()

    def hang_up(self) -> None:
        if not self._exchange.status:  # httpx cannot close one direction only
            self._exchange.close()

    def abort(self) -> None:
        self.task.cancel()

    async def run(self, pool: httpx.AsyncHTTPTransport, request: httpx.Request) -> None:
        exchange = self._exchange
        request.extensions["trace"] = self._trace
        try:
            response = await pool.handle_async_request(request)
            try:
                exchange.status = response.status_code
                if retry_after := response.headers.get("retry-after"):
                    exchange.retry_after = retry_after.encode()
                if exchange.headers is not None:
                    exchange.headers.update(response.headers)
                async for data in response.aiter_raw():
                    exchange.on_data(data)
                    await self._reading.wait()
            finally:
                await response.aclose()
        except (httpx.HTTPError, OSError) as error:
            exchange.stale = self._reused and exchange.sent and not exchange.status
            stage = "the connection failed" if exchange.sent else "cannot connect"
            cause = error if exchange.sent else self._shortage.cause_of(error)
            exchange.fail(TransportError(f"{stage}: {str(cause) or type(cause).__name__}", cause))
        else:
            exchange.on_end()

    async def _trace(self, step: str, _details: object) -> None:
        if step == "connection.connect_tcp.started":
            self._reused = False
        elif step == "http11.send_request_headers.started":
            self._exchange.sent = True
