"""`scripts/interop schemathesis`: requests made up from the OpenAPI spec, good ones and bad."""

import json
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import httpx

from benchmarks.envs import ensure_env
from benchmarks.process import Process

VERSION = "4.32.5"

_START_SECONDS = 60
_SETTLE_SECONDS = 10
_INSTANT = 1e9
_COUNTS = ("admitted_requests", "queued_requests", "buffered_bytes")


@click.command()
@click.option("--examples", default=300, show_default=True, help="For each operation and phase.")
@click.option("--seed", default=0, show_default=True)
def schemathesis(examples: int, seed: int) -> None:
    """Check that a proxy over sim workers keeps to its OpenAPI spec, whatever it is sent."""
    env = ensure_env(f"schemathesis-{VERSION}", [f"schemathesis=={VERSION}"])
    folder = Path(tempfile.mkdtemp(prefix="interop-schemathesis-"))
    click.echo(f"schemathesis {VERSION}; logs in {folder}")
    key = secrets.token_hex(16)
    cluster = _start(folder, key)
    try:
        url = reported_url(cluster, folder)
        command = [str(env / "bin/schemathesis"), "run", f"{url}/openapi.json", "--checks", "all"]
        command += ["--header", f"Authorization: Bearer {key}", "--continue-on-failure"]
        command += ["--max-examples", str(examples), "--seed", str(seed), "--no-color"]
        # Which requests are valid is up to the workers and their model, so no spec of ours says.
        command += ["--exclude-checks", "positive_data_acceptance"]
        # A bare environment, so that no HTTP_PROXY takes the requests elsewhere.
        status = subprocess.run(command, cwd=folder, env={"PYTHONUTF8": "1"}).returncode
        problems = _aftermath(url, key, folder)
    finally:
        cluster.kill()
    for problem in problems:
        click.echo(f"FAILED {problem}")
    raise SystemExit(status or bool(problems))


def _start(folder: Path, key: str) -> Process:
    config = {
        "hostname": "127.0.0.1",
        "port": 0,
        "engine": "sim",
        "max_seq_len": 512,  # keeps an answer short, whatever its max_tokens
        "sim": {"prefill_tokens_per_second": _INSTANT, "decode_tokens_per_second": _INSTANT},
        "proxy": {"api_keys": [key], "max_handoffs": 16},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    command = [sys.executable, "-m", "disagg_server", "up", "-c", "config.yaml"]
    return Process([*command, "--report_addr", "address"], None, folder / "cluster.log")


def reported_url(cluster: Process, folder: Path) -> str:
    deadline = time.monotonic() + _START_SECONDS
    while not (folder / "address").exists():
        if obituary := cluster.obituary():
            raise click.ClickException(f"the cluster {obituary}")
        if time.monotonic() > deadline:
            raise click.ClickException(f"the cluster did not start in {_START_SECONDS} s")
        time.sleep(0.1)
    return "http://" + (folder / "address").read_text().strip()


def _aftermath(url: str, key: str, folder: Path) -> list[str]:
    """No request may leave a count behind, a worker ejected or a traceback in the log."""
    deadline = time.monotonic() + _SETTLE_SECONDS
    with httpx.Client(trust_env=False, headers={"authorization": f"Bearer {key}"}) as http:
        while True:
            info = http.get(f"{url}/cluster_info").json()
            problems = [f"{name} is {info[name]}" for name in _COUNTS if info[name]]
            if not problems or time.monotonic() > deadline:
                break
            time.sleep(0.1)
    log = (folder / "cluster.log").read_text()
    return problems + [f"the log has {word!r}" for word in ("Traceback", "ejected") if word in log]
