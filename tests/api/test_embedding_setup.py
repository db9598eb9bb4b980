"""An embedded proxy's config, what it leaves alone in its host, and the example."""

import json
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from disagg_server.api import ConfigError, Proxy, StartupError, config_from_dict
from tests.support.harness import PROMPT, STREAM, Result
from tests.support.waiting import until_sync
from tests.support.worker_process import running, sim

EXAMPLE = Path(__file__).parents[2] / "examples/embed.py"
WORKERS = {"context_servers": {"urls": ["p:1"]}, "generation_servers": {"urls": ["d:1"]}}


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with running(tmp_path_factory.mktemp("workers"), sim(), sim()) as started:
        yield started


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"num_workers": 2}, "num_workers"),
        ({"server_keep_alive_timeout": 5}, "server_keep_alive_timeout"),
        ({"proxy": {"tls_cert_file": __file__}}, "proxy.tls_cert_file"),
        ({"proxy": {"max_header_bytes": 100}}, "proxy.max_header_bytes"),
        ({"proxy": {"receive_timeout": 1}}, "proxy.receive_timeout"),
        ({"proxy": {"min_receive_rate": 1}}, "proxy.min_receive_rate"),
        ({"proxy": {"send_timeout": 1}}, "proxy.send_timeout"),
        ({"proxy": {"shutdown_grace": 1}}, "proxy.shutdown_grace"),
    ],
)
def test_a_setting_of_the_proxys_own_server_is_refused(tmp_path, settings, key):
    file = tmp_path / "config.yaml"
    file.write_text(json.dumps(WORKERS | {"port": 9000, "num_workers": 1}))
    assert not Proxy.from_file(str(file)).is_ready
    file.write_text(json.dumps(WORKERS | settings))
    with pytest.raises(ConfigError, match=f"config.yaml: {key}: does not apply to an embedded"):
        Proxy.from_file(file)


def test_bad_input_names_its_cause(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: cannot read the file"):
        Proxy.from_file(tmp_path / "absent.yaml")
    with pytest.raises(ConfigError, match="Did you mean request_timeout"):
        config_from_dict(WORKERS | {"proxy": {"request_timeot": 1}})
    with pytest.raises(TypeError, match=r"config_from_dict\(data\)"):
        Proxy(WORKERS)
    with pytest.raises(TypeError, match=r"not a str.*from_file\(path\)"):
        config_from_dict("config.yaml")


async def test_a_config_without_workers_fails_on_entry():
    with pytest.raises(StartupError, match="context_servers has no urls"):
        await Proxy(config_from_dict({})).__aenter__()


def test_a_dict_is_read_as_a_file_is(monkeypatch, caplog):
    monkeypatch.setenv("RETRIES", "2")
    config = config_from_dict(WORKERS | {"max_retries": "${RETRIES}", "schedule_style": "other"})
    assert config.max_retries == 2
    assert "schedule_style" in caplog.text


def test_the_host_process_is_left_as_it_was(workers):
    script = """
import asyncio, gc, logging, resource, signal, socket, sys

def state():
    loggers = logging.getLogger(), logging.getLogger("disagg_server")
    return (
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        [(log.level, list(log.handlers), log.propagate) for log in loggers],
        (gc.get_threshold(), gc.get_freeze_count(), resource.getrlimit(resource.RLIMIT_NOFILE)),
    )

async def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    socket.socket.listen = None  # so that opening a port raises
    before = state()
    from disagg_server.api import Proxy, config_from_dict

    roles = zip(("context_servers", "generation_servers"), sys.argv[1:])
    async with Proxy(config_from_dict({role: {"urls": [url]} for role, url in roles})) as proxy:
        await proxy.wait_ready()
        assert state() == before
    assert not {"uvicorn", "uvloop"} & sys.modules.keys()

asyncio.run(main())
"""
    command = [sys.executable, "-c", script, *(worker.url for worker in workers)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_example(workers, tmp_path):
    def announced_url():
        assert host.poll() is None, log.read_text()
        found = re.search(r"http://127\.0\.0\.1:\d+(?= )", log.read_text())
        return found and found[0]

    prefill, decode = workers
    log = tmp_path / "log"
    arguments = ["--prefill", prefill.address, "--decode", decode.address, "--port", "0"]
    with log.open("wb") as output:
        host = subprocess.Popen([sys.executable, EXAMPLE, *arguments], stdout=output, stderr=output)
    try:
        with httpx.Client(base_url=until_sync(announced_url), trust_env=False, timeout=60) as http:
            assert http.get("/").json() == {"llm_is_ready": True}
            result = Result(http.post("/llm/v1/completions", json=PROMPT | STREAM)).ok()
            assert result.usage["completion_tokens"] == PROMPT["max_tokens"]
    finally:
        host.terminate()
        host.wait()
    assert "Application shutdown complete" in log.read_text()
    assert "Traceback" not in log.read_text()
