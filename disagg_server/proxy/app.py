"""One serving process's parts, wired together from its config: pools, health and service."""

import asyncio
import logging
from time import monotonic
from typing import Any

from disagg_server.common.background import Background
from disagg_server.common.clock import LoopClock
from disagg_server.common.config.models import Config
from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.roles import ROLES
from disagg_server.common.net.upstream.clients import WorkerClients
from disagg_server.proxy.dialects.choose import make_dialect
from disagg_server.proxy.health.monitor import Monitor
from disagg_server.proxy.health.worker_health import HealthStatus, WorkerHealth
from disagg_server.proxy.http.handler import RequestHandler
from disagg_server.proxy.membership.desired import minimal_workers
from disagg_server.proxy.membership.members import Members
from disagg_server.proxy.membership.messages import (
    CacheUpdate,
    ControlEvent,
    KvReaderStatus,
    MembershipSnapshot,
    Refresh,
)
from disagg_server.proxy.multiprocess.control_plane import (
    Collect,
    ControlPlane,
    Counts,
    SingleProcess,
)
from disagg_server.proxy.pipeline.pipeline import RequestPipeline
from disagg_server.proxy.pipeline.poison.quarantine import Quarantine
from disagg_server.proxy.pipeline.prompts import PromptReader
from disagg_server.proxy.pipeline.redact import hide_addresses
from disagg_server.proxy.pipeline.tokenizing import give_tokenizer
from disagg_server.proxy.routing.router import INDEXED, Router, block_tokens, make_pool
from disagg_server.proxy.routing.worker import Worker
from disagg_server.proxy.telemetry.waterfall import waterfall

log = logging.getLogger(__name__)

_RELEASE_GRACE_SECONDS = 2.0


class ProxyApp:
    def __init__(
        self, config: Config, gate: RequestHandler, hub: ControlPlane | None = None
    ) -> None:
        """Without a `hub` it is the proxy's only process."""
        self.config = config
        self.gate = gate
        clock = LoopClock()
        self.context = make_pool(config, "context", (), clock)
        self.generation = make_pool(config, "generation", (), clock)
        self.router = Router(config, self.context, self.generation, clock)
        routers = {config.context.router.type, config.generation.router.type}
        self.by_conversation = "conversation" in routers
        self.prompts = None if routers.isdisjoint(INDEXED) else PromptReader(block_tokens(config))
        self.clients = WorkerClients(config.proxy)
        self.hub: ControlPlane = hub or SingleProcess(config, self.clients, self)
        self.quarantine = Quarantine(self.hub.announce)
        self.fleet = MembershipSnapshot()
        self.feeds: dict[str, KvReaderStatus] = {}
        self.not_ready: str | None = "some workers are still starting"
        self.minimal = minimal_workers(config)
        # These need the dialect.
        self.health: Monitor | None = None
        self.members: Members | None = None
        self._service: RequestPipeline | None = None
        self._background = Background()

    @property
    def workers(self) -> list[Worker]:
        return [*self.context.workers, *self.generation.workers]

    def service(self) -> RequestPipeline:
        """Raises a 503 until the first workers have been met, and while a role has too few."""
        if self.not_ready or self._service is None:
            raise ApiError(
                503,
                f"The cluster is not ready: {self.not_ready}.",
                code="not_ready",
                headers=((b"retry-after", b"1"),),
            )
        return self._service

    def hide_addresses(self, error: ApiError) -> None:
        hosts = self.members.hosts if self.members else set()
        error.message = hide_addresses(error.message, hosts.__contains__, self.clients.key)

    async def run(self) -> None:
        """Runs until cancelled, or raises `StartupError`."""
        tokenizer = asyncio.create_task(give_tokenizer(self.prompts, self.config))
        try:
            await self.hub.run(tokenizer)
        finally:
            tokenizer.cancel()

    async def close(self) -> None:
        await self._background.close(_RELEASE_GRACE_SECONDS)
        if self.health is not None and self.members is not None:
            self.members.close()
            await self.health.close()
        await self.clients.close()
        if self.prompts is not None:
            self.prompts.close()

    def counts(self) -> Counts:
        """This process's own."""
        gate, admission = self.gate, self.gate.admission
        totals = gate.recorder.metrics.totals() | {"refusals": dict(gate.refusals.counts)}
        now = {
            "processes": 1,
            "in_flight": {
                pool.role: {w.address.url: w.in_flight - w.mirrored for w in pool.workers}
                for pool in (self.context, self.generation)
            },
            "queued_prefills": self.context.queued,
            "admitted_requests": admission.in_flight,
            "queued_requests": admission.queued,
            "buffered_bytes": self.gate.bodies.buffered,
        }
        return {"totals": totals, "now": now}

    def collect(self, what: Collect) -> list[Any]:
        """This process's own."""
        recorder = self.gate.recorder
        if what.kind == "timings":
            entries = list(recorder.unclaimed)
            recorder.unclaimed.clear()
            return entries
        routers: dict[str, str] = {role: getattr(self.config, role).router.type for role in ROLES}
        found = [one for one in recorder.recent if what.id in (None, one.id.decode())]
        return [waterfall(record, routers) for record in found[-what.most :]]

    # What the hub tells us.

    def on_event(self, news: ControlEvent) -> None:
        if isinstance(news, CacheUpdate):
            if self.members is not None:
                self.members.apply(news)
        elif isinstance(news, KvReaderStatus):
            self.feeds[news.url] = news
        else:
            self._take_fleet(news)

    def adopt(self, verdict: HealthStatus) -> None:
        if self.health is not None and (vitals := self.health.workers.get(verdict.address)):
            vitals.adopt(verdict, monotonic())
            self._judge_readiness()

    # What the health monitor asks of us.

    def owns(self, address: Address) -> bool:
        return self.hub.owns(address)

    def changed(self, vitals: WorkerHealth) -> None:
        self._judge_readiness()
        self.hub.announce(vitals.status)

    async def answers_others(self, address: Address) -> bool:
        return await self.hub.answers_others(address)

    async def returning(self, address: Address) -> None:
        await self.hub.execute(Refresh(address.url))

    def _take_fleet(self, fleet: MembershipSnapshot) -> None:
        self.fleet = fleet
        urls = {listing.url for listing in fleet.workers}
        self.feeds = {url: state for url, state in self.feeds.items() if url in urls}
        self.gate.recorder.metrics.keep_only(urls)
        if self.prompts is not None:
            self.prompts.base_models = fleet.base_models
        if fleet.dialect is not None:
            (self.members or self._start_service(fleet.dialect)).update(fleet.workers)
            self._judge_readiness()

    def _start_service(self, dialect_name: str) -> Members:
        config, transport = self.config, self.clients.transport
        dialect = make_dialect(dialect_name, config)
        clock = LoopClock()
        self.health = Monitor(config.proxy, transport, dialect, self, self.router.pairs, clock)
        self._service = RequestPipeline(
            config,
            dialect=dialect,
            transport=transport,
            router=self.router,
            prompts=self.prompts,
            monitor=self.health,
            slots=self.gate.admission,
            quarantine=self.quarantine,
            redact=self.hide_addresses,
            background=self._background,
            clock=clock,
        )
        self.members = Members(self.router, self.health)
        return self.members

    def _judge_readiness(self) -> None:
        was_ready, self.not_ready = not self.not_ready, None
        for pool in (self.generation, self.context):
            if (count := len(pool.usable)) < (needed := self.minimal[pool.role]):
                self.not_ready = f"{count} {pool.role} workers are healthy, and it needs {needed}"
        if not self.hub.is_log_leader:
            return
        if self.not_ready and was_ready:
            log.warning("Not ready: %s", self.not_ready)
        elif not self.not_ready and not was_ready:
            counts = len(self.context.usable), len(self.generation.usable)
            log.info("Ready, with %d context and %d generation workers", *counts)
