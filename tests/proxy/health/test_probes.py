"""Telling an engine from what its workers answer."""

import logging
import ssl

import pytest

from disagg_server.common.config.load import parse_config
from disagg_server.common.core.errors import StartupError
from disagg_server.common.net.upstream.fast import FastTransport
from disagg_server.common.net.upstream.plain import HttpxTransport
from disagg_server.common.registry.members import Member
from disagg_server.proxy.membership import probes
from disagg_server.proxy.membership.probes import NotReady, Prober
from tests.support.harness import PROMPT
from tests.support.scripted.server import Server, hangs, replies, resets


@pytest.fixture
async def worker():
    server = await Server().start()
    yield server
    await server.close()


@pytest.fixture(params=[FastTransport, HttpxTransport])
async def describe(request, worker):
    transport = request.param(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), (), 1 << 20)

    def describe(**proxy):
        prober = Prober(transport, parse_config({"proxy": proxy}).config)
        return prober.describe(Member(worker.url, "context"))

    yield describe
    await transport.close()


@pytest.mark.parametrize(
    ("models", "info", "dialect"),
    [
        ({"data": [{"owned_by": "vllm"}]}, None, "vllm"),
        ({"data": [{"owned_by": "sglang"}]}, None, "sglang"),
        ({"data": [{"owned_by": "tensorrt_llm"}]}, None, "trtllm"),
        ({"data": [{"owned_by": "acme"}]}, {"disaggregation_mode": "decode"}, "sglang"),
        (None, {"disaggregated_params": {}}, "trtllm"),
        ({"data": "nonsense"}, ["nonsense"], None),
        ({"data": [None, {"owned_by": []}]}, None, None),
        (None, None, None),
    ],
)
async def test_what_gives_an_engine_away(worker, describe, models, info, dialect):
    for path, page in [("/v1/models", models), ("/server_info", info)]:
        if page is not None:
            worker.pages[path] = (200, page)
    assert (await describe()).dialect == dialect


async def test_a_probe_that_breaks_is_tried_again_rather_than_guessed_at(worker, describe):
    worker.pages["/v1/models"] = resets
    with pytest.raises(NotReady, match="the connection"):
        await describe()


async def test_a_probe_with_no_answer_names_its_route(worker, describe, monkeypatch):
    monkeypatch.setattr(probes, "_TIMEOUT_SECONDS", -5)  # with the time to connect, none is left
    worker.pages["/v1/models"] = hangs
    with pytest.raises(NotReady, match="/v1/models did not answer in time"):
        await describe(connect_timeout=5)


async def test_a_kept_connection_that_the_worker_closes_costs_no_probe(worker, describe):
    turns = iter([resets, replies({"disaggregation_mode": "prefill"})])
    worker.pages["/server_info"] = lambda call: next(turns)(call)
    assert (await describe()).dialect == "sglang"


async def launch(fleet):
    for worker in fleet.workers:
        await worker.start()
    return await fleet.launch().ready()


@pytest.mark.parametrize("engine", ["trtllm", "vllm", "sglang"])
async def test_the_dialect_is_detected_and_logged(start, caplog, engine):
    caplog.set_level(logging.INFO, "disagg_server")
    assert (await (await start(engine)).proxy.info())["dialect"] == engine
    assert f"Dialect: {engine}" in caplog.text


@pytest.mark.parametrize(("engine", "dialect"), [("trtllm", "auto"), ("vllm", "vllm")])
async def test_workers_that_name_no_engine(start, engine, dialect):
    fleet = await start(engine, run=False, proxy={"dialect": dialect})
    for worker in fleet.workers:
        worker.pages = {"/health": (200, b"")}
    await launch(fleet)
    (await fleet.post(PROMPT)).ok()


async def test_a_mixed_fleet_is_an_error(start):
    fleet = await start("vllm", run=False)
    fleet.d.pages["/v1/models"] = (200, {"data": [{"owned_by": "sglang"}]})
    with pytest.raises(StartupError, match=f"vllm at {fleet.p.url}; sglang at {fleet.d.url}"):
        await launch(fleet)


async def test_a_dialect_that_the_workers_contradict_is_warned_of(start, caplog):
    await launch(await start("vllm", run=False, proxy={"dialect": "trtllm"}))
    assert "set to trtllm, but the workers answer like vllm" in caplog.text


async def test_sglang_workers_in_each_others_roles(start):
    fleet = await start("sglang", run=False)
    fleet.context, fleet.generation = fleet.generation, fleet.context
    with pytest.raises(StartupError, match="runs with --disaggregation-mode decode"):
        await launch(fleet)


async def test_vllm_has_no_generation_first(start):
    with pytest.raises(StartupError, match="generation_first"):
        await launch(await start("vllm", run=False, schedule_style="generation_first"))


async def test_sglang_cannot_skip_prefill(start):
    settings = {"conditional_disagg_config": {"max_local_prefill_length": 9}}
    with pytest.raises(StartupError, match="cannot prefill for itself"):
        await launch(await start("sglang", run=False, router="kv_cache_aware", **settings))
