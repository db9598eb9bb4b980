"""The edits, each of which changes a `Deployment` in place."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import xxhash

from disagg_server.planner.manifest import resources
from disagg_server.planner.manifest.deployment import Deployment
from disagg_server.planner.manifest.flags import Flag
from disagg_server.planner.manifest.service import Service
from disagg_server.planner.manifest.values import ManifestError, Parallelism, Phase, check_count

# With this, a frontend refuses requests until a prefill worker appears.
_ENFORCE_DISAGG = Flag("--enforce-disagg", switch=True)


def aggregate(
    deployment: Deployment,
    phase: Phase,
    moe: bool,
    parallelism: Parallelism | None,
    per_node: int | None,
) -> None:
    """Keep one worker of the phase, as the decode worker, and have it serve whole requests."""
    roles = deployment.roles()
    is_aggregated = phase == "prefill" and "prefill" not in roles.values()
    kept = deployment.workers("decode" if is_aggregated else phase)[0].name
    if parallelism:  # the worker that shows the size of a node may be one that goes
        per_node = _node_size(deployment, deployment.service(kept), parallelism.gpus, per_node)
    name = next((each for each, role in roles.items() if role != "prefill"), "decode")
    for service in reversed(deployment.services()):
        if service.name != kept and (service.name in roles or service.is_a("planner")):
            deployment.document.delete(service.where)

    worker = deployment.service(kept)
    with about(worker):
        for engine in deployment.engines(worker):
            engine.aggregate(phase, moe)
    worker.label_as_decode()
    deployment.document.set((*worker.where, "replicas"), 1)
    worker.rename(name)
    _allow_aggregated(deployment)
    if parallelism:
        size(deployment, parallelism, None, per_node)


def name_by_content(deployment: Deployment) -> None:
    """Candidates that differ get names that differ, and the same one always gets the same."""
    content = json.dumps(deployment.document.get((*deployment.where, "spec")), sort_keys=True)
    deployment.name = f"{deployment.backend}-agg-{xxhash.xxh32_hexdigest(content.encode())}"
    deployment.document.set((*deployment.where, "metadata", "name"), deployment.name)


def size(
    deployment: Deployment, parallelism: Parallelism, role: Phase | None, per_node: int | None
) -> None:
    workers, chosen = deployment.workers(None), deployment.workers(role)
    others = [each for each in workers if each.name not in {worker.name for worker in chosen}]
    gpus = parallelism.gpus
    # Read before any edit, because one worker's size can tell the node size for another.
    node_sizes = [_node_size(deployment, worker, gpus, per_node) for worker in chosen]
    configs = [_config(deployment, worker) for worker in others]
    for worker, node_size in zip(chosen, node_sizes, strict=True):
        nodes = resources.nodes_for(gpus, node_size)
        engines = deployment.engines(worker)
        with about(worker):
            for engine in engines:
                engine.size(parallelism, nodes)
        resources.allocate(worker, gpus // nodes, nodes, others)
    for worker, config in zip(others, configs, strict=True):
        if _config(deployment, worker) != config:
            raise ManifestError(
                f"The edit would change {worker.name} too, through a config file that they share. "
                "Give each worker its own."
            )


def set_replicas(deployment: Deployment, replicas: int, role: Phase | None) -> None:
    check_count("The number of replicas", replicas, least=0)
    workers = deployment.workers(role)
    if len(workers) > 1:
        names = " and ".join(worker.name for worker in workers)
        which = f"are all {role} workers" if role else "are all workers, and no role was given"
        raise ManifestError(f"It is not clear whose replicas to set: {names} {which}.")
    deployment.document.set((*workers[0].where, "replicas"), replicas)


@contextmanager
def about(service: Service) -> Iterator[None]:
    try:
        yield
    except ManifestError as error:
        message = str(error).removeprefix(f"{service.name}: ")
        raise ManifestError(f"{service.name}: {message}") from None


def _node_size(deployment: Deployment, worker: Service, gpus: int, given: int | None) -> int:
    if given is None:
        return resources.node_size(worker, deployment.workers(None), gpus)
    check_count("The GPUs per node", given)
    return given


def _allow_aggregated(deployment: Deployment) -> None:
    for flags in deployment.frontend_flags():
        flags.remove(_ENFORCE_DISAGG)
    # A gateway's endpoint picker reads the variable too.
    document = deployment.document
    for entry in [entry for each in deployment.services() for entry in each.main.env_entries()]:
        variable = document.mapping(entry)
        is_on = str(variable.get("value")).lower() in ("true", "1", "yes", "on")
        if variable.get("name") == "DYN_ENFORCE_DISAGG" and is_on:
            document.set((*entry, "value"), "false")


def _config(deployment: Deployment, worker: Service) -> object:
    return deployment.engines(worker)[0].config if worker.launches() else None
