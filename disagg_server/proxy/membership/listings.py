"""Notices when a worker loads or unloads an adapter, or comes back with another model."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from disagg_server.common.background import Background
from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.address import Address
from disagg_server.common.net.upstream.exchange import Transport
from disagg_server.proxy.health.probe import fetch
from disagg_server.proxy.membership.probes import Listing, as_object, listing_of, read_cards

_PROBES_PER_POLL = 2  # a worker's list is read once for this many health probes
_WORKERS_AT_ONCE = 16  # so that a large fleet's polls are spread over the interval


async def follow_listings(
    settings: ProxySettings,
    transport: Transport,
    tasks: Background,
    known: Callable[[], Mapping[str, Listing]],
    on_change: Callable[[str], Awaitable[None]],
) -> None:
    """Poll each `known` worker's /v1/models, and call `on_change` with the url of one that differs.

    It uses the request path's transport, which costs a small part of what httpx would.
    """

    async def poll(url: str, before: Listing) -> None:
        reply = await fetch(transport, Address.parse(url), "/v1/models", settings.health_timeout)
        listing = listing_of(read_cards(as_object(reply)))
        if listing.names and listing != before:
            await on_change(url)

    interval = _PROBES_PER_POLL * settings.health_interval
    while True:
        urls = list(known())
        starts = range(0, max(len(urls), 1), _WORKERS_AT_ONCE)
        for start in starts:
            await asyncio.sleep(interval / len(starts))
            listings = known()  # read anew, since a refresh may have changed one meanwhile
            for url in urls[start : start + _WORKERS_AT_ONCE]:
                if url in listings:
                    tasks.start(poll(url, listings[url]))
