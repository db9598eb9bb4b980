"""`disaggregated` takes the flags of `trtllm-serve disaggregated`."""

import socket
import subprocess
import sys

import pytest
import yaml
from click.testing import CliRunner

from disagg_server.cli.main import main


@pytest.fixture
def config_for(tmp_path, monkeypatch):
    """The config that the proxy is given for these flags."""
    path = tmp_path / "config.yaml"
    path.write_text("schedule_style: context_first\nproxy: {request_timeout: 7, transport: httpx}")
    given = []
    monkeypatch.setattr("disagg_server.proxy.run.run", lambda config, *_: given.append(config))
    monkeypatch.setattr("disagg_server.cli.disaggregated.configure_logging", lambda level: None)

    def invoke(config_flag, *flags):
        result = CliRunner().invoke(main, ["disaggregated", config_flag, str(path), *flags])
        assert result.exit_code == 0, result.output
        return given.pop()

    return invoke


@pytest.mark.parametrize("flag", ["-c", "--config", "--config_file"])
def test_without_flags_the_file_decides(config_for, flag):
    config = config_for(flag)
    assert (config.proxy.request_timeout, config.proxy.server_start_timeout) == (7, 180)


@pytest.mark.parametrize(
    "flags",
    [
        "-t 3 -r 4.5 -s GENERATION_FIRST",
        "--server_start_timeout 3 --request_timeout 4.5 --schedule_style generation_first",
    ],
)
def test_flags_override_the_file(config_for, flags):
    config = config_for("-c", *flags.split())
    assert (config.proxy.server_start_timeout, config.proxy.request_timeout) == (3, 4.5)
    assert (config.schedule_style, config.proxy.transport) == ("generation_first", "httpx")


def test_it_warns_listens_and_gives_up_on_missing_workers(tmp_path):
    # Bound but not listening: the port is ours, and refuses connections.
    with socket.socket() as absent:
        absent.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{absent.getsockname()[1]}"
        (tmp_path / "c.yaml").write_text(yaml.safe_dump({"port": 0, "urls": [url], "prot": 1}))
        flags = "-c c.yaml -t 0.3 -l warning --metrics-log-interval 5 --report_addr at"
        argv = [sys.executable, "-m", "disagg_server", "disaggregated", *flags.split()]
        result = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert url in result.stderr.partition("Error: ")[2]
    assert "Traceback" not in result.stderr
    for warned in ("c.yaml: prot:", "--metrics-log-interval:"):
        assert warned in result.stderr
    assert (tmp_path / "at").read_text().startswith("127.0.0.1:")
