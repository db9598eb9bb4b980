"""Turns the desired and actual workers into the snapshot that is published. No I/O."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from disagg_server.common.config.models import Config
from disagg_server.common.core.fields import without
from disagg_server.common.core.roles import ROLES
from disagg_server.proxy.dialects.choose import make_dialect
from disagg_server.proxy.membership.actual import ActualWorkers, WorkerState
from disagg_server.proxy.membership.compatibility import switched_to
from disagg_server.proxy.membership.desired import DesiredWorkers, WorkerKey
from disagg_server.proxy.membership.grouping import Grouping
from disagg_server.proxy.membership.messages import Departure, MembershipSnapshot, WorkerStatus
from disagg_server.proxy.membership.probes import Card

_NEW_IN_EACH_REPLY = ("created", "permission")
_MAX_DEPARTED = 256


def take_snapshot(
    config: Config, desired: DesiredWorkers, actual: ActualWorkers, previous: MembershipSnapshot
) -> MembershipSnapshot:
    grouping, placement = actual.grouping, actual.placement
    # Where the roles differ in their name for the model, each takes the other's too.
    shared = frozenset(grouping.known_names) if placement.roles_differ else frozenset()
    workers = tuple(_status(key, state, desired, shared) for key, state in actual.states.items())
    return MembershipSnapshot(
        workers,
        grouping.strict,
        frozenset(grouping.known_names),
        frozenset(grouping.known_adapters),
        _cards(actual, previous.cards),
        (
            *placement.warnings,
            *_late_replacements(desired),
            *_config_warnings(config, workers),
            *_name_warnings(config, grouping, workers),
        ),
        _departed(desired, workers, previous),
    )


def _departed(
    desired: DesiredWorkers, workers: Sequence[WorkerStatus], previous: MembershipSnapshot
) -> tuple[Departure, ...]:
    present = {worker.url for worker in workers}
    departed = [one for one in previous.departed if one.url not in present]
    joined = [(one, one.pool.model) for one in previous.workers if one.pool]
    sizes = Counter((model, one.role) for one, model in joined if one.state == "serving")
    for one, model in joined:
        if one.url not in present:
            is_planned = one.state == "draining" or desired.is_withdrawn((one.url, one.role))
            place = one.url, one.role, model, one.revision
            departed.append(Departure(*place, time.time(), is_planned, sizes[model, one.role]))
    return tuple(departed[-_MAX_DEPARTED:])


def _status(
    key: WorkerKey, state: WorkerState, desired: DesiredWorkers, shared: frozenset[str]
) -> WorkerStatus:
    description, known = state.description, (frozenset(state.ids), state.restarts)
    if description is None or state.pool is None:
        role = switched_to(key[1], description) if description else None
        revision = state.labels.revision
        return WorkerStatus(*key, "joining", state.problem, *known, revision, switched_to=role)
    problem = None
    if retirement := desired.retiring.get(key):
        problem = f"no longer listed, and leaves once these join: {_urls(retirement.waits_for)}"
    listing = description.listing
    return WorkerStatus(
        *key,
        "draining" if key in desired.draining else "serving",
        problem,
        *known,
        state.labels.revision,
        state.pool,
        min(listing.names, default=None),
        listing.names | shared,
        listing.adapters,
        dict(description.server_info),
        description.version,
        description.ranks,
    )


def _cards(actual: ActualWorkers, previous: Sequence[Card]) -> tuple[Card, ...]:
    """One for each name. An unchanged card stays as it was, or each refresh would be a change."""
    before = {card["id"]: card for card in previous}
    cards: dict[str, Card] = {}
    for state in actual.states.values():
        for card in state.description.cards if state.description and state.pool else ():
            if isinstance(name := card.get("id"), str) and name not in cards:
                old = before.get(name, {})
                same = without(old, *_NEW_IN_EACH_REPLY) == without(card, *_NEW_IN_EACH_REPLY)
                cards[name] = old if same else card
    return tuple(cards.values())


def _late_replacements(desired: DesiredWorkers) -> Iterator[str]:
    for role in ROLES:
        late = {key: old for key, old in desired.retiring.items() if key[1] == role and old.overdue}
        if late:
            awaited = {key for old in late.values() for key in old.waits_for}
            roles = " and ".join(sorted({key[1] for key in awaited}))
            yield (
                f"New {roles} workers have not joined: {_urls(awaited)}. Until they do, or are "
                f"taken off the list, the old ones stay: {_urls(late)}."
            )


def _config_warnings(config: Config, workers: Sequence[WorkerStatus]) -> Iterator[str]:
    """Settings that these workers keep from having their effect."""
    settings = config.proxy
    revisions: defaultdict[str, set[str]] = defaultdict(set)
    cannot_fall_back = set()
    for worker in workers:
        if worker.pool is not None and worker.state == "serving":
            revisions[worker.pool.model].add(worker.revision)
            if settings.fallback_to_aggregated and not make_dialect(
                worker.pool.dialect, config
            ).serves_whole(worker.server_info):
                cannot_fall_back.add(worker.pool.model)
    for model, names in revisions.items():
        unlisted = sorted(names - settings.revision_weights.keys())
        if settings.revision_weights and len(names) > 1 and unlisted:
            some_listed = len(unlisted) < len(names)
            effect = "it is only a last resort" if some_listed else "traffic follows capacity"
            yield (
                f"proxy.revision_weights has no weight for the revision {unlisted[0]} of "
                f"{model[:200]!r}, so {effect}."
            )
    for model in sorted(cannot_fall_back):
        yield (
            f"proxy.fallback_to_aggregated has no effect for {model[:200]!r}: an SGLang decode "
            "worker cannot prefill for itself."
        )


def _name_warnings(
    config: Config, grouping: Grouping, workers: Sequence[WorkerStatus]
) -> Iterator[str]:
    """Names that no worker lists, and that are probably misspelt or out of date."""
    if not grouping.strict or not workers or any(each.pool is None for each in workers):
        return  # a worker that is joining may yet bring the name
    aliases, expected = config.proxy.model_aliases, config.proxy.models
    served = {name for each in workers for name in each.names}
    for alias, target in aliases.items():
        if target not in grouping.known_names and grouping.known_adapters.isdisjoint(
            (target, target.rpartition(":")[2])
        ):
            yield f"proxy.model_aliases leads {alias!r} to {target!r}, which no worker lists."
    # With `proxy.models`, a listed model with no workers is normal unless a stranger has some.
    missing = sorted((expected.keys() or grouping.known_names) - served - aliases.keys())
    others = sorted({each.pool.model for each in workers if each.pool} - expected.keys())
    if missing and others and (expected or len(others) == 1):
        yield (
            f"No worker lists the model {missing[0][:200]!r}, so its requests get 503, and an "
            f"unknown name gets 404. If {others[0][:200]!r} is the same model, add an alias in "
            "proxy.model_aliases."
        )


def _urls(keys: Iterable[WorkerKey]) -> str:
    return ", ".join(sorted(url for url, _ in keys))
