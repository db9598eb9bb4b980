"""`/docs` in a Chromium that can reach no host but our server."""

import asyncio

from tests.api.test_embedding import fleets, host, ready  # noqa: F401
from tests.proxy.http.page.browser import Page
from tests.support.worker_process import running, sim


async def try_out_version(driver, port, prefix):
    page = Page(driver)
    await page.open(port, f"{prefix}/docs")
    await page.shows(".opblock-summary-path", "/v1/chat/completions")
    for button in ('[data-path="/version"]', ".try-out__btn", ".execute"):
        await page.until(button, bool)
        await page.run("document.querySelector(arguments[0]).click()", button)
    await page.shows(".live-responses-table", '"version"')
    assert await page.run("return document.styleSheets[0].cssRules.length") > 100
    requested = [url for url in page.requested() if not url.startswith("data:")]
    assert [url for url in requested if not url.startswith(f"{page.origin}{prefix}/")] == []
    assert page.complaints() == []
    await asyncio.to_thread(driver.get, "about:blank")


async def test_the_page_needs_no_other_host(start, driver):
    fleet = await start()
    await try_out_version(driver, fleet.proxy.port, "")


async def test_the_page_works_under_a_mount(fleets, host, driver):  # noqa: F811
    fleet = await fleets()
    async with ready(fleet.proxy), host({"/llm": fleet.proxy}) as http:
        await try_out_version(driver, http.base_url.port, "/llm")


async def test_a_workers_page_needs_no_other_host_and_its_examples_work(tmp_path, driver):
    with running(tmp_path, sim()) as (worker,):
        await try_out_version(driver, worker.http.base_url.port, "")
        paths = worker.http.get("/openapi.json").json()["paths"]
        for path, operations in paths.items():
            [(method, operation)] = operations.items()
            body = operation.get("requestBody")
            example = body and body["content"]["application/json"]["example"]
            assert worker.http.request(method, path, json=example).status_code == 200, path


async def test_any_key_reads_the_pages_files(start):
    fleet = await start(proxy={"api_keys": ["client"], "monitor_key": "monitor"})
    fleet.check_after = False
    for path in ("/docs/swagger-ui-bundle.js", "/docs/swagger-ui.css"):
        assert (await fleet.proxy.http.get(path)).status_code == 401
        assert (await fleet.proxy.http.get(path, headers={"x-api-key": "monitor"})).is_success
