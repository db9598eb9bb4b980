"""The workers of one model and revision, with all the state that routing learns about them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from disagg_server.common.background import Background
from disagg_server.common.clock import Clock
from disagg_server.common.config.models import Config
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.roles import ROLES, Role
from disagg_server.common.net.upstream.exchange import Transport
from disagg_server.proxy.dialects.base import ConcurrentDialect
from disagg_server.proxy.dialects.choose import make_dialect
from disagg_server.proxy.health.monitor import Host, Monitor
from disagg_server.proxy.health.worker_health import WorkerHealth
from disagg_server.proxy.membership.desired import minimal_workers
from disagg_server.proxy.membership.messages import PoolId, WorkerStatus
from disagg_server.proxy.models.members import Members
from disagg_server.proxy.pipeline.parts import Slots
from disagg_server.proxy.pipeline.pipeline import RequestPipeline
from disagg_server.proxy.pipeline.poison.quarantine import Quarantine
from disagg_server.proxy.pipeline.prompts import PromptReader
from disagg_server.proxy.pipeline.retry_loop import RetryLoop
from disagg_server.proxy.rebalancing.meter import Meter
from disagg_server.proxy.routing.plugins import Plugins
from disagg_server.proxy.routing.registry import block_tokens, make_pool
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.scheduling.scheduler import Scheduler


@dataclass(frozen=True)
class Shared:
    """The parts of a serving process that all its pools use."""

    config: Config
    transport: Transport
    host: Host
    plugins: Mapping[Role, Plugins]
    slots: Slots
    quarantine: Quarantine
    redact: Callable[[ApiError], None]
    background: Background
    clock: Clock


class ModelPool:
    """A context and a generation pool, with their dialect, health checks and request pipeline."""

    def __init__(
        self,
        id: PoolId,
        names: frozenset[str],
        shared: Shared,
        on_health: Callable[["ModelPool", WorkerHealth], None],
        on_empty: Callable[["ModelPool"], None],
    ) -> None:
        config, clock, transport = shared.config, shared.clock, shared.transport
        self.id = id
        self.dialect = make_dialect(id.dialect, config, names)
        context, generation = (
            make_pool(config, role, (), clock, plugins=shared.plugins[role]) for role in ROLES
        )
        self.router = Router(
            config, context, generation, clock, decoders_prefill=self.dialect.decoders_prefill
        )
        self.scheduler = Scheduler(config, self.router)
        self.router.legs_overlap = overlap = isinstance(self.dialect, ConcurrentDialect)
        self.meter = Meter(self.router, self.scheduler, block_tokens(config), legs_overlap=overlap)
        indexed = context.index is not None or generation.index is not None
        recorded = bool(config.proxy.record_dir)
        self.prompts = PromptReader(block_tokens(config)) if indexed or recorded else None
        self.health = Monitor(
            config.proxy,
            transport,
            self.dialect,
            shared.host,
            partial(on_health, self),
            self.router.pairs,
            clock,
        )
        retry_loop = RetryLoop(
            config,
            dialect=self.dialect,
            transport=transport,
            router=self.router,
            scheduler=self.scheduler,
            prompts=self.prompts if indexed else None,
            monitor=self.health,
            redact=shared.redact,
            background=shared.background,
            clock=clock,
        )
        self.pipeline = RequestPipeline(
            config.proxy,
            dialect=self.dialect,
            retry_loop=retry_loop,
            scheduler=self.scheduler,
            prompts=self.prompts if indexed else None,
            recorded_prompts=self.prompts if recorded else None,
            monitor=self.health,
            slots=shared.slots,
            quarantine=shared.quarantine,
            clock=clock,
        )
        self.members = Members(self.router, self.health, partial(on_empty, self))
        self._config = config
        self._minimal = minimal_workers(config)
        self._statuses: Sequence[WorkerStatus] = ()

    def update(self, statuses: Sequence[WorkerStatus], fleet: Mapping[Role, int]) -> None:
        """`fleet` counts each role's ranks over all pools, which share `max_index_blocks`."""
        resized = False
        for role in ROLES:
            if (index := self.router.pool(role).index) is not None:
                own = sum(one.ranks for one in statuses if one.role == role)
                share = self._config.proxy.max_index_blocks * own // max(fleet[role], 1)
                resized, index.max_blocks = resized or share != index.max_blocks, share
        if statuses == self._statuses and not resized:
            return
        self._statuses = statuses
        self.router.context.optional = self._config.context_is_optional and all(
            self.dialect.serves_whole(one.server_info) for one in statuses
        )
        self.members.update(statuses)

    def needed(self, role: Role) -> int:
        """How many healthy workers this role needs, over all revisions of the model."""
        return 0 if self.router.pool(role).optional else self._minimal[role]

    def serves(self, model: str | None = None) -> bool:
        """Whether each role has a healthy worker, and one that lists `model` if that is given."""
        for pool in (self.router.context, self.router.generation):
            if not pool.usable:
                if self.needed(pool.role):
                    return False
            elif model is not None and not any(model in each.listed for each in pool.usable):
                return False
        return True

    async def close(self) -> None:
        self.members.close()
        await self.health.close()
        if self.prompts is not None:
            self.prompts.close()
