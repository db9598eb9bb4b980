"""`profile` on real processes. A loaded machine only slows them, so no speed is bounded below."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from disagg_server.cli.main import main
from disagg_server.cli.profile import _deployed
from disagg_server.planner.manifest import Manifest, Parallelism
from disagg_server.planner.profile.file import read_profile
from tests.planner.profiles import MANIFEST, saved, saved_trace
from tests.support.waiting import until_sync
from tests.support.worker_process import running, sim

COMMAND = [sys.executable, "-m", "disagg_server"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def invoke(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_from_a_config_to_a_cluster_that_answers():
    speeds = {"prefill_tokens_per_second": 2000, "decode_tokens_per_second": 200}
    config = {"engine": "sim", "sim": speeds, "internal_request_auth_key": "hush"}
    Path("c.yaml").write_text(yaml.safe_dump(config | {"env_overrides": {"TOKEN": "hush"}}))
    result = invoke("profile", "-c", "c.yaml", "--max_prompt_tokens", "2", "--max_concurrency", "2")
    assert result.exit_code == 0, result.stderr
    profile = read_profile(Path("profile.json"))
    assert (profile.complete, profile.worker.simulated, profile.worker.layout) == (
        True,
        True,
        "tp1",
    )
    assert [point.prompt_tokens for point in profile.prefill] == [1, 2]
    assert "first token" in result.stderr

    targets = ("--ttft_ms", "100000", "--itl_ms", "100000")
    result = invoke("plan", "profile.json", "--trace", saved_trace([(0, 2, 2)]), *targets)
    assert result.exit_code == 0, result.stderr
    assert yaml.safe_load(Path("plan/config.yaml").read_text())["context_servers"]["sim"] == speeds
    for file in ("profile.json", "plan/config.yaml", "plan/report.html"):
        assert "hush" not in Path(file).read_text()
    up = [*COMMAND, "up", "-c", "plan/config.yaml", "--port", "0", "--once"]
    done = subprocess.run(up, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr


def test_a_signal_or_a_dead_worker_leaves_what_was_measured(tmp_path):
    Path("0.json").write_text("an earlier profile")
    whole = Path(saved("1.json.bak")).read_text()
    partial = Path(saved("1.json", complete=False)).read_text()
    # Decoding is so slow that each run is still in its second point when it is stopped.
    with running(tmp_path, sim(prefill=50_000, decode=5)) as (worker,):
        command = [*COMMAND, "profile", "--url", f"{worker.url}/v1", "--max_concurrency", "1"]
        runs = [
            subprocess.Popen([*command, "-o", f"{n}.json"], stderr=subprocess.PIPE, text=True)
            for n in range(3)
        ]
        try:
            for run in runs:
                assert any("first token" in line for line in run.stderr)
            runs[0].send_signal(signal.SIGINT)
            runs[1].send_signal(signal.SIGTERM)
            until_sync(lambda: None not in (runs[0].poll(), runs[1].poll()))
            worker.process.kill()
            said = [run.communicate()[1] for run in runs]
        finally:
            for run in runs:
                run.kill()
    assert [run.returncode for run in runs] == [130, 143, 1]
    for number, text in enumerate(said):
        assert "Stopped early" in text
        assert "Traceback" not in text
        profile = read_profile(Path(f"{number}.json"))
        assert not profile.complete
        assert (profile.worker.context_limit, profile.worker.kv_tokens) == (2**20, 2**20)
        assert profile.prefill[0].prompt_tokens == 128
    assert Path("0.json.bak").read_text() == "an earlier profile"
    assert Path("1.json.bak").read_text() == whole
    assert Path("1.json.partial.bak").read_text() == partial


def test_a_signal_while_the_worker_starts_gives_its_own_status():
    Path("c.yaml").write_text("engine: sim")
    command = [*COMMAND, "profile", "-c", "c.yaml"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
        try:
            assert any(line.startswith(b"Starting") for line in run.stdout)
            run.terminate()
            assert b"Traceback" not in run.communicate(timeout=60)[0]
        finally:
            run.kill()
    assert run.returncode == 143


def test_a_manifest_and_its_log_give_the_layout_and_the_capacity():
    Manifest(MANIFEST).with_parallelism(Parallelism("dep", 2), role="decode", gpus_per_node=8).save(
        "m"
    )
    Path("log").write_text("INFO GPU KV cache size: 1,500 tokens")
    facts = _deployed(Path("m"), Path("log"), ["decode"])
    assert facts == {"engine": "vllm", "gpus": 2, "parallelism": "dep", "kv_tokens": 3000}
    staged = MANIFEST.replace("m]", "m, --pipeline-parallel-size, '2']").replace('"1"', '"2"')
    Path("staged").write_text(staged)
    facts = _deployed(Path("staged"), None, ["decode"])
    assert facts == {"engine": "vllm", "gpus": 2, "parallelism": "mixed"}
    assert "with --phase" in invoke("profile", "-c", "c.yaml", "--manifest", "m").stderr


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ((), "Give either --url"),
        (("--url", "localhost"), "needs a port"),
        (("-c", "c.yaml", "--log", "x"), "--log needs --manifest"),
        (("-c", "c.yaml", "--api_key", "é"), "--api_key: must be printable ASCII"),
        (("-c", "c.yaml", "-o", "none/p.json"), "none is no folder"),
    ],
)
def test_bad_flags(flags, problem):
    Path("c.yaml").write_text("engine: sim")
    result = invoke("profile", *flags)
    assert result.exit_code
    assert problem in result.stderr
