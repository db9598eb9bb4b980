"""The cluster as `/cluster_info` and the admin API describe it."""

from typing import Any

from disagg_server.common.core.roles import ROLES
from disagg_server.common.registry.members import Member
from disagg_server.common.registry.records import as_record
from disagg_server.proxy.app import ProxyApp
from disagg_server.proxy.multiprocess.control_plane import Counts
from disagg_server.proxy.telemetry.metrics import notes_by_reason


def cluster_info(cluster: ProxyApp, counts: Counts) -> dict[str, Any]:
    listings, totals = cluster.fleet.workers, counts["totals"]
    info = {
        "is_ready": not cluster.not_ready,
        "draining": cluster.gate.draining,
        "dialect": cluster.fleet.dialect,
        "warnings": list(cluster.fleet.warnings),
        "server_lists": {
            role: [one.url.partition("://")[2] for one in listings if one.role == role]
            for role in ROLES
        },
        "joining": {one.url: one.problem for one in listings if one.state == "joining"},
        "ejected": _ejected(cluster),
        **counts["now"],
        "refusals": totals["refusals"],
        "retries": notes_by_reason(totals, "retry") | notes_by_reason(totals, "retry_denied"),
        "resumed_streams": sum(notes_by_reason(totals, "resume").values()),
        "unsplit_requests": notes_by_reason(totals, "unsplit"),
        "skipped_prefills": notes_by_reason(totals, "skipped_prefill"),
        "indexed_blocks": {role: len(cluster.router.pool(role).index or ()) for role in ROLES},
        "kv_events": {
            url: {"live": f.live, "gaps": sum(f.gaps.values())} for url, f in cluster.feeds.items()
        },
    }
    if cluster.config.disagg_cluster is not None:
        info["minimal_instances"] = cluster.config.disagg_cluster.minimal_instances.model_dump()
        info["current_workers"] = {
            f"{role}_servers": [
                as_record(Member(one.url, one.role, id))
                for one in listings
                if one.role == role
                for id in sorted(one.ids)
            ]
            for role in ROLES
        }
    return info


def worker_states(cluster: ProxyApp, counts: Counts) -> list[dict[str, Any]]:
    ejected, loads = _ejected(cluster), counts["now"]["in_flight"]
    rows: list[tuple[str, str, str, str | None]] = [
        (one.url, one.role, one.state, one.problem) for one in cluster.fleet.workers
    ]
    rows += [
        (*seat, "leaving", None) for seat in (cluster.members.leaving if cluster.members else ())
    ]
    workers = []
    for url, role, state, problem in rows:
        in_flight = loads[role].get(url, 0)
        if state == "serving" and url in ejected:
            state = "ejected"
        elif state == "draining" and not in_flight:
            state = "drained"
        if state != "joining":
            problem = ejected.get(url, problem)
        workers.append(
            {"url": url, "role": role, "state": state, "in_flight": in_flight, "problem": problem}
        )
    return workers


def _ejected(cluster: ProxyApp) -> dict[str, str]:
    vitals = cluster.health.workers if cluster.health else {}
    return {address.url: each.down for address, each in vitals.items() if each.down}
