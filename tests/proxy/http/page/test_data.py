"""The page under a prefix, given a real proxy's status with numbers that the test has changed."""

import pytest

from tests.support.scripted.server import Server


@pytest.fixture
async def gateway():
    server = await Server().start()
    yield server
    await server.close()


@pytest.fixture
async def status(start, gateway, page):
    """What the page is told from now on. Change it in place."""
    proxy = (await start(router="kv_cache_aware")).proxy
    shell, status = await proxy.http.get("/"), (await proxy.http.get("/status")).json()
    headers = {
        "Content-Type": shell.headers["content-type"],
        "Content-Security-Policy": shell.headers["content-security-policy"],
    }
    gateway.pages["/llm"] = lambda call: call.reply(shell.content, headers=headers)
    gateway.pages["/llm/status"] = (200, status)
    await page.open(gateway.port, "/llm")
    await page.shows("#state", "Ready")
    return status


async def test_a_thousand_workers(status, page):
    tokens = {"prompt_tokens": 200, "cached_tokens": 100, "predicted_tokens": 150}
    workers = [status["workers"][0] | tokens | {"url": f"http://w{n}:80"} for n in range(1000)]
    workers[700] |= {"state": "ejected", "problem": "<i>gone</i>"}
    workers[900] |= {"in_flight": 7}
    status["workers"] = workers
    await page.shows("#context .heading", "999 of 1,000 healthy · 7 in flight")
    rows = await page.texts("#context tbody tr")
    assert rows[:2] == ["w700:80 <i>gone</i> unhealthy 0 50% / 75%", "w900:80 healthy 7 50% / 75%"]
    await page.click("#context button")
    assert len(rows) < len(await page.texts("#context tbody tr")) < 100
    await page.press("#context input", "w123")
    assert await page.texts("#context tbody code") == ["w123:80"]


async def test_latency_comes_from_the_buckets_and_survives_a_restart(status, gateway, page):
    first_token = status["seconds"]["first_token"]

    def restart(bucket, seconds):
        """Counters begin at zero, and each poll finds a hundred more requests."""
        first_token.update(counts=[0] * len(first_token["counts"]), sum=0)
        status["totals"]["requests"]["ok"] = 0

        async def poll(call):
            first_token["counts"][first_token["bounds"].index(bucket)] += 100
            first_token["sum"] += 100 * seconds
            status["totals"]["requests"]["ok"] += 100
            await call.reply(status)

        gateway.pages["/llm/status"] = poll

    restart(bucket=0.02, seconds=0.012)
    await page.shows("#charts .values", "12 ms mean 19.5 ms p95")
    restart(bucket=0.04, seconds=0.03)
    await page.shows("#charts .values", "30 ms mean 39 ms p95")
    # The line has a gap at the restart, and no dive below zero.
    script = """return [...document.querySelectorAll("figure:first-child .line")]
        .map((line) => line.getBBox()).map((box) => box.y + box.height)"""
    bottoms = await page.run(script)
    assert len(bottoms) >= 2
    assert max(bottoms) <= 100.01
