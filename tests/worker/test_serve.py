"""The `serve` command: its config file, its messages, and how it stops."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from disagg_server.common.core.errors import StartupError
from disagg_server.worker.engines.settings import load_settings
from tests.support.tiny_models import write_model
from tests.support.worker_legs import abandoned
from tests.support.worker_process import Spec, running, sim, without


def settings_from(tmp_path, content, engine="cpu"):
    path = tmp_path / "worker.yaml"
    path.write_bytes(content)
    return load_settings(path, engine, {})


def failure(*args, env=None):
    command = [sys.executable, "-m", "disagg_server", "serve", "--host", "127.0.0.1"]
    command += ["--port", "0", "--log_level", "error", *args]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=60, env=os.environ | (env or {})
    )
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


@pytest.fixture
def base_install(tmp_path):
    """The environment of a Python that lacks the extras."""
    hidden = ["numpy", "tokenizers", "huggingface_hub", "jinja2", "safetensors", "threadpoolctl"]
    return without(tmp_path, *hidden, "llguidance", "tensorrt_llm", "smg_grpc_proto")


def test_sim_needs_no_extra(tmp_path, base_install):
    with running(tmp_path, sim("--served_model_name", "x", env=base_install)) as (worker,):
        assert worker.ask({"messages": [{"role": "user", "content": "Hi"}]})["model"] == "x"


def test_cpu_names_the_extra_that_it_needs(base_install):
    assert "pip install '.[cpu]'" in failure(env=base_install)


def test_cpu_takes_its_tokenizer_from_elsewhere(tmp_path):
    model = write_model(tmp_path / "model", "f32-untied")
    (apart := tmp_path / "apart").mkdir()
    (model / "tokenizer.json").rename(apart / "tokenizer.json")
    flags = [model, "--tokenizer", apart, "--tp_size", "2"]
    with running(tmp_path, Spec(flags, env=without(tmp_path, "tensorrt_llm"))) as (worker,):
        assert worker.ask({"prompt": "hello", "max_tokens": 1})["usage"]["completion_tokens"] == 1
        assert "The engine defaults to cpu, since TensorRT-LLM is not installed" in worker.log()
        assert "The cpu engine ignores --tp_size (tensor_parallel_size)\n" in worker.log()


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in failure("--engine", "sim", "--port", str(taken.getsockname()[1]))


def test_an_address_that_cannot_be_reported(tmp_path):
    assert "cannot write" in failure("--engine", "sim", "--report_addr", tmp_path / "no" / "file")


def test_the_older_name_of_the_config_flag(tmp_path):
    assert "absent.yaml" in failure("--extra_llm_api_options", tmp_path / "absent.yaml")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly(tmp_path, number):
    with running(tmp_path, sim(decode=50)) as (worker,):
        stream = {"prompt": "Hi", "max_tokens": 10_000, "ignore_eos": True, "stream": True}
        with abandoned(worker, stream):
            worker.wait_for(requests_active=1)
            worker.process.send_signal(number)
            assert worker.process.wait(10) == 0


def test_a_request_that_outlasts_the_shutdown_does_not_pass_for_an_answer(tmp_path):
    body = {"prompt": "Hi", "max_tokens": 10_000, "ignore_eos": True}
    with running(tmp_path, sim(decode=50)) as (worker,), ThreadPoolExecutor() as threads:
        whole, stream = (threads.submit(worker.post, body | {"stream": s}) for s in (False, True))
        worker.wait_for(requests_active=2)
        worker.process.send_signal(signal.SIGTERM)
        assert whole.result().status_code == 500
        assert isinstance(stream.exception(), httpx.TransportError)
        assert worker.process.wait(10) == 0


def test_keys_that_are_not_acted_on_get_one_warning(tmp_path, caplog):
    content = b"""\xef\xbb\xbfmax_batch_size: "4"\r
max_seq_length: 9\r
tensor_parallel_size: 2\r
kv_cache_config: {tokens_per_block: 8, free_gpu_memory_fraction: 0.5}\r
cache_transceiver_config: {backend: UCX, kv_transfer_timeout_ms: null}\r
sim: {decode_tokens_per_second: 5}\r
"""
    settings = settings_from(tmp_path, content)
    assert (settings.max_batch_size, settings.kv_cache_config.tokens_per_block) == (4, 8)
    (warning,) = caplog.messages
    assert warning.split("ignores ")[1].split(", ") == [
        "sim",
        "max_seq_length (did you mean max_seq_len?)",
        "tensor_parallel_size",
        "kv_cache_config.free_gpu_memory_fraction",
        "cache_transceiver_config.backend",
    ]


def test_an_empty_file_means_the_defaults(tmp_path):
    assert settings_from(tmp_path, b"") == load_settings(None, "cpu", {})


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"max_batch_size: 0", "max_batch_size"),
        (b"kv_cache_config: {tokens_per_block: many}", "kv_cache_config.tokens_per_block"),
        (b"kv_cache_config: 5", "kv_cache_config"),
        (b"sim: {decode_tokens_per_second: .nan}", "sim.decode_tokens_per_second"),
        (b"- a", "key: value"),
        (b"a: 1\ninternal_request_auth_key: hush: hush", "line 2"),
        (b"a: \xff", "not valid YAML"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, content, named):
    with pytest.raises(StartupError) as raised:
        settings_from(tmp_path, content, "sim")
    (line,) = str(raised.value).splitlines()
    assert "worker.yaml" in line
    assert named in line
    assert "hush" not in line
