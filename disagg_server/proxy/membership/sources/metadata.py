"""The older metadata server (`-m`): keys in etcd that have no lease, and so outlive a crash.

TensorRT-LLM's proxy deletes the key of a worker that fails its probe. This one only leaves the
worker out. A worker writes its key once, so a proxy that was itself cut off would otherwise remove
every worker, for good and for every other proxy too.
"""

import asyncio
import logging
from contextlib import suppress

import httpx

from disagg_server.common.config.registries import MetadataServer
from disagg_server.common.registry.client import Outage, RegistryError
from disagg_server.common.registry.etcd import Etcd
from disagg_server.common.registry.members import Member, Report
from disagg_server.common.registry.metadata_records import KEY_PREFIX, read_metadata

log = logging.getLogger(__name__)

_PROBES = 2


class MetadataSource:
    """Discovers workers by polling the metadata server's keys, and probing each worker."""

    replaces_static = True

    def __init__(self, server: MetadataServer, workers: httpx.AsyncClient) -> None:
        self._server = server
        self._workers = workers
        self._etcd = Etcd(server.urls, server)
        self._read: dict[tuple[str, bytes], Member | None] = {}  # so a bad key is logged once
        self._dead: set[Member] = set()

    async def watch(self, report: Report) -> None:
        outage, in_use = Outage("The workers stay as they were last listed"), False
        try:
            while True:
                try:
                    members = await self._alive(await self._list())
                except RegistryError as error:
                    outage.note(error)
                else:
                    outage.end()
                    # Until some worker has registered, the config's lists are all there is.
                    if in_use := in_use or bool(members):
                        report(members)
                await asyncio.sleep(self._server.refresh_interval)
        finally:
            await self._etcd.close()

    async def _list(self) -> list[Member]:
        found = await self._etcd.get_prefix(KEY_PREFIX)
        known, secret = self._read, self._server.record_auth_key
        items = [(kv.name, kv.value) for kv in sorted(found.kvs, key=lambda kv: kv.mod_revision)]
        self._read = {
            item: known[item] if item in known else read_metadata(*item, secret) for item in items
        }
        # Of several keys for one address, the newest is the running worker's, with its role.
        return list({member.url: member for member in self._read.values() if member}.values())

    async def _alive(self, members: list[Member]) -> frozenset[Member]:
        answers = await asyncio.gather(*(self._answers(member.url) for member in members))
        dead = {member for member, alive in zip(members, answers, strict=True) if not alive}
        for member in dead - self._dead:
            log.warning(
                "%s is left out while it fails /health. Its key is %r", member.url, member.id
            )
        self._dead = dead
        return frozenset(members) - dead

    async def _answers(self, url: str) -> bool:
        for _ in range(_PROBES):
            with suppress(httpx.HTTPError, httpx.InvalidURL, OSError):
                async with asyncio.timeout(self._server.health_check_timeout):
                    # A 401 counts as alive, so that the join probe reports the missing key.
                    if (await self._workers.get(f"{url}/health")).status_code in (200, 401):
                        return True
        return False
