"""Models and revisions under `num_workers`."""

import signal

from tests.proxy.models.fleets import Group
from tests.support.harness import PROMPT
from tests.support.program import MANY, Program


async def test_every_process_routes_by_model_and_takes_new_weights(tmp_path):
    old, new, other = groups = [Group("a"), Group("a", revision="v2"), Group("b", "trtllm")]
    workers, proxy = [worker for group in groups for worker in group.workers], Program(tmp_path)

    def configure(**weights):
        roles = ("context", "generation")
        urls = {f"{r}_servers": {"urls": [e for g in groups for e in g.entries(r)]} for r in roles}
        proxy.configure(urls | {"num_workers": 2, "proxy": {"revision_weights": weights}})

    async def served(model):
        before = [len(group.d.calls) for group in groups]
        for _ in range(MANY):
            (await proxy.post(PROMPT | {"model": model})).ok()
        return [g for g, count in zip(groups, before, strict=True) if len(g.d.calls) > count]

    def serves(revision):
        def holds(info):
            revisions = info["models"].get("a", {}).get("revisions", {})
            return [name for name in revisions if revisions[name]["is_serving"]] == [revision]

        return holds

    for worker in workers:
        await worker.start()
    configure(default=1, v2=0)
    await proxy.launch()
    try:
        await proxy.agree(serves("default"))
        assert (await served("a"), await served("b")) == ([old], [other])
        configure(default=0, v2=1)
        proxy.process.send_signal(signal.SIGHUP)
        await proxy.agree(serves("v2"))
        assert await served("a") == [new]
        assert (await proxy.post(PROMPT | {"model": "c"})).error["code"] == "model_not_found"
    finally:
        proxy.process.terminate()
        await proxy.process.wait()
        await proxy.http.aclose()
        for worker in workers:
            await worker.close()
