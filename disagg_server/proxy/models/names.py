"""What the `model` of a request refers to."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from disagg_server.common.core.errors import ApiError
from disagg_server.proxy.membership.messages import MembershipSnapshot, WorkerStatus
from disagg_server.proxy.models.model import Model

_MAX_SHOWN = 200


class Resolved(NamedTuple):
    """A name's model, and what a request for that name needs beyond the model's workers."""

    model: Model
    required: str | None = None  # a name that only some of them list
    is_adapter: bool = False  # `required` is an adapter
    renamed: str | None = None  # what to send as `model`, where the name is an alias


class ModelNames:
    """Resolves names by one snapshot of the workers."""

    def __init__(
        self, snapshot: MembershipSnapshot, models: Mapping[str, Model], aliases: Mapping[str, str]
    ) -> None:
        self.known: dict[str, Resolved] = {}
        self._snapshot = snapshot
        self._aliases = aliases
        # Adapters that several models have. A request must say which it means.
        self.ambiguous: set[str] = set()
        workers: dict[str, list[WorkerStatus]] = {name: [] for name in models}
        for worker in snapshot.workers:
            if worker.pool is not None:
                workers[worker.pool.model].append(worker)
        for model in models.values():
            self._add_adapters(model)
        for name, model in models.items():
            self._add_base_names(model, workers[name])
        for name in snapshot.known_names - self.known.keys() if snapshot.strict else ():
            self.known[name] = Resolved(Model(name))  # it is down, or has yet to join
        # With one model, a name that no worker lists is the workers' to accept or refuse.
        only = Resolved(next(iter(models.values()))) if len(models) == 1 else None
        self._other = None if snapshot.strict else only
        self._unnamed = only if only and snapshot.known_names <= only.model.names else self._other
        for alias, target in aliases.items():
            if found := self.known.get(target) or self._for_other(target):
                self.known[alias] = found if found.is_adapter else found._replace(renamed=target)
            else:
                self.known.pop(alias, None)

    def resolve(self, name: str | None) -> Resolved:
        """Raises a 404 for an unknown name, and a 400 if it does not say which model."""
        found = self._unnamed if name is None else self.known.get(name) or self._for_other(name)
        if found is not None:
            return found
        if name is None:
            problem = "`model` is required, since this server has several. See /v1/models."
            raise ApiError(400, problem, param="model")
        if self._aliases.get(name, name) in self.ambiguous:
            problem = (
                f"Several models have the adapter {name[:_MAX_SHOWN]!r}. Ask for MODEL:ADAPTER."
            )
            raise ApiError(400, problem, param="model")
        raise model_not_found(name)

    def _for_other(self, name: str) -> Resolved | None:
        """An adapter that has been unloaded is not passed on: SGLang would use the base model."""
        known = self._snapshot.known_adapters
        return None if name in known or name.rpartition(":")[2] in known else self._other

    def _add_adapters(self, model: Model) -> None:
        for adapter in model.adapters:
            found = Resolved(model, adapter, is_adapter=True)
            self.known |= {f"{base}:{adapter}": found for base in model.names}
            if self.known.pop(adapter, None):
                self.ambiguous.add(adapter)
            elif adapter not in self.ambiguous:
                self.known[adapter] = found

    def _add_base_names(self, model: Model, workers: Sequence[WorkerStatus]) -> None:
        for name in model.names:
            everywhere = all(name in each.names for each in workers if each.names)
            self.known[name] = Resolved(model, None if everywhere else name)


def model_not_found(name: str) -> ApiError:
    problem = f"The model {name[:_MAX_SHOWN]!r} does not exist. See /v1/models."
    return ApiError(404, problem, param="model", code="model_not_found")
