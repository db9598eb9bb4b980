"""The polls of each worker's /v1/models."""

import asyncio
import json

from disagg_server.common.background import Background
from disagg_server.common.config.proxy import ProxySettings
from disagg_server.proxy.membership import listings
from disagg_server.proxy.membership.probes import listing_of

URL = "http://worker:1"
BASE = [{"id": "m"}]


async def test_an_adapter_loaded_and_lost_between_polls_is_noticed_by_the_next(monkeypatch):
    known, polls = {URL: listing_of(BASE)}, []
    noticed = asyncio.get_running_loop().create_future()

    async def fetch(*_):
        polls.append(URL)
        return json.dumps({"data": BASE}).encode()

    async def on_change(url):
        if not noticed.done():
            noticed.set_result(len(polls))

    monkeypatch.setattr(listings, "fetch", fetch)
    settings, tasks = ProxySettings(health_interval=0.01), Background()
    tasks.start(listings.follow_listings(settings, None, tasks, known.copy, on_change))
    await asyncio.sleep(0)
    known[URL] = listing_of([*BASE, {"id": "sql", "parent": "m"}])  # as the admin API's call does
    try:
        assert await asyncio.wait_for(noticed, 10) == 1
    finally:
        await tasks.close(0)
