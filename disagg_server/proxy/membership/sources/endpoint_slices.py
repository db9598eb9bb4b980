"""From Kubernetes' EndpointSlices to workers: one address for each pod that is ready."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from disagg_server.common.config.kubernetes import KubernetesSettings
from disagg_server.common.config.urls import join_url, normalise_host
from disagg_server.common.core.roles import ROLES
from disagg_server.common.registry.members import Member

SERVICE_LABEL = "kubernetes.io/service-name"


class Metadata(msgspec.Struct, rename="camel"):
    """The fields that we read of a Kubernetes object's metadata."""

    resource_version: str
    name: str = ""
    uid: str = ""
    labels: dict[str, str] | None = None


class _Conditions(msgspec.Struct, frozen=True):
    ready: bool | None = None  # unknown counts as ready
    serving: bool | None = None
    terminating: bool | None = None


class _Reference(msgspec.Struct):
    uid: str = ""


class _Endpoint(msgspec.Struct, rename="camel"):
    addresses: list[str]  # Kubernetes defines only the first
    conditions: _Conditions = _Conditions()
    target_ref: _Reference | None = None


class _Port(msgspec.Struct):
    name: str | None = None
    port: int | None = None


class Slice(msgspec.Struct, rename="camel"):
    """The fields that we read of an EndpointSlice."""

    metadata: Metadata
    address_type: str = ""
    endpoints: list[_Endpoint] | None = None
    ports: list[_Port] | None = None


class _PodAddress(NamedTuple):
    """A pod's entry in one slice. It has one for each IP family, and two while it changes slice."""

    url: str
    family: str
    conditions: _Conditions


def read_members(
    slices: Iterable[Slice], settings: KubernetesSettings
) -> tuple[frozenset[Member], set[str]]:
    """Return the ready workers, and warnings about what had to be left out."""
    by_service: defaultdict[str | None, list[Slice]] = defaultdict(list)
    for one in slices:
        by_service[(one.metadata.labels or {}).get(SERVICE_LABEL)].append(one)
    members: set[Member] = set()
    warnings: set[str] = set()
    services = settings.context_service, settings.generation_service
    for role, service in zip(ROLES, services, strict=True):
        if not by_service[service]:
            warnings.add(
                f"the Service {service} has no EndpointSlice. "
                f"Create it, or correct proxy.kubernetes.{role}_service."
            )
        pods: defaultdict[str, list[_PodAddress]] = defaultdict(list)
        for one in by_service[service]:
            try:
                for uid, address in list(_pod_addresses(one, settings)):
                    pods[uid].append(address)
            except ValueError as error:
                warnings.add(f"a slice of the Service {service} is left out: {error}.")
        for uid, addresses in pods.items():
            members.update(Member(url, role, uid) for url in _usable(uid, addresses, settings))
    return frozenset(members), warnings


def _pod_addresses(one: Slice, settings: KubernetesSettings) -> Iterator[tuple[str, _PodAddress]]:
    if not one.endpoints:
        return
    port = _port(one.ports or [], settings.port_name)
    for endpoint in one.endpoints:
        for address in endpoint.addresses[:1]:
            url = join_url(settings.scheme, normalise_host(address), port)
            uid = endpoint.target_ref.uid if endpoint.target_ref else ""
            yield uid, _PodAddress(url, one.address_type.lower(), endpoint.conditions)


def _port(ports: list[_Port], name: str | None) -> int:
    found = [each.port for each in ports if each.port and name in (None, each.name)]
    if len(found) == 1:
        return found[0]
    names = ", ".join(each.name or "(unnamed)" for each in ports) or "none"
    problem = f"no port is named {name}" if name else "it has no single port"
    raise ValueError(f"{problem}. Set proxy.kubernetes.port_name to one of its ports: {names}")


def _usable(uid: str, addresses: list[_PodAddress], settings: KubernetesSettings) -> list[str]:
    """One pod's url, if it is ready. An empty `uid` stands for all endpoints that name no pod."""
    if uid and any(each.conditions.terminating for each in addresses):
        return []
    # Choose the IP family before checking readiness. Otherwise a pod would change address while
    # the slices of its two families disagree.
    family = min((each.family != settings.ip_family, each.family) for each in addresses)[1]
    urls = [each.url for each in addresses if each.family == family and _ready(each.conditions)]
    return sorted(urls)[:1] if uid else urls


def _ready(conditions: _Conditions) -> bool:
    # Under publishNotReadyAddresses, `ready` is always true and the other two tell the truth.
    return False not in (conditions.ready, conditions.serving) and not conditions.terminating
