"""Runs the proxy under uvicorn, and shuts it down without dropping a request."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from typing import cast

import uvicorn

from disagg_server.common.config.models import Config
from disagg_server.common.core.open_files import RAISE_THE_LIMIT
from disagg_server.common.net.listener import server_tls
from disagg_server.proxy.app import ProxyApp
from disagg_server.proxy.dialects.base import SequentialDialect
from disagg_server.proxy.dialects.choose import make_dialect
from disagg_server.proxy.http.handler import RequestHandler
from disagg_server.proxy.http.routes import create_app
from disagg_server.proxy.http.server.acceptor import Acceptor
from disagg_server.proxy.http.server.connection import GuardedProtocol
from disagg_server.proxy.http.server.file_budget import file_limits, share_files
from disagg_server.proxy.http.server.protocol import DirectProtocol
from disagg_server.proxy.multiprocess.control_plane import ControlPlane
from disagg_server.proxy.telemetry.recorder import Recorder

log = logging.getLogger(__name__)

_LAST_EVENT_SECONDS = 1.0  # for clients to read the error that ends their request
_FEW_REQUESTS = 4096  # a limit on open files that allows fewer gets a warning


class ProxyServer(uvicorn.Server):
    """Serves until `drain` or `stop`. `direct=False` takes the plain ASGI path."""

    def __init__(
        self, config: Config, *, direct: bool = True, hub: ControlPlane | None = None
    ) -> None:
        self._settings = settings = config.proxy
        self._protocol = DirectProtocol if direct else GuardedProtocol
        cert_file = settings.tls_cert_file
        self.tls = server_tls(cert_file, settings.tls_key_file) if cert_file else None
        self._stopped = asyncio.Event()
        self.gate = RequestHandler(settings, Recorder(config))
        self.cluster = ProxyApp(config, self.gate, hub)
        super().__init__(
            uvicorn.Config(
                create_app(self.cluster),
                http="httptools",
                ws="none",
                lifespan="off",
                interface="asgi3",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=config.server_keep_alive_timeout,
            )
        )
        self.acceptor = Acceptor(self.server_state.connections)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        """Raises `StartupError` if the cluster cannot become ready."""
        running = asyncio.create_task(self.cluster.run())
        sweeping = asyncio.create_task(self._sweep_forever())
        tasks = [running, sweeping]
        for task in tasks:
            task.add_done_callback(self._stop_on_failure)
        try:
            await super().serve(sockets)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self.cluster.close()
            await self.gate.recorder.stop()
        for task in tasks:
            if not task.cancelled():
                task.result()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn's own has no way to limit the time of a TLS handshake, or the connections."""
        settings, loop = self._settings, asyncio.get_running_loop()
        protocol = partial(
            self._protocol,
            settings,
            self.gate.refusals,
            self.acceptor.paused,
            config=self.config,
            server_state=self.server_state,
            app_state={},
        )
        connect = partial(
            loop.connect_accepted_socket,
            protocol,
            ssl=self.tls,
            ssl_handshake_timeout=settings.receive_timeout if self.tls else None,
            ssl_shutdown_timeout=settings.send_timeout if self.tls else None,
        )
        self._warn_of_few_files()
        self._apply_file_budget()
        self.acceptor.start(sockets or [], connect)
        self.started = True

    async def main_loop(self) -> None:
        """uvicorn's own, which keeps the Date header, sees the end only at its next tick."""
        ticking = asyncio.create_task(super().main_loop())
        ticking.add_done_callback(lambda _: self.begin_shutdown())
        try:
            await self._stopped.wait()
        finally:
            ticking.cancel()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are left to `run.py`: uvicorn would raise them again, and skip our clean-up."""
        yield

    def drain(self) -> None:
        """Fail /health, serve on while load balancers notice, then go on as `stop` does."""
        self._end(self._settings.shutdown_grace)

    def stop(self) -> None:
        """Stop listening, and give requests `drain_timeout`. Called again, do not wait for them."""
        self._end(0)

    def begin_shutdown(self) -> None:
        """Stop listening now, even within a drain's grace."""
        self._stopped.set()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self.acceptor.close()
        for connection in self._connections():
            connection.shutdown()
        if not await self._all_done(self._settings.drain_timeout, unless=lambda: self.force_exit):
            if count := self.gate.admission.in_flight + self.gate.admission.queued:
                log.warning("Requests that did not finish, and end with an error: %d", count)
            self.gate.end_requests()
            await self._all_done(_LAST_EVENT_SECONDS)  # also when forced, or streams are cut
        for connection in self._connections():
            connection.transport.abort()
        if tasks := self.server_state.tasks:
            await asyncio.wait(tasks, timeout=_LAST_EVENT_SECONDS)

    def _end(self, grace: float) -> None:
        if self.gate.draining:
            self.force_exit = True
            self.begin_shutdown()
            self.gate.end_requests()
            return
        self.gate.draining = True
        # From now on every response closes its connection, which sends the client elsewhere.
        self.server_state.lame_duck = True
        for connection in self._connections():
            connection.retire(grace)
        if grace:
            log.info("Shutting down; new requests are served for %g s more", grace)
            asyncio.get_running_loop().call_later(grace, self.begin_shutdown)
        else:
            self.begin_shutdown()

    async def _all_done(self, seconds: float, unless: Callable[[], bool] = lambda: False) -> bool:
        due, state = monotonic() + seconds, self.server_state
        while state.connections or state.tasks:
            if unless() or monotonic() >= due:
                return False
            await asyncio.sleep(0.02)
        return True

    async def _sweep_forever(self) -> None:
        settings = self._settings
        interval = min(1, settings.receive_timeout / 4, settings.send_timeout / 4)
        while True:
            await asyncio.sleep(interval)
            self._apply_file_budget()
            now = monotonic()
            for connection in self._connections():
                connection.sweep(now)

    def _apply_file_budget(self) -> None:
        """Repeated, since the workers and their dialect are learnt after the start."""
        cluster, name = self.cluster, self.cluster.fleet.dialect
        in_turn = name is not None and isinstance(
            make_dialect(name, cluster.config), SequentialDialect
        )
        files, _ = file_limits()
        budget = share_files(self._settings, files, len(cluster.workers), 1 if in_turn else 2)
        self.gate.admission.resize(budget.requests, budget.queued)
        self.acceptor.max_connections = budget.client_connections
        cluster.clients.transport.max_connections = budget.worker_connections

    def _warn_of_few_files(self) -> None:
        _, files = file_limits()
        requests = share_files(self._settings, files, 0, 1).requests
        if requests < min(self._settings.max_concurrent_requests, _FEW_REQUESTS):
            log.warning(
                "The limit of %d open files allows at most %d requests at once, and more get a "
                "429. %s",
                *(files, requests, RAISE_THE_LIMIT),
            )

    def _connections(self) -> list[GuardedProtocol]:
        return cast(list[GuardedProtocol], list(self.server_state.connections))

    def _stop_on_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception():
            self.begin_shutdown()
