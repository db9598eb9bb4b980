"""Turns the desired and actual workers into the snapshot that is published. No I/O."""

from collections.abc import Iterable, Iterator

from disagg_server.common.core.roles import ROLES
from disagg_server.proxy.membership.actual import ActualWorkers, WorkerState
from disagg_server.proxy.membership.desired import DesiredWorkers, WorkerKey
from disagg_server.proxy.membership.messages import MembershipSnapshot, WorkerStatus
from disagg_server.proxy.membership.mixed_models import mixed_models_warning
from disagg_server.proxy.membership.probes import Model


def take_snapshot(desired: DesiredWorkers, actual: ActualWorkers) -> MembershipSnapshot:
    models = {key: description.model for key, description in actual.joined().items()}
    return MembershipSnapshot(
        actual.dialect,
        tuple(_status(key, state, desired) for key, state in actual.states.items()),
        frozenset(name for model in models.values() for name in model.names),
        tuple(_warnings(models, desired)),
    )


def _status(key: WorkerKey, state: WorkerState, desired: DesiredWorkers) -> WorkerStatus:
    description, ids = state.description, frozenset(state.ids)
    if description is None:
        return WorkerStatus(*key, "joining", state.problem, ids, state.restarts, None, {})
    problem = None
    if retirement := desired.retiring.get(key):
        problem = f"no longer listed, and leaves once these join: {_urls(retirement.waits_for)}"
    return WorkerStatus(
        *key,
        "draining" if key in desired.draining else "serving",
        problem,
        ids,
        state.restarts,
        min(description.model.names, default=None),
        description.server_info,
    )


def _warnings(models: dict[WorkerKey, Model], desired: DesiredWorkers) -> Iterator[str]:
    serving = {key[0]: model for key, model in models.items() if key not in desired.draining}
    if warning := mixed_models_warning(serving):
        yield warning
    for role in ROLES:
        late = {key: old for key, old in desired.retiring.items() if key[1] == role and old.overdue}
        if late:
            awaited = {key for old in late.values() for key in old.waits_for}
            yield (
                f"New {role} workers have not joined: {_urls(awaited)}. Until they do, or are "
                f"taken off the list, the old ones stay: {_urls(late)}."
            )


def _urls(keys: Iterable[WorkerKey]) -> str:
    return ", ".join(sorted(url for url, _ in keys))
