"""Together: two replicas, two models, tenants, both agent APIs, killed workers and a rollout."""

import asyncio
import signal
from collections import Counter
from contextlib import ExitStack
from itertools import cycle

import anthropic
import httpx
import openai
import pytest

from tests.end_to_end.proxy_process import proxy_process
from tests.support.scrape import Scrape
from tests.support.store import Store
from tests.support.waiting import until
from tests.support.worker_process import running, sim

TOKENS = 40
SETTINGS = {
    "admin_key": "key-of-the-admin",
    "monitor_key": "key-of-the-monitor",
    "models": ["alpha", "beta"],
    "tenants": {
        "agents": {"api_keys": ["key-of-agents"], "priority": 1, "cache_salt": "only for agents"},
        "batch": {"api_keys": ["key-of-batch"], "models": ["beta"], "max_concurrent_requests": 50},
    },
}


class User:
    """Repeats one conversation, and sends each request to the other replica."""

    def __init__(self, urls, tenant, model):
        self.tenant, self.model, self.key = tenant, model, f"key-of-{tenant}"
        self.clients = [self.connect(url) for url in urls]
        self._turns = cycle(self.clients)
        self.conversations = self.output_tokens = 0
        self.is_midway = False

    def connect(self, url):
        return openai.AsyncOpenAI(base_url=url + "/v1", api_key=self.key, max_retries=0)

    async def repeat(self, stop):
        first = None  # before any fault
        while not stop.is_set():
            answer = await self.converse()
            assert answer == (first := first or answer)
            self.conversations += 1

    def ended(self, text, model, tokens):
        self.is_midway = False
        self.output_tokens += tokens
        assert (model, tokens) == (self.model, TOKENS)
        assert text
        return text


class ChatUser(User):
    async def converse(self):
        reply = await next(self._turns).chat.completions.create(
            model=self.model, messages=[{"role": "user", "content": "Hi"}], max_tokens=TOKENS
        )
        text = reply.choices[0].message.content
        return self.ended(text, reply.model, reply.usage.completion_tokens)


class ResponsesUser(User):
    last_id = None

    async def converse(self):
        self.last_id = None
        return [await self._ask(question) for question in ("Plan the work.", "Now do it.")]

    async def _ask(self, question):
        text, events = (
            "",
            await next(self._turns).responses.create(
                model=self.model,
                input=question,
                previous_response_id=self.last_id,
                max_output_tokens=TOKENS,
                temperature=0,
                stream=True,
            ),
        )
        async for event in events:
            if event.type == "response.output_text.delta":
                text, self.is_midway = text + event.delta, True
        response = event.response
        self.last_id = response.id
        return self.ended(
            text, response.model, response.usage.output_tokens
        ), response.usage.input_tokens


class MessagesUser(User):
    def connect(self, url):
        return anthropic.AsyncAnthropic(base_url=url, api_key=self.key, max_retries=0)

    async def converse(self):
        async with next(self._turns).messages.stream(
            model=self.model,
            messages=[{"role": "user", "content": "Review it."}],
            max_tokens=TOKENS,
            extra_body={"temperature": 0},
        ) as stream:
            async for _ in stream.text_stream:
                self.is_midway = True
            message = await stream.get_final_message()
        return self.ended(message.content[0].text, message.model, message.usage.output_tokens)


@pytest.fixture
async def cluster(tmp_path):
    """Yields the workers by name, and the replicas' URLs."""
    names = ["old-p", "old-d", "new-p", "new-d", "beta-p", "beta-p2", "beta-d"]
    specs = {name: sim("beta" if "beta" in name else "alpha", decode=500) for name in names}
    specs["slow-d"] = sim("alpha", decode=0.5)  # its streams last until it is killed
    with ExitStack() as stack:
        store = Store(tmp_path)
        stack.callback(store.close)
        await store.start()
        started = stack.enter_context(running(tmp_path, *specs.values()))
        workers, urls = dict(zip(specs, started, strict=True)), []
        config = {
            "router": {"type": "kv_cache_aware"},
            "context_servers": {"urls": [workers[n].url for n in ("old-p", "beta-p", "beta-p2")]},
            "generation_servers": {"urls": [workers[n].url for n in ("old-d", "beta-d")]},
            "proxy": SETTINGS | {"shared_state": store.url},
        }
        for _ in range(2):
            url, process, _ = stack.enter_context(proxy_process(tmp_path, None, None, **config))
            stack.callback(process.send_signal, signal.SIGINT)
            urls.append(url)
        yield workers, urls


@pytest.mark.timeout(300)
async def test_no_answer_changes_and_every_token_is_counted(cluster):
    workers, urls = cluster
    agents = [ResponsesUser(urls, "agents", "alpha"), MessagesUser(urls, "agents", "alpha")]
    users, stop = [*agents, ChatUser(urls, "batch", "beta")], asyncio.Event()
    http, replicas = httpx.AsyncClient(trust_env=False, timeout=60), cycle(urls)

    async def call(url, key, /, **body):
        headers = {"authorization": f"Bearer key-of-{key}"}
        return await http.request(
            "POST" if body else "GET", url, json=body or None, headers=headers
        )

    async def all_replicas_see(name, state):
        async def sees(url):
            listed = (await call(url + "/admin/workers", "the-admin")).json()["workers"]
            return {each["url"]: each["state"] for each in listed}.get(workers[name].url) == state

        for url in urls:
            await until(lambda url=url: sees(url))

    async def edit(action, name, state, **more):
        url = f"{next(replicas)}/admin/workers/{action}"
        role = "generation" if name.endswith("-d") else "context"
        (await call(url, "the-admin", url=workers[name].url, role=role, **more)).raise_for_status()
        await all_replicas_see(name, state)

    async def more():
        before = [user.conversations for user in users]
        await until(
            lambda: all(u.conversations > n + 2 for u, n in zip(users, before, strict=True))
        )

    async def has_company(url):
        info = (await call(url + "/cluster_info", "the-monitor")).json()
        return len(info["shared_state"]["replicas"]) == 2

    async with http:
        for url in urls:
            await until(lambda url=url: has_company(url))
        for name in ("old-p", "old-d", "beta-p", "beta-p2", "beta-d"):
            await all_replicas_see(name, "serving")
        async with asyncio.TaskGroup() as group:
            for user in users:
                group.create_task(user.repeat(stop))
            await more()

            await edit("add", "slow-d", "serving")
            await edit("drain", "old-d", "drained")
            await until(lambda: workers["slow-d"].stats()["requests_active"] == len(agents))
            await until(lambda: all(agent.is_midway for agent in agents))
            await edit("add", "old-d", "serving")
            for name in ("slow-d", "beta-p"):
                workers[name].stop()
            await more()

            for name in ("new-p", "new-d"):
                await edit("add", name, "serving", revision="v2")
            for name in ("old-d", "old-p"):
                await edit("drain", name, "drained")
                workers[name].stop()
            await more()
            stop.set()

        stored = f"{urls[0]}/v1/responses/{agents[0].last_id}"
        assert [(await call(stored, key)).status_code for key in ("agents", "batch")] == [200, 404]
        forbidden = await call(urls[1] + "/v1/completions", "batch", model="alpha", prompt="Hi")
        assert forbidden.json()["error"]["code"] == "model_not_found"
        counted, sent, resumed = Counter(), Counter(), 0
        for url in urls:
            metrics = Scrape((await call(url + "/metrics", "the-monitor")).text)
            counted.update(metrics.by("disagg_tenant_output_tokens_total", "tenant", "model"))
            resumed += (await call(url + "/cluster_info", "the-monitor")).json()["resumed_streams"]
    for user in users:
        sent[f"{user.tenant}/{user.model}"] += user.output_tokens
        for client in user.clients:
            await client.close()
    assert counted == sent
    assert resumed >= len(agents)
    for name in ("new-p", "beta-p2"):
        workers[name].wait_for(handoffs_held=0)
