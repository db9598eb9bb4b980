"""The plain transport: httpx, for ruling out the fast one when something looks wrong."""

import asyncio
import ssl

import httpx

from disagg_server.core.address import Address
from disagg_server.core.errors import Headers
from disagg_server.upstream.exchange import IDLE_SECONDS, Exchange, Receiver, TransportError


class HttpxTransport:
    def __init__(self, tls: ssl.SSLContext) -> None:
        # No cap: a request that waited for a connection would hold its KV all that time.
        limits = httpx.Limits(
            max_connections=None, max_keepalive_connections=None, keepalive_expiry=IDLE_SECONDS
        )
        self._pool = httpx.AsyncHTTPTransport(verify=tls, limits=limits)
        self._running: set[asyncio.Task[None]] = set()

    def post(
        self,
        address: Address,
        path: str,
        headers: Headers,
        body: bytes,
        *,
        connect_timeout: float,
        receiver: Receiver | None = None,
    ) -> Exchange:
        request = httpx.Request(
            "POST",
            address.url + path,
            headers=[(b"content-type", b"application/json"), *headers],
            content=body,
            extensions={"timeout": {"connect": connect_timeout}},
        )
        exchange = Exchange(receiver)
        task = _Transfer(self._pool, request, exchange).task
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return exchange

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        await self._pool.aclose()


class _Transfer:
    """The task that carries one exchange, and that exchange's wire."""

    def __init__(
        self, pool: httpx.AsyncHTTPTransport, request: httpx.Request, exchange: Exchange
    ) -> None:
        self._exchange = exchange
        self._reused = True
        self._reading = asyncio.Event()
        self._reading.set()
        request.extensions["trace"] = self._trace
        self.task = asyncio.create_task(self._run(pool, request))
        exchange.attach(self)

    def pause_reading(self) -> None:
        self._reading.clear()

    def resume_reading(self) -> None:
        self._reading.set()

    def hang_up(self) -> None:
        if not self._exchange.status:  # httpx cannot close one direction only
            self._exchange.close()

    def abort(self) -> None:
        self.task.cancel()

    async def _run(self, pool: httpx.AsyncHTTPTransport, request: httpx.Request) -> None:
        exchange = self._exchange
        try:
            response = await pool.handle_async_request(request)
            try:
                exchange.status = response.status_code
                if retry_after := response.headers.get("retry-after"):
                    exchange.retry_after = retry_after.encode()
                async for data in response.aiter_raw():
                    exchange.on_data(data)
                    await self._reading.wait()
            finally:
                await response.aclose()
        except (httpx.HTTPError, OSError) as error:
            exchange.stale = self._reused and exchange.sent and not exchange.status
            stage = "the connection failed" if exchange.sent else "cannot connect"
            exchange.fail(TransportError(f"{stage}: {str(error) or type(error).__name__}"))
        else:
            exchange.on_end()

    async def _trace(self, step: str, _details: object) -> None:
        if step == "connection.connect_tcp.started":
            self._reused = False
        elif step == "http11.send_request_headers.started":
            self._exchange.sent = True
