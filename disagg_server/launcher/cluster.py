"""A cluster on this machine: its workers first, then the proxy in front of them."""

import os
import pickle
import secrets
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import httpx
import yaml
from pydantic import SecretStr

from disagg_server.config.load import AUTH_KEY_VARIABLE, override
from disagg_server.config.models import Config
from disagg_server.core.errors import StartupError
from disagg_server.launcher.child import GRACE_SECONDS
from disagg_server.launcher.console import say
from disagg_server.launcher.plan import WorkerPlan, check_addresses
from disagg_server.launcher.process import Process, stop_all


@dataclass(frozen=True)
class RunningWorker:
    plan: WorkerPlan
    url: str
    process: Process


class Cluster:
    """Use it in a `with` block. Leaving the block stops every process that `start` began."""

    url: str
    workers: list[RunningWorker]
    _proxy: Process

    def __init__(self, config: Config, plans: Sequence[WorkerPlan], log_level: str) -> None:
        key = config.internal_request_auth_key or SecretStr(secrets.token_urlsafe(32))
        # The workers are stopped together with the proxy, so it has nothing to wait for.
        drain = min(config.proxy.drain_timeout, GRACE_SECONDS / 2)
        proxy = override(config.proxy, shutdown_grace=0, drain_timeout=drain)
        self._config = override(config, internal_request_auth_key=key, proxy=proxy)
        self.scheme = "https" if proxy.tls_cert_file else "http"
        self.proxy_headers: dict[str, str] = {}
        if proxy.api_keys:
            self.proxy_headers["authorization"] = f"Bearer {proxy.api_keys[0].get_secret_value()}"
        self._environ = {**os.environ, AUTH_KEY_VARIABLE: key.get_secret_value()}
        self._plans = plans
        self._log_level = log_level
        self._processes: list[Process] = []
        # It talks only to our own children, for which HTTP_PROXY is not meant, and whose
        # certificate names the address that clients use.
        self.http = httpx.Client(trust_env=False, verify=False, timeout=proxy.request_timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        stop_all(self._processes)
        self.http.close()

    def prepare(self) -> None:
        """Check the ports and download the models. This starts nothing that needs stopping."""
        check_addresses(self._config, self._plans)
        _fetch_models(self._plans)

    def start(self) -> None:
        """Return once the proxy can serve."""
        # The folder is needed only for starting, so a launcher killed later leaves no files.
        with tempfile.TemporaryDirectory(prefix="disagg-server-") as folder:
            self._start_workers(Path(folder))
            self._start_proxy(Path(folder))

    def watch(self) -> None:
        """Report workers that die. Only the proxy's death ends the cluster."""
        alive = list(self.workers)
        while not (ending := self._proxy.ending()):
            for worker in [worker for worker in alive if worker.process.ending()]:
                alive.remove(worker)
                say(
                    f"Warning: {worker.plan.name} {worker.process.ending()}, and is not "
                    f"restarted. {_outlook(worker, alive)}"
                )
            time.sleep(0.2)
        raise StartupError(f"the proxy {ending}, so its workers were stopped.")

    def _start_workers(self, folder: Path) -> None:
        say(f"Starting {', '.join(plan.name for plan in self._plans)} and the proxy.")
        processes = [self._spawn(plan.name, self._serve_args(plan, folder)) for plan in self._plans]
        self._wait_for(lambda: [p.name for p in processes if not (folder / p.name).exists()])
        self.workers = []
        for plan, process in zip(self._plans, processes, strict=True):
            url = plan.url or _reported_url(folder / plan.name)
            self.workers.append(RunningWorker(plan, url, process))
            say(f"{plan.name} is at {url} (engine {plan.engine}, pid {process.pid}).")

    def _serve_args(self, plan: WorkerPlan, folder: Path) -> list[str]:
        host, port = plan.address
        args = ["serve", "--engine", plan.engine, "--host", host, "--port", str(port)]
        args += ["--report_addr", str(folder / plan.name), "--log_level", self._log_level]
        if len(plan.roles) == 1:
            args += ["--server_role", *plan.roles]
        if plan.served_model_name:
            args += ["--served_model_name", plan.served_model_name]
        if plan.args:
            file = folder / f"{plan.name}.yaml"
            file.write_text(yaml.safe_dump(plan.args), encoding="utf-8")
            args += ["--config", str(file)]
        return [*args, "--", plan.model] if plan.model else args

    def _start_proxy(self, folder: Path) -> None:
        sections = {}
        for role in ("context", "generation"):
            urls = [worker.url for worker in self.workers if role in worker.plan.roles]
            section = getattr(self._config, role)
            sections[role] = override(section, urls=urls, num_instances=len(urls))
        config = pickle.dumps(override(self._config, **sections))
        address = folder / "proxy"
        self._proxy = self._spawn("proxy", ["proxy", self._log_level, str(address)], config)
        self._wait_for(lambda: [] if address.exists() and self._healthy(address) else ["the proxy"])
        self.url = _reported_url(address, self.scheme)
        say(f"proxy is at {self.url} (pid {self._proxy.pid}).")

    def _spawn(self, name: str, args: list[str], stdin: bytes = b"") -> Process:
        self._processes.append(Process(name, args, self._environ, stdin))
        return self._processes[-1]

    def _healthy(self, address_file: Path) -> bool:
        try:
            url = _reported_url(address_file, self.scheme)
            return self.http.get(f"{url}/health", timeout=2).is_success
        except httpx.TransportError:
            return False

    def _wait_for(self, missing: Callable[[], list[str]]) -> None:
        timeout = self._config.proxy.server_start_timeout
        deadline = time.monotonic() + timeout
        while names := missing():
            for process in self._processes:
                if ending := process.ending():
                    raise StartupError(
                        f"{process.name} {ending} before the cluster was ready. "
                        "What it printed is above."
                    )
            if time.monotonic() > deadline:
                raise StartupError(
                    f"not ready after {timeout:g} s: {', '.join(names)}. "
                    "Raise proxy.server_start_timeout if they only need longer."
                )
            time.sleep(0.03)


def _fetch_models(plans: Sequence[WorkerPlan]) -> None:
    """Download each model once, here, where its progress bar can be seen."""
    if models := {plan.model for plan in plans if plan.engine == "cpu"}:
        from disagg_server.worker.download import DEFAULT_MODEL, fetch_model

        for model in sorted({model or DEFAULT_MODEL for model in models}):
            fetch_model(model)


def _reported_url(address_file: Path, scheme: str = "http") -> str:
    host, _, port = address_file.read_text().strip().rpartition(":")
    reachable = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)
    return f"{scheme}://{reachable}:{port}"


def _outlook(dead: RunningWorker, alive: Sequence[RunningWorker]) -> str:
    lost = [r for r in dead.plan.roles if not any(r in worker.plan.roles for worker in alive)]
    if lost:
        return f"No {' or '.join(lost)} worker is left: requests will fail until `up` is run again."
    return "The other workers stay up."
