"""Finds a vLLM or SGLang worker's publishers, and subscribes to them for as long as they last."""

import asyncio
import logging
from contextlib import ExitStack, suppress
from importlib import import_module

import httpx

from disagg_server.common.backoff import Backoff
from disagg_server.common.core.extras import install_line
from disagg_server.common.kv_events.polling import MALFORMED, UNANSWERED, ask
from disagg_server.proxy.kv_events.aggregator import KvEventAggregator
from disagg_server.proxy.kv_events.endpoints import UnusableEndpoint, locate
from disagg_server.proxy.kv_events.intervals import Intervals, pause
from disagg_server.proxy.kv_events.zmq_sources import Directory, Source

log = logging.getLogger(__name__)


class ZmqReader:
    """Runs a reader for each rank of one worker, and reconnects when a publisher is lost."""

    def __init__(
        self,
        url: str,
        directory: Directory,
        http: httpx.AsyncClient,
        aggregator: KvEventAggregator,
        intervals: Intervals,
        *,
        by_rank: bool,
    ) -> None:
        """`by_rank` keeps the ranks' caches apart, for a worker whose ranks we route to."""
        self._directory = directory
        self._by_rank = by_rank
        self._url = url
        self._http = http
        self._aggregator = aggregator
        self._intervals = intervals
        self._backoff = Backoff(intervals.idle)

    async def run(self) -> None:
        while True:
            await pause(await self._attempt())

    async def _attempt(self) -> float:
        """Subscribe until that fails, and return the seconds to wait before trying again."""
        intervals = self._intervals
        try:
            sources = await self._sources()
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            self._aggregator.mark_stopped(
                f"{self._directory.path} answered {status}", level=logging.INFO
            )
            if status >= 500:
                return self._backoff.next_delay(intervals.rare)
            return intervals.rare
        except UNANSWERED as error:
            log.debug("%s: %r", self._url, error)
            self._aggregator.mark_stopped("the worker does not answer", down=True)
            return self._backoff.next_delay(intervals.quiet)
        except MALFORMED:
            self._aggregator.mark_stopped(f"the reply of {self._directory.path} is malformed")
            return intervals.rare
        if not sources:
            self._aggregator.mark_stopped("the worker publishes none", level=logging.INFO)
            return intervals.rare
        try:
            await asyncio.to_thread(import_module, "zmq.asyncio")  # too slow for the event loop
        except ImportError:
            self._aggregator.mark_stopped(
                f"reading them needs pyzmq: run {install_line('routing')}"
            )
            return intervals.rare
        try:
            await self._subscribe(sources)
        except* UnusableEndpoint as errors:
            self._aggregator.mark_stopped(str(errors.exceptions[0]))
        return self._backoff.next_delay(intervals.rare)

    async def _sources(self) -> dict[int, Source]:
        url = self._url + self._directory.path
        async with ask(self._http, "GET", url, self._intervals.read) as response:
            body = await response.raise_for_status().aread()
        return self._directory.read(body)

    async def _subscribe(self, sources: dict[int, Source]) -> None:
        """Ends only by raising `UnusableEndpoint`, after which the endpoints are looked up anew."""
        from disagg_server.proxy.kv_events.sockets import Subscription
        from disagg_server.proxy.kv_events.zmq_rank import RankReader

        with ExitStack() as stack:
            subscriptions, ranks = [], []
            # A server that has only some of a deployment's ranks counts them from 0 in requests.
            for position, (number, source) in enumerate(sorted(sources.items())):
                live = Subscription(stack, await locate(source.endpoint, self._url), source.topic)
                replay_address = await self._replay_address(source)
                subscriptions.append(live)
                events = self._aggregator.of_rank(position) if self._by_rank else self._aggregator
                ranks.append(RankReader(number, live, replay_address, events, self._intervals))
            async with asyncio.TaskGroup() as tasks:
                for live in subscriptions:
                    tasks.create_task(live.established(self._intervals.connect))
            self._aggregator.mark_live()
            async with asyncio.TaskGroup() as tasks:
                for live, rank in zip(subscriptions, ranks, strict=True):
                    tasks.create_task(live.watch())
                    tasks.create_task(rank.run())
                tasks.create_task(self._watch(sources))

    async def _replay_address(self, source: Source) -> str | None:
        if source.replay_endpoint and source.buffer_steps > 0:
            try:
                return (await locate(source.replay_endpoint, self._url)).address
            except UnusableEndpoint as error:
                self._aggregator.warn(f"there will be no replays: {error}")
        return None

    async def _watch(self, sources: dict[int, Source]) -> None:
        """Raise when the worker's publishers change, as they do when it gains ranks."""
        await pause(self._intervals.quiet)
        self._backoff.reset()  # reset late, so that a flapping publisher is still backed off
        while True:
            await pause(self._intervals.rare)
            with suppress(*UNANSWERED, *MALFORMED):  # the sockets tell whether it is alive
                if await self._sources() != sources:
                    raise UnusableEndpoint("the worker's publishers have changed")
