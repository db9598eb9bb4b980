"""vLLM's connectors other than NIXL, against what real servers were sent and answered."""

import json
from pathlib import Path

import pytest

from tests.support.harness import MESSAGES, PROMPT
from tests.support.scripted.model import expected_text
from tests.support.scripted.server import Server, replies
from tests.support.waiting import until

CAPTURE = json.loads((Path(__file__).parent / "vllm_captures/mooncake_pair.json").read_text())
PARAMS = "kv_transfer_params"


@pytest.fixture
async def mooncake(start):
    bootstrap = Server()
    bootstrap.pages["/query"] = (200, CAPTURE["query"])

    async def mooncake(*, listens=True, **proxy):
        fleet = await start("vllm", run=False)
        for server in (*fleet.workers, *[bootstrap] * listens):
            await server.start()
        listed = {"urls": [{"url": fleet.p.url, "bootstrap_port": bootstrap.port}]}
        fleet.bootstrap, config = bootstrap, fleet.config
        settings = {"context_servers": listed, "proxy": proxy or {"kv_connector": "mooncake"}}
        fleet.config = lambda _: config(settings)
        fleet.launch()
        return fleet

    yield mooncake
    await bootstrap.close()


@pytest.mark.parametrize("proxy", [{}, {"models": {"m": {"kv_connector": "mooncake"}}}])
async def test_mooncakes_legs_are_those_that_real_servers_took(mooncake, proxy):
    fleet = await mooncake(**proxy)
    await fleet.proxy.ready()
    fleet.p.script.append(replies(CAPTURE["prefill"]["body"]))
    fleet.d.script.append(replies(CAPTURE["decode"]["body"]))
    result = await fleet.post(PROMPT | {"stop": ["Paris"], "min_tokens": 2})
    assert result.ok().text == " Paris. Paris is the"
    assert result.usage["prompt_tokens_details"]["cached_tokens"] == 0

    [prefill], [decode] = fleet.p.bodies, fleet.d.bodies
    ours = {"transfer_id": prefill[PARAMS]["transfer_id"]}
    assert prefill[PARAMS] == CAPTURE["prefill_request"][PARAMS] | ours
    ours["remote_bootstrap_addr"] = fleet.bootstrap.url
    assert decode[PARAMS] == CAPTURE["decode_request"][PARAMS] | ours
    assert (prefill["max_tokens"], prefill["ignore_eos"], "stop" in prefill) == (1, True, False)
    assert (decode["stop"], "ignore_eos" in decode) == (["Paris"], False)


async def test_a_mooncake_prefill_that_did_not_end_by_length_offers_no_kv(mooncake):
    fleet = await mooncake()
    await fleet.proxy.ready()
    reply = CAPTURE["prefill"]["body"]
    fleet.p.script.append(replies(reply | {"choices": [{"text": "1", "finish_reason": "stop"}]}))
    assert (await fleet.post(PROMPT)).ok().text == expected_text(PROMPT)
    assert PARAMS not in fleet.d.bodies[0]


async def test_a_mooncake_worker_waits_for_its_bootstrap_server(mooncake):
    fleet = await mooncake(listens=False)

    async def problem():
        return (await fleet.proxy.info())["joining"].get(fleet.p.url, "")

    await until(lambda: _has(problem(), "bootstrap_port"))
    await fleet.bootstrap.start()
    await fleet.proxy.ready()


async def _has(text, word):
    return word in await text


async def test_a_shared_store_needs_no_fields(start, body):
    fleet = await start("vllm", proxy={"kv_connector": "shared_store"})
    assert (await fleet.post(body)).ok().text == expected_text(body)
    [prefill], [decode] = fleet.p.bodies, fleet.d.bodies
    assert (prefill["max_tokens"], prefill["stream"], PARAMS in prefill) == (1, False, False)
    assert {name: decode[name] for name in body} == body
    assert PARAMS not in decode


async def test_the_wrong_connector_names_the_setting(start):
    fleet = await start("vllm")
    fleet.p.script.append(replies(CAPTURE["prefill"]["body"]))
    assert "proxy.kv_connector" in (await fleet.post(MESSAGES)).refused(502)
