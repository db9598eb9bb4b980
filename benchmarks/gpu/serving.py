"""Measurements through the proxy, or on a worker's own port. Times are in seconds."""

import asyncio
import json
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from typing import Any

from benchmarks.failures import Failed
from benchmarks.gpu.client import Answer, Client
from benchmarks.gpu.clusters import Cluster
from benchmarks.gpu.workloads import (
    STREAM_OUTPUT,
    STREAM_PROMPT,
    STREAMS,
    Arrival,
    Prompts,
    poisson,
)
from disagg_server.common.core.signing import SIGNATURE_HEADER, sign_handoff

HANDOFF_TOKENS = 8192
MIXED_STREAMS, MIXED_STREAM_TOKENS = 32, 256  # in each prompt, and in each answer
LONG_PROMPT, LONG_OUTPUT, LONG_RATE, MIXED_SECONDS = 8000, 16, 1.5, 12
SHORT_PROMPT, SHORT_CLIENTS, SHORT_SECONDS, SHORT_ROUNDS = 128, (16, 128), 1.2, 3
ROUTERS = ("load_balancing", "kv_cache_aware")
# For each role: requests a second, how long they come, and the range of answer lengths.
ROLE_LOADS = {"context": ((8, 14, 20), 15, (1, 1)), "generation": ((10, 25, 45), 12, (64, 256))}


def percentile(values: Sequence[float], percent: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]


async def handoff(cluster: Cluster, prompts: Prompts) -> dict[str, float]:
    """From sending the generation leg until its first token, with the client as the proxy."""
    seconds = []
    context, generation = (Client(worker.url) for worker in cluster.workers)
    with closing(context), closing(generation):
        for serial in range(1, 17):
            prompt = prompts(HANDOFF_TOKENS)
            params = {"request_type": "context_only", "disagg_request_id": serial}
            _, reply = await context.post({"prompt": prompt, "disaggregated_params": params})
            params = json.loads(reply)["choices"][0]["disaggregated_params"]
            params["request_type"] = "generation_only"
            signature = sign_handoff(cluster.key, params)
            generation.headers = f"{SIGNATURE_HEADER}: {signature}\r\n".encode()
            seconds.append((await generation.stream(prompt, 2, disaggregated_params=params)).ttft)
    stats = cluster.http.get(f"{cluster.workers[1].url}/stats").json()
    if stats["prompt_tokens_computed"]:
        raise Failed("the generation worker computed prompt tokens itself")
    return {
        "first": seconds[0],  # which maps the context worker's cache
        "median": statistics.median(seconds[1:]),
        "bytes_by_tcp": stats["kv_tcp_received_bytes"],
    }


async def throughput(cluster: Cluster, prompts: Prompts) -> float:
    """Output tokens a second."""
    batch = [prompts(STREAM_PROMPT) for _ in range(STREAMS)]
    with closing(Client(cluster.url)) as client:
        await asyncio.gather(*(client.stream(prompts(8), 2) for _ in batch))  # to connect
        began = time.perf_counter()
        await asyncio.gather(*(client.stream(prompt, STREAM_OUTPUT) for prompt in batch))
        return STREAMS * STREAM_OUTPUT / (time.perf_counter() - began)


async def mixed(cluster: Cluster, prompts: Prompts) -> dict[str, float]:
    """Streams that follow one another, beside long prompts that come evenly."""
    count = round(LONG_RATE * MIXED_SECONDS)
    arrivals = [Arrival(1 + index / LONG_RATE, LONG_PROMPT, LONG_OUTPUT) for index in range(count)]
    with closing(Client(cluster.front)) as client:
        start = time.perf_counter() + 1  # by when the streams are running
        streams, long = await asyncio.gather(
            _closed_loop(
                lambda: client.stream(prompts(MIXED_STREAM_TOKENS), MIXED_STREAM_TOKENS),
                MIXED_STREAMS,
                1 + MIXED_SECONDS,
            ),
            _open_loop(client, prompts, arrivals),
        )
    inside = [
        Answer(each.sent, [at for at in each.times if start <= at < start + MIXED_SECONDS])
        for each in streams
    ]
    gaps = [gap for each in inside for gap in each.gaps]
    return {
        "long_ttft_p50": statistics.median(each.ttft for each in long),
        "stream_ttft_p50": statistics.median(each.ttft for each in streams if each.sent > start),
        "itl_p50": statistics.median(gaps),
        "itl_p99": percentile(gaps, 99),
        "tokens_per_second": sum(len(each.times) for each in inside) / MIXED_SECONDS,
    }


async def short_prompts(cluster: Cluster, prompts: Prompts) -> dict[int, dict[str, list[float]]]:
    """Prompts a second in each trial, by number of clients and router. The routers take turns."""
    clients = {name: Client(await asyncio.to_thread(cluster.start_proxy, name)) for name in ROUTERS}

    async def rate(client: Client, lanes: int, seconds: float) -> float:
        began = time.perf_counter()
        answers = await _closed_loop(
            lambda: client.stream(prompts(SHORT_PROMPT), 1), lanes, seconds
        )
        return len(answers) / (time.perf_counter() - began)

    for client in clients.values():  # `kv_cache_aware` holds prompts only once it has seen a queue
        await rate(client, 1, 0.2)
        await rate(client, max(SHORT_CLIENTS), SHORT_SECONDS)
    rates: dict[int, dict[str, list[float]]] = {}
    for lanes in SHORT_CLIENTS:
        rates[lanes] = {name: [] for name in ROUTERS}
        for name in (*ROUTERS, *reversed(ROUTERS)) * SHORT_ROUNDS:
            rates[lanes][name].append(await rate(clients[name], lanes, SHORT_SECONDS))
    for client in clients.values():
        client.close()
    return rates


async def role_latency(cluster: Cluster, prompts: Prompts, role: str) -> list[dict[str, Any]]:
    """Each load, with its requests. ITL is an answer's mean gap, as `simulate` reports it."""
    rates, seconds, outputs = ROLE_LOADS[role]
    loads = []
    with closing(Client(cluster.front)) as client:
        await client.stream(prompts(2000), outputs[0])
        for rate in rates:
            arrivals = poisson(rate, seconds, outputs, seed=rate)
            answers = await _open_loop(client, prompts, arrivals)
            samples = {
                "ttft": [each.ttft for each in answers],
                "itl": [statistics.fmean(each.gaps) for each in answers if each.gaps],
            }
            measured = {
                f"{name}_p{percent}": round(percentile(values, percent), 5)
                for name, values in samples.items()
                for percent in ((50, 90) if values else ())
            }
            loads.append({"role": role, "rate": rate, "measured": measured, "requests": arrivals})
    return loads


async def _closed_loop(
    ask: Callable[[], Awaitable[Answer]], lanes: int, seconds: float
) -> list[Answer]:
    answers, deadline = [], time.perf_counter() + seconds

    async def lane() -> None:
        while time.perf_counter() < deadline:
            answers.append(await ask())

    await asyncio.gather(*(lane() for _ in range(lanes)))
    return answers


async def _open_loop(client: Client, prompts: Prompts, arrivals: list[Arrival]) -> list[Answer]:
    bodies = [prompts(arrival.prompt_tokens) for arrival in arrivals]
    start = time.perf_counter()

    async def ask(arrival: Arrival, prompt: list[int]) -> Answer:
        await asyncio.sleep(start + arrival.seconds - time.perf_counter())
        return await client.stream(prompt, arrival.output_tokens)

    return await asyncio.gather(*map(ask, arrivals, bodies))
