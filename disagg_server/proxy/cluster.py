"""One proxy's parts, wired together from its config: pools, transport, dialect and service."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import httpx

from disagg_server.config.models import Config, Section
from disagg_server.core.errors import ApiError, StartupError
from disagg_server.dialects.base import Dialect
from disagg_server.dialects.choose import fleet_dialect, make_dialect
from disagg_server.proxy.probes import Description, NotReady, server_info
from disagg_server.proxy.startup import wait_for_workers
from disagg_server.routing.policies import make_policy
from disagg_server.routing.pool import Pool
from disagg_server.routing.worker import Role, Worker
from disagg_server.service.background import Background
from disagg_server.service.legs import Legs
from disagg_server.service.service import Service
from disagg_server.upstream.exchange import IDLE_SECONDS, Transport
from disagg_server.upstream.fast import FastTransport
from disagg_server.upstream.plain import HttpxTransport
from disagg_server.upstream.tls import worker_tls

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 5.0
_RELEASE_GRACE_SECONDS = 2.0
_SGLANG_MODES = {"context": "prefill", "generation": "decode"}


class Cluster:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.context = _pool("context", config.context, needed=not config.gen_only)
        self.generation = _pool("generation", config.generation, needed=True)
        self.workers = [*self.context.workers, *self.generation.workers]
        self.dialect: Dialect | None = None

        settings = config.proxy
        tls = worker_tls(settings.worker_ca_file, needed=any(w.address.tls for w in self.workers))
        # For everything off the request path. Workers are never reached through an HTTP_PROXY.
        self.http = httpx.AsyncClient(
            verify=tls,
            trust_env=False,
            timeout=httpx.Timeout(settings.request_timeout, connect=settings.connect_timeout),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=IDLE_SECONDS),
        )
        self._transport: Transport = (
            FastTransport(tls) if settings.transport == "fast" else HttpxTransport(tls)
        )
        self._background = Background()
        self._service: Service | None = None

    def service(self) -> Service:
        """Raises a 503 until every worker has been healthy."""
        if self._service is None:
            raise ApiError(
                503,
                "The cluster is not ready: some workers are still starting.",
                code="not_ready",
                headers=((b"retry-after", b"1"),),
            )
        return self._service

    async def run(self) -> None:
        """Become ready, or raise `StartupError`. Then keep what we know of workers current."""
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
            _check_role(worker)

        dialect = self.dialect = make_dialect(self._dialect_name(found), config)
        legs = Legs(
            self.context, self.generation, dialect, self._transport, config.proxy, self._background
        )
        self._service = Service(legs, config.max_retries)
        log.info(
            "Ready, with %d context and %d generation workers",
            len(self.context.workers),
            len(self.generation.workers),
        )
        while dialect.needs_server_info:
            await asyncio.sleep(_REFRESH_SECONDS)
            await asyncio.gather(*map(self._refresh, self.context.workers))

    async def close(self) -> None:
        await self._background.close(_RELEASE_GRACE_SECONDS)
        await self._transport.close()
        await self.http.aclose()

    def info(self) -> dict[str, Any]:
        pools = (self.context, self.generation)
        return {
            "is_ready": self._service is not None,
            "server_lists": {
                pool.role: [worker.address.authority.decode() for worker in pool.workers]
                for pool in pools
            },
            "dialect": self.dialect and self.dialect.name,
            "in_flight": {
                pool.role: {worker.address.url: worker.in_flight for worker in pool.workers}
                for pool in pools
            },
            "unsplit_requests": dict(self._service.unsplit) if self._service else {},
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

    async def _refresh(self, worker: Worker) -> None:
        """A context worker that restarts is reached at a new endpoint."""
        with suppress(NotReady):
            found = await server_info(self.http, worker.address.url)
            worker.server_info = found or worker.server_info


def _pool(role: Role, section: Section, *, needed: bool) -> Pool:
    if needed and not section.urls:
        raise StartupError(
            f"{role}_servers has no urls. List its workers there, or let `disagg-server up` "
            "start them on this machine."
        )
    return Pool(role, section.urls if needed else (), make_policy(section.router))


def _check_role(worker: Worker) -> None:
    """An SGLang worker in the wrong role would leave every request waiting for its partner."""
    mode, wanted = worker.server_info.get("disaggregation_mode"), _SGLANG_MODES[worker.role]
    if mode is not None and mode != wanted:
        raise StartupError(
            f"{worker.address.url} is listed under {worker.role}_servers, but runs with "
            f"--disaggregation-mode {mode}. Start it with --disaggregation-mode {wanted}."
        )
