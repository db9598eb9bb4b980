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
from disagg_server.proxy.dialects.choose import make_dialect
from disagg_server.proxy.endpoints.responses.store import MemoryStore
from disagg_server.proxy.health.monitor import Monitor
from disagg_server.proxy.health.worker_health import HealthStatus, WorkerHealth
from disagg_server.proxy.http.cluster_view import ClusterView
from disagg_server.proxy.http.completions import Completions
from disagg_server.proxy.http.handler import RequestHandler
from disagg_server.proxy.http.routes import create_app
from disagg_server.proxy.http.server.file_budget import file_limits, share_files
from disagg_server.proxy.http.server.server import ProxyServer
from disagg_server.proxy.http.side_routes import SideRoutes
from disagg_server.proxy.membership.coordinator import Coordinator
from disagg_server.proxy.membership.desired import minimal_workers
from disagg_server.proxy.membership.members import Members
from disagg_server.proxy.membership.messages import (
    CacheUpdate,
    ControlEvent,
    KvReaderStatus,
    MembershipSnapshot,
)
from disagg_server.proxy.multiprocess.control_plane import ControlPlane, SingleProcess
from disagg_server.proxy.multiprocess.statistics import Statistics
from disagg_server.proxy.pipeline.pipeline import RequestPipeline
from disagg_server.proxy.pipeline.poison.quarantine import Quarantine, Suspect
from disagg_server.proxy.pipeline.prompts import PromptReader
from disagg_server.proxy.pipeline.redact import hide_addresses
from disagg_server.proxy.pipeline.tokenizing import give_tokenizer
from disagg_server.proxy.routing.registry import block_tokens, make_pool
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.telemetry.recorder import Recorder

_RELEASE_GRACE_SECONDS = 2.0


class ProxyApp:
    """The wiring of one serving process. No part knows this class: each is given what it uses.

    The health monitor, the pool membership and the request pipeline depend on the dialect. They
    are built when the first workers have joined, since the workers may be what decides it.
    """

    def __init__(self, config: Config, control_plane: ControlPlane | None = None) -> None:
        """Without a `control_plane`, this is the proxy's only process. Raises `StartupError`."""
        self._config = config
        self._clock = clock = LoopClock()
        context = make_pool(config, "context", (), clock)
        generation = make_pool(config, "generation", (), clock)
        self.router = router = Router(config, context, generation, clock)
        indexed = context.index is not None or generation.index is not None
        self.prompts = PromptReader(block_tokens(config)) if indexed else None
        self.clients = WorkerClients(config.proxy)
        self._recorder = Recorder(config)
        self.handler = handler = RequestHandler(config.proxy, self._recorder)
        self.statistics = Statistics(
            config, router, self._recorder, handler.admission, handler.bodies, handler.refusals
        )
        self.control_plane = control_plane = control_plane or SingleProcess(
            Coordinator(config, self.clients, self.on_event),
            self.statistics,
            MemoryStore(config.proxy, clock),
        )
        self.quarantine = Quarantine(control_plane.announce)
        self.readiness = Readiness(
            router, minimal_workers(config), logs_changes=control_plane.is_log_leader
        )
        self.view = ClusterView(config, router, self.readiness)
        side_routes = SideRoutes(
            config, router, self.readiness, self.clients.http, handler.refusals, self._redact
        )
        completions = Completions(config, router.header_names, self._ready_pipeline)
        self.asgi = create_app(config, handler, completions, side_routes, self.view, control_plane)
        self.health: Monitor | None = None
        self.members: Members | None = None
        self._pipeline: RequestPipeline | None = None
        self._legs_at_once = 2
        self._background = Background()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[asyncio.Task[None]]:
        """Run the background work, and close every part afterwards.

        Yields the control plane's task. If that ends, the process can no longer serve, and the
        task holds the reason, such as a `StartupError`.
        """
        tokenizer = asyncio.create_task(give_tokenizer(self.prompts, self._config))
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
        return ProxyServer(
            self._config, self.asgi, self.handler, self.readiness, self._share_files, direct=direct
        )

    async def serve(self, server: ProxyServer, sockets: list[socket.socket]) -> None:
        """Run until `server` has shut down. Raises `StartupError`."""
        async with self.running() as control:
            control.add_done_callback(lambda _: server.begin_shutdown())
            await server.serve(sockets)
        if not control.cancelled():
            control.result()

    def on_event(self, event: ControlEvent | HealthStatus | Suspect) -> None:
        """Pass an event from the coordinator, or from another process, to the part it is for."""
        if isinstance(event, CacheUpdate):
            if self.members is not None:
                self.members.apply(event)
        elif isinstance(event, KvReaderStatus):
            self.view.kv_readers[event.url] = event
        elif isinstance(event, MembershipSnapshot):
            self._on_membership(event)
        elif isinstance(event, Suspect):
            self.quarantine.adopt(event)
        elif self.health is not None:
            self.health.adopt(event)
            self.readiness.update()

    def _on_membership(self, snapshot: MembershipSnapshot) -> None:
        self.view.set_membership(snapshot)
        self._recorder.metrics.keep_only({worker.url for worker in snapshot.workers})
        if self.prompts is not None:
            self.prompts.base_models = snapshot.base_models
        if snapshot.dialect is not None:
            (self.members or self._build_for_dialect(snapshot.dialect)).update(snapshot.workers)
            self.readiness.update()

    def _on_health_change(self, health: WorkerHealth) -> None:
        self.readiness.update()
        self.control_plane.announce(health.status)

    def _build_for_dialect(self, name: str) -> Members:
        config, transport = self._config, self.clients.transport
        dialect = make_dialect(name, config)
        self._legs_at_once = 1 if isinstance(dialect, SequentialDialect) else 2
        self.health = self.view.health = Monitor(
            config.proxy,
            transport,
            dialect,
            self.control_plane,
            self._on_health_change,
            self.router.pairs,
            self._clock,
        )
        self._pipeline = RequestPipeline(
            config,
            dialect=dialect,
            transport=transport,
            router=self.router,
            prompts=self.prompts,
            monitor=self.health,
            slots=self.handler.admission,
            quarantine=self.quarantine,
            redact=self._redact,
            background=self._background,
            clock=self._clock,
        )
        self.members = self.view.members = Members(self.router, self.health)
        return self.members

    def _ready_pipeline(self) -> RequestPipeline:
        self.readiness.check()
        assert self._pipeline is not None  # a process is ready only once workers have joined
        return self._pipeline

    def _redact(self, error: ApiError) -> None:
        """Take the workers' addresses and API key out of an error that a client will see."""
        hosts = self.members.hosts if self.members else set()
        error.message = hide_addresses(error.message, hosts.__contains__, self.clients.key)

    def _share_files(self) -> int:
        """Fit the limits to the open files allowed. Returns the limit on client connections."""
        workers = len(self.members.workers) if self.members else 0
        budget = share_files(self._config.proxy, file_limits()[0], workers, self._legs_at_once)
        self.handler.admission.resize(budget.requests, budget.queued)
        self.clients.transport.max_connections = budget.worker_connections
        return budget.client_connections

    async def _close(self) -> None:
        await self._background.close(_RELEASE_GRACE_SECONDS)
        if self.health is not None and self.members is not None:
            self.members.close()
            await self.health.close()
        await self.clients.close()
        if self.prompts is not None:
            self.prompts.close()
        await self._recorder.stop()
