"""Serves the proxy on listening sockets, and shuts it down without dropping a request."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from email.utils import formatdate
from functools import partial
from time import monotonic

from starlette.types import ASGIApp

from disagg_server.common.config.models import Config
from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.errors import StartupError
from disagg_server.common.net.listener import server_tls
from disagg_server.proxy.admission.readiness import Readiness
from disagg_server.proxy.http.handler import RequestHandler
from disagg_server.proxy.http.server.acceptor import Acceptor
from disagg_server.proxy.http.server.connection import HttpConnection, ServerState
from disagg_server.proxy.http.server.file_budget import warn_of_few_files

log = logging.getLogger(__name__)


class ProxyServer:
    """An HTTP server for the proxy's ASGI app. It serves until `drain` or `stop`."""

    def __init__(
        self,
        config: Config,
        app: ASGIApp,
        handler: RequestHandler,
        readiness: Readiness,
        max_connections: Callable[[], int],
        *,
        direct: bool = True,
    ) -> None:
        """`max_connections` is asked at each sweep. `direct=False` takes the plain ASGI path."""
        self._settings = settings = config.proxy
        self._handler = handler
        self._readiness = readiness
        self._max_connections = max_connections
        cert_file = settings.tls_cert_file
        self._tls = server_tls(cert_file, settings.tls_key_file) if cert_file else None
        self._stopped = asyncio.Event()
        self.connections: set[HttpConnection] = set()
        self.acceptor = Acceptor(self.connections)
        self._state = ServerState(
            app,
            settings,
            handler.refusals,
            config.server_keep_alive_timeout,
            direct,
            self.connections,
            self.acceptor.paused,
        )
        self.tasks = self._state.tasks

    async def serve(self, sockets: list[socket.socket]) -> None:
        """Returns once the sockets are closed and every request has ended."""
        warn_of_few_files(self._settings)
        self._sweep()
        self.acceptor.start(sockets, self._connect)
        sweeping = asyncio.create_task(self._sweep_forever())
        sweeping.add_done_callback(lambda _: self.begin_shutdown())
        try:
            await self._stopped.wait()
            await self.shutdown()
        finally:
            sweeping.cancel()
        if sweeping.done():
            sweeping.result()

    def reload_certificate(self, settings: ProxySettings) -> None:
        """For new connections. If the files cannot be used, the old certificate stays."""
        if settings.tls_cert_file:
            try:
                self._tls = server_tls(settings.tls_cert_file, settings.tls_key_file)
            except StartupError as error:
                log.error("The TLS certificate was not reloaded: %s", error)

    def drain(self) -> None:
        """Fail /health, serve on while load balancers notice, then go on as `stop` does."""
        self._end(self._settings.shutdown_grace)

    def stop(self) -> None:
        """Stop listening, and give requests `drain_timeout`. Called again, do not wait for them."""
        self._end(0)

    def begin_shutdown(self) -> None:
        """Stop listening now, even within a drain's grace period."""
        self._stopped.set()

    async def shutdown(self) -> None:
        await self.acceptor.close()
        for connection in list(self.connections):
            connection.shutdown()
        await self._handler.drain(lambda: bool(self.connections or self.tasks))
        self._state.writes.flush()
        for connection in list(self.connections):
            connection.transport.abort()
        if self.tasks:  # their clients are gone, so they end at once
            await asyncio.wait(self.tasks.values(), timeout=1)

    def _connect(self, client: socket.socket) -> Awaitable[object]:
        settings, tls = self._settings, self._tls
        return asyncio.get_running_loop().connect_accepted_socket(
            partial(HttpConnection, self._state),
            client,
            ssl=tls,
            ssl_handshake_timeout=settings.receive_timeout if tls else None,
            ssl_shutdown_timeout=settings.send_timeout if tls else None,
        )

    def _end(self, grace: float) -> None:
        if self._readiness.draining:
            self.begin_shutdown()
            self._handler.end_requests()
            return
        # From now on every response closes its connection, which sends the client elsewhere.
        self._readiness.draining = self._state.draining = True
        for connection in self.connections:
            connection.drain()
        if grace:
            log.info("Shutting down; new requests are served for %g s more", grace)
            asyncio.get_running_loop().call_later(grace, self.begin_shutdown)
        else:
            self.begin_shutdown()

    async def _sweep_forever(self) -> None:
        settings = self._settings
        interval = min(1, settings.receive_timeout / 4, settings.send_timeout / 4)
        while True:
            await asyncio.sleep(interval)
            self._sweep()

    def _sweep(self) -> None:
        self._state.date_line = b"date: %b\r\n" % formatdate(usegmt=True).encode()
        self.acceptor.max_connections = self._max_connections()
        now = monotonic()
        for connection in list(self.connections):
            connection.sweep(now)
