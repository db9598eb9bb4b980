"""One proxy's parts, wired together from its config: pools, transport, dialect and service."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import httpx

from disagg_server.config.models import Config, MinimalInstances
from disagg_server.core.errors import ApiError, StartupError
from disagg_server.dialects.base import Dialect
from disagg_server.dialects.choose import fleet_dialect, make_dialect
from disagg_server.events.follow import follow
from disagg_server.proxy.cache_feeds import event_targets, give_tokenizer, tokenizer_name
from disagg_server.proxy.probes import Description, NotReady, server_info
from disagg_server.proxy.startup import wait_for_workers
from disagg_server.routing.pool import Pool
from disagg_server.routing.router import INDEXED, Router, block_tokens, make_pool
from disagg_server.routing.worker import Role, Worker
from disagg_server.service.background import Background
from disagg_server.service.clock import LoopClock
from disagg_server.service.health.monitor import Monitor
from disagg_server.service.legs import Legs
from disagg_server.service.prompts import PromptReader
from disagg_server.service.redact import hide_addresses
from disagg_server.service.service import Service
from disagg_server.upstream.exchange import IDLE_SECONDS, Transport
from disagg_server.upstream.fast import FastTransport
from disagg_server.upstream.plain import HttpxTransport
from disagg_server.upstream.tls import worker_tls

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 5.0
_RELEASE_GRACE_SECONDS = 2.0
# A tokenizer that takes longer, as a download may, joins in when it is ready.
_TOKENIZER_WAIT_SECONDS = 3.0
_SGLANG_MODES = {"context": "prefill", "generation": "decode"}


class Cluster:
    def __init__(self, config: Config) -> None:
        self.config = config
        clock = LoopClock()
        self.context = _pool(config, "context", clock)
        self.generation = _pool(config, "generation", clock)
        self.router = Router(config, self.context, self.generation, clock)
        self.workers = [*self.context.workers, *self.generation.workers]
        self.dialect: Dialect | None = None
        routers = {config.context.router.type, config.generation.router.type}
        self.by_conversation = "conversation" in routers
        self.prompts = None if routers.isdisjoint(INDEXED) else PromptReader(block_tokens(config))
        self._events = event_targets(config, self.router)

        settings = config.proxy
        tls = worker_tls(settings.worker_ca_file, needed=any(w.address.tls for w in self.workers))
        key = settings.worker_api_key
        self._key = key.get_secret_value() if key else None
        headers = ((b"authorization", f"Bearer {self._key}".encode()),) if self._key else ()
        # For everything off the request path. Workers are never reached through an HTTP_PROXY.
        self.http = httpx.AsyncClient(
            verify=tls,
            headers=headers,
            trust_env=False,
            timeout=httpx.Timeout(settings.request_timeout, connect=settings.connect_timeout),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=IDLE_SECONDS),
        )
        kind = FastTransport if settings.transport == "fast" else HttpxTransport
        self._transport: Transport = kind(tls, headers, settings.max_reply_bytes)
        self._background = Background()
        self._service: Service | None = None
        self._health: Monitor | None = None
        self._not_ready: str | None = "some workers are still starting"

    def service(self) -> Service:
        """Raises a 503 until every worker has been healthy, and then while a role has too few."""
        if self._not_ready or self._service is None:
            raise ApiError(
                503,
                f"The cluster is not ready: {self._not_ready}.",
                code="not_ready",
                headers=((b"retry-after", b"1"),),
            )
        return self._service

    def hide_addresses(self, error: ApiError) -> None:
        hosts = {worker.address.host for worker in self.workers}
        error.message = hide_addresses(error.message, hosts.__contains__, self._key)

    async def run(self) -> None:
        """Become ready, or raise `StartupError`. Then keep what we know of workers current."""
        tasks: list[asyncio.Task[None]] = []
        try:
            if self.prompts is not None and (name := tokenizer_name(self.config)):
                tasks.append(asyncio.create_task(give_tokenizer(self.prompts, name)))
            dialect = await self._meet_workers()
            if tasks:
                await asyncio.wait(tasks, timeout=_TOKENIZER_WAIT_SECONDS)
            for url, target in self._events.items():
                tasks.append(
                    asyncio.create_task(
                        follow(dialect.name, url, self.http, self._transport, target)
                    )
                )
            if dialect.needs_server_info:
                tasks.append(asyncio.create_task(self._refresh_forever()))
            self._become_ready(dialect)
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _meet_workers(self) -> Dialect:
        config = self.config
        if config.gen_only:
            log.warning(
                "TRTLLM_DISAGG_BENCHMARK_GEN_ONLY=1: NO PROMPT IS PREFILLED, SO EVERY ANSWER IS "
                "NONSENSE. Use this only to benchmark generation workers."
            )
        urls = [worker.address.url for worker in self.workers]
        found = await wait_for_workers(self.http, urls, config.proxy.server_start_timeout)
        for worker in self.workers:
            worker.server_info = found[worker.address.url].server_info
            worker.model = min(found[worker.address.url].base_models, default=None)
            _check_role(worker)
        if self.prompts is not None:
            self.prompts.base_models = {name for one in found.values() for name in one.base_models}
        return make_dialect(self._dialect_name(found), config)

    def _become_ready(self, dialect: Dialect) -> None:
        config, self.dialect = self.config, dialect
        health = self._health = Monitor(
            config.proxy,
            self._transport,
            dialect,
            changed=lambda _: self._judge_readiness(),
            returning=self._refresh,
        )
        for worker in self.workers:
            health.add(worker, self.router.pool(worker.role))
        legs = Legs(
            self.router,
            self.prompts,
            dialect,
            self._transport,
            config.proxy,
            self._background,
            health,
            self.hide_addresses,
        )
        self._service = Service(legs, config.max_retries)
        self._judge_readiness()
        log.info(
            "Ready, with %d context and %d generation workers",
            len(self.context.workers),
            len(self.generation.workers),
        )

    def _judge_readiness(self) -> None:
        cluster, self._not_ready = self.config.disagg_cluster, None
        least = cluster.minimal_instances if cluster else MinimalInstances()
        needs = [(self.generation, least.generation_servers)]
        if not self.config.gen_only:
            needs.append((self.context, least.context_servers))
        for pool, needed in needs:
            if (count := len(pool.usable)) < needed:
                self._not_ready = f"{count} {pool.role} workers are healthy, and it needs {needed}"

    async def close(self) -> None:
        await self._background.close(_RELEASE_GRACE_SECONDS)
        if self._health is not None:
            await self._health.close()
        await self._transport.close()
        await self.http.aclose()
        if self.prompts is not None:
            self.prompts.close()

    def info(self) -> dict[str, Any]:
        pools = (self.context, self.generation)
        return {
            "is_ready": not self._not_ready,
            "server_lists": {
                pool.role: [worker.address.authority.decode() for worker in pool.workers]
                for pool in pools
            },
            "dialect": self.dialect and self.dialect.name,
            "in_flight": {
                pool.role: {worker.address.url: worker.in_flight for worker in pool.workers}
                for pool in pools
            },
            "ejected": {
                address.url: vitals.down
                for address, vitals in (self._health.vitals if self._health else {}).items()
                if vitals.down
            },
            "retries": dict(self._service.retries.counts) if self._service else {},
            "resumed_streams": self._service.resumed if self._service else 0,
            "unsplit_requests": dict(self._service.unsplit) if self._service else {},
            "skipped_prefills": dict(self.router.skipped),
            "indexed_blocks": {pool.role: len(pool.index or ()) for pool in pools},
            "queued_prefills": self.context.queued,
            "kv_events": {
                url: {"live": target.live, "gaps": target.gaps}
                for url, target in self._events.items()
            },
        }

    def _dialect_name(self, found: Mapping[str, Description]) -> str:
        chosen = self.config.proxy.dialect
        seen = fleet_dialect({url: description.dialect for url, description in found.items()})
        if chosen == "auto":
            why = "told from what the workers answer" if seen else "the workers name no engine"
            log.info("Dialect: %s (%s)", seen or "trtllm", why)
            return seen or "trtllm"
        log.info("Dialect: %s (as configured)", chosen)
        if seen not in (None, chosen):
            log.warning("The dialect is set to %s, but the workers answer like %s", chosen, seen)
        return chosen

    async def _refresh_forever(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            await asyncio.gather(*map(self._refresh, self.context.workers))

    async def _refresh(self, worker: Worker) -> None:
        """A worker that restarts may be reached at a new endpoint."""
        with suppress(NotReady):
            found = await server_info(self.http, worker.address.url)
            worker.server_info = found or worker.server_info


def _pool(config: Config, role: Role, clock: LoopClock) -> Pool:
    if role == "context" and config.gen_only:
        return make_pool(config, role, (), clock)
    urls = getattr(config, role).urls
    if not urls:
        raise StartupError(
            f"{role}_servers has no urls. List its workers there, or let `disagg-server up` "
            "start them on this machine."
        )
    return make_pool(config, role, urls, clock)


def _check_role(worker: Worker) -> None:
    """An SGLang worker in the wrong role would leave every request waiting for its partner."""
    mode, wanted = worker.server_info.get("disaggregation_mode"), _SGLANG_MODES[worker.role]
    if mode is not None and mode != wanted:
        raise StartupError(
            f"{worker.address.url} is listed under {worker.role}_servers, but runs with "
            f"--disaggregation-mode {mode}. Start it with --disaggregation-mode {wanted}."
        )
