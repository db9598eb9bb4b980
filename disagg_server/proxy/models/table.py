"""All the models of one serving process, kept in step with the coordinator's snapshots."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from disagg_server.common.config.models import Config
from disagg_server.common.core.roles import Role
from disagg_server.proxy.health.worker_health import HealthStatus, WorkerHealth
from disagg_server.proxy.membership.messages import (
    CacheUpdate,
    MembershipSnapshot,
    PoolId,
    WorkerStatus,
)
from disagg_server.proxy.models.model import Model
from disagg_server.proxy.models.names import ModelNames
from disagg_server.proxy.models.pool import ModelPool, Shared
from disagg_server.proxy.models.tokenizers import Tokenizers
from disagg_server.proxy.routing.worker import Worker

STARTING = "some workers are still starting"
_MAX_MODELS_NAMED = 3


class ModelTable:
    """Makes a `ModelPool` when its first worker joins, and closes it when its last has left."""

    def __init__(
        self,
        shared: Shared,
        tokenizers: Tokenizers,
        announce: Callable[[HealthStatus], None],
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when a model may have become ready, or stopped being so."""
        self.pools: dict[PoolId, ModelPool] = {}
        self.models: dict[str, Model] = {}
        self.snapshot = MembershipSnapshot()
        self.settings = shared.config.proxy  # as last reloaded
        self.names = ModelNames(self.snapshot, {}, {})
        self.on_new_pool: Callable[[ModelPool], None] | None = None
        self._shared = shared
        self._tokenizers = tokenizers
        self._announce = announce
        self._on_change = on_change
        self._pools_by_url: dict[str, ModelPool] = {}
        self._has_had_workers = False

    @property
    def problem(self) -> str | None:
        """Why no model is ready, or None if some model is."""
        models = list(self.models.values())
        if any(model.problem is None for model in models):
            return None
        if len(models) == 1:
            return models[0].problem
        if not models:
            return "it has no workers" if self._has_had_workers else STARTING
        return "; ".join(f"for {each.name}, {each.problem}" for each in models[:_MAX_MODELS_NAMED])

    def ejected(self) -> dict[str, str]:
        """The reason for each ejected worker, by its URL."""
        monitors = (pool.health for pool in self.pools.values())
        workers = (health for monitor in monitors for health in monitor.workers.values())
        return {health.address.url: health.down for health in workers if health.down}

    def workers(self) -> Iterator[Worker]:
        """Every rank, including those of workers that have left and are finishing requests."""
        for pool in self.pools.values():
            yield from pool.members.workers.values()

    def only_pool(self, name: str | None) -> ModelPool | None:
        """The usual case, in one step: a model's own name, with no adapters and one revision."""
        if (found := self.names.known.get(name or "")) is None:
            return None
        model, required, _, renamed = found
        plain = len(model.serving) == 1 and not (required or renamed or model.adapters)
        return model.serving[0] if plain else None

    def pool_of(self, url: str) -> ModelPool | None:
        return self._pools_by_url.get(url)

    def update(self, snapshot: MembershipSnapshot) -> None:
        self.snapshot = snapshot
        statuses: defaultdict[PoolId, list[WorkerStatus]] = defaultdict(list)
        ranks: Counter[Role] = Counter()
        for worker in snapshot.workers:
            if worker.pool is not None:
                statuses[worker.pool].append(worker)
                ranks[worker.role] += worker.ranks
        self._has_had_workers |= bool(statuses)
        self._build_models(statuses)
        self._pools_by_url = {
            worker.url: self.pools[id] for id, workers in statuses.items() for worker in workers
        }
        for id, pool in list(self.pools.items()):
            pool.update(statuses.get(id, ()), ranks)
        for model in self.models.values():
            self._tokenizers.give(model, only=not snapshot.strict)
        self._refresh()

    def reload(self, config: Config) -> None:
        self.settings = config.proxy
        self._refresh()

    def apply(self, update: CacheUpdate) -> None:
        if pool := self._pools_by_url.get(update.url):
            pool.members.apply(update)

    def adopt(self, status: HealthStatus) -> None:
        """Take over what another process has found of a worker's health."""
        if pool := self._pools_by_url.get(status.address.url):
            pool.health.adopt(status)
            self._update_model(pool)

    async def close(self) -> None:
        await asyncio.gather(*(pool.close() for pool in self.pools.values()))

    def _build_models(self, statuses: dict[PoolId, list[WorkerStatus]]) -> None:
        ids: defaultdict[str, list[PoolId]] = defaultdict(list)
        for id in sorted(statuses):
            ids[id.model].append(id)
        self.models = {}
        for name, own in ids.items():
            workers = [worker for id in own for worker in statuses[id]]
            names = frozenset(filter(None, [name])).union(*(worker.names for worker in workers))
            model = self.models[name] = Model(name, [self._pool(id, names) for id in own])
            model.names = names
            model.adapters = frozenset().union(*(worker.adapters for worker in workers))

    def _pool(self, id: PoolId, names: frozenset[str]) -> ModelPool:
        if id not in self.pools:
            self.pools[id] = ModelPool(id, names, self._shared, self._on_health, self._on_empty)
            if self.on_new_pool is not None:
                self.on_new_pool(self.pools[id])
        return self.pools[id]

    def _refresh(self) -> None:
        for model in self.models.values():
            model.update(self.settings.revision_weights)
        self.names = ModelNames(self.snapshot, self.models, self.settings.model_aliases)
        self._on_change()

    def _update_model(self, pool: ModelPool) -> None:
        if model := self.models.get(pool.id.model):
            model.update(self.settings.revision_weights)
            self._on_change()

    def _on_health(self, pool: ModelPool, health: WorkerHealth) -> None:
        self._update_model(pool)
        self._announce(health.status)

    def _on_empty(self, pool: ModelPool) -> None:
        del self.pools[pool.id]
        self._shared.background.start(pool.close())
