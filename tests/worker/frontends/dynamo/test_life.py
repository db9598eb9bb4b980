"""Flags, registration and stopping."""

import asyncio
import sys

import pytest
from click.testing import CliRunner

from disagg_server.cli.main import main
from disagg_server.common.core.errors import StartupError
from disagg_server.worker.engines.embedded.engine import EmbeddedEngine
from tests.support.waiting import until
from tests.worker.frontends.dynamo.standin import EngineShutdown, ModelInput, ModelType, WorkerType
from tests.worker.frontends.dynamo.workers import endings


@pytest.mark.parametrize("task", ["decode", "prefill_and_decode"])
async def test_the_model_is_registered_as_the_engine_has_it(start, task):
    flags = {"model_path": "org/model", "context_length": 500, "kv_block_size": 8}
    worker = await start(task, flags=flags, kv_cache_config={"tokens_per_block": 16})
    model = worker.endpoint.model
    assert worker.endpoint.path == "dyn://dynamo.backend.generate"
    assert (model.model_input, model.worker_type) == (ModelInput.Tokens, WorkerType.Aggregated)
    assert model.model_type == ModelType.Chat | ModelType.Completions
    assert (model.model_path, model.model_name) == ("org/model", "org/model")
    assert (model.kv_cache_block_size, model.runtime_config.context_length) == (16, 500)
    assert model.runtime_config.total_kv_blocks == (await worker.stats())["kv_blocks_total"]


async def test_a_folder_is_registered_by_its_whole_path(start, tmp_path, monkeypatch):
    (tmp_path / "tiny").mkdir()
    monkeypatch.chdir(tmp_path)
    model = (await start(flags={"model_path": "tiny"})).endpoint.model
    assert (model.model_path, model.model_name) == (str(tmp_path / "tiny"), "tiny")
    assert (await start(flags={"model_name": "mine"})).endpoint.model.model_name == "mine"


async def test_a_prefill_worker_registers_nothing_and_keeps_to_its_endpoint(
    start, monkeypatch, caplog
):
    monkeypatch.setenv("DYN_NAMESPACE", "second")
    prefill = await start("prefill", flags={"endpoint": "dyn://second.backend.generate"})
    assert (prefill.endpoint.path, prefill.endpoint.model) == (
        "dyn://second.prefill.generate",
        None,
    )
    assert "--endpoint has no effect" in caplog.text
    assert endings(await (await start("decode")).ask()) == ["length"]

    monkeypatch.delenv("DYN_NAMESPACE")
    decode = await start("decode", flags={"remote_prefill_endpoint": "second.prefill.generate"})
    assert endings(await decode.ask()) == ["length"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task prefill --task decode", "one task, but got prefill and decode"),
        ("--task decode --task decode --endpoint a.b", "--endpoint: 'a.b' is not dyn://"),
        ("--endpoint dyn://dyn://a.b.c", "is not dyn://"),
        ("--remote-prefill-endpoint a..c", "--remote-prefill-endpoint: 'a..c' is not"),
        ("--task prefill --remote-prefill-endpoint a.b.c", "is for decode workers"),
        ("--task decode --endpoint dynamo.prefill.generate", "where prefill workers serve"),
        ("--extra-engine-args missing.yaml", "cannot read missing.yaml"),
        ("--extra-engine-args trt.yaml --publish-events-and-metrics", "backend: must be pytorch"),
    ],
)
def test_bad_flags_are_explained(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trt.yaml").write_text("backend: trt")
    monkeypatch.setattr("disagg_server.cli.dynamo_worker.configure_logging", lambda level: None)
    result = CliRunner().invoke(main, ["dynamo-worker", "--engine", "sim", *flags.split()])
    assert result.exit_code != 0
    assert message in result.output


async def test_without_the_runtime_it_gives_the_install_line(start, monkeypatch):
    monkeypatch.setitem(sys.modules, "dynamo", None)
    with pytest.raises(StartupError, match=r"dynamo-worker needs dynamo.*\.\[dynamo\]"):
        await start()


async def test_a_runtime_that_cannot_be_joined_is_explained(start, monkeypatch):
    monkeypatch.setenv("DYN_DISCOVERY_BACKEND", "zookeeper")
    with pytest.raises(StartupError, match="cannot join Dynamo through zookeeper"):
        await start()


async def test_a_stopping_prefill_worker_leaves_the_list_and_waits_for_its_handoffs(
    start, monkeypatch
):
    monkeypatch.setattr("disagg_server.worker.frontends.dynamo.server.DRAIN_SECONDS", 1000)
    prefill, whole = await start("prefill"), await start()
    [reply] = await prefill.ask()
    prefill.stopping.set()
    await until(lambda: not prefill.endpoint.listed)
    params = reply["disaggregated_params"] | {"request_type": "generation_only"}
    assert endings(await whole.ask(disaggregated_params=params)) == ["length"]
    await prefill.serving
    assert prefill.endpoint.runtime.down.is_set()


async def test_a_request_that_outlasts_the_drain_is_told_to_move(start, monkeypatch):
    monkeypatch.setattr("disagg_server.worker.frontends.dynamo.server.DRAIN_SECONDS", 0)
    worker = await start(decode=0.001)
    asking = asyncio.create_task(worker.ask())
    await worker.until(requests_active=1)
    await worker.stop()
    with pytest.raises(EngineShutdown):
        await asking


async def test_a_broken_engine_ends_the_worker(start, monkeypatch):
    monkeypatch.setattr("disagg_server.worker.frontends.dynamo.server.WATCH_SECONDS", 0.001)
    worker = await start()
    monkeypatch.setattr(EmbeddedEngine, "fault", lambda self: "the GPU has gone")
    with pytest.raises(StartupError, match="cannot go on: the GPU has gone"):
        await worker.serving
    assert worker.endpoint.runtime.down.is_set()
