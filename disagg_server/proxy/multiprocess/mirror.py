"""A pool's leases as the other processes hear of them, and theirs as this one does."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from disagg_server.proxy.membership.desired import WorkerKey
from disagg_server.proxy.routing.pool import Lease, Pool
from disagg_server.proxy.routing.prompt import Prompt
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.worker import Worker

# Plain tuples, which pickle several times faster than named ones.
_Opened = tuple[int, str, int, Prompt | None, str | None]  # id, url, size, prompt, conversation
_Closed = tuple[int, bool, int | None, int | None]  # id, finished, prompt tokens, cached tokens


class Changes(NamedTuple):
    opened: list[_Opened]
    closed: list[_Closed]


class Mirror:
    """One for each pool, whose `Journal` it is."""

    def __init__(self, pool: Pool, changed: Callable[[], None]) -> None:
        pool.journal = self
        self._pool = pool
        self._changed = changed
        self._indexed = pool.index is not None
        self._fresh: dict[Lease, None] = {}
        self._told: set[Lease] = set()
        self._closed: list[Lease] = []  # and so alive, which keeps their ids from being reused
        self._theirs: dict[int, dict[int, Lease]] = {}  # by process, then by id

    def opened(self, lease: Lease) -> None:
        if not self._fresh:
            self._changed()
        self._fresh[lease] = None

    def closed(self, lease: Lease) -> None:
        if not self._indexed and lease not in self._told:
            del self._fresh[lease]  # it has left no trace that another process needs
        else:
            self._closed.append(lease)
            self._changed()

    def take(self) -> Changes:
        fresh, closed = self._fresh, self._closed
        self._fresh, self._closed = {}, []
        self._told.update(fresh)
        self._told.difference_update(closed)
        return Changes(
            list(map(self._describe, fresh)),
            [(id(one), one.finished, one.prompt_tokens, one.cached_tokens) for one in closed],
        )

    def apply(self, number: int, changes: Changes, workers: Mapping[WorkerKey, Worker]) -> None:
        pool, leases = self._pool, self._theirs.setdefault(number, {})
        for key, url, size, prompt, conversation in changes.opened:
            worker = workers.get((url, pool.role))
            if worker is not None and key not in leases:
                leases[key] = pool.mirror(worker, RoutingRequest(size, prompt, conversation))
        for key, finished, prompt_tokens, cached_tokens in changes.closed:
            if (lease := leases.pop(key, None)) is not None:
                if finished:
                    lease.finish(prompt_tokens, cached_tokens)
                lease.release()

    def replaced(self, number: int) -> None:
        for lease in self._theirs.pop(number, {}).values():
            lease.release()
        self._fresh.update(dict.fromkeys(self._told))
        self._changed()

    def _describe(self, lease: Lease) -> _Opened:
        query, url = lease.query, lease.worker.address.url
        if self._indexed:
            return id(lease), url, query.size, query.prompt, query.conversation
        return id(lease), url, query.size, None, None
