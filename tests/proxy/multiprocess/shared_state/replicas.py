"""Several proxies with one store and one fleet, in this process or as programs."""

import asyncio
from contextlib import asynccontextmanager, suppress
from itertools import cycle
from types import SimpleNamespace

from tests.support.harness import COMPLETIONS, PROMPT, STREAM, Proxy, Result
from tests.support.program import Program
from tests.support.scripted.model import expected_text
from tests.support.waiting import until


class Replicas(list):
    def __init__(self, store, folder, fleet, settings, headers):
        """`headers` go with every request that has none of its own."""
        self.store, self.folder, self.fleet = store, folder, fleet
        self.settings, self.headers = settings, headers or {}
        self._started = []

    async def start_workers(self):
        for worker in self.fleet.workers:
            await worker.start()

    def config(self, settings=None, **proxy):
        proxy = {"shared_state": self.store.url, **self.settings.get("proxy", {}), **proxy}
        return self.fleet.config(self.settings | (settings or {}) | {"proxy": proxy})

    async def add(self, settings=None, **proxy):
        added = Proxy(self.config(settings, **proxy))
        added.http.headers.update(self.headers)
        self._started.append(added)
        self.append(await added.ready())
        return added

    async def add_program(self, processes=1, **proxy):
        (folder := self.folder / f"replica-{len(self._started)}").mkdir()
        added = Program(folder)
        added.configure(self.config({"num_workers": processes}, **proxy))
        added.http.headers.update(self.headers)
        await added.launch()
        self._started.append(added)
        self.append(added)
        await added.agree(lambda info: info["is_ready"] and info["processes"] == processes)
        return added

    async def stop(self, proxy):
        self.remove(proxy)
        await proxy.close()

    async def connected(self):
        """Wait until each knows of exactly the others, and of one leader."""

        async def agrees(proxy):
            state = await shared(proxy)
            leaders = sum(each["is_leader"] for each in state["replicas"])
            return (state["is_connected"], len(state["replicas"]), leaders) == (True, len(self), 1)

        for proxy in self:
            await until(lambda proxy=proxy: agrees(proxy))

    async def away(self):
        async def knows(proxy):
            return not (await shared(proxy))["is_connected"]

        for proxy in self:
            await until(lambda proxy=proxy: knows(proxy))

    @asynccontextmanager
    async def load(self, proxies=None, headers=None, clients=4):
        """Every completion must be right. Yields a function that waits for some more of them."""
        running, served, turns = True, 0, cycle(proxies or list(self))

        async def client(body):
            nonlocal served
            while running:
                result = Result(
                    await next(turns).http.post(COMPLETIONS, json=body, headers=headers)
                )
                assert result.ok().text == expected_text(body)
                served += 1

        async def more():
            before = served
            await until(lambda: served > before + 20)

        async with asyncio.TaskGroup() as group:
            for number in range(clients):
                group.create_task(client(PROMPT | STREAM if number % 2 else PROMPT))
            try:
                yield more
            finally:
                running = False

    async def close(self):
        for proxy in self._started:
            if isinstance(proxy, Proxy):
                await proxy.close()
                continue
            with suppress(ProcessLookupError):
                proxy.process.kill()
            await proxy.process.wait()
            await proxy.http.aclose()
            await until(lambda proxy=proxy: not proxy.children())
            assert "Traceback" not in proxy.log(), proxy.log()
        for worker in self.fleet.workers:
            await worker.close()


async def shared(proxy):
    return (await proxy.info())["shared_state"]


async def is_leader(proxy):
    return any(each["is_self"] and each["is_leader"] for each in (await shared(proxy))["replicas"])


def at(proxy):
    """For the helpers that take a fleet, and use only its proxy."""
    return SimpleNamespace(proxy=proxy, post=proxy.post)
