"""The page of one replica shows all that share its store, which is a real redis-server."""

import asyncio
import math

from disagg_server.proxy.multiprocess.shared_state import channel
from tests.proxy.http.page.gateway import PREFIX
from tests.support.harness import PROMPT
from tests.support.streams import TEN, pauses

IDS = "#list summary code"
RECORD_STATES = """
    const state = document.querySelector("#state");
    window.states = new Set();
    new MutationObserver(() => states.add(state.textContent)).observe(state, { childList: true });
"""


async def test_it_finds_the_requests_of_another_replicas_processes(replicas, page, monkeypatch):
    both = await replicas(1)
    here, there = both[0], await both.add_program(processes=2)
    await both.connected()
    await page.open(here.port, "/#show=running")
    await page.until("#replicas .badge", lambda found: found == ["ready", "ready"])
    rows = await page.shows("#replicas tbody tr", "2 processes")
    [other] = [row for row in rows if "2 processes" in row]
    await page.until("#replicas td:first-child .muted", lambda found: found == ["leader"])

    go = pauses(both.fleet.d, 2)
    slow = asyncio.create_task(there.post(PROMPT | TEN, headers={"x-request-id": "theirs"}))
    await page.until(IDS, lambda found: found == ["theirs"])
    await page.shows("#generation .heading", "1 in flight")
    go.set()
    (await slow).ok()
    (await here.post(PROMPT, headers={"x-request-id": "ours"})).ok()
    await page.click("[value=recent]")
    await page.until(IDS, lambda found: sorted(found) == ["ours", "theirs"])
    await page.shows("#totals div", "Completed 2")

    await page.press("#find", "theirs")
    await page.until(IDS, lambda found: found == ["theirs"])
    await page.click("#list summary")
    await page.shows("#list .waterfall", f"replica {other.split()[0]}")

    # A dead replica shows as silent only until it expires, so the test decides when that is.
    roster = here.app.control_plane.hub.replica._roster
    roster._expiry = math.inf
    monkeypatch.setattr(channel, "_ANSWER_SECONDS", 0.1)  # no answer is expected any more
    there.process.kill()
    await page.shows("#state", "1 replica silent")
    roster._expiry = 0
    await page.shows("#banner", f"gone silent, and not replaced: {other.split()[0]}")


async def test_it_says_what_it_cannot_see_while_the_store_is_away(replicas, store, page):
    both = await replicas(2)
    await page.open(both[0].port)
    await page.until("#replicas .badge", lambda found: found == ["ready", "ready"])
    store.kill()
    await page.shows("#banner", f"The shared state at {store.url} is away")
    await page.until("#replicas .badge", lambda found: sorted(found) == ["ready", "unknown"])
    await page.shows("#list-note", "No answer came from")

    await store.start()
    await page.until("#state, #banner", lambda found: found == ["Ready"])


async def test_behind_a_load_balancer_a_replica_that_leaves_is_no_outage(replicas, gateway, page):
    three = await replicas(3)
    gateway.proxies = list(three)
    for proxy in three:
        (await proxy.post(PROMPT)).ok()
    await page.open(gateway.port, PREFIX)
    await page.shows("#totals div", "Completed 3")
    await page.run(RECORD_STATES)
    await three.stop(three[2])
    await page.until("#replicas .badge", lambda found: found == ["ready", "ready"])
    for _ in gateway.proxies:
        await page.polls()
    assert not {"Unreachable", "Not ready"} & set(await page.run("return [...states]"))
