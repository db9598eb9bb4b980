"""A worker's own entry in each kind of registry. Every call may raise `RegistryError`."""

import math
import os
import socket
import time
from typing import Any, Protocol

import httpx

from disagg_server.common.config.registries import DisaggCluster, MetadataServer
from disagg_server.common.registry.client import (
    RegistryError,
    cause_of,
    registry_client,
    registry_tls,
)
from disagg_server.common.registry.etcd import Etcd
from disagg_server.common.registry.members import Member
from disagg_server.common.registry.metadata_records import KEY_PREFIX, write_metadata
from disagg_server.common.registry.records import key_prefix, write_record


class Entry(Protocol):
    """A worker's registration, which it writes, keeps alive and finally deletes."""

    urls: list[str]  # the registry's
    interval: float  # between refreshes

    async def write(self, member: Member) -> None:
        """Write the record. Overwrite any old one: only this process uses the key."""

    async def refresh(self) -> bool:
        """Send a heartbeat. Return False if the entry is gone and must be written again."""

    async def delete(self) -> None: ...

    async def close(self) -> None: ...


def cluster_entry(cluster: DisaggCluster) -> Entry:
    return EtcdEntry(cluster) if cluster.on_etcd else StoreEntry(cluster)


class _ClusterEntry:
    def __init__(self, cluster: DisaggCluster) -> None:
        self.urls = cluster.urls
        self._ttl = math.ceil(cluster.inactive_timeout_sec)  # both stores count whole seconds
        wanted = cluster.heartbeat_interval_sec
        self.interval = wanted if wanted < self._ttl else self._ttl / 2
        self._prefix = key_prefix(cluster.cluster_name)
        self._key = ""


class StoreEntry(_ClusterEntry):
    """An entry in the proxy's built-in HTTP store."""

    def __init__(self, cluster: DisaggCluster) -> None:
        super().__init__(cluster)
        self._http = registry_client(registry_tls(cluster))

    async def write(self, member: Member) -> None:
        self._key = self._prefix + member.id
        item = {"key": self._key, "value": write_record(member), "ttl": self._ttl}
        if not await self._call("POST", "/set", json=item | {"overwrite_if_exists": True}):
            raise RegistryError(f"the store at {self.urls[0]} did not take the key")

    async def refresh(self) -> bool:
        return await self._call("GET", "/expire", params={"key": self._key, "ttl": self._ttl})

    async def delete(self) -> None:
        await self._call("DELETE", "/delete", params={"key": self._key})

    async def close(self) -> None:
        await self._http.aclose()

    async def _call(self, method: str, path: str, **options: Any) -> bool:
        where = f"the store at {self.urls[0]}"
        try:
            response = await self._http.request(method, self.urls[0] + path, **options)
        except (httpx.HTTPError, OSError) as error:
            raise RegistryError(f"{where}: {cause_of(error)}") from error
        if response.status_code == 404:
            raise RegistryError(f"{where} is not there: give the proxy this disagg_cluster too")
        if response.status_code not in (200, 400) or '"result"' not in response.text:
            raise RegistryError(f"{where} answered {response.status_code} {response.text[:200]!r}")
        return response.status_code == 200


class EtcdEntry(_ClusterEntry):
    """An entry in etcd, which expires unless heartbeats renew its TTL."""

    def __init__(self, cluster: DisaggCluster) -> None:
        super().__init__(cluster)
        self._etcd = Etcd(cluster.urls, cluster)
        self._lease = ""

    async def write(self, member: Member) -> None:
        self._key = self._prefix + member.id
        self._lease = await self._etcd.grant(self._ttl)
        await self._etcd.put(self._key, write_record(member), self._lease)

    async def refresh(self) -> bool:
        return await self._etcd.keep_alive(self._lease)

    async def delete(self) -> None:
        await self._etcd.delete(self._key)

    async def close(self) -> None:
        await self._etcd.close()


class MetadataEntry:
    """An entry with the metadata server. It has no TTL, so a refresh only checks that it exists."""

    def __init__(self, server: MetadataServer, model: str) -> None:
        self.urls = server.urls
        self.interval = server.refresh_interval
        self._etcd = Etcd(server.urls, server)
        self._key = f"{KEY_PREFIX}{socket.gethostname()}-{os.getpid()}-{time.time_ns() // 10**6}"
        self._model = model
        self._secret = server.record_auth_key

    async def write(self, member: Member) -> None:
        await self._etcd.put(
            self._key, write_metadata(self._key, member, self._model, self._secret)
        )

    async def refresh(self) -> bool:
        return await self._etcd.has(self._key)

    async def delete(self) -> None:
        await self._etcd.delete(self._key)

    async def close(self) -> None:
        await self._etcd.close()
