"""Servers of each engine's shape, scripted byte by byte."""

import json

import pytest

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.errors import StartupError
from disagg_server.planner.profile.client import WorkerClient
from disagg_server.planner.profile.discover import discover
from tests.support.scripted.server import Server, replies, resets, streams

KEY = "the-key"
TOKEN = {"choices": [{"text": "a"}]}
BLOCKS = b'vllm:cache_config_info{block_size="16",engine="0",num_gpu_blocks="100"} 1.0\n'
RANK = b'vllm:cache_config_info{block_size="16",kv_cache_size_tokens="900"} 1.0\n'
SGLANG = {"tp_size": 8, "dp_size": 8, "enable_dp_attention": True, "max_total_num_tokens": 500}


@pytest.fixture
async def server():
    server = await Server().start()
    server.bearer = KEY
    yield server
    await server.close()


@pytest.fixture
async def client(server):
    client = WorkerClient(server.url, ProxySettings(worker_api_key=KEY))
    yield client
    await client.close()


def lists(server, owner, **card):
    body = {"data": [{"id": "m", "owned_by": owner, **card}]}
    server.pages["/v1/models"] = (200, json.dumps(body).encode())


@pytest.mark.parametrize(
    ("owner", "path", "page", "gpus", "expected"),
    [
        ("vllm", "/metrics", BLOCKS, 2, ("vllm", "tp2", 1600)),
        ("vllm", "/metrics", RANK * 2, 2, ("vllm", "tp2", 1800)),
        ("sglang", "/get_server_info", json.dumps(SGLANG).encode(), None, ("sglang", "dep8", 4000)),
        ("sglang", "/server_info", b'{"tp_size":2,"pp_size":2}', None, ("sglang", "mixed4", None)),
        ("sglang", "/server_info", b'{"tp_size":2,"dp_size":2}', None, ("sglang", "mixed4", None)),
        ("sglang", "/server_info", b'{"tp_size":2,"ep_size":2}', None, ("sglang", "tep2", None)),
        ("tensorrt_llm", "/metrics", BLOCKS, 4, ("trtllm", "tp4", None)),
        ("someone", "/server_info", b"[", 1, (None, "tp1", None)),
    ],
    ids=["vllm blocks", "vllm ranks", "dep", "stages", "copies", "tep", "trtllm", "other"],
)
async def test_what_each_engine_tells(server, client, owner, path, page, gpus, expected):
    lists(server, owner, max_model_len=4096)
    server.pages[path] = (200, page)
    facts = await discover(client, {"gpus": gpus})
    assert (facts.engine, facts.layout, facts.kv_tokens) == expected
    assert (facts.model, facts.context_limit, facts.simulated) == ("m", 4096, False)


async def test_what_is_not_told_is_asked_for(server, client):
    with pytest.raises(StartupError, match="Give --model"):
        await discover(client, {})
    with pytest.raises(StartupError, match="Give --gpus"):
        await discover(client, {"model": "m"})
    server.bearer = "another"
    with pytest.raises(StartupError, match=r"401\. Check --api_key"):
        await discover(client, {})


async def test_a_plain_server_gets_text_of_the_right_length(server, client):
    async def serve(call):
        if "ignore_eos" in call.body or not isinstance(call.body["prompt"], str):
            return await call.reply({"error": "unknown field"}, 400)
        usage = {"prompt_tokens": 2 * len(call.body["prompt"].split()), "completion_tokens": 6}
        return await call.stream([TOKEN, TOKEN, {"choices": [], "usage": usage}])

    server.serve = serve
    await client.negotiate("m")
    answer = await client.complete(1, 100, 6)
    assert (answer.prompt_tokens, answer.ticks[-1].tokens) == (100, 6)


async def test_an_event_may_hold_several_tokens(server, client):
    events = (TOKEN | {"usage": {"completion_tokens": count}} for count in (1, 9))
    server.script.append(streams(*events, {"choices": [{"text": "", "finish_reason": "length"}]}))
    assert (await client.complete(1, 10, 9)).ticks[-1].tokens == 9


@pytest.mark.parametrize(
    ("handler", "problem"),
    [
        (replies({"error": f"bad {KEY}"}, 500), r"500: .*bad \*\*\*"),
        (replies(TOKEN), "did not answer with a stream"),
        (streams([1]), "did not answer with a stream"),
        (streams(TOKEN, {"error": {"message": "out of memory"}}), "failed: .*out of memory"),
        (resets, "127.0.0.1"),
    ],
)
async def test_a_failed_answer_is_no_measurement(server, client, handler, problem):
    server.script.append(handler)
    with pytest.raises(StartupError, match=problem):
        await client.complete(1, 10, 2)
