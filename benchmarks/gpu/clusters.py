"""The ways in which the benchmark deploys the engine on one GPU."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from disagg_server.common.config.load import override, parse_config
from disagg_server.common.config.models import Config
from disagg_server.launcher.cluster import LocalCluster
from disagg_server.launcher.plan import plan_workers
from disagg_server.worker.engines.settings import GEN_ONLY_VARIABLE

CHUNK = 512
DEPLOYMENTS: dict[str, dict[str, Any]] = {
    "disaggregated": {},
    "aggregated": {},
    "chunked": {"max_num_tokens": CHUNK},
    "generation only": {},
}


class Cluster(LocalCluster):
    """What `disagg-server up` starts, and more proxies in front of the same workers."""

    def __init__(self, model: Path, deployment: str) -> None:
        self.key = secrets.token_hex(16)
        data = {"hostname": "127.0.0.1", "port": 0, "internal_request_auth_key": self.key}
        data |= {"engine": "torch", "model": str(model), "load_format": "dummy"}
        data |= DEPLOYMENTS[deployment]
        environ = {GEN_ONLY_VARIABLE: "1"} if deployment == "generation only" else {}
        self._data = data
        config = parse_config(data, environ).config
        plans = plan_workers(config)
        self._one_worker = deployment in ("aggregated", "chunked")
        if self._one_worker:
            plans = [replace(plans[0], name="worker", roles=("context", "generation"))]
        super().__init__(config, plans, "error")
        self._environ |= environ

    @property
    def front(self) -> str:
        """The url for clients. An aggregated worker needs no proxy."""
        return self.workers[0].url if self._one_worker else self.url

    def start_proxy(self, context_router: str) -> str:
        """The url of a new proxy, whose context pool has this router."""
        routed: Config = parse_config(
            self._data | {"context_servers": {"router": context_router}}
        ).config
        first, self._config = self.url, override(self._config, context=routed.context)
        with tempfile.TemporaryDirectory(prefix="disagg-bench-") as folder:
            self._start_proxy(Path(folder))
        url, self.url = self.url, first
        return url


@contextmanager
def deployed(model: Path, deployment: str) -> Iterator[Cluster]:
    with Cluster(model, deployment) as cluster:
        cluster.prepare()
        cluster.start()
        yield cluster
