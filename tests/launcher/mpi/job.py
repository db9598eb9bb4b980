"""A real `mpirun`. It listens on every interface, so it gets a network that has only `lo`.

Ports there are free for the taking. `Job.inside` runs further commands in that network.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import pytest
import yaml

from tests.support.programs import program
from tests.support.waiting import until_sync
from tests.support.worker_process import STATE

OURS = [sys.executable, "-m", "disagg_server"]
SECONDS = 100


@cache
def _isolated():
    command = [program("unshare"), "--user", "--map-root-user", "--net"]
    command += ["sh", "-c", '"$0" link set lo up && exec "$@"', program("ip")]
    tried = subprocess.run([*command, "true"], capture_output=True, text=True)
    if tried.returncode:
        pytest.skip(f"no network namespace can be made here: {tried.stderr.strip()}")
    return command


def section(*ports, **worker_args):
    return {"urls": [f"127.0.0.1:{port}" for port in ports], **worker_args}


class Job:
    def __init__(self, folder, num_ranks, config, env):
        self.folder = folder
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        # In the namespace we are root, whoever runs the tests.
        command = [
            program("mpirun"),
            "--allow-run-as-root",
            "--oversubscribe",
            "-n",
            str(num_ranks),
        ]
        # Shared memory only, which saves the search for network cards.
        command += ["--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
        # When it ends a job, mpirun would wait a second before each of two signals.
        command += ["--mca", "odls_base_sigkill_timeout", "0"]
        command += [*OURS, "disaggregated_mpi_worker", "-c", "config.yaml"]
        self._env = os.environ | {"XDG_STATE_HOME": str(STATE), "TMPDIR": str(folder)} | env
        self._others = []
        self.process = self._start([*_isolated(), *command], "log")

    def _start(self, command, log):
        with (self.folder / log).open("wb") as output:
            return subprocess.Popen(
                command,
                cwd=self.folder,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def log(self):
        return (self.folder / "log").read_text()

    def wait_for(self, text, count=1):
        done = lambda: self.log().count(text) >= count  # noqa: E731
        until_sync(lambda: done() or self.process.poll() is not None, self.log)
        assert done(), self.log()

    def ranks(self):
        """For each rank, what it says of its place."""
        found = re.findall(r"Rank (\d+) \(pid \d+\) is (.*)", self.log())
        return {int(rank): place for rank, place in found}

    def pid(self, rank):
        return int(re.search(rf"Rank {rank} \(pid (\d+)\)", self.log())[1])

    def inside(self, *command):
        target = ["--target", str(self.process.pid), "--user", "--net", "--preserve-credentials"]
        return [program("nsenter"), *target, *command]

    def start_proxy(self):
        command = self.inside(*OURS, "disaggregated", "-c", "config.yaml")
        self._others.append(self._start(command, "proxy-log"))
        until_sync(lambda: self._curl(8000, "/health").returncode == 0, self.log)

    def ask(self, port, path, body=None):
        sent = ["--json", json.dumps(body)] if body else []
        done = self._curl(port, path, *sent)
        assert done.returncode == 0, done
        return json.loads(done.stdout)

    def _curl(self, port, path, *flags):
        curl = [program("curl"), "--silent", "--fail-with-body", "--noproxy", "*", *flags]
        return subprocess.run(self.inside(*curl, f"127.0.0.1:{port}{path}"), capture_output=True)

    def finish(self):
        """Its exit status. No rank and no server may outlive it."""
        status = self.process.wait(SECONDS)
        self._stop_others()
        until_sync(lambda: not self.processes(), self.processes)
        return status

    def processes(self):
        """Every process of this job works in its folder. By id, their command lines."""
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (entry / "cwd").readlink() == self.folder:
                    found[int(entry.name)] = (entry / "cmdline").read_text().split("\0")
        return found

    def _stop_others(self):
        for process in self._others:
            process.kill()
            process.wait()

    def close(self):
        self._stop_others()
        self.process.terminate()
        self.process.wait(SECONDS)


@contextmanager
def mpirun(num_ranks, context, generation, env=None, **settings):
    config = {"context_servers": context, "generation_servers": generation, **settings}
    # Not under pytest's folder: MPI's sockets go here, and their paths must be short.
    with tempfile.TemporaryDirectory(prefix="mpi-", ignore_cleanup_errors=True) as folder:
        job = Job(Path(folder).resolve(), num_ranks, {"hostname": "127.0.0.1"} | config, env or {})
        try:
            yield job
        finally:
            job.close()
