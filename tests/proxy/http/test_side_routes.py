"""Routes that are relayed to a worker as they are."""

import asyncio

import pytest

from tests.support.harness import Result, every_stack
from tests.support.scripted.server import replies
from tests.support.scripted.vllm import error


async def test_a_listed_path_is_relayed_without_handoff_fields(start):
    fleet = await start("vllm")
    fleet.p.script.append(replies({"count": 1, "tokens": [5]}))
    body = {"prompt": "x", "kv_transfer_params": {}}
    reply = await fleet.proxy.http.post("/tokenize", json=body)
    assert reply.json() == {"count": 1, "tokens": [5]}
    assert [(call.path, call.body) for call in fleet.p.calls] == [("/tokenize", {"prompt": "x"})]


async def test_errors_have_openais_shape(start):
    fleet = await start("vllm")
    post = fleet.proxy.http.post
    fleet.p.script.append(replies(error("bad token"), 400))
    assert Result(await post("/detokenize", json={"tokens": [-1]})).refused(400) == "bad token"
    assert Result(await fleet.proxy.http.get("/tokenizer_info")).refused(404) == "Not Found"
    assert "JSON" in Result(await post("/tokenize", content=b"{")).refused(400)
    template = {"messages": [], "chat_template": "x"}
    assert "chat_template" in Result(await post("/tokenize", json=template)).refused(400)


async def test_tensorrt_llms_tokenizer_route_is_relayed_by_default(start):
    fleet = await start()
    fleet.p.script.append(replies({"count": 1}))
    reply = await fleet.proxy.http.post("/_internal/tokenize", json={"prompt": "Hi"})
    assert (reply.status_code, reply.json()) == (200, {"count": 1})


async def test_only_listed_paths_are_relayed(start):
    fleet = await start("vllm", proxy={"relay_paths": ["/score"]})
    fleet.p.script.append(replies({}))
    post = fleet.proxy.http.post
    assert (await post("/score", json={})).status_code == 200
    for path in ("/tokenize", "/reset_prefix_cache", "/score/%2e%2e/sleep"):
        Result(await post(path, json={})).refused(404)
    assert len(fleet.p.calls) == 1


@every_stack
@pytest.mark.parametrize("broken", [False, True])
async def test_a_stream_is_relayed_as_it_comes(start, broken):
    fleet = await start("vllm", proxy={"relay_paths": ["/generate"]})
    first_read = asyncio.Event()

    async def handler(call):
        await call.start_stream()
        await call.send(b"data: 1\n\ndata: ")
        await first_read.wait()
        if not broken:
            await call.send(b"2\n\n")
            await call.end_stream()

    fleet.p.script.append(handler)
    async with fleet.proxy.http.stream("POST", "/generate", json={}) as reply:
        lines = reply.aiter_lines()
        assert await anext(lines) == "data: 1"
        first_read.set()
        [last] = [line async for line in lines if line]
    assert '"worker_lost"' in last if broken else last == "data: 2"
    assert fleet.d.calls == []
