"""Sorts the workers into models, by the names that they list, and then into revisions. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from disagg_server.common.config.models import Config
from disagg_server.common.core.errors import StartupError
from disagg_server.common.core.roles import ROLES, Role
from disagg_server.proxy.dialects.choose import fleet_dialect
from disagg_server.proxy.membership import compatibility
from disagg_server.proxy.membership.desired import WorkerKey
from disagg_server.proxy.membership.messages import PoolId
from disagg_server.proxy.membership.probes import Description

_MAX_URLS_NAMED = 10

Workers = Mapping[WorkerKey, Description]


@dataclass
class Placement:
    """The pool of each worker that has answered, or the reason why it is in none."""

    pools: dict[WorkerKey, PoolId] = field(default_factory=dict)
    problems: dict[WorkerKey, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    roles_differ: bool = False  # one model, which the two roles call by different names


class Grouping:
    """Places workers. It remembers what it has seen, so that a model that is down stays known."""

    def __init__(self, config: Config) -> None:
        self._config = config
        # Whether a request's `model` must be a known name. It is never switched off again.
        self.strict = bool(config.proxy.models)
        self.known_names: set[str] = set(config.proxy.models)
        self.known_adapters: set[str] = set()
        self._seen_in: dict[Role, set[str]] = {role: set() for role in ROLES}
        self._merged: frozenset[str] = frozenset()
        self._dialects: dict[tuple[str, str], str] = {}  # by model and revision

    def place(
        self, workers: Workers, revisions: Mapping[str, str], *, complete: bool, at_start: bool
    ) -> Placement:
        """`revisions` is by url. `complete` says that no known worker has yet to answer.

        Raises `StartupError` only `at_start`, so that a mistake in the config stops the proxy.
        """
        placement = Placement()
        models = self._models(workers, placement, complete=complete)
        groups: defaultdict[tuple[str, str], dict[WorkerKey, Description]] = defaultdict(dict)
        for key, description in workers.items():
            if key in models:
                groups[models[key], revisions[key[0]]][key] = description
        self._dialects = {group: name for group, name in self._dialects.items() if group in groups}
        for group, members in groups.items():
            self._place_group(group, members, placement, at_start=at_start)
            placement.warnings += _checkpoint_warnings(group[0], members)
        return placement

    def _models(
        self, workers: Workers, placement: Placement, *, complete: bool
    ) -> dict[WorkerKey, str]:
        """The name of each worker's model. A worker whose model is not clear is left out."""
        groups = _sharing_names(each.listing.names for each in workers.values())
        if not self.strict and self._one_for_each_role(groups, workers):
            names = groups[0] | groups[1]
            if not complete and names != self._merged:
                problem = "the two roles list different models, and some workers have yet to answer"
                placement.problems |= dict.fromkeys(workers, problem)
                return {}
            self._merged, groups, placement.roles_differ = names, [names], True
            placement.warnings.append(_merge_warning(workers))
        seen = self._seen_in["context"] | self._seen_in["generation"]
        self.strict |= len(groups) > 1 or any(seen and seen.isdisjoint(each) for each in groups)
        for (_, role), description in workers.items():
            self._seen_in[role] |= description.listing.names
            self.known_names |= description.listing.names
            self.known_adapters |= description.listing.adapters

        model_of = {name: self._name(group) for group in groups for name in group}
        only = self._only_model(groups)
        models = {}
        for key, description in workers.items():
            if names := description.listing.names:
                models[key] = model_of[min(names)]
            elif only is not None:
                models[key] = only
            else:
                placement.problems[key] = "its /v1/models names no model, and there are several"
        return models

    def _one_for_each_role(self, groups: list[frozenset[str]], workers: Workers) -> bool:
        """Whether there are two models, and no worker has ever had either in the other's role."""
        if len(groups) != 2:
            return False
        names = {role: set(self._seen_in[role]) for role in ROLES}
        for (_, role), description in workers.items():
            names[role] |= description.listing.names
        return all(
            sum(not group.isdisjoint(names[role]) for group in groups) == 1 for role in ROLES
        ) and names["context"].isdisjoint(names["generation"])

    def _name(self, names: frozenset[str]) -> str:
        """The name that the model has had so far, or else the config's, or the decode workers'."""
        in_use = {model for model, _ in self._dialects}
        preferred = (in_use, self._config.proxy.models, self._seen_in["generation"])
        return min(names, key=lambda name: ([name not in each for each in preferred], name))

    def _only_model(self, groups: list[frozenset[str]]) -> str | None:
        """The model of a worker that names none. Its name is empty if no worker names one."""
        if len(groups) == 1 and (not self.strict or self.known_names <= groups[0]):
            return self._name(groups[0])
        if not groups and (not self.strict or len(self.known_names) == 1):
            return min(self.known_names, default="")
        return None

    def _place_group(
        self, group: tuple[str, str], members: Workers, placement: Placement, *, at_start: bool
    ) -> None:
        """The first workers of a model's revision decide its dialect."""
        config, engines = self._config, {url: each.dialect for (url, _), each in members.items()}
        if at_start:
            fleet_dialect(engines)
        for key, description in members.items():
            try:
                compatibility.check_role(config, *key, description)
                if group not in self._dialects:
                    seen = next(filter(None, engines.values()), None)
                    self._dialects[group] = compatibility.choose_dialect(config, group[0], seen)
                compatibility.check_engine(config, self._dialects[group], description)
            except StartupError as error:
                follows = config.proxy.rebalance and compatibility.switched_to(key[1], description)
                if at_start and not follows:
                    raise
                placement.problems[key] = str(error)
            else:
                placement.pools[key] = PoolId(*group, self._dialects[group])


def _sharing_names(listings: Iterable[frozenset[str]]) -> list[frozenset[str]]:
    """Joins the sets of names that overlap, directly or through another."""
    groups: list[frozenset[str]] = []
    for names in dict.fromkeys(filter(None, listings)):
        related = [group for group in groups if not group.isdisjoint(names)]
        groups = [group for group in groups if group not in related] + [names.union(*related)]
    return groups


def _merge_warning(workers: Workers) -> str:
    context, generation = (
        min(name for key, each in workers.items() if key[1] == role for name in each.listing.names)
        for role in ROLES
    )
    return (
        f"The context workers list the model {context[:200]!r}, and the generation workers "
        f"{generation[:200]!r}. They are served as one model. If they are different models, "
        "their answers are wrong: list both in proxy.models."
    )


def _checkpoint_warnings(model: str, workers: Workers) -> Iterator[str]:
    """Only a path's last part is compared, since hosts may differ in where they keep it."""
    urls: defaultdict[str, set[str]] = defaultdict(set)
    for (url, _), description in workers.items():
        if root := description.listing.root:
            urls[PurePosixPath(root).name].add(url)
    if len(urls) > 1:
        found = "; ".join(f"{root[:200]!r} at {_some(urls[root])}" for root in sorted(urls))
        yield (
            f"The workers of {model[:200]!r} have {len(urls)} different checkpoints: {found}. "
            "A hand-off between them gives a wrong answer. Give each checkpoint its own revision."
        )


def _some(urls: set[str]) -> str:
    more = f" and {len(urls) - _MAX_URLS_NAMED} more" if len(urls) > _MAX_URLS_NAMED else ""
    return ", ".join(sorted(urls)[:_MAX_URLS_NAMED]) + more
