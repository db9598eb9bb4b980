"""A pool's leases are sent to the proxy's other processes, and theirs are applied here."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec.structs import replace

from disagg_server.proxy.models.members import RankKey
from disagg_server.proxy.routing.lease import Lease
from disagg_server.proxy.routing.pool import Pool
from disagg_server.proxy.routing.request import RequestFacts, RoutingRequest
from disagg_server.proxy.routing.worker import Worker

# Plain tuples, which pickle several times faster than named ones.
_Opened = tuple[
    int, str, int | None, tuple[Any, ...]
]  # id, url, rank, the fields of `RequestFacts`
_Closed = tuple[int, bool, int | None, int | None]  # id, finished, prompt tokens, cached tokens

_facts = attrgetter(*RequestFacts.__struct_fields__)


class Changes(NamedTuple):
    """The leases that one process has opened and closed in a pool since its last message."""

    opened: list[_Opened]
    closed: list[_Closed]


class Mirror:
    """One pool's `Journal`: it batches this process's leases, and applies other processes'."""

    def __init__(self, pool: Pool, changed: Callable[[], None]) -> None:
        pool.journal = self
        self._pool = pool
        self._changed = changed
        self._indexed = pool.index is not None
        self._unsent: dict[Lease, None] = {}
        self._sent: set[Lease] = set()
        self._closed: list[Lease] = []  # kept alive until sent, so that no id is reused
        self._mirrored: dict[int, dict[int, Lease]] = {}  # by process, then by id

    def opened(self, lease: Lease) -> None:
        if not self._unsent:
            self._changed()
        self._unsent[lease] = None

    def closed(self, lease: Lease) -> None:
        if not self._indexed and lease not in self._sent:
            del self._unsent[lease]  # with no index to update, nobody needs to know of it
        else:
            self._closed.append(lease)
            self._changed()

    def take(self) -> Changes:
        unsent, closed = self._unsent, self._closed
        self._unsent, self._closed = {}, []
        self._sent.update(unsent)
        self._sent.difference_update(closed)
        return Changes(
            list(map(self._describe, unsent)),
            [(id(one), one.finished, one.prompt_tokens, one.cached_tokens) for one in closed],
        )

    def apply(self, number: int, changes: Changes, workers: Mapping[RankKey, Worker]) -> None:
        pool, leases = self._pool, self._mirrored.setdefault(number, {})
        for key, url, rank, facts in changes.opened:
            worker = workers.get((url, pool.role, rank))
            if worker is not None and key not in leases:
                leases[key] = pool.mirror(worker, RoutingRequest(*facts))
        for key, finished, prompt_tokens, cached_tokens in changes.closed:
            if (lease := leases.pop(key, None)) is not None:
                if finished:
                    lease.finish(prompt_tokens, cached_tokens)
                lease.release()

    def replaced(self, number: int) -> None:
        """That process has restarted. Release its old leases, and send it ours again."""
        for lease in self._mirrored.pop(number, {}).values():
            lease.release()
        self._unsent.update(dict.fromkeys(self._sent))
        self._changed()

    def _describe(self, lease: Lease) -> _Opened:
        request = lease.request
        if request.prompt is not None and not self._indexed:
            request = replace(request, prompt=None)  # it is large, and only an index reads it
        return id(lease), lease.worker.address.url, lease.worker.rank, _facts(request)
