"""One slice of a trace, simulated and then sent through the real proxy to real `sim` workers."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import replace

import httpx
import msgspec

from benchmarks.failures import Failed
from benchmarks.verdict import Verdict
from disagg_server.config.load import parse_config
from disagg_server.config.models import Config
from disagg_server.launcher.cluster import Cluster
from disagg_server.launcher.plan import plan_workers
from disagg_server.planner.cluster import Scenario
from disagg_server.planner.replay import Simulator, percentile
from disagg_server.planner.trace.model import Trace, TraceRequest

_REQUESTS = 1500
_SECONDS = 40  # for each replay
_WORKERS = 4
_BUSY = 0.8  # the share of their time that they would need with no reuse
# A block of the trace becomes this many tokens, so that two cores can carry five workers.
_TOKENS_PER_BLOCK = 128
_CACHE_BLOCKS = 1500
_OUTPUT_TOKENS = 2
_MAX_GAP_POINTS = 3
_MAX_IN_FLIGHT = 200
_FIRST_ID = 1000  # above the sim engine's own tokens


def live(whole: Trace) -> Iterator[str | Verdict]:
    trace = _shrunk(whole.part(0, _REQUESTS))
    speed = trace.duration / _SECONDS
    tokens = sum(request.prompt_tokens for request in trace.requests)
    rate = tokens / (_SECONDS * _WORKERS * _BUSY)
    yield (
        f"{len(trace.requests):,} requests at {speed:.1f}x, in blocks of {_TOKENS_PER_BLOCK} "
        f"tokens, to {_WORKERS} context workers that each compute {rate:,.0f} tokens/s and cache "
        f"{_CACHE_BLOCKS:,} blocks."
    )
    blind = Simulator(Scenario.of(_config(rate, False)).with_policy("load_balancing"), trace)
    yield (
        f"For scale: load_balancing would reuse {blind.replay(speed).reused:.1%}, and one "
        f"unlimited cache {trace.reusable_share():.1%}."
    )
    for kv_events in (False, True):
        config = _config(rate, kv_events)
        simulated = Simulator(Scenario.of(config, kv_events=kv_events), trace).replay(speed)
        reused, latencies = _serve(config, trace, speed, kv_events)
        yield (
            f"p90 of a whole reply: {percentile(latencies, 90):.2f} s. Of a simulated first "
            f"token: {percentile(simulated.first_token, 90):.2f} s."
        )
        yield Verdict(
            f"Tokens reused, with {'KV' if kv_events else 'no'} events",
            f"{reused:.1%} served, {simulated.reused:.1%} simulated",
            f"within {_MAX_GAP_POINTS} points",
            100 * abs(reused - simulated.reused) <= _MAX_GAP_POINTS,
        )


def _shrunk(trace: Trace) -> Trace:
    def shrink(request: TraceRequest) -> TraceRequest:
        tokens = -(-request.prompt_tokens * _TOKENS_PER_BLOCK // trace.tokens_per_block)
        return request._replace(prompt_tokens=tokens, output_tokens=_OUTPUT_TOKENS)

    requests = tuple(map(shrink, trace.requests))
    return replace(trace, requests=requests, tokens_per_block=_TOKENS_PER_BLOCK)


def _config(rate: float, kv_events: bool) -> Config:
    cache = {
        "max_tokens": _CACHE_BLOCKS * _TOKENS_PER_BLOCK,
        "event_buffer_max_size": 4096 if kv_events else 0,
    }
    context = {"num_instances": _WORKERS, "router": "kv_cache_aware", "kv_cache_config": cache}
    shared = {"engine": "sim", "sim": {"prefill_tokens_per_second": rate}}
    address = {"hostname": "127.0.0.1", "port": 0}
    return parse_config(address | shared | {"context_servers": context}).config


def _serve(
    config: Config, trace: Trace, speed: float, kv_events: bool
) -> tuple[float, list[float]]:
    """The share of tokens reused, by the workers' own count, and the replies' times, sorted."""
    bodies = [_body(request) for request in trace.requests]
    # Each process picks a free port and reports it, so every address here is our own.
    with Cluster(config, plan_workers(config), "warning") as cluster:
        cluster.start()
        times = [request.arrival / speed for request in trace.requests]
        try:
            latencies = asyncio.run(_send(cluster.url, times, bodies))
        except* (httpx.HTTPError, TimeoutError) as errors:
            raise Failed(f"the replay broke off: {errors.exceptions[0]!r}") from None
        context = [worker for worker in cluster.workers if "context" in worker.plan.roles]
        stats = [cluster.http.get(f"{worker.url}/stats").json() for worker in context]
        feeds = cluster.http.get(f"{cluster.url}/cluster_info").json()["kv_events"].values()

    if sum(feed["live"] for feed in feeds) != (_WORKERS if kv_events else 0):
        raise Failed(f"the proxy's KV event feeds are not as configured: {list(feeds)}")
    cached = sum(each["prompt_tokens_cached"] for each in stats)
    seen = cached + sum(each["prompt_tokens_computed"] for each in stats)
    if seen != (sent := sum(request.prompt_tokens for request in trace.requests)):
        raise Failed(f"the context workers saw {seen:,} prompt tokens, and {sent:,} were sent")
    return cached / sent, sorted(latencies)


def _body(request: TraceRequest) -> bytes:
    prompt = [_FIRST_ID + block for block in request.blocks for _ in range(_TOKENS_PER_BLOCK)]
    # The trace may give no id for a last block that is not full.
    prompt = (prompt + [_FIRST_ID - 1] * _TOKENS_PER_BLOCK)[: request.prompt_tokens]
    return msgspec.json.encode({"model": "sim", "prompt": prompt, "max_tokens": _OUTPUT_TOKENS})


async def _send(url: str, times: list[float], bodies: list[bytes]) -> list[float]:
    http = httpx.AsyncClient(
        base_url=url,
        headers={"content-type": "application/json"},
        limits=httpx.Limits(max_connections=_MAX_IN_FLIGHT),
        timeout=None,
        trust_env=False,
    )

    async def post(due: float, body: bytes) -> float:
        (await http.post("/v1/completions", content=body)).raise_for_status()
        return time.monotonic() - due

    posts, start = [], time.monotonic()
    async with http, asyncio.timeout(3 * _SECONDS), asyncio.TaskGroup() as tasks:
        for at, body in zip(times, bodies, strict=True):
            await asyncio.sleep(start + at - time.monotonic())
            posts.append(tasks.create_task(post(start + at, body)))
    return [each.result() for each in posts]
