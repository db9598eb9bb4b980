"""A worker's GPUs and nodes."""

import re

from disagg_server.planner.manifest.container import named, objects
from disagg_server.planner.manifest.document import Where
from disagg_server.planner.manifest.service import Service
from disagg_server.planner.manifest.values import ManifestError

# No common node has more GPUs, so for a larger worker the node's size must be known.
_LARGEST_NODE = 8
_GPU = re.compile(r"gpu|[\w.]+/gpu|gpu\.intel\.com/.+|nvidia\.com/mig-.+")
_NICS = re.compile(r"rdma/ib|vpc\.amazonaws\.com/efa")


def gpus_per_pod(service: Service) -> int | None:
    places = _requested(service, _GPU) or _claimed(service)
    return whole(service.document.get(places[0], 1)) if places else None


def node_count(service: Service) -> int:
    count = service.get("multinode", "nodeCount")
    if count is None:
        return 1
    if nodes := whole(count):
        return nodes
    raise ManifestError(f"{service.name}: multinode.nodeCount is {count!r}, which is no count.")


def node_size(service: Service, workers: list[Service], gpus: int) -> int:
    """The GPUs on a node, as far as the deployment shows: one that spans nodes fills them."""
    own = _pod_size(service)
    filled = [_pod_size(each) for each in workers if node_count(each) > 1]
    if own and node_count(service) > 1:
        return own
    if any(filled):
        return max(own, *filled)
    if gpus <= max(own, _LARGEST_NODE):
        return gpus
    raise ManifestError(f"A worker of {gpus} GPUs may not fit one node. Give the GPUs per node.")


def nodes_for(gpus: int, per_node: int) -> int:
    nodes = -(-gpus // per_node)
    if gpus % nodes:
        raise ManifestError(
            f"{gpus} GPUs do not split evenly over {nodes} nodes of {per_node}, "
            "and every pod of a worker gets the same number."
        )
    return nodes


def allocate(service: Service, per_pod: int, nodes: int, others: list[Service]) -> None:
    """`others` are the workers that have to stay as they are."""
    document, before = service.document, gpus_per_pod(service)
    places = _requested(service, _GPU)
    if not places and (claimed := _claimed(service)):
        if before != per_pod:
            if sharers := [each.name for each in others if _claimed(each) == claimed]:
                raise ManifestError(
                    f"{service.name} shares its ResourceClaimTemplate with {sharers[0]}. "
                    "Give each its own, to size them apart."
                )
            document.set(claimed[0], per_pod)
    else:
        if not any("limits" in place for place in places):
            is_ours = not service.is_component and service.container is service.main
            where = (*(service.where if is_ours else service.container.where), "resources")
            first = (
                places[0] if places else (*where, "limits", "gpu" if is_ours else "nvidia.com/gpu")
            )
            places.append(tuple("limits" if step == "requests" else step for step in first))
        # A worker that has one network card for each GPU keeps that ratio.
        nics = [each for each in _requested(service, _NICS) if whole(document.get(each)) == before]
        for place in places + nics:
            is_number = isinstance(document.get(place), int)
            document.set(place, per_pod if is_number else str(per_pod))
    if nodes > 1:
        document.set((*service.where, "multinode", "nodeCount"), nodes)
    else:
        document.delete((*service.where, "multinode"))


def whole(value: object) -> int | None:
    return int(str(value)) if re.fullmatch(r"[0-9]{1,9}", str(value)) else None


def _pod_size(service: Service) -> int:
    # Some generators give each pod of a multi-node worker the GPUs of all, which no node has.
    gpus = gpus_per_pod(service) or 0
    return 0 if node_count(service) > 1 and gpus > 2 * _LARGEST_NODE else gpus


def _resources(service: Service) -> list[Where]:
    return [(*service.where, "resources"), (*service.container.where, "resources")]


def _requested(service: Service, names: re.Pattern[str]) -> list[Where]:
    return [
        (*resources, *section, name)
        for resources in _resources(service)
        for section in (("limits",), ("limits", "custom"), ("requests",), ("requests", "custom"))
        for name in service.document.mapping((*resources, *section))
        if names.fullmatch(name)
    ]


def _claimed(service: Service) -> list[Where]:
    """Where the count is, for GPUs that come by dynamic resource allocation."""
    document = service.document
    for resources in _resources(service):
        for claim in document.items((*resources, "claims")):
            name = document.get((*claim, "name"))
            source = named(document, (*service.container.pod, "resourceClaims"), name)
            template = source and str(document.get((*source, "resourceClaimTemplateName")))
            found = objects(document, "ResourceClaimTemplate").get(template or "")
            if found is None:
                continue
            for request in document.items((*found, "spec", "spec", "devices", "requests")):
                exactly = (*request, "exactly") if document.get((*request, "exactly")) else request
                if "gpu" in str(document.get((*exactly, "deviceClassName"))):
                    return [(*exactly, "count")]
    return []
