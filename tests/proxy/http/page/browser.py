"""Headless Chromium, driven from threads so that the proxy on the test's loop keeps serving."""

import asyncio
import json
import os

from selenium import webdriver
from selenium.webdriver import ActionChains

from tests.support.programs import program
from tests.support.waiting import until

# Not loopback by name, so the page is an insecure context, as it is on a cluster's network.
HOST = "proxy.test"
_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--window-size=1400,1000",
    f"--host-resolver-rules=MAP {HOST} 127.0.0.1, MAP * ~NOTFOUND",
)
# The page polls ten times as often, counts its polls, and is patient with a loaded machine.
# It gets no reply while `held` is pending.
_PACE = """
    window.polls = 0;
    const [later, limit] = [setTimeout, AbortSignal.timeout];
    window.setTimeout = (callback, ms) => {
        if (ms === 1000) window.polls++;
        return later(callback, ms === 1000 ? 100 : ms);
    };
    AbortSignal.timeout = (ms) => limit.call(AbortSignal, 15 * ms);
    const read = Response.prototype.text;
    Response.prototype.text = function () {
        return read.call(this).finally(() => window.held);
    };
"""


def chromium(profile):
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    for flag in (*_FLAGS, f"--user-data-dir={profile}"):
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # it does not start as root otherwise
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    # Given a driver's path, Selenium downloads nothing.
    driver = webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))
    driver.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": _PACE})
    return driver


class Page:
    def __init__(self, driver):
        self.driver = driver
        self.origin = None
        self._requested = []

    async def open(self, port, path="/"):
        self.origin = f"http://{HOST}:{port}"
        await asyncio.to_thread(self.driver.get, self.origin + path)

    async def reload(self):
        await asyncio.to_thread(self.driver.refresh)

    async def run(self, script, *args):
        return await asyncio.to_thread(self.driver.execute_script, script, *args)

    async def texts(self, selector):
        """Of the elements that can be seen."""
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter((node) => node.checkVisibility()).map((node) => node.innerText)"""
        return [" ".join(text.split()) for text in await self.run(script, selector)]

    async def until(self, selector, condition):
        texts = []

        async def holds():
            texts[:] = await self.texts(selector)
            return condition(texts)

        await until(holds, lambda: (selector, texts))
        return texts

    async def shows(self, selector, text):
        return await self.until(selector, lambda texts: any(text in each for each in texts))

    async def polls(self):
        """Waits until the page has drawn a status that it asked for after this call."""
        wanted = await self.run("return polls") + 2
        await until(lambda: self.run("return polls >= arguments[0]", wanted))

    async def focused(self):
        return await self.run("return document.activeElement.innerText")

    async def resize(self, width, height):
        """Until the test ends."""
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        command = "Emulation.setDeviceMetricsOverride"
        await asyncio.to_thread(self.driver.execute_cdp_cmd, command, size)

    async def act(self, action, selector):
        """One of Selenium's `ActionChains`, on that element."""
        chain = getattr(ActionChains(self.driver, 0), action)
        await self._held_still(lambda: chain(self._find(selector)).perform())

    async def keys(self, *keys):
        """To whatever has the focus."""
        await asyncio.to_thread(ActionChains(self.driver).send_keys(*keys).perform)

    async def click(self, selector):
        await self._held_still(lambda: self._find(selector).click())

    async def press(self, selector, *keys):
        await asyncio.to_thread(lambda: self._find(selector).send_keys(*keys))

    def requested(self):
        """Every URL that a document of ours has asked for."""
        for entry in self.driver.get_log("performance"):
            event = json.loads(entry["message"])["message"]
            if event["method"] == "Network.requestWillBeSent":
                self._requested.append(event["params"])
        return [
            each["request"]["url"]
            for each in self._requested
            if each["documentURL"].startswith(self.origin)
        ]

    def complaints(self):
        """Uncaught errors and breaches of the policy, but not a request's own failure."""
        entries = self.driver.get_log("browser")
        return [e for e in entries if e["level"] == "SEVERE" and e["source"] != "network"]

    async def _held_still(self, action):
        """Selenium finds an element and then presses its place, which a poll could change."""
        await self.run("window.held = new Promise((resolve) => (window.letGo = resolve))")
        await asyncio.to_thread(action)
        await self.run("window.letGo?.()")

    def _find(self, selector):
        return self.driver.find_element("css selector", selector)
