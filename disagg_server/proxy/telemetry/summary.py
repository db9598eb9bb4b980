"""A process's figures for the status page: nested dicts of numbers, which add up as they are."""

from collections.abc import Iterable
from typing import Any

from disagg_server.proxy.telemetry.histogram import HistogramTotals, counts_by_middle
from disagg_server.proxy.telemetry.metrics import GONE, RELAYED, MetricTotals, notes_by_reason
from disagg_server.proxy.telemetry.record import RequestRecord

_CHARTED = ("first_token", "inter_token", "request")


def summarize(totals: MetricTotals, running: Iterable[RequestRecord]) -> dict[str, Any]:
    """Every key is a string, and one that is missing stands for 0."""
    summary: dict[str, Any] = {
        "output_tokens": totals["output_tokens"],
        "retries": sum(notes_by_reason(totals, "retry").values()),
        "resumed_streams": sum(notes_by_reason(totals, "resume").values()),
        "seconds": {name: _histogram(totals["seconds"][name]) for name in _CHARTED},
    }

    def count(number: int, *path: str) -> None:
        numbers = _at(summary, *path[:-1])
        numbers[path[-1]] = numbers.get(path[-1], 0) + number

    for (route, _, outcome, _), number in totals["requests"].items():
        if route != RELAYED:
            count(number, "requests", outcome)
    for (role, worker, kind), number in totals["tokens"].items():
        if kind == "prompt":
            count(number, "prompt_tokens")
        if worker != GONE:
            count(number, "worker_tokens", role, worker, kind)
    for (model, revision, outcome), number in totals["model_requests"].items():
        count(number, "models", model, revision, "requests", outcome)
    for (model, revision), times in totals["model_first_token"].items():
        _at(summary, "models", model, revision)["first_token"] = _histogram(times)
    for (tenant, _, outcome), number in totals["tenant_requests"].items():
        count(number, "tenants", tenant, "requests", outcome)
    for (tenant, _, kind), number in totals["tenant_tokens"].items():
        count(number, "tenants", tenant, "tokens", kind)
    for record in running:
        if record.model is not None:
            count(1, "models", record.model, record.revision, "in_flight")
        if record.tenant.name:
            count(1, "tenants", record.tenant.name, "in_flight")
    return summary


def _at(tree: dict[str, Any], *path: str) -> dict[str, Any]:
    for key in path:
        tree = tree.setdefault(key, {})
    return tree


def _histogram(totals: HistogramTotals) -> dict[str, Any]:
    counts = {str(middle): count for middle, count in counts_by_middle(totals)}
    return {"sum": totals["sum"], "counts": counts}
