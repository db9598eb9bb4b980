"""The cluster as `/cluster_info`, the status page, the metrics and the admin API describe it."""

from typing import Any

from disagg_server.common.config.models import Config
from disagg_server.common.core.roles import ROLES
from disagg_server.common.registry.members import Member
from disagg_server.common.registry.records import as_record
from disagg_server.proxy.admission.readiness import Readiness
from disagg_server.proxy.health.monitor import Monitor
from disagg_server.proxy.membership.members import Members
from disagg_server.proxy.membership.messages import KvReaderStatus, MembershipSnapshot
from disagg_server.proxy.multiprocess.statistics import Counts
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.telemetry.metrics import notes_by_reason


class ClusterView:
    """What this process knows of the workers. The routes only read it."""

    def __init__(self, config: Config, router: Router, readiness: Readiness) -> None:
        self.readiness = readiness
        self.membership = MembershipSnapshot()
        self.kv_readers: dict[str, KvReaderStatus] = {}  # by worker URL
        # These two exist once the first workers have joined.
        self.health: Monitor | None = None
        self.members: Members | None = None
        self._registry = config.disagg_cluster
        self._router = router

    def set_membership(self, snapshot: MembershipSnapshot) -> None:
        self.membership = snapshot
        urls = {worker.url for worker in snapshot.workers}
        self.kv_readers = {url: state for url, state in self.kv_readers.items() if url in urls}

    def ejected(self) -> dict[str, str]:
        """The reason for each ejected worker, by its URL."""
        workers = self.health.workers if self.health else {}
        return {address.url: health.down for address, health in workers.items() if health.down}

    def info(self, counts: Counts) -> dict[str, Any]:
        """The body of `/cluster_info`."""
        workers, totals = self.membership.workers, counts["totals"]
        info = {
            "is_ready": not self.readiness.problem,
            "draining": self.readiness.draining,
            "dialect": self.membership.dialect,
            "warnings": list(self.membership.warnings),
            "server_lists": {
                role: [one.url.partition("://")[2] for one in workers if one.role == role]
                for role in ROLES
            },
            "joining": {one.url: one.problem for one in workers if one.state == "joining"},
            "ejected": self.ejected(),
            **counts["now"],
            "refusals": totals["refusals"],
            "retries": notes_by_reason(totals, "retry") | notes_by_reason(totals, "retry_denied"),
            "resumed_streams": sum(notes_by_reason(totals, "resume").values()),
            "unsplit_requests": notes_by_reason(totals, "unsplit"),
            "skipped_prefills": notes_by_reason(totals, "skipped_prefill"),
            "indexed_blocks": {role: len(self._router.pool(role).index or ()) for role in ROLES},
            "kv_events": {
                url: {"live": reader.live, "gaps": sum(reader.gaps.values())}
                for url, reader in self.kv_readers.items()
            },
        }
        if self._registry is not None:
            info["minimal_instances"] = self._registry.minimal_instances.model_dump()
            info["current_workers"] = {
                f"{role}_servers": [
                    as_record(Member(one.url, one.role, id))
                    for one in workers
                    if one.role == role
                    for id in sorted(one.ids)
                ]
                for role in ROLES
            }
        return info

    def worker_states(self, counts: Counts) -> list[dict[str, Any]]:
        """A row for each worker in each of its roles."""
        ejected, loads = self.ejected(), counts["now"]["in_flight"]
        rows: list[tuple[str, str, str, str | None]] = [
            (one.url, one.role, one.state, one.problem) for one in self.membership.workers
        ]
        rows += [(*key, "leaving", None) for key in (self.members.leaving if self.members else ())]
        workers = []
        for url, role, state, problem in rows:
            load = loads[role].get(url, 0)
            if state == "serving" and url in ejected:
                state = "ejected"
            elif state == "draining" and not load:
                state = "drained"
            if state != "joining":
                problem = ejected.get(url, problem)
            workers.append(
                {"url": url, "role": role, "state": state, "in_flight": load, "problem": problem}
            )
        return workers
