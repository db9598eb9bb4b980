"""Pure functions from a pool's demand and its workers to the workers wanted, and to moves."""

from collections.abc import Mapping, Sequence
from math import ceil, inf
from typing import NamedTuple

from disagg_server.common.core.roles import ROLES, Role
from disagg_server.proxy.rebalancing.demand import Demand

TARGET_UTILISATION = 0.8
# The role that gives a worker must stay this much less loaded than the other was, so that noise
# cannot move the worker back.
_MARGIN = 1.2


class Standing(NamedTuple):
    """A worker that gets traffic, or one on its way to `role`."""

    url: str
    role: Role
    ranks: int = 1
    movable: bool = True
    moved_ago: float = inf  # seconds. 0 while it is on its way
    cache_seconds: float = 0.0  # of prefill, to compute again what its cache would have saved


class Trigger(NamedTuple):
    """When a worker moves. Utilisations are shares of what a role's workers can take."""

    window: float  # in dwell times. Each half of it must call for the move
    requests: int  # the fewest in the window, since the demand of fewer may be chance
    short_above: float = TARGET_UTILISATION  # the role that gains the worker
    giver_below: float = inf  # the other role, after the move


SUSTAINED = Trigger(0.5, 10)
# An overload beside idle workers is unlikely to be noise, and requests are lost while it lasts.
URGENT = Trigger(0.1, 20, 1.0, 0.7)


class Limits(NamedTuple):
    dwell: float
    minimum: Mapping[Role, int]


class Move(NamedTuple):
    url: str
    role: Role  # the new one
    reason: str


def other(role: Role) -> Role:
    return "generation" if role == "context" else "context"


def wanted_workers(
    demand: Demand | None, workers: Sequence[Standing], minimum: Mapping[Role, int]
) -> dict[Role, int]:
    """Enough to keep each role at `TARGET_UTILISATION`. With no `demand`, those that there are."""
    wanted = {}
    for role in ROLES:
        ranks = [each.ranks for each in workers if each.role == role]
        count = len(ranks)
        if demand is not None:
            size = sum(ranks) / count if ranks else 1
            count = ceil(getattr(demand, role) / TARGET_UTILISATION / size)
        wanted[role] = max(count, minimum[role])
    return wanted


def next_move(
    demands: Sequence[Demand],
    workers: Sequence[Standing],
    limits: Limits,
    trigger: Trigger = SUSTAINED,
) -> Move | None:
    """A move that would have helped under each of `demands`, of which the first is the latest."""
    ranks = {role: sum(each.ranks for each in workers if each.role == role) for role in ROLES}
    if not all(ranks.values()):
        return None
    before = [_utilisation(demand, ranks) for demand in demands]
    short = max(ROLES, key=before[0].__getitem__)
    givers = [each for each in workers if each.role != short]
    if (
        any(each[short] <= trigger.short_above for each in before)
        or len(givers) <= max(limits.minimum[other(short)], 1)
        or any(each.moved_ago < limits.dwell for each in givers)
    ):
        return None
    for worker in sorted(givers, key=lambda each: (each.cache_seconds, each.ranks)):
        moved = {short: ranks[short] + worker.ranks, worker.role: ranks[worker.role] - worker.ranks}
        price = worker.cache_seconds / limits.dwell
        after = [_utilisation(d._replace(context=d.context + price), moved) for d in demands]
        if worker.movable and all(
            max(new[short], _MARGIN * new[worker.role]) < old[short]
            and new[worker.role] < trigger.giver_below
            for old, new in zip(before, after, strict=True)
        ):
            return Move(worker.url, short, _reason(worker, before[0], after[0]))
    return None


def _utilisation(demand: Demand, ranks: Mapping[Role, int]) -> dict[Role, float]:
    return {role: getattr(demand, role) / ranks[role] for role in ROLES}


def _reason(worker: Standing, before: Mapping[Role, float], after: Mapping[Role, float]) -> str:
    old, new = worker.role, other(worker.role)
    reason = (
        f"the load is {before[new]:.0%} of what the {new} workers can take, and {before[old]:.0%} "
        f"for {old}. It should become {after[new]:.0%} and {after[old]:.0%}"
    )
    lost = f", with {worker.cache_seconds:.1f} s of prefill for the lost cache"
    return reason + (lost if worker.cache_seconds else "")
