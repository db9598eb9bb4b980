"""Builds the parts of one serving process from its config, connects them, and closes them."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from disagg_server.common.background import Background
from disagg_server.common.clock import LoopClock
from disagg_server.common.config.models import Config
from disagg_server.common.core.errors import ApiError
from disagg_server.common.net.upstream.clients import WorkerClients
from disagg_server.proxy.admission.readiness import Readiness
from disagg_server.proxy.dialects.base import SequentialDialect
from disagg_server.proxy.health.worker_health import HealthStatus
from disagg_server.proxy.http.cluster_view import ClusterView
from disagg_server.proxy.http.completions import Completions
from disagg_server.proxy.http.handler import RequestHandler
from disagg_server.proxy.http.routes import create_app
from disagg_server.proxy.http.server.file_budget import file_limits, share_files
from disagg_server.proxy.http.server.server import ProxyServer
from disagg_server.proxy.http.side_routes import SideRoutes
from disagg_server.proxy.membership.messages import (
    CacheUpdate,
    ControlEvent,
    KvReaderStatus,
    MembershipSnapshot,
    Reloaded,
    WantedWorkers,
)
from disagg_server.proxy.models.pool import Shared
from disagg_server.proxy.models.table import ModelTable
from disagg_server.proxy.models.tokenizers import Tokenizers
from disagg_server.proxy.multiprocess.control_plane import ControlPlane, SingleProcess
from disagg_server.proxy.multiprocess.messages import SharedState
from disagg_server.proxy.multiprocess.statistics import Statistics
from disagg_server.proxy.pipeline.poison.quarantine import Quarantine, Suspect
from disagg_server.proxy.pipeline.redact import hide_addresses
from disagg_server.proxy.routing.registry import load_all_plugins
from disagg_server.proxy.telemetry.recorder import Recorder
from disagg_server.proxy.tenants.keys import Keyring

_RELEASE_GRACE_SECONDS = 2.0


class ProxyApp:
    """The wiring of one serving process. No part knows this class: each is given what it uses."""

    def __init__(
        self, config: Config, control_plane: ControlPlane | None = None, salt: bytes | None = None
    ) -> None:
        """Without a `control_plane`, this is the proxy's only process. Raises `StartupError`.

        All processes of a proxy have one `salt`, so that their recordings fit together.
        """
        self._config = config
        clock, plugins = LoopClock(), load_all_plugins(config)
        self.clients = WorkerClients(config.proxy)
        self._recorder = Recorder(config, salt)
        self._background = Background()
        self._tokenizers = Tokenizers(config)
        self._worker_hosts: set[str] = set()
        self.handler = handler = RequestHandler(config.proxy, self._recorder)
        self.quotas = handler.quotas
        self._keyring = Keyring(config.proxy, handler.refusals)
        self._server: ProxyServer | None = None
        control_plane = control_plane or SingleProcess(config, self.clients, self)
        self.control_plane: ControlPlane = control_plane
        self.quarantine = Quarantine(control_plane.announce)
        self.readiness = Readiness(logs_changes=control_plane.is_log_leader)
        shared = Shared(
            config=config,
            transport=self.clients.transport,
            host=control_plane,
            plugins=plugins,
            slots=handler.admission,
            quarantine=self.quarantine,
            redact=self._redact,
            background=self._background,
            clock=clock,
        )
        self.models: ModelTable = ModelTable(
            shared,
            self._tokenizers,
            control_plane.announce,
            lambda: self.readiness.update(self.models),
        )
        self.statistics: Statistics = Statistics(
            config,
            self.models,
            self._recorder,
            handler.admission,
            handler.bodies,
            handler.refusals,
            self.readiness,
        )
        self.view = ClusterView(config, self.models, self.readiness)
        header_names = {name for each in plugins.values() for name in each.headers}
        side_routes = SideRoutes(
            config, self.models, header_names, self.clients.http, handler.refusals, self._redact
        )
        completions = Completions(config, header_names, self.models)
        self.asgi = create_app(
            config,
            handler,
            self._keyring,
            completions,
            side_routes,
            self.view,
            control_plane,
            self.clients.http,
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[asyncio.Task[None]]:
        """Run the background work, and close every part afterwards.

        Yields the control plane's task. If that ends, the process can no longer serve, and the
        task holds the reason, such as a `StartupError`.
        """
        tokenizer = asyncio.create_task(self._tokenizers.load())
        control = asyncio.create_task(self.control_plane.run(tokenizer))
        try:
            yield control
        finally:
            tokenizer.cancel()
            control.cancel()
            await asyncio.wait([tokenizer, control])
            await self._close()

    def make_server(self, *, direct: bool = True) -> ProxyServer:
        """Raises `StartupError` if the TLS certificate cannot be used."""
        self._server = ProxyServer(
            self._config, self.asgi, self.handler, self.readiness, self._share_files, direct=direct
        )
        return self._server

    async def serve(self, server: ProxyServer, sockets: list[socket.socket]) -> None:
        """Run until `server` has shut down. Raises `StartupError`."""
        async with self.running() as control:
            control.add_done_callback(lambda _: server.begin_shutdown())
            await server.serve(sockets)
        if not control.cancelled():
            control.result()

    def on_event(self, event: ControlEvent | HealthStatus | Suspect | SharedState) -> None:
        """Pass an event from the coordinator, or from another process, to the part it is for."""
        if isinstance(event, CacheUpdate):
            self.models.apply(event)
        elif isinstance(event, KvReaderStatus):
            self.view.kv_readers[event.url] = event
        elif isinstance(event, MembershipSnapshot):
            self._on_membership(event)
        elif isinstance(event, Reloaded):
            self._reload(event.config)
        elif isinstance(event, WantedWorkers):
            self.view.wanted = event.counts
        elif isinstance(event, SharedState):
            self.view.shared = event
        elif isinstance(event, Suspect):
            self.quarantine.adopt(event)
        else:
            self.models.adopt(event)

    def _reload(self, config: Config) -> None:
        self._config, settings = config, config.proxy
        self.models.reload(config)
        self._keyring.configure(settings)
        self.quotas.configure(settings.tenants)
        self.handler.bodies.configure(settings)
        self.handler.admission.configure(settings)
        self._share_files()
        if self._server is not None:
            self._server.reload_certificate(settings)

    def _on_membership(self, snapshot: MembershipSnapshot) -> None:
        self.models.update(snapshot)
        urls = {worker.url for worker in snapshot.workers}
        self.view.keep_only(urls)
        self._recorder.metrics.keep_only(urls)
        self._worker_hosts = {worker.address.host for worker in self.models.workers()}

    def _redact(self, error: ApiError) -> None:
        """Take the workers' addresses and API key out of an error that a client will see."""
        is_worker = self._worker_hosts.__contains__
        error.message = hide_addresses(error.message, is_worker, self.clients.key)

    def _share_files(self) -> int:
        """Fit the limits to the open files allowed. Returns the limit on client connections."""
        pools = self.models.pools.values()
        workers = sum(len(pool.health.workers) for pool in pools)
        in_turn = pools and all(isinstance(pool.dialect, SequentialDialect) for pool in pools)
        budget = share_files(self._config.proxy, file_limits()[0], workers, 1 if in_turn else 2)
        self.handler.admission.resize(budget.requests, budget.queued)
        self.clients.transport.max_connections = budget.worker_connections
        return budget.client_connections

    async def _close(self) -> None:
        await self._background.close(_RELEASE_GRACE_SECONDS)
        await self.models.close()
        await self.clients.close()
        await self._recorder.stop()
