"""What a deployment says of itself, and what its engine's log says of the KV cache."""

import re
from decimal import Decimal

from disagg_server.planner.manifest import resources
from disagg_server.planner.manifest.deployment import Deployment
from disagg_server.planner.manifest.edits import about
from disagg_server.planner.manifest.engines import ENGINES
from disagg_server.planner.manifest.engines.base import Engine, Shape, Unknown
from disagg_server.planner.manifest.service import Service
from disagg_server.planner.manifest.values import Info, ManifestError, Phase, Worker

_COLOUR = re.compile(r"(?:\x1b|\\u001b)\[[0-9;]*m")


def info(deployment: Deployment) -> Info:
    roles, services = deployment.roles(), deployment.workers(None)
    workers = tuple(
        Worker(
            name=service.name,
            role=roles[service.name],
            replicas=resources.whole(service.get("replicas")),
            nodes=resources.node_count(service),
            gpus_per_node=resources.gpus_per_pod(service),
            parallelism=shape.parallelism() if (shape := _shape(deployment, service)) else None,
        )
        for service in services
    )
    return Info(
        name=deployment.name,
        api_version=deployment.api_version,
        backend=deployment.backend,
        model=model(deployment),
        port=deployment.port(),
        workers=workers,
    )


def model(deployment: Deployment) -> str | None:
    workers = (each for each in deployment.workers(None) if each.launches())
    return next(filter(None, (deployment.engines(each)[0].model() for each in workers)), None)


def kv_capacity(deployment: Deployment, log: str, role: Phase | None) -> int:
    """A log gives one rank's cache, and a worker has one for each attention-DP rank."""
    log = _COLOUR.sub("", log).replace("\xa0", " ")
    tokens = _tokens(ENGINES[deployment.backend], log)
    if tokens is None:
        others = [name for name, engine in ENGINES.items() if _tokens(engine, log) is not None]
        why = f"It is from {others[0]}." if others else "Did the engine finish starting?"
        raise ManifestError(f"The log has no line with {deployment.backend}'s KV cache size. {why}")
    ranks = set()
    for worker in deployment.workers(role):
        if (shape := _shape(deployment, worker)) is None:
            raise ManifestError(
                f"The log says {tokens:,} tokens for a rank, but the manifest does not say how "
                f"many ranks {worker.name} has. Size the worker as it was run."
            )
        ranks.add(shape.attention_dp)
    if len(ranks) > 1:
        raise ManifestError("The workers differ in attention DP. Give the role that wrote the log.")
    return tokens * ranks.pop()


def _shape(deployment: Deployment, worker: Service) -> Shape | None:
    try:
        with about(worker):
            return deployment.engines(worker)[0].shape() if worker.launches() else None
    except Unknown:
        return None


def _tokens(engine: type[Engine], log: str) -> int | None:
    for pattern in engine.KV_LINES:
        if found := list(re.finditer(pattern, log)):
            count, *factor = found[engine.KV_MATCH].groups()
            return int(Decimal(count.replace(",", "")) * Decimal(factor[0] if factor else 1))
    return None
