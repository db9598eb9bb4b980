"""The proxies that can be measured: how each is installed, configured and started."""

import copy
import json
import os
import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Self

import httpx

from benchmarks.envs import InstallError, ensure_env
from benchmarks.process import free_ports
from benchmarks.scripted.workers import Workers

# Each is checked and reported for every request, and none is reached.
_QUOTAS = {
    "requests_per_minute": 10**6,
    "tokens_per_minute": 10**9,
    "max_concurrent_requests": 1000,
}


@dataclass(frozen=True)
class Launch:
    command: list[str]
    port: Callable[[], int | None]  # None until it is known.


class Contender(ABC):
    name: str
    version: str | None = None
    dialect = "vllm"
    fleet_size = 1  # workers of each role
    num_models = 1
    ours = False
    held_to_targets = False
    single_hop = False
    slow = False
    by_cache = False  # it routes by KV cache, and not round robin
    keys: tuple[str, ...] = ()  # of its tenants. The load uses each in turn
    quotas = False  # each tenant has all three, and a cache salt

    def routing_by_cache(self) -> Self:
        variant = copy.copy(self)
        variant.by_cache, variant.fleet_size = True, 8
        return variant

    def with_tenants(self, count: int, *, quotas: bool = False) -> Self:
        variant = copy.copy(self)
        variant.quotas = quotas
        variant.keys = tuple(f"sk-{number:048}" for number in range(count))
        return variant

    @abstractmethod
    def install(self) -> None:
        """Called once, before anything is timed. Afterwards `version` is known."""

    @abstractmethod
    def launch(self, workers: Workers, folder: Path) -> Launch:
        """Write any files that it needs into `folder`, which is also where it runs."""

    async def register(self, workers: Workers, proxy: httpx.AsyncClient) -> None:  # noqa: B027
        """Called once it listens, for a proxy that learns of its workers over HTTP."""


class Ours(Contender):
    ours = True

    def __init__(self, transport: str, dialect: str, **settings: object) -> None:
        self.name = f"{transport}-{dialect}"
        self.settings = settings
        self.transport = transport
        self.dialect = dialect
        # The targets are for our defaults, on the exchange that the peers make too.
        self.held_to_targets = (transport, dialect) == ("fast", "vllm")
        self.slow = transport == "httpx"

    def install(self) -> None:
        self.version = metadata.version("disagg-server")

    def launch(self, workers: Workers, folder: Path) -> Launch:
        config, address = folder / "config.yaml", folder / "address"
        tenants = {
            f"team-{number}": {"api_keys": [key], "priority": number % 3 - 1}
            | ({"cache_salt": key, **_QUOTAS} if self.quotas else {})
            for number, key in enumerate(self.keys)
        }
        settings = {
            "hostname": "127.0.0.1",
            "port": 0,
            "context_servers": {
                "num_instances": len(workers.context_urls),
                "urls": workers.context_urls,
            },
            "generation_servers": {"urls": workers.generation_urls},
            "proxy": {"transport": self.transport, "dialect": self.dialect, "tenants": tenants},
        }
        if self.by_cache:
            settings["router"] = {"type": "kv_cache_aware"}
        config.write_text(json.dumps(settings | self.settings))

        def port() -> int | None:
            digits = address.read_text().strip().rpartition(":")[2] if address.exists() else ""
            return int(digits) if digits.isdigit() else None

        command = [sys.executable, "-m", "disagg_server", "disaggregated", "-c", str(config)]
        return Launch([*command, "--report_addr", str(address), "-l", "warning"], port)


class RustRouter(Contender):
    """The two share an ancestor, and with it their basic flags."""

    flags: tuple[str, ...] = ()  # further ones

    def install(self) -> None:
        env = ensure_env(self.name, [f"{self.name}=={self.version}"])
        self._program = str(env / "bin" / self.name)

    def _launch(self, *arguments: str) -> Launch:
        port, metrics_port = free_ports(2)
        command = [
            *(self._program, *arguments, *self.flags),
            *("--host", "127.0.0.1", "--port", str(port)),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port)),
            *("--policy", "cache_aware" if self.by_cache else "round_robin"),
            *("--worker-startup-check-interval", "1"),
        ]
        return Launch(command, lambda: port)


class VllmRouter(RustRouter):
    name = "vllm-router"
    version = "0.1.17"

    def launch(self, workers: Workers, folder: Path) -> Launch:
        if not workers.context_urls:
            return self._launch("--log-level", "warning", "--worker-urls", *workers.generation_urls)
        return self._launch(
            *("--log-level", "warning", "--vllm-pd-disaggregation"),
            *(word for url in workers.context_urls for word in ("--prefill", url)),
            *(word for url in workers.generation_urls for word in ("--decode", url)),
        )


class Smg(RustRouter):
    name = "smg"
    version = "1.13.0"

    def launch(self, workers: Workers, folder: Path) -> Launch:
        return self._launch(
            *("launch", "--log-level", "warn", "--backend", "vllm"),
            *(["--pd-disaggregation"] if workers.context_urls else []),
            *("--disable-tokenizer-autoload", "--max-concurrent-requests", "0"),
        )

    async def register(self, workers: Workers, proxy: httpx.AsyncClient) -> None:
        engine = {"runtime_type": "vllm", "kv_connector": "NixlConnector"}
        decode = "decode" if workers.context_urls else "regular"
        for role, urls in (("prefill", workers.context_urls), (decode, workers.generation_urls)):
            for url in urls:
                worker = {"url": url, "worker_type": role, **engine}
                (await proxy.post("/workers", json=worker)).raise_for_status()


_NGINX_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events { worker_connections 12000; }
http {
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp;
    fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    client_body_buffer_size 1m;
    keepalive_requests 1000000;
    upstream worker { server %s; keepalive 512; keepalive_requests 1000000; }
    server {
        listen 127.0.0.1:%d backlog=4096;
        location / {
            proxy_pass http://worker;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_buffering off;
        }
    }
}
"""


class Nginx(Contender):
    """The floor: one hop to the generation worker, with no look at the body."""

    name = "nginx"
    single_hop = True

    def install(self) -> None:
        program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
        if program is None:
            raise InstallError("nginx is not on PATH: install it with your package manager")
        self._program = os.path.abspath(program)
        banner = subprocess.run([program, "-v"], capture_output=True, text=True).stderr
        self.version = banner.rpartition("/")[2].strip()

    def launch(self, workers: Workers, folder: Path) -> Launch:
        (port,) = free_ports(1)
        config = folder / "nginx.conf"
        config.write_text(
            _NGINX_CONFIG % (workers.generation_urls[0].removeprefix("http://"), port)
        )
        command = [self._program, "-p", str(folder), "-c", str(config), "-e", "stderr"]
        return Launch(command, lambda: port)


CONTENDERS: dict[str, Contender] = {
    contender.name: contender
    for contender in (
        Ours("fast", "vllm"),
        VllmRouter(),  # between these two, since a shared machine's speed changes within seconds
        Ours("fast", "trtllm"),
        Smg(),
        Nginx(),
        Ours("httpx", "vllm"),
        Ours("httpx", "trtllm"),
    )
}
