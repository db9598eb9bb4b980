"""`serve`'s flags, and how they reach TensorRT-LLM's own server, of which this is a strict fake."""

import logging
import socket
import sys

import pytest
import yaml
from click.testing import CliRunner

from disagg_server.cli.main import main
from disagg_server.common.core.signing import AUTH_KEY_VARIABLE
from disagg_server.worker.engines.settings import load_settings
from tests.support.fake_trtllm import Fake

FLAGS = """--tokenizer t --backend pytorch --max_beam_width 2 --max_batch_size 3 --max_num_tokens 4
    --max_seq_len 5 --tp_size 6 --pp_size 7 --cp_size 8 --ep_size 9 --cluster_size 10
    --gpus_per_node 11 --kv_cache_free_gpu_memory_fraction 0.5 --num_postprocess_workers 12
    --trust_remote_code --reasoning_parser r --otlp_traces_endpoint o"""
ALIASES = {
    "--tp_size": "--tensor_parallel_size",
    "--pp_size": "--pipeline_parallel_size",
    "--cp_size": "--context_parallel_size",
    "--ep_size": "--moe_expert_parallel_size",
    "--cluster_size": "--moe_cluster_parallel_size",
    "--kv_cache_free_gpu_memory_fraction": "--free_gpu_memory_fraction",
}
ARGS = {
    "tokenizer": "t",
    "backend": "pytorch",
    "max_beam_width": 2,
    "max_batch_size": 3,
    "max_num_tokens": 4,
    "max_seq_len": 5,
    "tensor_parallel_size": 6,
    "pipeline_parallel_size": 7,
    "context_parallel_size": 8,
    "moe_expert_parallel_size": 9,
    "moe_cluster_parallel_size": 10,
    "gpus_per_node": 11,
    "num_postprocess_workers": 12,
    "trust_remote_code": True,
    "reasoning_parser": "r",
    "otlp_traces_endpoint": "o",
}
CACHE = {"kv_cache_config": {"free_gpu_memory_fraction": 0.5}}


@pytest.fixture
def fake(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("disagg_server.cli.serve.configure_logging", lambda level: None)
    caplog.set_level(logging.INFO, "disagg_server")
    with Fake(tmp_path).installed() as fake:
        fake.script(exit=True)
        yield fake


def serve(fake, *args, config=None, env=None):
    if config is not None:
        (path := fake.folder / "worker.yaml").write_text(yaml.safe_dump(config))
        args += ("--config", path)
    words = ["org/m", "--host", "127.0.0.1", "--port", "0", *map(str, args)]
    env = {AUTH_KEY_VARIABLE: None, "DISAGG_LOG_FORMAT": "text", **(env or {})}
    return CliRunner().invoke(main, words, env=env, catch_exceptions=False)


@pytest.mark.parametrize("spelling", [{}, ALIASES])
def test_every_flag_arrives(fake, caplog, spelling):
    argv = sys.argv
    assert serve(fake, *(spelling.get(word, word) for word in FLAGS.split())).exit_code == 0
    (call,) = fake.calls("serve")
    assert call["flags"].pop("port") > 0
    assert call["flags"] == ARGS | {"host": "127.0.0.1", "log_level": "info"}
    assert (call["model"], call["yaml"]) == ("org/m", CACHE)
    assert "The engine defaults to trtllm, since TensorRT-LLM is installed" in caplog.messages
    assert sys.argv is argv


def test_the_file_is_laid_over_the_flags(fake, caplog):
    config = {
        "max_batch_size": 8,
        "free_gpu_memory_fraction": 0.25,
        "kv_cache_config": {"tokens_per_block": 64},
        "cuda_graph_config": None,
        "tool_parser": "qwen3",
        "kv_transfer": {"port": 1},
    }
    result = serve(fake, "--max_batch_size", 2, "--free_gpu_memory_fraction", 0.5, config=config)
    assert result.exit_code == 0
    (call,) = fake.calls("serve")
    assert (call["flags"]["max_batch_size"], call["flags"]["tool_parser"]) == (8, "qwen3")
    assert call["yaml"] == {
        "kv_cache_config": {"free_gpu_memory_fraction": 0.25, "tokens_per_block": 64},
        "cuda_graph_config": None,
    }
    assert "The trtllm engine ignores kv_transfer" in caplog.messages


def test_registration_role_address_and_key_are_passed_on(fake, tmp_path):
    passed = {
        "server_role": "context",
        "served_model_name": "name",
        "disagg_cluster_uri": "etcd://a:1",
        "metadata_server_config_file": "m.yaml",
        "report_addr": str(tmp_path / "address"),
        "log_level": "trace",
    }
    config = {"disagg_cluster": {"cluster_name": "${NAME}"}}
    env = {AUTH_KEY_VARIABLE: "hush", "NAME": "blue"}
    result = serve(fake, *(f"--{k}={v}" for k, v in passed.items()), config=config, env=env)
    assert result.exit_code == 0
    (call,) = fake.calls("serve")
    assert call["flags"] == passed | {"host": "127.0.0.1", "port": 0}
    key = {"internal_request_auth_key": "hush"}
    assert call["yaml"] == {"disagg_cluster": {"cluster_name": "blue"}} | key
    assert "hush" not in " ".join(call["argv"])
    assert (tmp_path / "address").read_text().startswith("127.0.0.1:")


def test_with_several_frontends_we_report_the_address(fake, tmp_path):
    fake.script(exit=True)
    address = tmp_path / "address"
    result = serve(fake, "--report_addr", address, config={"num_serve_frontends": 2})
    assert result.exit_code == 0, result.output
    (call,) = fake.calls("serve")
    assert "report_addr" not in call["flags"]
    assert address.read_text() == f"127.0.0.1:{call['flags']['port']}\n"


def test_an_older_version(fake, tmp_path, caplog):
    fake.script(exit=True, old=True)
    address, env = tmp_path / "address", {AUTH_KEY_VARIABLE: "hush"}
    flags = ["--tensor_parallel_size", 2, "--allow_request_chat_template"]
    result = serve(fake, *flags, "--report_addr", address, env=env)
    assert result.exit_code == 0
    (call,) = fake.calls("serve")
    assert address.read_text() == f"127.0.0.1:{call['flags']['port']}\n"
    assert (call["flags"]["tp_size"], call["yaml"]) == (2, {})
    assert "ignores internal_request_auth_key" in caplog.text
    assert "has no --served_model_name" in serve(fake, "--served_model_name", "x").output


@pytest.mark.parametrize(
    ("script", "args", "config", "status", "message"),
    [
        ({"gpus": 0}, "", None, 1, "needs an NVIDIA GPU"),
        ({}, "", {"max_batch": 1}, 1, "TensorRT-LLM failed: LLM got invalid argument: max_batch"),
        ({}, "--disagg_cluster_uri etcd://a:1", None, 1, "needs --server_role"),
        ({}, "--grpc --disagg_cluster_uri etcd://a:1", None, 1, "cannot go with --grpc"),
        ({}, "--remote-prefill-endpoint http://a:1", None, 2, "needs --grpc"),
        ({}, "--free_gpu_memory_fraction nan", None, 2, "nan is not above 0"),
        ({}, "--tp_size 0", None, 2, "--tp_size"),
    ],
)
def test_what_cannot_start(fake, script, args, config, status, message):
    fake.script(exit=True, **script)
    result = serve(fake, *args.split(), config=config)
    assert result.exit_code == status
    assert message in result.output


def test_a_port_in_use_is_found_before_the_slow_import(fake):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in serve(fake, "--port", taken.getsockname()[1]).output
    assert "tensorrt_llm" not in sys.modules


@pytest.mark.parametrize(("engine", "also"), [("cpu", []), ("sim", ["--tokenizer"])])
def test_the_other_engines_name_each_flag_that_they_cannot_honour(tmp_path, caplog, engine, also):
    (path := tmp_path / "worker.yaml").write_text("max_seq_len: 50\nmax_batch_size: null")
    settings = load_settings(path, engine, {}, ARGS | CACHE | {"pipeline_parallel_size": 1})
    assert (settings.max_batch_size, settings.max_seq_len) == (3, 50)
    (warning,) = caplog.messages
    honoured = {"--tokenizer", "--max_batch_size", "--max_seq_len", "--pp_size"}
    expected = [word for word in FLAGS.split() if word.startswith("--") and word not in honoured]
    assert sorted(w.rstrip(",") for w in warning.split() if "--" in w) == sorted(expected + also)
