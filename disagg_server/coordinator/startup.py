"""The wait for every worker, at start-up."""

import asyncio
import logging
from collections.abc import Iterable
from functools import partial

import httpx

from disagg_server.coordinator.probes import Description, poll
from disagg_server.core.errors import StartupError

log = logging.getLogger(__name__)

_FIRST_REPORT_SECONDS = 0.5
_REPORT_SECONDS = 10.0


async def wait_for_workers(
    http: httpx.AsyncClient, urls: Iterable[str], limit: float
) -> dict[str, Description]:
    """Poll until all are healthy. After `limit` seconds, raise an error that names the rest."""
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
    try:
        while True:
            _, pending = await asyncio.wait(
                polls.values(), timeout=min(pause, deadline - loop.time())
            )
            if not pending:
                return {url: task.result() for url, task in polls.items()}
            if loop.time() >= deadline:
                raise StartupError(
                    f"workers still missing after {limit:g} s: {names()}. Start them, correct "
                    "their urls, or wait longer with -t."
                )
            log.info("Waiting for %d of %d workers: %s", len(missing), len(polls), names())
            pause = _REPORT_SECONDS
    finally:
        for task in polls.values():
            task.cancel()
        await asyncio.gather(*polls.values(), return_exceptions=True)
