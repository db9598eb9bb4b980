"""The wait for every worker, at start-up."""

import asyncio
import logging
from collections.abc import Iterable
from functools import partial
from typing import Any

import httpx

from disagg_server.coordinator.probes import Description, poll
from disagg_server.core.errors import StartupError

log = logging.getLogger(__name__)

_FIRST_REPORT_SECONDS = 0.5
_REPORT_SECONDS = 10.0


async def wait_for_workers(
    http: httpx.AsyncClient, urls: Iterable[str], limit: float, outdated: asyncio.Event
) -> dict[str, Description] | None:
    """Poll until all are healthy. After `limit` seconds, raise an error that names the rest.

    None if `outdated` is set first.
    """
    missing = dict.fromkeys(urls, "no answer yet")

    async def meet(url: str) -> Description:
        found = await poll(http, url, partial(missing.__setitem__, url))
        del missing[url]
        return found

    def names() -> str:
        return ", ".join(f"{url} ({cause})" for url, cause in missing.items())

    loop = asyncio.get_running_loop()
    deadline, pause = loop.time() + limit, _FIRST_REPORT_SECONDS
    polls = {url: asyncio.create_task(meet(url)) for url in list(missing)}
    everyone = asyncio.gather(*polls.values(), return_exceptions=True)
    interrupted = asyncio.create_task(outdated.wait())
    ends: list[asyncio.Future[Any]] = [everyone, interrupted]
    try:
        while True:
            timeout = min(pause, deadline - loop.time())
            await asyncio.wait(ends, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if outdated.is_set():
                return None
            if everyone.done():
                return {url: task.result() for url, task in polls.items()}
            if loop.time() >= deadline:
                raise StartupError(
                    f"workers still missing after {limit:g} s: {names()}. Start them, correct "
                    "their urls, or wait longer with -t."
                )
            log.info("Waiting for %d of %d workers: %s", len(missing), len(polls), names())
            pause = _REPORT_SECONDS
    finally:
        for task in (interrupted, *polls.values()):
            task.cancel()
        await everyone
