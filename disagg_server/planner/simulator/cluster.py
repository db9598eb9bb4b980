"""The product's router in front of simulated workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import MappingProxyType
from typing import Any, Generic, Self, TypeVar, get_args

from disagg_server.common.config.errors import ConfigError
from disagg_server.common.config.models import Config, RouterType
from disagg_server.common.core.address import Address
from disagg_server.common.core.kv_events import KvEvent
from disagg_server.common.core.roles import ROLES, Role
from disagg_server.planner.simulator.baselines import Baseline, LeastTokenWork, TrtllmNew, TrtllmOld
from disagg_server.planner.simulator.cache import BlockCache
from disagg_server.planner.simulator.clock import SimClock
from disagg_server.planner.simulator.speeds import Speeds, WorkerModel, worker_model
from disagg_server.planner.simulator.workers import SimWorker
from disagg_server.proxy.routing.pool import Pool
from disagg_server.proxy.routing.router import Router, make_pool
from disagg_server.proxy.routing.worker import Worker

BASELINES: MappingProxyType[str, type[Baseline]] = MappingProxyType(
    {"trtllm_old": TrtllmOld, "trtllm_new": TrtllmNew, "least_token_work": LeastTokenWork}
)
POLICIES: tuple[str, ...] = (*get_args(RouterType), *BASELINES)

Model = TypeVar("Model", bound=Speeds, covariant=True)


@dataclass(frozen=True)
class Scenario(Generic[Model]):
    """All that a replay needs, but for the trace and its speed."""

    config: Config
    context: Model
    generation: Model
    policy: str  # of the context pool, in place of the config's
    kv_events: bool = False
    replicas: int = 1  # how many proxies there are. Each believes the config
    aggregated: bool = False  # the generation workers compute every prompt themselves

    @staticmethod
    def of(config: Config, *, kv_events: bool = False, **speeds: Any) -> "Scenario[WorkerModel]":
        """`speeds` are fields of `WorkerModel`, for both roles. None leaves the config's."""
        for role in get_args(Role):
            if not getattr(config, role).num_instances:
                raise ConfigError(
                    f"{role}_servers.num_instances: is 0, so there is nothing to simulate. "
                    "Make it 1 or more."
                )
        context, generation = (worker_model(config, role, **speeds) for role in get_args(Role))
        policy = config.context.router.type
        return Scenario(config, context, generation, policy, kv_events, config.proxy.replicas)

    def with_policy(self, policy: str) -> Self:
        return replace(self, policy=policy)


class SimCluster:
    def __init__(self, scenario: Scenario[Speeds], tokens_per_block: int) -> None:
        self.clock = SimClock()
        self.workers: dict[Worker, SimWorker] = {}
        config = scenario.config
        self.routers = [
            Router(
                config, self._context_pool(scenario), self._pool(config, "generation"), self.clock
            )
            for _ in range(scenario.replicas)
        ]
        for role in ROLES:
            model: Speeds = getattr(scenario, role)
            pools = [router.pool(role) for router in self.routers]
            # Each replica has a `Worker` of its own for the same simulated one.
            for aliases in zip(*(pool.workers for pool in pools), strict=True):
                listeners = [
                    partial(pool.index.apply, worker)
                    for pool, worker in zip(pools, aliases, strict=True)
                    if scenario.kv_events and pool.index is not None
                ]
                publish = partial(_broadcast, listeners) if listeners else None
                cache = BlockCache(model.cache_tokens, tokens_per_block, publish)
                self.workers.update(dict.fromkeys(aliases, SimWorker(model, cache, self.clock)))

    def _context_pool(self, scenario: Scenario[Speeds]) -> Pool:
        config, section = scenario.config, scenario.config.context
        if baseline := BASELINES.get(scenario.policy):
            workers = [Worker(Address.parse(url), "context") for url in _urls(config, "context")]
            return Pool("context", workers, baseline(self.workers, section.router.args))
        router = section.router.model_validate(dict(section.router) | {"type": scenario.policy})
        section = section.model_copy(update={"router": router})
        return self._pool(config.model_copy(update={"context": section}), "context")

    def _pool(self, config: Config, role: Role) -> Pool:
        # To the index, a block of the trace is one token.
        return make_pool(config, role, _urls(config, role), self.clock, block_size=1)


def _urls(config: Config, role: Role) -> list[str]:
    return [f"http://{role}-{n}.invalid:1" for n in range(getattr(config, role).num_instances)]


def _broadcast(listeners: Sequence[Callable[[KvEvent], None]], event: KvEvent) -> None:
    for listener in listeners:
        listener(event)
