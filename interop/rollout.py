"""Steady streaming load, and proxies restarted in turn under it behind the shipped HAProxy."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from itertools import count
from typing import NamedTuple

import httpx

from benchmarks.failures import Failed
from benchmarks.outcome import Json, Outcome, read_outcome

_WAIT_SECONDS = 90


class Answer(NamedTuple):
    body: Json
    outcome: Outcome
    proxy: str | None  # as HAProxy names it

    @property
    def whole(self) -> bool:
        found = self.outcome
        tokens = found.usage[1] if found.usage else None
        expected = (200, None, 1, self.body["max_tokens"])
        return (found.status, found.error, found.dones, tokens) == expected


class Clients:
    """Nothing is retried. Every other request keeps its connection for the next."""

    def __init__(self, http: httpx.AsyncClient) -> None:
        self.answers: list[Answer] = []
        self.stopping = False
        self._http = http
        self._serials = count()

    async def lane(self, tokens: int) -> None:
        while not self.stopping:
            if not (await self.stream(tokens)).whole:
                await asyncio.sleep(0.1)

    async def stream(self, tokens: int) -> Answer:
        body = self._body(tokens)
        try:
            response = await self._open(body)
        except httpx.HTTPError as error:
            self.answers.append(Answer(body, Outcome(0, repr(error)), None))
            return self.answers[-1]
        return await self._finish(body, response)

    async def stream_on(self, proxy: str, tokens: int) -> asyncio.Task[Answer]:
        """Returns once a stream has begun on that proxy."""
        async with asyncio.timeout(_WAIT_SECONDS):
            while True:
                body = self._body(tokens)
                response = await self._open(body)
                if response.status_code != 200 or response.headers.get("x-proxy") == proxy:
                    return asyncio.create_task(self._finish(body, response))
                await response.aclose()

    async def served_by(self, proxy: str) -> None:
        since = len(self.answers)
        await until(
            lambda: any(answer.proxy == proxy for answer in self.answers[since:]),
            f"an answer from {proxy}",
        )

    def failures(self) -> list[Answer]:
        return [answer for answer in self.answers if not answer.whole]

    def _body(self, tokens: int) -> Json:
        return {
            "prompt": f"Request {next(self._serials)}:",
            "max_tokens": tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    async def _open(self, body: Json) -> httpx.Response:
        headers = {"connection": "close"} if len(self.answers) % 2 else {}
        request = self._http.build_request("POST", "/v1/completions", json=body, headers=headers)
        return await self._http.send(request, stream=True)

    async def _finish(self, body: Json, response: httpx.Response) -> Answer:
        try:
            outcome = read_outcome(response.status_code, (await response.aread()).decode())
        except httpx.HTTPError as error:
            outcome = Outcome(0, repr(error))
        self.answers.append(Answer(body, outcome, response.headers.get("x-proxy")))
        return self.answers[-1]


@asynccontextmanager
async def streaming(url: str, lanes: int, tokens: int) -> AsyncIterator[Clients]:
    async with (
        httpx.AsyncClient(base_url=url, trust_env=False, timeout=_WAIT_SECONDS) as http,
        asyncio.TaskGroup() as tasks,
    ):
        clients = Clients(http)
        for _ in range(lanes):
            tasks.create_task(clients.lane(tokens))
        yield clients
        clients.stopping = True


async def restart_in_turn(
    clients: Clients, proxies: Sequence[str], restart: Callable[[str], Awaitable[None]], tokens: int
) -> None:
    """Each is told to stop just as it has begun a stream of that many tokens."""
    for proxy in proxies:
        await clients.served_by(proxy)
    for proxy in proxies:
        long_stream = await clients.stream_on(proxy, tokens)
        await restart(proxy)
        await long_stream
        await clients.served_by(proxy)


def counts_replicas(url: str, replicas: int) -> bool:
    """Whether the proxy reaches its store, and sees that many replicas there."""
    lines = httpx.get(f"{url}/metrics", trust_env=False, timeout=_WAIT_SECONDS).text.splitlines()
    return {"disagg_shared_state_up 1.0", f"disagg_replicas {replicas}.0"} <= set(lines)


async def until(condition: Callable[[], object], what: str, seconds: float = _WAIT_SECONDS) -> None:
    deadline = asyncio.get_running_loop().time() + seconds
    while not condition():
        if asyncio.get_running_loop().time() > deadline:
            raise Failed(f"waited {seconds:g} s for {what}")
        await asyncio.sleep(0.1)
