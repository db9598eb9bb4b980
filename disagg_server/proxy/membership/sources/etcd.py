"""`disagg_cluster` on etcd: list the workers' keys, then watch them."""

import asyncio
from contextlib import aclosing

from disagg_server.common.config.registries import DisaggCluster
from disagg_server.common.registry.client import Outage, RegistryError
from disagg_server.common.registry.etcd import Etcd, Header, KeyValue
from disagg_server.common.registry.members import Member, Report
from disagg_server.common.registry.records import key_prefix, read_record

QUIET_SECONDS = 10.0  # a watch that is silent for this long is replaced
RETRY_SECONDS = 0.5
WORKER_RETRY_SECONDS = 5.0  # between a TensorRT-LLM worker's attempts to register


class EtcdSource:
    """Discovers the workers that register in etcd.

    After an outage a missing key does not prove that its worker is gone, so the worker is kept
    for a grace period. etcd may have lost its data. Or it kept the data, and then refuses a
    TensorRT-LLM worker that registers again until that worker's old lease has expired.
    """

    replaces_static = False

    def __init__(self, cluster: DisaggCluster) -> None:
        self._etcd = Etcd(cluster.urls, cluster)
        self._prefix = key_prefix(cluster.cluster_name)
        self._grace_seconds = 2 * cluster.inactive_timeout_sec + WORKER_RETRY_SECONDS
        self._records: dict[bytes, tuple[bytes, Member | None]] = {}
        self._kept: set[Member] = set()
        self._grace: asyncio.TimerHandle | None = None
        self._term: tuple[str, int] | None = None
        self._outage = Outage("The workers stay as they were last listed")
        self._report: Report = lambda _: None

    async def watch(self, report: Report) -> None:
        self._report = report
        try:
            while True:
                try:
                    await self._follow(await self._list())
                except RegistryError as error:
                    self._outage.note(error)
                    self._stop_timer()  # workers cannot return while etcd is away
                    await asyncio.sleep(RETRY_SECONDS)
        finally:
            self._stop_timer()
            await self._etcd.close()

    async def _list(self) -> int:
        """Return a fresh revision to watch from: an old one may have been compacted away."""
        found = await self._etcd.get_prefix(self._prefix)
        gone = self._records.keys() - {kv.key for kv in found.kvs}
        self._note_term(found.header)
        if (self._outage.end() and (self._records or self._kept)) or gone:
            self._begin_grace()
        for key in gone:
            self._delete(key)
        for kv in found.kvs:
            self._put(kv)
        self._publish()
        return found.header.revision

    async def _follow(self, revision: int) -> None:
        async with aclosing(self._etcd.watch(self._prefix, revision, QUIET_SECONDS)) as watch:
            async for changes in watch:
                self._note_term(changes.header)
                for event in changes.events:
                    if event.type == "DELETE":
                        self._delete(event.kv.key)
                    else:
                        self._put(event.kv)
                self._publish()

    def _note_term(self, header: Header) -> None:
        """A new leader means an outage, which may have hit the workers even if we saw none."""
        term = header.cluster_id, header.raft_term
        if self._term not in (None, term):
            self._begin_grace()
        self._term = term

    def _put(self, kv: KeyValue) -> None:
        known = self._records.get(kv.key)
        if known is None or known[0] != kv.value:  # so that a bad record is logged only once
            self._records[kv.key] = kv.value, read_record(kv.name, kv.value)

    def _delete(self, key: bytes) -> None:
        _, member = self._records.pop(key, (b"", None))
        if member is not None and self._grace is not None:
            self._kept.add(member)

    def _publish(self) -> None:
        live = frozenset(member for _, member in self._records.values() if member)
        urls = {member.url for member in live}
        self._kept = {member for member in self._kept if member.url not in urls}
        self._report(live | self._kept)

    def _begin_grace(self) -> None:
        self._stop_timer()
        self._grace = asyncio.get_running_loop().call_later(self._grace_seconds, self._end_grace)

    def _end_grace(self) -> None:
        self._grace = None
        self._kept.clear()
        self._publish()

    def _stop_timer(self) -> None:
        if self._grace is not None:
            self._grace.cancel()
            self._grace = None
