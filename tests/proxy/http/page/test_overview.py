"""The tables of revisions, tenants and replicas."""

import asyncio

from selenium.webdriver import Keys

from tests.proxy.http.page.gateway import PREFIX
from tests.proxy.tenants.callers import key, tenants
from tests.support.harness import PROMPT, Proxy
from tests.support.streams import TEN, pauses


async def test_each_revision_has_its_workers_and_its_requests(start, page):
    fleet = await start(context=2, generation=2, run=False)
    for worker in fleet.workers:
        await worker.start()
    sections = {
        f"{role}_servers": {
            "urls": [{"url": one.url, "revision": f"v{n}"} for n, one in enumerate(workers, 1)]
        }
        for role, workers in (("context", fleet.context), ("generation", fleet.generation))
    }
    fleet.proxy = await Proxy(
        sections | {"proxy": {"revision_weights": {"v1": 0, "v2": 1}}}
    ).ready()
    await page.open(fleet.proxy.port)
    go = pauses(fleet.generation[1], 2)
    running = asyncio.create_task(fleet.post(PROMPT | TEN))
    await page.shows("#models tbody tr", "v2 serving 1 + 1 1")
    await page.shows("#models tbody tr", "v1 no traffic 1 + 1 0")
    assert await page.texts("#generation .group") == ["v1", "v2"]
    go.set()
    (await running).ok()


async def test_tenants_are_shown_with_their_quotas_but_not_to_a_tenant(start, page):
    settings = {"constructor": {"max_concurrent_requests": 1, "priority": 7}, "__proto__": {}}
    proxy = tenants(**settings) | {"monitor_key": "hush-monitor"}
    proxy["tenants"]["constructor"] |= {"api_keys": ["hush-key"], "cache_salt": "hush-salt" * 4}
    fleet = await start("vllm", proxy=proxy)
    fleet.proxy.http.headers.update(key("hush-key"))
    go = pauses(fleet.d, 2)
    running = asyncio.create_task(fleet.post(PROMPT | TEN, headers={"x-request-id": "mine"}))

    await page.open(fleet.proxy.port, "/#show=running")
    await page.shows("#state", "Needs a key")
    await page.press("#key", "__proto__", Keys.ENTER)
    await page.shows("#key-error", "It needs monitor_key")
    assert "constructor" not in await page.run("return document.querySelector('main').innerHTML")

    await page.press("#key", "hush-monitor", Keys.ENTER)
    await page.shows("#tenants tbody tr", "constructor 7 1 1 of 1")
    await page.shows("#tenants tbody tr", "__proto__ 0 1 0")
    await page.shows("#list summary", "mine m · constructor")
    (await fleet.post(PROMPT)).refused(429)
    await page.until("#tenants td:last-child", lambda found: sorted(found) == ["0", "1"])
    assert "hush" not in (await fleet.proxy.http.get("/status", headers=key("hush-monitor"))).text
    go.set()
    (await running).ok()


async def test_without_shared_state_it_adds_up_the_replicas_that_answer(start, gateway, page):
    fleets = [await start(), await start(), await start()]
    for number, fleet in enumerate(fleets):
        (await fleet.post(PROMPT, headers={"x-request-id": f"at-{number}"})).ok()
    gateway.proxies = [fleet.proxy for fleet in fleets]
    await page.open(gateway.port, f"{PREFIX}#request=at-1")
    await page.shows("#totals div", "Completed 3")
    assert len(await page.texts("#replicas tbody tr")) == 3
    await page.shows("#list-note", "proxy.shared_state is not set")
    for _ in fleets:
        await page.polls()
        assert await page.texts("#list summary code") == ["at-1"]
