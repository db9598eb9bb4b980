"""One process's counters and request records, in a form that adds up across processes."""

import os
import secrets
import socket
from collections import Counter
from collections.abc import Iterable, Mapping
from time import monotonic
from typing import Any, Literal, NamedTuple, TypedDict, TypeVar, cast

from disagg_server.common.config.models import Config
from disagg_server.common.core.roles import ROLES
from disagg_server.proxy.admission.bodies import Bodies
from disagg_server.proxy.admission.queue import Admission
from disagg_server.proxy.admission.readiness import Readiness
from disagg_server.proxy.admission.refusals import Refusals
from disagg_server.proxy.models.table import ModelTable
from disagg_server.proxy.telemetry.history import Listing
from disagg_server.proxy.telemetry.metrics import RELAYED, MetricTotals
from disagg_server.proxy.telemetry.record import RequestRecord
from disagg_server.proxy.telemetry.recorder import Recorder
from disagg_server.proxy.telemetry.summary import summarize
from disagg_server.proxy.telemetry.waterfall import waterfall


class Totals(MetricTotals):
    """Counters, which only grow."""

    refusals: dict[str, int]  # by error code


class Gauges(TypedDict):
    """Current values. `/cluster_info` shows them under these names."""

    processes: int
    in_flight: dict[str, dict[str, int]]  # by role, then by worker URL
    queued_prefills: int
    waiting_requests: dict[str, int]  # in the schedulers, by model
    overloaded: dict[str, int]  # how many of a model's schedulers are
    admitted_requests: int
    queued_requests: int
    buffered_bytes: int


class Counts(TypedDict):
    """The numbers of one process, or their sum over several."""

    totals: Totals
    now: Gauges
    readiness: dict[str, int]  # how many processes are `ready`, and how many `draining`


class Collect(NamedTuple):
    """A query: timings for /perf_metrics, load to rebalance, or else something for /status."""

    kind: Literal["timings", "load", "summary"] | Listing
    id: str | None = None  # only the requests with this id: the running ones, or else the ended


class Statistics:
    """Reads this process's numbers from the parts that keep them."""

    def __init__(
        self,
        config: Config,
        models: ModelTable,
        recorder: Recorder,
        admission: Admission,
        bodies: Bodies,
        refusals: Refusals,
        readiness: Readiness,
    ) -> None:
        self._policies: dict[str, str] = {r: getattr(config, r).router.type for r in ROLES}
        self._id = secrets.token_hex(3)
        # Without shared state a replica has no name, yet the status page must tell it from others.
        self._proxy = (
            f"{socket.gethostname()}-{os.getppid() if config.num_workers > 1 else self._id}"
        )
        self._models = models
        self._recorder = recorder
        self._admission = admission
        self._bodies = bodies
        self._refusals = refusals
        self._readiness = readiness

    def counts(self) -> Counts:
        in_flight: dict[str, dict[str, int]] = {role: {} for role in ROLES}
        for worker in self._models.workers():
            loads, url = in_flight[worker.role], worker.address.url
            loads[url] = loads.get(url, 0) + worker.in_flight - worker.mirrored
        waiting, overloaded = Counter[str](), Counter[str]()
        for id, pool in self._models.pools.items():
            waiting[id.model] += pool.scheduler.queued
            overloaded[id.model] += pool.scheduler.is_overloaded()
        return {
            "totals": {**self._recorder.metrics.totals(), "refusals": dict(self._refusals.counts)},
            "now": {
                "processes": 1,
                "in_flight": in_flight,
                "queued_prefills": sum(pool.router.queued for pool in self._models.pools.values()),
                "waiting_requests": dict(waiting),
                "overloaded": dict(overloaded),
                "admitted_requests": self._admission.in_flight,
                "queued_requests": self._admission.queued,
                "buffered_bytes": self._bodies.buffered,
            },
            "readiness": {
                "ready": not self._readiness.problem,
                "draining": self._readiness.draining,
            },
        }

    def collect(self, query: Collect) -> list[Any]:
        """Timings and load are returned once. Requests stay, and each comes with its rank."""
        if query.kind == "load":
            return [(id, pool.meter.take()) for id, pool in self._models.pools.items()]
        recorder = self._recorder
        if query.kind == "timings":
            entries = list(recorder.unclaimed)
            recorder.unclaimed.clear()
            return entries
        running = (one for one in recorder.running.values() if one.route is not RELAYED)
        if query.kind == "summary":
            return [self._summary(running)]
        found = recorder.history.top(query.kind, running, monotonic(), query.id)
        return [waterfall(record, self._policies) | {"rank": rank} for rank, record in found]

    def _summary(self, running: Iterable[RequestRecord]) -> dict[str, Any]:
        counts = self.counts()
        now = counts["now"]
        figures = summarize(counts["totals"], running) | {
            "in_flight": now["admitted_requests"],
            "queued": now["queued_requests"]
            + now["queued_prefills"]
            + sum(now["waiting_requests"].values()),
            "worker_loads": now["in_flight"],
        }
        ejected = self._models.ejected()
        return {"proxy": self._proxy, "process": self._id, "ejected": ejected, "figures": figures}


_Numbers = TypeVar("_Numbers", bound=Mapping[Any, Any])


def add(left: _Numbers, right: _Numbers) -> _Numbers:
    """The sum of two nested dicts of numbers. A key that one lacks counts as zero there."""
    both = {**left, **right}
    for key in left.keys() & right.keys():
        one, other = left[key], right[key]
        both[key] = add(one, other) if isinstance(one, dict) else one + other
    return cast(_Numbers, both)
