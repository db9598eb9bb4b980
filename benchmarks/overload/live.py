"""Serves a trace through a real proxy and real `sim` workers, from clients that retry."""

import asyncio
import math
import random
import re
import time
from collections.abc import Sequence

import httpx

from benchmarks.failures import Failed
from disagg_server.common.config.models import Config
from disagg_server.launcher.cluster import LocalCluster
from disagg_server.launcher.plan import plan_workers
from disagg_server.planner.simulator.admission import Clients, Result, backoff
from disagg_server.planner.trace.model import Trace

_TOKEN_IDS = range(1000, 30_000)  # above the sim engine's own tokens


def live(config: Config, trace: Trace, clients: Clients, seconds: float) -> Sequence[Result]:
    """A tenant's key is its name."""
    # Each process picks a free port and reports it, so every address here is our own.
    with LocalCluster(config, plan_workers(config), "error") as cluster:
        cluster.start()
        return send(cluster.url, trace, clients, seconds)


def send(url: str, trace: Trace, clients: Clients, seconds: float) -> Sequence[Result]:
    """Raises `Failed` at any error but a 429, and at an answer that is cut short."""
    results = [Result(each, each.arrival) for each in trace.requests]
    try:
        asyncio.run(_Load(url, clients).run(results, seconds))
    except* (httpx.HTTPError, Failed) as errors:
        raise Failed(f"the load broke off: {errors.exceptions[0]!r}") from None
    return results


class _Load:
    def __init__(self, url: str, clients: Clients) -> None:
        self._url = f"{url}/v1/completions"
        self._clients = clients
        self._random = random.Random(1)
        self._tls = httpx.create_ssl_context()  # unused, and slow to make for each client
        self._started_at = time.monotonic()

    async def run(self, results: Sequence[Result], seconds: float) -> None:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._request(each)) for each in results]
            await asyncio.sleep(seconds)
            for task in tasks:
                task.cancel()

    def _now(self) -> float:
        return time.monotonic() - self._started_at

    async def _request(self, result: Result) -> None:
        pause: float | None = result.arrived_at - self._now()
        while pause is not None and result.refusals + result.timeouts <= self._clients.retries:
            await asyncio.sleep(pause)
            try:
                pause = await self._try(result)
            except TimeoutError:
                result.timeouts += 1
                pause = backoff(result.refusals + result.timeouts, self._random)

    async def _try(self, result: Result) -> float | None:
        """Returns the `Retry-After` of a 429, or None after an answer."""
        request, (timeout, _, stream) = result.request, self._clients
        prompt = self._random.choices(_TOKEN_IDS, k=request.prompt_tokens)
        body = {"prompt": prompt, "max_tokens": request.output_tokens, "ignore_eos": True}
        body |= {"model": "sim", "stream": stream}
        headers = {"authorization": f"Bearer {request.tenant or 'none'}"}
        async with (
            # One for each try, since httpx's pool takes quadratic time with hundreds waiting.
            httpx.AsyncClient(timeout=None, trust_env=False, verify=self._tls) as http,
            asyncio.timeout(None if timeout == math.inf else timeout) as patience,
            http.stream("POST", self._url, json=body, headers=headers) as response,
        ):
            if response.status_code == 429:
                result.refusals += 1
                return float(response.headers["retry-after"])
            last, outputs = "", 0
            async for line in response.raise_for_status().aiter_lines():
                outputs += '"choices"' in line
                # A worker sends a stream's first token before that has a place in its batch.
                if outputs == 1 + stream and result.first_token_at == math.inf:
                    result.first_token_at = self._now()
                    patience.reschedule(None)
                last = line or last
        if refused := re.search(r"Try again in (\d+) s", last):  # after the stream's 200
            result.refusals += 1
            return float(refused[1])
        if ("[DONE]" if stream else '"usage"') not in last:
            raise Failed(f"an answer ended in {last[:300]}")
        result.ended_at = self._now()
        return None
