"""The page in Chromium, served by a real proxy in front of scripted workers."""

import asyncio

from selenium.webdriver import Keys

from tests.support.harness import PROMPT
from tests.support.membership import ADMIN, CLUSTER, EMPTY, admin, register
from tests.support.scripted.model import expected_text
from tests.support.scripted.server import either, replies
from tests.support.scripted.trtllm import engine_error

HOSTILE = "</script><img src=x onerror=alert(1)><b id=injected>&amp;"


def address(worker):
    return worker.url.removeprefix("http://")


async def test_a_killed_worker_then_a_pool_then_the_proxy(start, page):
    fleet = await start(generation=2, proxy={"health_interval": 0.05})
    fleet.check_after = False
    await page.open(fleet.proxy.port)
    await page.until("#generation .badge", lambda found: found == ["healthy", "healthy"])
    assert await page.texts("#state, #banner") == ["Ready"]

    await fleet.d.stop()
    await page.until("#generation .badge", lambda found: found == ["unhealthy", "healthy"])
    assert address(fleet.d) in (await page.texts("#generation tbody tr"))[0]
    half = ["Degraded, 1 worker unhealthy", "Healthy generation workers: 1 of 2."]
    assert await page.texts("#state, #banner") == half

    await fleet.generation[1].stop()
    await page.shows("#banner", "not ready: 0 generation workers are healthy")
    await fleet.proxy.close()
    await page.shows("#banner", "cannot be reached")


async def test_with_the_proxy_down_the_banner_stays_in_view_and_nothing_reads_healthy(start, page):
    fleet = await start()
    fleet.check_after = False
    await page.resize(390, 600)
    await page.open(fleet.proxy.port)
    await page.shows("#context .badge", "healthy")
    await fleet.proxy.close()
    await page.shows("#banner", "cannot be reached")
    assert set(await page.texts("main .badge")) == {"unknown"}
    assert "healthy" not in (await page.texts("main"))[0]

    await page.press("#send", Keys.ENTER)
    [way] = await page.shows("#way", "could not be looked up")
    assert way.endswith("The proxy cannot be reached.")
    assert "replica" not in way
    box = await page.run("return document.querySelector('#banner').getBoundingClientRect()")
    assert await page.run("return scrollY") > 600
    assert 0 <= box["top"] < box["bottom"] < 200


async def test_at_start_only_the_worker_that_is_down_is_named(start, page, monkeypatch):
    monkeypatch.setattr("disagg_server.proxy.membership.startup._WAIT_FOR_REST_SECONDS", 600)
    fleet = await start(run=False, generation=2)
    await fleet.p.start()
    await fleet.d.start()
    await page.open(fleet.launch().port)
    await page.until("#pools .badge", lambda found: found == ["waiting", "waiting", "joining"])
    [banner] = await page.texts("#banner")
    assert [each for each in fleet.workers if address(each) in banner] == [fleet.generation[1]]
    assert len(await page.texts("#pools .error")) == 1

    await fleet.generation[1].start()
    await page.until("#state", lambda found: found == ["Ready"])


async def test_a_lost_worker_stays_until_it_is_replaced_but_a_removed_one_is_no_fault(start, page):
    fleet = await start(generation=4, disagg_cluster=CLUSTER, proxy=ADMIN, run=False, **EMPTY)
    kept, removed, lost, spare = fleet.generation
    for worker in fleet.workers:
        await worker.start()
    await page.open(fleet.launch().port)
    keys = {one: (await register(fleet, one, ttl=600))[0] for one in (fleet.p, kept, removed, lost)}
    await page.shows("#generation .heading", "3 of 3 healthy")

    await admin(fleet, "remove", removed)
    await page.shows("#generation tbody tr", f"{address(removed)} taken out at")
    assert await page.texts("#state, #banner") == ["Ready"]

    await fleet.proxy.http.delete("/delete", params={"key": keys[lost]})
    await page.shows("#banner", f"Gone, and not replaced: {address(lost)}.")
    await page.reload()
    await page.shows("#generation tbody tr", f"{address(lost)} dropped by discovery at")
    assert await page.texts("#state") == ["Degraded, 1 worker gone"]

    await register(fleet, spare, ttl=600)
    await page.until("#state, #banner", lambda found: found == ["Ready"])
    badges = sorted(await page.texts("#generation .badge"))
    assert badges == ["healthy", "healthy", "left", "replaced"]


async def test_a_missing_worker_and_a_second_checkpoint_are_shown(start, page, monkeypatch):
    monkeypatch.setattr("disagg_server.proxy.membership.startup._WAIT_FOR_REST_SECONDS", 0)
    fleet = await start(run=False, generation=2)
    late = fleet.generation[1]
    root = HOSTILE.partition("/")[2]  # a checkpoint is known by the last part of its path
    fleet.d.pages["/v1/models"] = (200, {"data": [{"id": "m", "root": "good"}]})
    late.pages["/v1/models"] = (200, {"data": [{"id": "m", "root": root}]})
    await fleet.p.start()
    await fleet.d.start()
    await page.open((await fleet.launch().ready()).port)
    await page.until("#generation .badge", lambda found: found == ["healthy", "joining"])
    assert await page.texts("#state") == ["Degraded, 1 worker joining"]

    await late.start()
    await page.shows("#banner", f"{root!r} at {late.url}")
    assert await page.texts("#state") == ["Ready, 1 warning"]


async def test_a_prompt_streams_is_resumed_and_gets_its_waterfall(start, page):
    fleet = await start(generation=2, router="kv_cache_aware")
    seen = asyncio.Event()

    async def dies_once_seen(call):
        answer = await fleet.d.collect(call)
        await call.start_stream()
        for chunk in answer.chunks()[:2]:
            await call.event(chunk)
        await either(seen, call.left)

    fleet.d.script.append(dies_once_seen)
    await page.open(fleet.proxy.port)
    await page.shows("#list", "No request has ended")
    assert await page.run("return isSecureContext") is False
    await page.press("#route", "Completion")
    await page.press("#prompt", Keys.CONTROL, "a", Keys.NULL, "Hello", Keys.CONTROL, Keys.ENTER)
    expected = expected_text({"prompt": "Hello", "max_tokens": 80}).split()
    await page.until("#answer", lambda found: found == [" ".join(expected[:2])])
    seen.set()

    legs = await page.until("#way .leg", bool)
    assert await page.texts("#answer, #prompt-error") == [" ".join(expected)]
    workers = [fleet.p, fleet.d, fleet.p, fleet.generation[1]]
    assert await page.texts("#way .leg code") == list(map(address, workers))
    assert "Earliest finish" in legs[0]
    assert "lost" in legs[1]
    assert "after 1 failed" in legs[3]
    await page.shows("#way .badge", "resumed: lost")
    for phase in ("queue", "prefill", "handoff", "decode"):
        assert len(await page.texts(f"#way .track .{phase}")) == 2

    secret = PROMPT | {"prompt": "confidential"}
    theirs = (await fleet.post(secret, headers={"x-request-id": "theirs"})).ok().text
    await page.until("#list .badge", lambda found: found == ["ok", "resumed"])
    await page.press("#list summary", Keys.ENTER)
    await page.shows("#list .waterfall", "theirs")
    everything = await page.run("return document.documentElement.outerHTML")
    assert "confidential" not in everything
    assert theirs.strip() not in everything


async def test_a_workers_text_stays_text(start, page):
    fleet = await start("vllm", run=False)
    for worker in fleet.workers:
        worker.pages["/v1/models"] = (200, {"data": [{"id": HOSTILE, "owned_by": "vllm"}]})
        await worker.start()
    await fleet.launch().ready()
    await page.open(fleet.proxy.port)
    await page.shows("#about", HOSTILE)

    error = {"error": engine_error(HOSTILE) | {"code": HOSTILE}}
    fleet.p.script.append(replies(error, 400))
    await page.click("#send")
    await page.shows("#prompt-error", HOSTILE)
    await page.shows("#way", "status 400")

    async def answers(call):
        answer = await fleet.d.collect(call)
        answer.tokens = [HOSTILE]
        await answer.send(call)

    fleet.d.script.append(answers)
    await page.click("#send")
    await page.until("#answer", lambda found: found == [HOSTILE])
    assert await page.run("return document.querySelectorAll('img, #injected').length") == 0


async def test_the_page_asks_for_a_key_and_keeps_it_to_the_tab(start, page):
    fleet = await start(proxy={"api_keys": ["hush"]})
    fleet.proxy.http.headers["authorization"] = "Bearer hush"
    await page.open(fleet.proxy.port)
    await page.shows("#state", "Needs a key")
    assert await page.texts("main") == []
    await page.press("#key", "wrong", Keys.ENTER)
    await page.shows("#key-error", "refused")
    await page.press("#key", "hush", Keys.ENTER)
    await page.shows("#context", address(fleet.p))

    await page.reload()
    await page.shows("#context", address(fleet.p))
    await page.click("#send")
    await page.shows("#way", "80 output tokens")
    assert await page.run("return [localStorage.length, document.cookie]") == [0, ""]
    assert "hush" not in " ".join(page.requested())

    await page.click("#forget-key")
    await page.shows("#state", "Needs a key")
    assert await page.run("return sessionStorage.length") == 0


async def test_a_model_that_is_down_is_named_and_each_worker_shows_its_model(start, page):
    fleet = await start("vllm", run=False, context=2, generation=2, proxy={"health_interval": 0.05})
    for workers in (fleet.context, fleet.generation):
        for worker, name in zip(workers, ("a", "b"), strict=True):
            worker.pages["/v1/models"] = (200, {"data": [{"id": name, "owned_by": "vllm"}]})
            await worker.start()
    fleet.check_after = False
    await page.open((await fleet.launch().ready()).port)
    await page.shows("#about", "2 models")
    assert await page.texts("#context td:first-child .muted") == ["a", "b"]

    await fleet.generation[1].stop()
    await page.shows("#banner", "b is not ready: 0 generation workers are healthy")
    assert await page.texts("#state") == ["Degraded, 1 model not ready, 1 worker unhealthy"]
    assert await page.texts("#models .badge") == ["serving", "not ready"]

    await page.press("#model", "b")
    await page.click("#send")
    await page.shows("#prompt-error", "503")
