"""Finds a vLLM worker's publishers, and subscribes to them for as long as they last."""

import asyncio
import logging
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import Annotated

import httpx
import msgspec

from disagg_server.common.core.extras import install_line
from disagg_server.common.kv_events.polling import MALFORMED, UNANSWERED, ask
from disagg_server.proxy.kv_events.aggregator import KvEventAggregator
from disagg_server.proxy.kv_events.endpoints import Unusable, locate
from disagg_server.proxy.kv_events.intervals import Pace, pause

log = logging.getLogger(__name__)

RankNumber = Annotated[int, msgspec.Meta(ge=0, lt=1024)]


class Source(msgspec.Struct, frozen=True):
    endpoint: str
    enable_kv_cache_events: bool = True
    publisher: str = "zmq"
    replay_endpoint: str | None = None
    buffer_steps: int = 1
    topic: str = ""


class VllmReader:
    def __init__(
        self, url: str, http: httpx.AsyncClient, feed: KvEventAggregator, pace: Pace
    ) -> None:
        self._url = url
        self._http = http
        self._feed = feed
        self._pace = pace
        self._failures = 0

    async def run(self) -> None:
        while True:
            await pause(await self._attempt())

    async def _attempt(self) -> float:
        """Returns how long to wait before the next."""
        pace = self._pace
        try:
            sources = await self._sources()
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            self._feed.stopped(f"/kv_event_sources answered {status}", level=logging.INFO)
            return self._failed(pace.rare) if status >= 500 else pace.rare
        except UNANSWERED as error:
            log.debug("%s: %r", self._url, error)
            self._feed.stopped("the worker does not answer", down=True)
            return self._failed(pace.quiet)
        except MALFORMED:
            self._feed.stopped("the reply of /kv_event_sources is malformed")
            return pace.rare
        if not sources:
            self._feed.stopped("the worker publishes none", level=logging.INFO)
            return pace.rare
        try:
            await asyncio.to_thread(import_module, "zmq.asyncio")  # too slow for the event loop
        except ImportError:
            self._feed.stopped(f"reading them needs pyzmq: run {install_line('routing')}")
            return pace.rare
        try:
            await self._subscribe(sources)
        except* Unusable as errors:
            self._feed.stopped(str(errors.exceptions[0]))
        return self._failed(pace.rare)

    def _failed(self, longest: float) -> float:
        self._failures += 1
        return self._pace.after_failures(self._failures, longest)

    async def _sources(self) -> dict[int, Source]:
        url = self._url + "/kv_event_sources"
        async with ask(self._http, "GET", url, self._pace.read) as response:
            body = await response.raise_for_status().aread()
        return {
            rank: source
            for rank, source in msgspec.json.decode(body, type=dict[RankNumber, Source]).items()
            if source.enable_kv_cache_events and source.publisher == "zmq"
        }

    async def _subscribe(self, sources: dict[int, Source]) -> None:
        """Ends only by raising `Unusable`. A worker that restarts may name other ports."""
        from disagg_server.proxy.kv_events.sockets import Subscription
        from disagg_server.proxy.kv_events.vllm_rank import Rank

        with ExitStack() as stack:
            subscriptions, ranks = [], []
            for number, source in sources.items():
                live = Subscription(stack, await locate(source.endpoint, self._url), source.topic)
                replay_address = await self._replay_address(source)
                subscriptions.append(live)
                ranks.append(Rank(number, live, replay_address, self._feed, self._pace))
            async with asyncio.TaskGroup() as tasks:
                for live in subscriptions:
                    tasks.create_task(live.established(self._pace.connect))
            self._feed.reading()
            async with asyncio.TaskGroup() as tasks:
                for live, rank in zip(subscriptions, ranks, strict=True):
                    tasks.create_task(live.watch())
                    tasks.create_task(rank.run())
                tasks.create_task(self._watch(sources))

    async def _replay_address(self, source: Source) -> str | None:
        if source.replay_endpoint and source.buffer_steps > 0:
            try:
                return (await locate(source.replay_endpoint, self._url)).address
            except Unusable as error:
                self._feed.warn(f"there will be no replays: {error}")
        return None

    async def _watch(self, sources: dict[int, Source]) -> None:
        """Ranks can be added while a worker runs."""
        await pause(self._pace.quiet)
        self._failures = 0  # only now, so that a publisher that keeps failing is tried less
        while True:
            await pause(self._pace.rare)
            with suppress(*UNANSWERED, *MALFORMED):  # the sockets tell whether it is alive
                if await self._sources() != sources:
                    raise Unusable("the worker's publishers have changed")
