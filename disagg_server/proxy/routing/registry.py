"""Builds a role's pool from the config: the policy that it names, and the user's plugins."""

from collections.abc import Callable, Mapping, Sequence
from math import gcd, inf
from typing import Any

from disagg_server.common.clock import Clock
from disagg_server.common.config.models import Config
from disagg_server.common.config.routers import Router
from disagg_server.common.core.address import Address
from disagg_server.common.core.roles import ROLES, Role
from disagg_server.proxy.routing import policies
from disagg_server.proxy.routing.cache_tracker import CacheTracker, Shortlist
from disagg_server.proxy.routing.earliest_prefill import EarliestPrefill
from disagg_server.proxy.routing.index import PrefixIndex
from disagg_server.proxy.routing.plugins import Plugins, load_plugins
from disagg_server.proxy.routing.policies import Policy
from disagg_server.proxy.routing.pool import Pool
from disagg_server.proxy.routing.replicas.affinity import Affinity
from disagg_server.proxy.routing.worker import Worker

_BLOCK_TOKENS = 32
_MAX_BATCH_SIZE = 64
_CONVERSATION_ARGS = ("match_threshold", "hash_skip_count", "max_sessions")


class PoolBuilder:
    """The parts that every router type builds its pool from."""

    def __init__(
        self,
        config: Config,
        role: Role,
        urls: Sequence[str],
        clock: Clock,
        block_size: int | None = None,
        plugins: Plugins | None = None,
    ) -> None:
        """Pools may share `plugins`. Without them, the config's are loaded."""
        self.router: Router = getattr(config, role).router
        self.args: Mapping[str, Any] = self.router.args
        self.role = role
        self.clock = clock
        self._replicas = config.proxy.replicas
        self._workers = [Worker(Address.parse(url), role) for url in urls]
        self._block_size = block_size or block_tokens(config)
        self._plugins = plugins
        self._prefills = role == "context" or config.aggregated
        self._max_blocks = config.proxy.max_index_blocks

    def pool(
        self,
        policy: Policy,
        *,
        affinity: bool = False,
        track_routed: bool = True,
        shortlist: bool = False,
        max_in_flight: float = inf,
    ) -> Pool:
        """With `affinity`, replicas agree on a worker for each prompt even without a store."""
        plugins = self._plugins or load_plugins(self.router, self.role)
        policy.scorers = [scorer.add_costs for scorer in plugins.scorers]
        cache = few = None
        if self.router.indexed:
            index = PrefixIndex(self._workers, self._block_size, self._max_blocks)
            targets = Affinity(index) if affinity else None
            cache = CacheTracker(index, targets, track_routed=track_routed, prefills=self._prefills)
            if shortlist and not self.router.has_plugins:  # a plugin must see every worker
                few = Shortlist(index, targets)
        pool = Pool(
            self.role,
            self._workers,
            policy,
            cache,
            plugins=plugins,
            shortlist=few,
            max_in_flight=max_in_flight,
        )
        pool.set_replicas(self._replicas, self._replicas - 1)
        return pool


def _round_robin(build: PoolBuilder) -> Pool:
    return build.pool(policies.RoundRobin())


def _load_balancing(build: PoolBuilder) -> Pool:
    return build.pool(policies.LoadBalancing(bool(build.args.get("use_tokens"))))


def _conversation(build: PoolBuilder) -> Pool:
    given = {name: build.args[name] for name in _CONVERSATION_ARGS if name in build.args}
    return build.pool(policies.Conversation(**given), affinity=True)


def _kv_cache_aware(build: PoolBuilder) -> Pool:
    args, prefills = build.args, build.role == "context"
    track_routed = args.get("track_routed_blocks", True)
    return build.pool(
        EarliestPrefill(build.clock) if prefills else policies.CacheAwareGeneration(),
        # Branch points are learnt from routed prompts. With none, most prompts would hash alike.
        affinity=track_routed,
        track_routed=track_routed,
        shortlist=prefills,
        max_in_flight=args.get("load_cap", inf) * args.get("max_batch_size", _MAX_BATCH_SIZE),
    )


# One for each of the config's `ROUTER_TYPES`.
POOL_FACTORIES: Mapping[str, Callable[[PoolBuilder], Pool]] = {
    "round_robin": _round_robin,
    "load_balancing": _load_balancing,
    "kv_cache_aware": _kv_cache_aware,
    "conversation": _conversation,
}


def make_pool(
    config: Config,
    role: Role,
    urls: Sequence[str],
    clock: Clock,
    block_size: int | None = None,
    plugins: Plugins | None = None,
) -> Pool:
    """Raises `ConfigError` if a plugin cannot be loaded."""
    build = PoolBuilder(config, role, urls, clock, block_size, plugins)
    return POOL_FACTORIES[build.router.built_in_type](build)


def load_all_plugins(config: Config) -> dict[Role, Plugins]:
    """Raises `ConfigError` unless every filter and scorer can be imported and constructed."""
    return {role: load_plugins(getattr(config, role).router, role) for role in ROLES}


def block_tokens(config: Config) -> int:
    """One size serves both pools, so that a prompt is hashed once. Workers' sizes may differ."""
    routers = (config.context.router, config.generation.router)
    sizes = [each.args.get("tokens_per_block", _BLOCK_TOKENS) for each in routers if each.indexed]
    return gcd(*sizes) or _BLOCK_TOKENS
