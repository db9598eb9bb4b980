"""Scripted workers of several models and revisions, behind one proxy."""

from collections import Counter

from disagg_server.common.config.load import parse_config
from tests.support.harness import PROMPT, Fleet, Proxy
from tests.support.scripted.model import expected_text
from tests.support.waiting import until

OWNERS = {"vllm": "vllm", "sglang": "sglang", "trtllm": "tensorrt_llm"}
QUICK = {"health_interval": 0.05}


class Group(Fleet):
    """The workers of one model and revision. KV cannot pass to another group."""

    def __init__(self, model, engine="vllm", context=1, generation=1, revision=None):
        super().__init__(engine, context, generation, {})
        self.model, self.revision = model, revision
        for worker in self.workers:
            self.lists(worker)

    def lists(self, worker, *adapters, names=None):
        cards = [{"id": name, "owned_by": OWNERS[self.engine]} for name in names or [self.model]]
        cards += [{"id": name, "parent": self.model} for name in adapters]
        worker.pages["/v1/models"] = (200, {"data": cards})

    def entries(self, role):
        labels = {"revision": self.revision} if self.revision else {}
        return [{"url": worker.url, **labels} for worker in getattr(self, role)]

    @property
    def bodies(self):
        return [body for worker in self.workers for body in worker.bodies]


class Cluster:
    def __init__(self, groups, settings):
        self.groups, self.settings = list(groups), settings
        self.proxy = Proxy(self.config(groups))
        self.http = self.proxy.http

    def config(self, groups, **proxy):
        return {
            **self.settings,
            "proxy": self.settings.get("proxy", {}) | proxy,
            "context_servers": {"urls": [one for g in groups for one in g.entries("context")]},
            "generation_servers": {"urls": [o for g in groups for o in g.entries("generation")]},
        }

    def reload(self, *groups, **proxy):
        config = parse_config(self.config(groups or self.groups, **proxy)).config
        self.proxy.app.control_plane.coordinator.reload(config)

    async def post(self, body=PROMPT, **fields):
        return await self.proxy.post(body | fields)

    async def answers(self, body=PROMPT, **fields):
        assert (await self.post(body, **fields)).ok().text == expected_text(body | fields)

    async def served_by(self, bodies, **options):
        """The revision that prefilled each body."""
        revisions = []
        for body in bodies:
            before = [sum(len(w.calls) for w in group.context) for group in self.groups]
            (await self.proxy.post(body, **options)).ok()
            after = [sum(len(w.calls) for w in group.context) for group in self.groups]
            [group] = [g for g, a, b in zip(self.groups, after, before, strict=True) if a > b]
            revisions.append(group.revision)
        return revisions

    async def shares(self, bodies):
        return Counter(await self.served_by(bodies))

    def model(self, name):
        return self.proxy.app.view.model_states().get(name, {})

    async def ready(self, name, ready=True):
        await until(lambda: self.model(name).get("is_ready", False) == ready)
