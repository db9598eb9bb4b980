"""The product's router in front of simulated workers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import MappingProxyType
from typing import Any, Generic, Self, TypeVar

from disagg_server.common.config.errors import ConfigError
from disagg_server.common.config.models import Config, Section
from disagg_server.common.config.routers import ROUTER_TYPES
from disagg_server.common.core.kv_events import KvEvent
from disagg_server.common.core.roles import ROLES, Role
from disagg_server.planner.simulator import baselines
from disagg_server.planner.simulator.cache import BlockCache
from disagg_server.planner.simulator.clock import SimClock
from disagg_server.planner.simulator.curves import Curves
from disagg_server.planner.simulator.replicas import DEFAULT_MESSAGE_DELAY, SimStore
from disagg_server.planner.simulator.speeds import Speeds, WorkerModel, profiled_model, worker_model
from disagg_server.planner.simulator.thunder_agent import ThunderAgent
from disagg_server.planner.simulator.workers import SimWorker
from disagg_server.proxy.routing.pool import Pool
from disagg_server.proxy.routing.registry import PoolBuilder, load_all_plugins, make_pool
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.routing.worker import Worker

BASELINES: MappingProxyType[str, type[baselines.Baseline]] = MappingProxyType(
    {
        "trtllm_old": baselines.TrtllmOld,
        "trtllm_new": baselines.TrtllmNew,
        "least_token_work": baselines.LeastTokenWork,
        "lmetric": baselines.LMetric,
        "smetric": baselines.SMetric,
        "llm_d": baselines.LlmD,
        "thunder_agent": ThunderAgent,
    }
)
POLICIES: tuple[str, ...] = (*ROUTER_TYPES, *BASELINES)

Model = TypeVar("Model", bound=Speeds, covariant=True)


@dataclass(frozen=True)
class Scenario(Generic[Model]):
    """All that a replay needs, but for the trace and its speed."""

    config: Config
    context: Model
    generation: Model
    policy: str  # of the pool that prefills, in place of the config's
    kv_events: bool = False
    replicas: int = 1  # how many proxies there are. Each believes the config
    baseline_args: Mapping[str, float] = field(default_factory=dict)  # to try other settings
    message_delay: float | None = None  # seconds between replicas. None if they share no store

    @staticmethod
    def of(
        config: Config, *, kv_events: bool = False, profiles: Sequence[Curves] = (), **speeds: Any
    ) -> "Scenario[WorkerModel | Curves]":
        """`speeds` are fields of `WorkerModel`, for both roles. None leaves the config's.

        With `profiles`, they give the speeds, and only `cache_tokens` is read.
        """
        for role in ("generation",) if config.aggregated else ROLES:
            if not getattr(config, role).num_instances:
                raise ConfigError(
                    f"{role}_servers.num_instances: is 0, so there is nothing to simulate. "
                    "Make it 1 or more."
                )
        context, generation = (
            profiled_model(config, role, profiles, speeds.get("cache_tokens"))
            if profiles
            else worker_model(config, role, **speeds)
            for role in ROLES
        )
        if config.aggregated:
            context = generation
        policy = prefill_section(config).router.name
        replicas, delay = config.proxy.replicas, None
        if config.proxy.shared_state:
            delay = DEFAULT_MESSAGE_DELAY
        return Scenario(config, context, generation, policy, kv_events, replicas, {}, delay)

    def with_policy(self, policy: str) -> Self:
        return replace(self, policy=policy)


class SimCluster:
    """A `Router` for each replica of the proxy, and the simulated workers that they share."""

    def __init__(self, scenario: Scenario[Speeds], tokens_per_block: int) -> None:
        self.clock = SimClock()
        self.workers: dict[Worker, SimWorker] = {}
        config = with_prefill_policy(scenario.config, scenario.policy)
        self.routers = [
            Router(
                config,
                self._pool(scenario, "context"),
                self._pool(scenario, "generation"),
                self.clock,
                decoders_prefill=config.proxy.dialect != "sglang",
            )
            for _ in range(scenario.replicas)
        ]
        if scenario.replicas > 1 and scenario.message_delay is not None:
            SimStore(config, self.routers, self.clock, scenario.message_delay)
        self._scenario, self._tokens_per_block = scenario, tokens_per_block
        for role in ROLES:
            for aliases in zip(*(each.pool(role).workers for each in self.routers), strict=True):
                self.start_worker(role, aliases)

    def start_worker(self, role: Role, aliases: Sequence[Worker]) -> None:
        """Each replica has a `Worker` of its own for the same simulated one."""
        model: Speeds = getattr(self._scenario, role)
        listeners = [
            partial(index.apply, worker)
            for router, worker in zip(self.routers, aliases, strict=True)
            if self._scenario.kv_events and (index := router.pool(role).index) is not None
        ]
        publish = partial(_broadcast, listeners) if listeners else None
        cache = BlockCache(model.cache_tokens, self._tokens_per_block, publish, model.kv_tokens)
        self.workers.update(dict.fromkeys(aliases, SimWorker(model, cache, self.clock)))

    def _pool(self, scenario: Scenario[Speeds], role: Role) -> Pool:
        config = with_prefill_policy(scenario.config, scenario.policy)
        if role == _prefill_role(config) and (baseline := BASELINES.get(scenario.policy)):
            build = PoolBuilder(config, role, _urls(config, role), self.clock, 1)
            policy = baseline(self.workers, {**build.args, **scenario.baseline_args}, self.clock)
            pool = build.pool(policy)
            policy.pool_workers = pool.workers
            return pool
        # To the index, a block of the trace is one token.
        return make_pool(config, role, _urls(config, role), self.clock, block_size=1)


def _prefill_role(config: Config) -> Role:
    return "generation" if config.aggregated else "context"


def prefill_section(config: Config) -> Section:
    """The section whose workers compute the prompts."""
    return config.generation if config.aggregated else config.context


def with_prefill_policy(config: Config, policy: str) -> Config:
    """`policy` replaces that section's router type and scorers. Its filters and arguments stay."""
    router = prefill_section(config).router
    if policy == router.name:
        return config
    kind = "round_robin" if policy in BASELINES else policy
    args = router.scorer_args if kind == router.type else {}
    router = router.model_copy(update={"type": kind, "scorers": (), "scorer_args": args})
    section = prefill_section(config).model_copy(update={"router": router})
    proxy = config.proxy
    if kind != "kv_cache_aware":  # or `auto` would choose among aggregated workers in its place
        proxy = proxy.model_copy(update={"local_prefill": None})
    return config.model_copy(update={_prefill_role(config): section, "proxy": proxy})


def plugin_headers(config: Config, policies: Sequence[str]) -> set[str] | None:
    """The headers that plugins read under any of `policies`, or None if there is no plugin.

    It loads each plugin, and so raises `ConfigError` for a broken one before any replay starts.
    """
    loaded = [
        plugins
        for each in policies
        for plugins in load_all_plugins(with_prefill_policy(config, each)).values()
    ]
    if not any(plugins.filters or plugins.scorers for plugins in loaded):
        return None
    return {name for plugins in loaded for name in plugins.headers}


def _urls(config: Config, role: Role) -> Sequence[str]:
    """Nothing connects to them. A user's plugin may tell workers apart by the config's urls."""
    section: Section = getattr(config, role)
    if section.urls and section.router.has_plugins:
        return section.urls
    return [f"http://{role}-{n}.invalid:1" for n in range(section.num_instances)]


def _broadcast(listeners: Sequence[Callable[[KvEvent], None]], event: KvEvent) -> None:
    for listener in listeners:
        listener(event)
