"""The lists of requests, and the box that sends one."""

import asyncio

import pytest
from selenium.webdriver import Keys

from disagg_server.proxy.telemetry.history import LISTED
from tests.support.harness import PROMPT
from tests.support.scripted.server import replies
from tests.support.scripted.trtllm import engine_error
from tests.support.streams import TEN, dies, pauses
from tests.support.waiting import until

IDS = "#list summary code"


@pytest.fixture
async def fleet(start, page):
    fleet = await start(proxy={"max_resumes": 0})
    await page.open(fleet.proxy.port)
    await page.shows("#state", "Ready")
    return fleet


def post(fleet, id, body=PROMPT):
    return asyncio.create_task(fleet.post(body, headers={"x-request-id": id}))


async def test_a_slow_request_is_found_among_many_quick_ones(fleet, page):
    go = pauses(fleet.d, 3)
    slow = post(fleet, "slow", PROMPT | TEN)
    await page.click("[value=running]")
    await page.until(IDS, lambda found: found == ["slow"])
    await page.click("#list summary")
    await page.shows("#list .waterfall", "3 output tokens")
    for n in range(LISTED):
        (await post(fleet, f"quick-{n}")).ok()
    go.set()
    (await slow).ok()
    await page.shows("#list .waterfall", "10 output tokens")  # the open row follows it to its end

    for n in range(LISTED):
        (await post(fleet, f"later-{n}")).ok()
    await page.click("[value=recent]")
    assert "slow" not in await page.until(IDS, lambda found: len(found) == LISTED)
    await page.keys(Keys.RIGHT, Keys.RIGHT)
    await page.until(IDS, lambda found: found[:1] == ["slow"])
    await page.keys(Keys.RIGHT)
    await page.until(IDS, lambda found: found == ["slow"])

    await page.press("#find", "quick-")
    await page.shows("#list", "No request with this id is kept")
    await page.keys("7")
    await page.until(IDS, lambda found: found == ["quick-7"])
    await page.reload()
    await page.until(IDS, lambda found: found == ["quick-7"])


async def test_failed_counts_every_red_row(fleet, page):
    for status in (400, 500):
        fleet.p.script.append(replies(engine_error("No."), status))
        (await post(fleet, "refused")).refused(status)
    (await post(fleet, "invalid", PROMPT | {"n": 0})).refused(400)
    (await post(fleet, "fine")).ok()
    dies(fleet.d, 2)
    (await post(fleet, "cut", PROMPT | TEN)).cut()
    await page.until("#list .badge.bad", lambda found: len(found) == 4)
    await page.shows("#totals div", "Failed 4 1 invalid, 1 refused by a worker, 2 at workers")
    await page.click("#totals [href$=failed]")
    await page.until(IDS, lambda found: found == ["cut", "invalid", "refused", "refused"])


async def test_a_wait_at_the_generation_worker_is_not_called_decode(fleet, page):
    await page.press("#find", "waits")
    for tokens, phase in enumerate(("handoff", "worker_queue")):
        go = pauses(fleet.d, tokens)
        waits = post(fleet, "waits", PROMPT | TEN)
        await page.shows("#list .badge", "running")
        await page.until(f"#list details:first-child .{phase}", bool)
        assert await page.texts("#list details:first-child .decode") == []
        go.set()
        (await waits).ok()
        await page.until("#list .badge", lambda found: set(found) == {"ok"})


@pytest.mark.parametrize("by", ["mouse", "keyboard"])
async def test_the_list_is_held_only_while_a_row_is_open(fleet, page, by):
    async def toggle():
        await (page.click("#list summary") if by == "mouse" else page.press("summary", Keys.ENTER))

    (await post(fleet, "first")).ok()
    await page.until(IDS, bool)
    await toggle()
    await page.shows("#pause", "Go live")
    for n in range(LISTED):
        (await post(fleet, f"later-{n}")).ok()
    await page.polls()
    assert await page.texts(IDS) == ["first"]

    await toggle()
    await page.shows(IDS, f"later-{LISTED - 1}")
    assert await page.texts("#pause") == ["Pause"]
    if by == "keyboard":
        await page.polls()
        assert "first" in await page.focused()


async def test_a_slow_click_opens_a_row_that_is_changing(fleet, page):
    go = pauses(fleet.d, 3)
    running = post(fleet, "running", PROMPT | TEN)
    await page.click("[value=running]")
    await page.until(IDS, bool)

    async def opens():
        """The row may move from under the pointer while the page above it first fills."""
        await page.act("click_and_hold", "#list summary")
        await page.polls()
        await page.act("release", "#list summary")
        return await page.run("return document.querySelector('#list details').open")

    await until(opens)
    await page.shows("#list .waterfall", "so far")
    go.set()
    (await running).ok()


async def test_pause_holds_the_list_until_it_is_pressed_again(fleet, page):
    await page.click("#pause")
    (await post(fleet, "new")).ok()
    await page.polls()
    assert await page.texts(IDS) == []
    await page.click("#pause")
    await page.shows(IDS, "new")


async def test_a_double_click_sends_once_and_stop_works_with_an_empty_box(fleet, page):
    pauses(fleet.d, 2)
    await page.act("double_click", "#send")
    await page.until("#answer", lambda found: found and len(found[0].split()) == 2)
    await page.polls()
    assert (len(fleet.p.calls), fleet.d.open) == (1, 1)

    await page.press("#prompt", Keys.CONTROL, "a", Keys.NULL, Keys.DELETE)
    await page.press("#stop", Keys.ENTER)
    await until(lambda: not fleet.d.open)
    await page.shows("#way", "the client left")
    assert await page.texts("#prompt-error") == []
    assert await page.focused() == "Stop"
