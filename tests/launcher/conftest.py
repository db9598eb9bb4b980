"""`disagg-server up` as a real process, with everything that it starts."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.waiting import until_sync


class Up:
    def __init__(self, folder, config, flags):
        self.folder = folder
        # Every child's command line has a path in this folder, which is how they are found.
        self.temp = folder / "temp"
        self.temp.mkdir()
        if config is not None:
            (folder / "config.yaml").write_text(yaml.safe_dump(config))
            flags = ("-c", "config.yaml", *flags)
        with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "disagg_server", "up", "--report_addr", "address", *flags],
                cwd=folder,
                env=os.environ | {"TMPDIR": str(self.temp)},
                stdout=out,
                stderr=err,
            )

    @property
    def stdout(self):
        return (self.folder / "out").read_text()

    @property
    def stderr(self):
        return (self.folder / "err").read_text()

    def ready(self):
        """The proxy's URL, once `up` has printed all that it has to say."""
        until_sync(lambda: "Ctrl-C" in self.stdout or self.process.poll() is not None)
        assert self.process.poll() is None, self.stderr
        return f"http://{(self.folder / 'address').read_text().strip()}"

    def find(self, name):
        """The URL and process id of a worker or of the proxy."""
        url, pid = re.search(rf"^{name} is at (\S+) .*pid (\d+)", self.stderr, re.M).groups()
        return url, int(pid)

    def children(self):
        mark = str(self.temp)
        return [pid for pid, command in _processes() if mark in command]

    def finish(self):
        """Its exit status. It must have left nothing behind."""
        status = self.process.wait(timeout=60)
        assert self.children() == []
        assert list(self.temp.iterdir()) == []
        assert "Traceback" not in self.stderr
        return status


def _processes():
    if Path("/proc/self/cmdline").exists():  # slim Linux images have no `ps`
        for file in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                yield int(file.parent.name), file.read_text(errors="replace")
    else:
        for line in subprocess.check_output(["ps", "-axwwo", "pid=,args="], text=True).splitlines():
            yield int(line.split()[0]), line


@pytest.fixture
def up(tmp_path):
    started = []

    def start(config, *flags):
        started.append(Up(tmp_path, config, flags))
        return started[-1]

    yield start
    for launcher in started:
        launcher.process.kill()
        launcher.process.wait()
        for pid in launcher.children():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
