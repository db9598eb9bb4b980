"""The page under a prefix, given a real proxy's status with figures that the test has changed."""

from itertools import count

import pytest
from selenium.webdriver import Keys

from disagg_server.proxy.telemetry.histogram import Histogram, counts_by_middle
from tests.proxy.http.page.gateway import PREFIX

# Every address and port on the page, each with the number of lines that it takes.
LINES_OF_PORTS = """
    const found = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    for (let node; (node = walker.nextNode()); ) {
        for (const { 0: text, index } of node.data.matchAll(/([\\d.]{7,}|\\w):\\d{4,5}/g)) {
            const range = new Range();
            range.setStart(node, index);
            range.setEnd(node, index + text.length);
            const tops = new Set([...range.getClientRects()].map((box) => box.top));
            if (tops.size) found.push([text, tops.size]);
        }
    }
    return found;
"""


@pytest.fixture
async def fleet(start, gateway, page):
    fleet = await start(router="kv_cache_aware")
    gateway.proxies.append(fleet.proxy)
    await page.open(gateway.port, PREFIX)
    await page.shows("#state", "Ready")
    return fleet


def with_workers(status, urls, loads=()):
    """Replaces the context workers, and returns them."""
    context, generation = status["workers"]
    status["workers"] = [*(context | {"url": url} for url in urls), generation]
    figures = status["replicas"][0]["figures"]
    tokens = {"prompt": 200, "cached": 100, "predicted": 150}
    figures["worker_tokens"] = {"context": dict.fromkeys(urls, tokens)}
    figures["worker_loads"]["context"] = dict(zip(urls, loads, strict=False))
    return status["workers"]


async def test_a_large_pool_keeps_its_order_and_can_be_sorted_and_searched(fleet, gateway, page):
    urls, polls = [f"http://w{n}:80" for n in range(1000)], count()

    def edit(status):
        shift = next(polls)
        loads = [50 if n == 900 else (n + shift) % 10 for n in range(1000)]
        with_workers(status, urls, loads)[700].update(state="ejected", problem="<i>gone</i>")

    gateway.edit = edit
    await page.shows("#context .heading", "999 of 1,000 healthy")
    [first, *_] = await page.texts("#context tbody tr")
    assert first.startswith("w700:80 <i>gone</i> unhealthy")
    assert first.endswith("50% / 75%")
    names = ["w700:80", *(f"w{n}:80" for n in range(7))]
    await page.polls()
    assert await page.texts("#context tbody code") == names

    await page.click("#context th.load button")
    names = await page.texts("#context tbody code")
    assert names[:2] == ["w700:80", "w900:80"]
    await page.polls()
    assert await page.texts("#context tbody code") == names
    await page.press("#context input", "w123")
    assert await page.texts("#context tbody code") == ["w123:80"]


async def test_show_more_keeps_the_focus(fleet, gateway, page):
    gateway.edit = lambda status: with_workers(status, [f"http://w{n}:80" for n in range(20)])
    await page.shows("#context .controls", "8 of 20")
    await page.press("#context .controls button", Keys.ENTER)
    await page.polls()
    assert len(await page.texts("#context tbody tr")) == 20
    assert await page.focused() == "Show fewer"
    gateway.edit = None  # the pool shrinks to one
    await page.shows("#context .heading", "1 of 1 healthy")
    assert await page.focused() == "Show fewer"


async def test_on_a_phone_no_port_is_broken_and_nothing_is_too_wide(fleet, gateway, page):
    urls = [f"http://{'w' * n}.pool.svc.cluster.local:18001" for n in range(1, 7)]
    urls += ["http://192.168.100.200:18001", "http://[2001:db8:aaaa:bbbb:cccc:dddd::1]:18001"]

    def edit(status):
        for worker in with_workers(status, urls):
            worker["problem"] = f"{'x' * 40}{worker['url']} does not answer"
        status["warnings"] = [f"{'x' * n}{urls[6]}" for n in range(20, 50, 2)]

    gateway.edit = edit
    await page.click("#send")
    await page.shows("#way", "80 output tokens")
    await page.shows("#context", "does not answer")
    for width in (320, 390):
        await page.resize(width, 800)
        ports = await page.run(LINES_OF_PORTS)
        assert len(ports) > 30
        assert [text for text, lines in ports if lines > 1] == []
        too_wide = """return [...document.querySelectorAll("html, .scroller, #list")]
            .filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.innerText)"""
        assert await page.run(too_wide) == [], width


async def test_steady_gaps_read_as_they_are_and_a_restart_is_no_dive(fleet, gateway, page):
    def restart(seconds):
        """Counters begin at zero, and each poll finds a hundred more gaps."""
        histogram, polls = Histogram(), count()

        def edit(status):
            histogram.observe(seconds, 100)
            [replica], totals = status["replicas"], histogram.totals()
            replica["process_ids"] = [str(seconds)]
            replica["figures"]["requests"] = {"ok": 100 * next(polls)}
            counts = dict(counts_by_middle(totals))
            replica["figures"]["seconds"]["inter_token"] = {"sum": totals["sum"], "counts": counts}

        gateway.edit = edit

    restart(0.0101)
    await page.shows("#charts .values", "10.1 ms mean 10.3 ms p95")
    restart(0.3)
    await page.shows("#charts .values", "300 ms mean 295 ms p95")
    script = """return [...document.querySelectorAll("figure:first-child .line")]
        .map((line) => line.getBBox()).map((box) => box.y + box.height)"""
    bottoms = await page.run(script)
    assert len(bottoms) >= 2  # the line has a gap
    assert max(bottoms) <= 100.01
