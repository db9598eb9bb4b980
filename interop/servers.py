"""Starts an engine's servers and our proxy as processes on loopback."""

import ctypes.util
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import click
import httpx

from benchmarks.outcome import Json
from benchmarks.process import Process, free_ports
from interop.cutter import Cutter

_START_SECONDS = 600


def wait_for(condition: Callable[[], object], seconds: float) -> bool:
    """Whether `condition` came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def require_ibverbs() -> None:
    """Mooncake loads this library even over TCP, and an engine's error does not name it."""
    if ctypes.util.find_library("ibverbs") is None:
        raise click.ClickException("Mooncake needs libibverbs. On Debian it is in libibverbs1.")


def download(model: str) -> str:
    """The folder of a model from the hub.

    A download leaves threads behind, and a process with threads cannot enter a user namespace.
    """
    module = "disagg_server.worker.engines.cpu.download"
    script = f"from {module} import fetch_model; print(fetch_model({model!r}))"
    return subprocess.check_output([sys.executable, "-c", script], text=True).strip()


@dataclass
class Server:
    """A running HTTP server: an engine or our proxy."""

    name: str
    process: Process
    port: int
    http: httpx.Client

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline:
            if obituary := self.process.obituary():
                raise click.ClickException(f"the {self.name} server {obituary}")
            if self.port in {port for _, port in self.process.listeners()}:
                with suppress(httpx.HTTPError):
                    if self.http.get(self.url + "/health").status_code == 200:
                        return
            time.sleep(0.5)
        raise click.ClickException(f"the {self.name} server did not start in {_START_SECONDS} s")

    def metric(self, name: str, label: str = "") -> float:
        """The sum of the Prometheus series called `name` whose labels contain `label`."""
        text = self.http.get(self.url + "/metrics").text
        found = re.findall(rf"^{name}\{{.*{re.escape(label)}.*\}} (\S+)$", text, re.M)
        if not found:
            raise click.ClickException(f"the {self.name} server has no metric {name}")
        return sum(map(float, found))

    def cluster_info(self) -> Json:
        """Only our proxy has this route."""
        return dict(self.http.get(self.url + "/cluster_info").raise_for_status().json())


class Launcher(ExitStack):
    """Starts servers, with a log for each in `logs`. Leaving the block kills them."""

    def __init__(self, http: httpx.Client, logs: Path) -> None:
        super().__init__()
        self.logs = logs
        self._http = http
        self._ports: set[int] = set()

    def port(self) -> int:
        """A free port. None is given twice, since a server may take minutes to bind its own."""
        while (port := free_ports(1)[0]) in self._ports:
            pass
        self._ports.add(port)
        return port

    def start(self, name: str, port: int, command: Sequence[str], env: Mapping[str, str]) -> Server:
        """Returns at once, so that several servers can load together."""
        process = Process(command, None, self.logs / f"{name}.log", env)
        self.callback(process.kill)
        return Server(name, process, port, self._http)

    def proxy(self, name: str, context: Json, generation: Json, **settings: object) -> Server:
        """Our proxy, once it is ready. `context` and `generation` are the pools' config blocks."""
        port, config = self.port(), self.logs / f"{name}.yaml"
        pools = {"context_servers": context, "generation_servers": generation}
        config.write_text(json.dumps({"hostname": "127.0.0.1", "port": port, **pools, **settings}))
        command = [sys.executable, "-m", "disagg_server", "disaggregated", "-c", str(config)]
        proxy = self.start(name, port, command, {})
        proxy.wait_until_ready()
        return proxy

    def cutter(self, server: Server) -> Cutter:
        """A relay to `server` that can break a stream."""
        return self.enter_context(Cutter(server.port).serving())
