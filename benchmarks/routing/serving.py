"""A slice of a trace, scaled to two cores and sent through real proxies to real `sim` workers."""

import asyncio
import random
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import httpx
import msgspec

from benchmarks.failures import Failed
from disagg_server.common.config.load import parse_config
from disagg_server.common.config.models import Config
from disagg_server.launcher.cluster import LocalCluster
from disagg_server.launcher.plan import plan_workers
from disagg_server.planner.trace.model import Trace, TraceRequest

_REQUESTS = 1500
_SECONDS = 40  # for each replay
_WORKERS = 4
_BUSY = 0.8  # the share of their time that they would need with no reuse
# A block of the trace becomes this many tokens, so that two cores can carry five workers.
_TOKENS_PER_BLOCK = 128
_CACHE_BLOCKS = 1500
_OUTPUT_TOKENS = 2
_MAX_IN_FLIGHT = 200
_MAX_PROBE_TOKENS = 500  # of the health checks, which send a slow worker a short prompt
_FIRST_ID = 1000  # above the sim engine's own tokens

# Called with each reply while its connection is still open.
Watcher = Callable[[httpx.Response], Awaitable[None]]


class Served(NamedTuple):
    reused: float  # the share of tokens, by the workers' own count
    latencies: list[float]  # of whole replies, sorted


class Replicas(LocalCluster):
    """As many proxies as `proxy.replicas` says, in front of the same workers."""

    proxies: dict[str, int]  # each one's process id, by its url

    def start(self) -> None:
        super().start()
        self.proxies = {self.url: self._proxy.pid}
        for _ in range(1, self._config.proxy.replicas):
            with tempfile.TemporaryDirectory(prefix="disagg-bench-") as folder:
                self._start_proxy(Path(folder))
            self.proxies[self.url] = self._proxy.pid


class LiveSlice:
    def __init__(self, whole: Trace) -> None:
        self.trace = _shrunk(whole.part(0, _REQUESTS))
        self.speed = self.trace.duration / _SECONDS
        self._tokens = sum(request.prompt_tokens for request in self.trace.requests)
        self._rate = self._tokens / (_SECONDS * _WORKERS * _BUSY)

    def __str__(self) -> str:
        return (
            f"{len(self.trace.requests):,} requests at {self.speed:.1f}x, in blocks of "
            f"{_TOKENS_PER_BLOCK} tokens, to {_WORKERS} context workers that each compute "
            f"{self._rate:,.0f} tokens/s and cache {_CACHE_BLOCKS:,} blocks."
        )

    def config(
        self,
        *,
        kv_events: bool = False,
        processes: int = 1,
        replicas: int = 1,
        store: str | None = None,
    ) -> Config:
        cache = {
            "max_tokens": _CACHE_BLOCKS * _TOKENS_PER_BLOCK,
            "event_buffer_max_size": 4096 if kv_events else 0,
        }
        context = {"num_instances": _WORKERS, "router": "kv_cache_aware", "kv_cache_config": cache}
        shared = {"engine": "sim", "sim": {"prefill_tokens_per_second": self._rate}}
        address = {"hostname": "127.0.0.1", "port": 0}
        proxies = {"num_workers": processes, "proxy": {"replicas": replicas, "shared_state": store}}
        return parse_config(address | shared | proxies | {"context_servers": context}).config

    def serve(
        self,
        config: Config,
        *,
        kv_events: bool = False,
        load: float = 1,
        balancer: Callable[[Sequence[str]], str] | None = None,
        watch: Callable[[Replicas], Watcher] | None = None,
    ) -> Served:
        """Requests come at `load` times the slice's speed, and go to the proxies at random.

        `balancer` starts a load balancer for the proxies' urls, and gives its own. With `watch`,
        each request has a connection of its own, as if from its own client.
        """
        bodies = [_body(request) for request in self.trace.requests]
        times = [request.arrival / self.speed / load for request in self.trace.requests]
        # Each process picks a free port and reports it, so every address here is our own.
        with Replicas(config, plan_workers(config), "warning") as cluster:
            cluster.start()
            proxies = list(cluster.proxies)
            entries = [balancer(proxies)] if balancer else proxies
            urls = random.Random(1).choices(entries, k=len(bodies))
            watcher = watch(cluster) if watch else None
            try:
                latencies = asyncio.run(_send(urls, times, bodies, watcher))
            except* (httpx.HTTPError, TimeoutError) as errors:
                raise Failed(f"the replay broke off: {errors.exceptions[0]!r}") from None
            context = [worker for worker in cluster.workers if "context" in worker.plan.roles]
            stats = [cluster.http.get(f"{worker.url}/stats").json() for worker in context]
            info = cluster.http.get(f"{cluster.url}/cluster_info").json()

        feeds, store = info["kv_events"].values(), info["shared_state"]
        if store and not (store["is_connected"] and len(store["replicas"]) == len(proxies)):
            raise Failed(f"the replicas have not met in the store: {store}")
        if sum(feed["live"] for feed in feeds) != (_WORKERS if kv_events else 0):
            raise Failed(f"the proxy's KV event feeds are not as configured: {list(feeds)}")
        cached = sum(each["prompt_tokens_cached"] for each in stats)
        seen, sent = cached + sum(each["prompt_tokens_computed"] for each in stats), self._tokens
        if not 0 <= seen - sent <= _MAX_PROBE_TOKENS:
            raise Failed(f"the context workers saw {seen:,} prompt tokens, and {sent:,} were sent")
        return Served(cached / sent, sorted(latencies))


def _shrunk(trace: Trace) -> Trace:
    def shrink(request: TraceRequest) -> TraceRequest:
        tokens = -(-request.prompt_tokens * _TOKENS_PER_BLOCK // trace.tokens_per_block)
        return request._replace(prompt_tokens=tokens, output_tokens=_OUTPUT_TOKENS)

    requests = tuple(map(shrink, trace.requests))
    return replace(trace, requests=requests, tokens_per_block=_TOKENS_PER_BLOCK)


def _body(request: TraceRequest) -> bytes:
    prompt = [_FIRST_ID + block for block in request.blocks for _ in range(_TOKENS_PER_BLOCK)]
    # The trace may give no id for a last block that is not full.
    prompt = (prompt + [_FIRST_ID - 1] * _TOKENS_PER_BLOCK)[: request.prompt_tokens]
    return msgspec.json.encode({"model": "sim", "prompt": prompt, "max_tokens": _OUTPUT_TOKENS})


async def _send(
    urls: Sequence[str], times: Sequence[float], bodies: Sequence[bytes], watcher: Watcher | None
) -> list[float]:
    kept = 0 if watcher else None
    http = httpx.AsyncClient(
        headers={"content-type": "application/json"},
        limits=httpx.Limits(max_connections=_MAX_IN_FLIGHT, max_keepalive_connections=kept),
        timeout=None,
        trust_env=False,
        event_hooks={"response": [watcher] if watcher else []},
    )

    async def post(url: str, due: float, body: bytes) -> float:
        (await http.post(f"{url}/v1/completions", content=body)).raise_for_status()
        return time.monotonic() - due

    posts, start = [], time.monotonic()
    async with http, asyncio.timeout(3 * _SECONDS), asyncio.TaskGroup() as tasks:
        for url, at, body in zip(urls, times, bodies, strict=True):
            await asyncio.sleep(start + at - time.monotonic())
            posts.append(tasks.create_task(post(url, start + at, body)))
    return [each.result() for each in posts]
