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
from pydantic import SecretStr

from disagg_server.common.config.load import override
from disagg_server.common.config.models import Config
from disagg_server.common.core.errors import StartupError
from disagg_server.common.core.signing import AUTH_KEY_VARIABLE
from disagg_server.launcher.child import GRACE_SECONDS
from disagg_server.launcher.console import say
from disagg_server.launcher.gpus import GPU_VARIABLE, assign_gpus, with_memory_limits
from disagg_server.launcher.plan import WorkerPlan, check_addresses, serve_args
from disagg_server.launcher.process import Process, stop_all
from disagg_server.worker.engines.checkpoint import DEFAULT_MODEL
from disagg_server.worker.engines.cpu import download as cpu_download
from disagg_server.worker.engines.torch import config as torch_config
from disagg_server.worker.engines.trtllm.runtime import require_trtllm

_OUT_OF_MEMORY = "Linux does that when memory runs out, and each worker loads its own weights."


@dataclass(frozen=True)
class RunningWorker:
    """A worker process that has started, and the URL that it reported."""

    plan: WorkerPlan
    url: str
    process: Process


class LocalCluster:
    """A proxy and its workers, as child processes. Leaving its `with` block stops them all."""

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
        if keys := sum((each.api_keys for each in proxy.tenants.values()), proxy.api_keys):
            self.proxy_headers["authorization"] = f"Bearer {keys[0].get_secret_value()}"
        self._environ = {**os.environ, AUTH_KEY_VARIABLE: key.get_secret_value()}
        if any(plan.engine == "trtllm" for plan in plans):
            require_trtllm()
        self._gpus = assign_gpus(plans, os.environ)
        self._plans = with_memory_limits(plans, self._gpus)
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
        for plan in self._plans:
            self._start_worker(plan, folder)
        self._wait_for(lambda: [p.name for p in self._plans if not self._is_ready(p, folder)])
        self.workers = []
        for plan, process in zip(self._plans, self._processes, strict=True):
            url = plan.url or _reported_url(folder / plan.name)
            self.workers.append(RunningWorker(plan, url, process))
            gpu = self._gpus.get(plan.name)
            gpus = "" if gpu is None else f" on GPU {gpu}" if gpu else " on the CPU"
            say(f"{plan.name} is at {url} (engine {plan.engine}{gpus}, pid {process.pid}).")

    def _start_worker(self, plan: WorkerPlan, folder: Path) -> None:
        gpus = {GPU_VARIABLE: self._gpus[plan.name]} if plan.name in self._gpus else {}
        args = serve_args(plan, folder, self._log_level)
        self._processes.append(Process(plan.name, args, self._environ | gpus))

    def _is_ready(self, plan: WorkerPlan, folder: Path) -> bool:
        address = folder / plan.name
        # TensorRT-LLM's server reports its address before it loads the model.
        return address.exists() and (
            plan.engine != "trtllm" or self._healthy(plan.url or _reported_url(address))
        )

    def _start_proxy(self, folder: Path) -> None:
        sections = {}
        for role in ("context", "generation"):
            urls = [worker.url for worker in self.workers if role in worker.plan.roles]
            section = getattr(self._config, role)
            sections[role] = override(section, urls=urls, num_instances=len(urls))
        config = pickle.dumps(override(self._config, **sections))
        address = folder / "proxy"
        self._proxy = Process(
            "proxy", ["proxy", self._log_level, str(address)], self._environ, config
        )
        self._processes.append(self._proxy)

        def is_ready() -> bool:
            return address.exists() and self._healthy(_reported_url(address, self.scheme))

        self._wait_for(lambda: [] if is_ready() else ["the proxy"])
        self.url = _reported_url(address, self.scheme)
        say(f"proxy is at {self.url} (pid {self._proxy.pid}).")

    def _healthy(self, url: str) -> bool:
        try:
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
                        + (_OUT_OF_MEMORY if process.was_killed else "What it printed is above.")
                    )
            if time.monotonic() > deadline:
                raise StartupError(
                    f"not ready after {timeout:g} s: {', '.join(names)}. "
                    "Raise proxy.server_start_timeout if they only need longer."
                )
            time.sleep(0.03)


def _fetch_models(plans: Sequence[WorkerPlan]) -> None:
    """Download each model once, here, where its progress bar can be seen."""
    for plan in plans:
        model, needs_tokenizer = plan.model or DEFAULT_MODEL, not plan.args.get("tokenizer")
        if plan.engine == "cpu":
            cpu_download.fetch_model(model, needs_tokenizer=needs_tokenizer)
        elif plan.engine == "torch":
            dummy = plan.args.get("load_format") == "dummy"
            torch_config.fetch_model(model, needs_tokenizer=needs_tokenizer, dummy=dummy)


def _reported_url(address_file: Path, scheme: str = "http") -> str:
    host, _, port = address_file.read_text().strip().rpartition(":")
    reachable = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)
    return f"{scheme}://{reachable}:{port}"


def _outlook(dead: RunningWorker, alive: Sequence[RunningWorker]) -> str:
    lost = [r for r in dead.plan.roles if not any(r in worker.plan.roles for worker in alive)]
    if lost:
        return f"No {' or '.join(lost)} worker is left: requests will fail until `up` is run again."
    return "The other workers stay up."
