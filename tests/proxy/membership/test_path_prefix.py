"""Workers behind a gateway, which tells them apart by a path prefix."""

from tests.support.harness import PROMPT, every_stack
from tests.support.scripted.model import expected_text


@every_stack
async def test_every_call_has_the_prefix(start, stack):
    fleet = await start("vllm", run=False)
    for worker, prefix in ((fleet.p, "/pools/prefill"), (fleet.d, "/decode")):
        worker.pages = {prefix + path: page for path, page in worker.pages.items()}
        await worker.start()
        worker.url += prefix + "/"
    await fleet.launch().ready()
    assert (await fleet.post(PROMPT)).ok().text == expected_text(PROMPT)
    await fleet.proxy.http.post("/tokenize", json=PROMPT)
    paths = [call.path for call in (*fleet.p.calls, *fleet.d.calls)]
    assert paths == [
        "/pools/prefill/v1/completions",
        "/pools/prefill/tokenize",
        "/decode/v1/completions",
    ]
    assert (await fleet.proxy.info())["dialect"] == "vllm"
