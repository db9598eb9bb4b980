"""Real workers for tests: `disagg-server serve` in a subprocess, on a port of its own choice.

with running(tmp_path, sim(), sim(max_batch_size=1)) as (context, generation):
    context.url, context.stats(), generation.post({"prompt": "Hi"})
"""

import atexit
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import yaml

from tests.support.waiting import until_sync

INSTANT = float("inf")
START_SECONDS = 100
REFERENCE = Path(__file__).parents[1] / "worker/reference.json"
# Where the workers of a test run keep the secret that makes them one cluster.
_state = tempfile.TemporaryDirectory(prefix="worker-state-")
atexit.register(_state.cleanup)
STATE = Path(_state.name)


@dataclass
class Spec:
    args: list[str]
    config: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)


def sim(*args, prefill=INSTANT, decode=INSTANT, env=None, **config):
    """A simulated worker. Speeds are in tokens/s; other keywords go into its config file."""
    speeds = {"prefill_tokens_per_second": prefill, "decode_tokens_per_second": decode}
    return Spec(["--engine", "sim", *args], {"sim": speeds, **config}, env or {})


def cpu(*args, env=None, **config):
    """A worker with the default model, or with the one that `args` names."""
    return Spec(["--engine", "cpu", *map(str, args)], config, env or {})


def without(folder, *modules):
    """The environment of a Python that lacks these modules."""
    (folder / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({modules}))\n"
    )
    return {"PYTHONPATH": str(folder)}


class Worker:
    def __init__(self, folder, spec):
        self._folder = folder
        (folder / "worker.yaml").write_text(yaml.safe_dump(spec.config))
        command = [sys.executable, "-m", "disagg_server", "serve", *spec.args]
        command += ["--host", "127.0.0.1", "--port", "0", "--config", folder / "worker.yaml"]
        with (folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [*command, "--report_addr", folder / "address"],
                stdout=log,
                stderr=log,
                env=os.environ | {"XDG_STATE_HOME": str(STATE)} | spec.env,
            )
        self.http = httpx.Client(timeout=60, trust_env=False, verify=False)
        self.address = self.url = None

    def wait_until_ready(self):
        reported = self._folder / "address"
        until_sync(
            lambda: reported.exists() or self.process.poll() is not None, within=START_SECONDS
        )
        assert reported.exists(), self.log()
        self.address = reported.read_text().strip()
        self.http.base_url = self.url = f"http://{self.address}"

    def post(self, body, **options):
        return self.http.post(path_for(body), json=body, **options)

    def ask(self, body, **options):
        """The JSON reply to a request that must succeed."""
        response = self.post(body, **options)
        assert response.status_code == 200, response.text
        return response.json()

    def stats(self):
        return self.http.get("/stats").json()

    @contextmanager
    def counting(self):
        """A dict that, after the block, says by how much each counter has changed."""
        before, change = self.stats(), {}
        yield change
        change.update({k: v - before[k] for k, v in self.stats().items() if isinstance(v, int)})

    def wait_for(self, **expected):
        """Wait until /stats has these values."""
        until_sync(lambda: expected.items() <= self.stats().items(), describe=self.stats)

    def log(self):
        return (self._folder / "log").read_text()

    def stop(self):
        self.http.close()
        self.process.kill()
        self.process.wait()


@contextmanager
def running(folder, *specs):
    """Start workers side by side, and yield them once all are ready."""
    with ExitStack() as stack:
        workers = []
        for spec in specs:
            workers.append(Worker(Path(tempfile.mkdtemp(prefix="worker-", dir=folder)), spec))
            stack.callback(workers[-1].stop)
        for worker in workers:
            worker.wait_until_ready()
        yield workers
        for worker in workers:
            assert "Traceback" not in worker.log(), worker.log()


def path_for(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def reference():
    """What transformers answered: see scripts/record-reference."""
    return json.loads(REFERENCE.read_text(encoding="utf-8"))
