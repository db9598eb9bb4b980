"""Keeps this worker in its registries, from when it is ready until it is told to stop."""

import asyncio
import ipaddress
import logging
import os
import random
import socket
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from disagg_server.common.config.load import load_metadata_server, parse_worker_cluster
from disagg_server.common.config.urls import join_url
from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import StartupError
from disagg_server.common.core.labels import NO_LABELS, Labels
from disagg_server.common.core.roles import Role
from disagg_server.common.registry.client import Outage, RegistryError
from disagg_server.common.registry.entries import Entry, MetadataEntry, cluster_entry
from disagg_server.common.registry.members import Member

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_DELETE_SECONDS = 2.0
_LINGER_SECONDS = 0.25  # keep serving until proxies notice that we have deregistered


def make_entries(
    block: dict[str, Any] | None, cluster_uri: str | None, metadata_file: Path | None, model: str
) -> list[Entry]:
    entries = []
    if block or cluster_uri is not None:
        cluster, warnings = parse_worker_cluster(block or {}, cluster_uri)
        for warning in warnings:
            log.warning(warning)
        entries.append(cluster_entry(cluster))
    if metadata_file is not None:
        entries.append(MetadataEntry(load_metadata_server(metadata_file), model))
    return entries


class Registration:
    """Registers a worker, refreshes its registry entries, and deletes them at shutdown."""

    def __init__(
        self,
        entries: Sequence[Entry],
        role: str | None,
        sock: socket.socket,
        host: str | None,
        labels: Labels = NO_LABELS,
    ) -> None:
        """`host` is the address to register. By default it is derived from `sock`."""
        if role is None:
            raise StartupError("a worker that registers needs --server_role context or generation.")
        self._entries = entries
        self._labels = labels
        self._role: Role = "context" if role == "context" else "generation"
        self._family = sock.family
        self._bound, self._port = sock.getsockname()[:2]
        self._host = host.strip("[]") if host else None
        self._members: dict[Entry, Member] = {}

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(self._keep(entry)) for entry in self._entries]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await asyncio.gather(*map(self._leave, self._entries))
            await asyncio.sleep(_LINGER_SECONDS)

    async def _keep(self, entry: Entry) -> None:
        outage, registered = Outage("Cannot register, and will keep trying"), False
        while True:
            try:
                if not (registered and await entry.refresh()):
                    member = self._members.get(entry) or await self._identify(entry)
                    self._members[entry] = member
                    await entry.write(member)
                    log.info("Registered %s at %s", member.url, ", ".join(entry.urls))
                registered = True
                outage.end()
            except RegistryError as error:
                registered = False
                outage.note(error)
            await asyncio.sleep(
                entry.interval if registered else min(entry.interval, _RETRY_SECONDS)
            )

    async def _leave(self, entry: Entry) -> None:
        try:
            if entry in self._members:
                await asyncio.wait_for(entry.delete(), _DELETE_SECONDS)
        except (RegistryError, TimeoutError) as error:
            log.warning("Cannot delete this worker's key: %s", str(error) or "no answer in time")
        await entry.close()

    async def _identify(self, entry: Entry) -> Member:
        host = self._host or self._bound
        if not self._host and ipaddress.ip_address(host).is_unspecified:
            host = await asyncio.to_thread(self._address_towards, entry.urls)
        unique = f"{time.time_ns() // 10**6}-{os.getpid()}-{random.randrange(1000):03}"
        id = f"{self._role.upper()}-{host}:{self._port}-{unique}"
        return Member(join_url("http", host, self._port), self._role, id, self._labels)

    def _address_towards(self, urls: Sequence[str]) -> str:
        """The local address that routes to a registry. Connecting a UDP socket sends nothing."""
        failures = []
        for registry in map(Address.parse, urls):
            try:
                with socket.socket(self._family, socket.SOCK_DGRAM) as probe:
                    probe.connect((registry.host, registry.port))
                    return str(probe.getsockname()[0])
            except OSError as error:
                failures.append(f"no route to {registry.host}: {error.strerror}")
        raise RegistryError("; ".join(failures))
