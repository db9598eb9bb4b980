"""Both pools as a config describes them, and the decision whether a prompt needs a context leg."""

from collections import Counter
from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from disagg_server.common.clock import Clock
from disagg_server.common.config.models import Config, Section
from disagg_server.common.core.address import Address
from disagg_server.common.core.roles import Role
from disagg_server.proxy.routing import policies
from disagg_server.proxy.routing.index import PrefixIndex
from disagg_server.proxy.routing.pool import Lease, Pool, PoolOptions
from disagg_server.proxy.routing.prefill_pool import PrefillPool
from disagg_server.proxy.routing.replicas.affinity import Affinity
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.worker import Worker

INDEXED = ("kv_cache_aware", "conversation")

_BLOCK_TOKENS = 32
_MAX_BATCH_SIZE = 64
_CONVERSATION_ARGS = ("match_threshold", "hash_skip_count", "max_sessions")
# A prefill on a generation worker stalls its streams, so it must save this, and its own time.
_MIN_OVERFLOW_GAIN_SECONDS = 0.5


class Reservation(NamedTuple):
    lease: Lease
    skip_prefill: str | None  # why the generation worker should compute the prompt itself


class Router:
    def __init__(self, config: Config, context: Pool, generation: Pool, clock: Clock) -> None:
        self.context = context
        self.generation = generation
        self.pairs = generation.pairs = context.pairs
        context.partners, generation.partners = generation, context
        sections = ((context, config.context), (generation, config.generation))
        self.fed_by_events = [pool for pool, s in sections if s.router.type == "kv_cache_aware"]
        self.skipped: Counter[str] = Counter()  # prefills, by reason
        conditional = config.conditional_disagg_config
        self._max_local = conditional.max_local_prefill_length if conditional else None
        self._overflow = config.proxy.overflow_prefills
        self.reserves = self._max_local is not None or self._overflow
        self._clock = clock

    def pool(self, role: Role) -> Pool:
        return self.context if role == "context" else self.generation

    def reserve(self, query: RoutingRequest) -> Reservation:
        """Where `reserves` is set: pick the generation worker first, then decide on prefill."""
        lease = self.generation.lease(query)
        reason = None
        if self._max_local is not None and 0 < lease.hit >= query.tokens - self._max_local:
            reason = "cached"
        elif self._overflow and self._overflows(lease):
            reason = "overflow"
        if reason:
            self.skipped[reason] += 1
        return Reservation(lease, reason)

    def _overflows(self, lease: Lease) -> bool:
        context, query = self.context, lease.query
        if not isinstance(context, PrefillPool) or context.backlog.lanes is None:
            return False
        now = self._clock.time()
        start = max(lease.worker.prefilling_until, now)
        local = start - now + context.backlog.speed.work(query.tokens, lease.hit)
        remote = context.expected_seconds(RoutingRequest(query.size, query.prompt))
        if remote - local < max(local, _MIN_OVERFLOW_GAIN_SECONDS):
            return False
        lease.worker.prefilling_until = now + local
        return True


def block_tokens(config: Config) -> int:
    """One size serves both pools, so that a prompt is hashed once. Workers' sizes may differ."""
    sections = (config.context, config.generation)
    sizes = [
        s.router.args.get("tokens_per_block", _BLOCK_TOKENS)
        for s in sections
        if s.router.type in INDEXED
    ]
    return gcd(*sizes) or _BLOCK_TOKENS


def make_pool(
    config: Config, role: Role, urls: Sequence[str], clock: Clock, block_size: int | None = None
) -> Pool:
    section: Section = getattr(config, role)
    kind, args = section.router.type, section.router.args
    workers = [Worker(Address.parse(url), role) for url in urls]
    if kind == "round_robin":
        return Pool(role, workers, policies.RoundRobin())
    if kind == "load_balancing":
        return Pool(role, workers, policies.LoadBalancing(bool(args.get("use_tokens"))))

    index = PrefixIndex(workers, block_size or block_tokens(config), config.proxy.max_index_blocks)
    replicated = config.proxy.replicas > 1
    homes = Affinity(index) if replicated else None
    if kind == "conversation":
        given = {name: args[name] for name in _CONVERSATION_ARGS if name in args}
        policy = policies.Conversation(**given, replicated=replicated)
        return Pool(role, workers, policy, PoolOptions(index, homes=homes))
    cap = args.get("load_cap", float("inf")) * args.get("max_batch_size", _MAX_BATCH_SIZE)
    track_routed = args.get("track_routed_blocks", True)
    # Forks are learnt from what was routed. Without them, most prompts would have the same home.
    options = PoolOptions(index, track_routed, cap, homes if track_routed else None)
    if role == "context":
        hold, replicas = config.proxy.hold_prefills, config.proxy.replicas
        return PrefillPool(workers, options, clock, hold=hold, replicas=replicas)
    return Pool(role, workers, policies.CacheAwareGeneration(), options)
