"""The cluster as `/cluster_info`, the status page, the metrics and the admin API describe it."""

from collections import Counter
from collections.abc import Mapping, Set
from typing import Any

from msgspec.structs import asdict

from disagg_server.common.config.models import Config
from disagg_server.common.core.labels import Labels
from disagg_server.common.core.roles import ROLES, Role
from disagg_server.common.registry.members import Member
from disagg_server.common.registry.records import as_record
from disagg_server.proxy.admission.readiness import Readiness
from disagg_server.proxy.membership.desired import minimal_workers
from disagg_server.proxy.membership.messages import KvReaderStatus, MembershipSnapshot
from disagg_server.proxy.models.model import Model
from disagg_server.proxy.models.table import ModelTable
from disagg_server.proxy.multiprocess.messages import Heartbeat, SharedState
from disagg_server.proxy.multiprocess.statistics import Counts
from disagg_server.proxy.routing.pool import Pool
from disagg_server.proxy.telemetry.metrics import notes_by_reason


class ClusterView:
    """What this process knows of the workers. The routes only read it."""

    def __init__(self, config: Config, models: ModelTable, readiness: Readiness) -> None:
        self.models = models
        self.readiness = readiness
        self.kv_readers: dict[str, KvReaderStatus] = {}  # by worker URL
        self.wanted: dict[tuple[str, Role], int] = {}  # as last published, by model and role
        self.shared: SharedState | None = None  # as last published, with `proxy.shared_state`
        self.minimal = minimal_workers(config)
        self._registry = config.disagg_cluster

    @property
    def membership(self) -> MembershipSnapshot:
        return self.models.snapshot

    def keep_only(self, urls: Set[str]) -> None:
        self.kv_readers = {url: state for url, state in self.kv_readers.items() if url in urls}

    def ejected(self) -> dict[str, str]:
        return self.models.ejected()

    def model_cards(self) -> list[dict[str, Any]]:
        """The entries of /v1/models. An alias has a copy of its model's."""
        cards = {card["id"]: card for card in self.membership.cards}
        for adapter in sorted(self.models.names.ambiguous):  # list the names that a request can use
            card = cards.pop(adapter, {})
            for model in self.models.models.values():
                if adapter in model.adapters:
                    id = f"{model.name}:{adapter}"
                    cards[id] = card | {"id": id, "parent": model.name}
        for alias, target in self.models.settings.model_aliases.items():
            if target in cards:
                cards[alias] = cards[target] | {"id": alias}
        return list(cards.values())

    def model_states(self) -> dict[str, dict[str, Any]]:
        """Each model that has workers, is expected, or has had some."""
        known = (found.model for found in self.models.names.known.values())
        models = {model.name: model for model in (*known, *self.models.models.values())}
        return {name: _model_state(models[name]) for name in sorted(models)}

    def wanted_workers(self) -> dict[tuple[str, Role], int]:
        """Until a model's load has been sampled, it wants the workers that it has."""
        joined = Counter((one.pool.model, one.role) for one in self.membership.workers if one.pool)
        keys = [(model, role) for model in self.model_states() for role in ROLES]
        return {key: self.wanted.get(key, max(joined[key], self.minimal[key[1]])) for key in keys}

    def shared_state(self) -> dict[str, Any] | None:
        """The store and all the replicas. Each replica's figures are up to a second old."""
        if (state := self.shared) is None:
            return None
        return {
            "url": state.url,
            "prefix": state.prefix,
            "is_connected": state.problem is None,
            "problem": state.problem,
            "replicas": [
                {"name": name, "is_self": name == state.name, "is_leader": name == state.leader}
                | {"silent_seconds": round(silent_seconds, 1), **_figures(heartbeat)}
                for name, silent_seconds, heartbeat in state.replicas
            ],
        }

    def warnings(self) -> list[str]:
        """What an operator should correct, in the workers or the replicas."""
        warnings = list(self.membership.warnings)
        if (state := self.shared) is not None:
            warnings += state.differences
            if state.lost:
                warnings.append(f"Replicas gone silent, and not replaced: {', '.join(state.lost)}.")
        return warnings

    def info(self, counts: Counts) -> dict[str, Any]:
        """The body of `/cluster_info`."""
        workers, totals = self.membership.workers, counts["totals"]
        routers = [pool.router for pool in self.models.pools.values()]
        info = {
            "is_ready": not self.readiness.problem,
            "draining": self.readiness.draining,
            "dialect": self.membership.dialect,
            "models": self.model_states(),
            "warnings": self.warnings(),
            "server_lists": {
                role: [one.url.partition("://")[2] for one in workers if one.role == role]
                for role in ROLES
            },
            "joining": {one.url: one.problem for one in workers if one.state == "joining"},
            "ejected": self.ejected(),
            **counts["now"],
            "shared_state": self.shared_state(),
            "refusals": totals["refusals"],
            "retries": notes_by_reason(totals, "retry") | notes_by_reason(totals, "retry_denied"),
            "resumed_streams": sum(notes_by_reason(totals, "resume").values()),
            "unsplit_requests": notes_by_reason(totals, "unsplit"),
            "skipped_prefills": notes_by_reason(totals, "skipped_prefill"),
            "indexed_blocks": {
                role: sum(len(r.pool(role).index or ()) for r in routers) for role in ROLES
            },
            "kv_events": {
                url: {"live": reader.live, "gaps": sum(reader.gaps.values())}
                for url, reader in self.kv_readers.items()
            },
        }
        if self._registry is not None:
            info["minimal_instances"] = self._registry.minimal_instances.model_dump()
            info["current_workers"] = {
                f"{role}_servers": [
                    as_record(Member(one.url, one.role, id, Labels(one.revision)))
                    for one in workers
                    if one.role == role
                    for id in sorted(one.ids)
                ]
                for role in ROLES
            }
        return info

    def worker_states(self, counts: Counts) -> list[dict[str, Any]]:
        """A row for each worker in each of its roles, with this replica's legs."""
        return self.workers_with(counts["now"]["in_flight"])

    def workers_with(self, loads: Mapping[str, Mapping[str, int]]) -> list[dict[str, Any]]:
        """The same rows for any legs in flight, which are given by role and then by url."""
        ejected = self.ejected()
        rows: dict[tuple[str, str], tuple[str, str | None, str | None, str]] = {
            (one.url, one.role): (one.state, one.problem, one.pool and one.pool.model, one.revision)
            for one in self.membership.workers
        }
        for id, pool in self.models.pools.items():
            for url, role, _ in pool.members.leaving:
                rows.setdefault((url, role), ("leaving", None, id.model, id.revision))
        workers: list[dict[str, Any]] = []
        for key, (state, problem, model, revision) in rows.items():
            url, load = key[0], loads.get(key[1], {}).get(key[0], 0)
            if state == "serving" and url in ejected:
                state = "ejected"
            elif state == "draining" and not load:
                state = "drained"
            if state != "joining":
                problem = ejected.get(url, problem)
            place = {"url": url, "role": key[1], "model": model, "revision": revision}
            workers.append(place | {"state": state, "in_flight": load, "problem": problem})
        return workers


def _figures(heartbeat: Heartbeat) -> dict[str, Any]:
    return {name: value for name, value in asdict(heartbeat).items() if name != "digests"}


def _model_state(model: Model) -> dict[str, Any]:
    def urls(pool: Pool) -> list[str]:
        return list(dict.fromkeys(worker.address.url for worker in pool.workers))

    return {
        "is_ready": model.problem is None,
        "problem": model.problem,
        "names": sorted(model.names),
        "adapters": sorted(model.adapters),
        "revisions": {
            pool.id.revision: {"is_serving": pool in model.serving, "dialect": pool.id.dialect}
            | {role: urls(pool.router.pool(role)) for role in ROLES}
            for pool in model.pools
        },
    }
