"""What each tenant got from the scheduler in one replay, as data and as a table."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from disagg_server.planner.simulator.admission import Result
from disagg_server.planner.simulator.replay import percentile

_PERCENTILES = (("p50", 50), ("p90", 90), ("p99", 99))
_COUNTS = {
    "requests": "requests",
    "answered": "answered",
    "refusals": "429s",
    "timeouts": "timeouts",
}
_MAX_ROWS = 30


def as_data(results: Sequence[Result]) -> dict[str, Any]:
    """The busiest tenant comes first. Requests with no tenant are under the empty name."""
    by_tenant: defaultdict[str, list[Result]] = defaultdict(list)
    for result in results:
        by_tenant[result.request.tenant].append(result)
    names = sorted(by_tenant, key=lambda name: (-len(by_tenant[name]), name))
    return {
        "all": _summary(results),
        "tenants": {name: _summary(by_tenant[name]) for name in names},
    }


def as_text(results: Sequence[Result], load: str) -> str:
    data = as_data(results)
    tenants = {name or "(none)": found for name, found in data["tenants"].items()}
    shown = list(tenants.items())[:_MAX_ROWS] if any(data["tenants"]) else []
    rows = [["tenant", *_COUNTS.values(), *(f"TTFT {name}" for name, _ in _PERCENTILES)]]
    for name, found in (*shown, ("(all)", data["all"])):
        times = (
            "-" if each is None else f"{each:.2f}" for each in found["first_token_seconds"].values()
        )
        rows.append(
            [
                name if name.isprintable() else repr(name),
                *(f"{found[key]:,}" for key in _COUNTS),
                *times,
            ]
        )
    widths = [2 + max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"Through the scheduler, with the config's router, at {load}:", ""]
    lines += (
        row[0].ljust(widths[0]) + "".join(map(str.rjust, row[1:], widths[1:])) for row in rows
    )
    lines += ["", "TTFT is in seconds, for answered requests, and includes their earlier tries."]
    if len(tenants) > _MAX_ROWS:
        lines.append(f"--json has all {len(tenants):,} tenants.")
    return "\n".join(lines)


def _summary(results: Sequence[Result]) -> dict[str, Any]:
    times = sorted(
        each.first_token_at - each.arrived_at for each in results if each.ended_at < math.inf
    )
    return {
        "requests": len(results),
        "answered": len(times),
        "refusals": sum(each.refusals for each in results),
        "timeouts": sum(each.timeouts for each in results),
        "first_token_seconds": {
            name: percentile(times, at) if times else None for name, at in _PERCENTILES
        },
    }
