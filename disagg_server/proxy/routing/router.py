"""Both pools as a config describes them, and the decision whether a prompt needs a context leg."""

from collections import Counter
from collections.abc import Set
from typing import NamedTuple

from msgspec.structs import replace

from disagg_server.common.clock import Clock
from disagg_server.common.config.models import Config
from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.roles import Role
from disagg_server.proxy.routing.earliest_prefill import EarliestPrefill
from disagg_server.proxy.routing.lease import Lease
from disagg_server.proxy.routing.placement.placement import Placement
from disagg_server.proxy.routing.pool import Pool
from disagg_server.proxy.routing.prefill_queue import PrefillQueue
from disagg_server.proxy.routing.request import RoutingRequest

# A prefill on a generation worker stalls that worker's streams. So a prompt overflows only if it
# would be done in half the time of the context pool, and at least this much sooner.
_MIN_OVERFLOW_GAIN_SECONDS = 0.5


class Reservation(NamedTuple):
    """A generation worker that was picked before the context leg."""

    lease: Lease
    skip_prefill: str | None  # why that worker should compute the prompt itself


class Router:
    """The context pool with its queue, the generation pool, and the decisions that need both."""

    def __init__(
        self,
        config: Config,
        context: Pool,
        generation: Pool,
        clock: Clock,
        *,
        decoders_prefill: bool = True,
    ) -> None:
        """`decoders_prefill` is whether this engine's generation workers can compute a prompt."""
        self.context = context
        self.generation = generation
        self.queue: PrefillQueue | None = None  # only where the policy times prefills
        if isinstance(context.policy, EarliestPrefill):
            hold = config.proxy.hold_prefills
            self.queue = PrefillQueue(context, context.policy, clock, hold=hold)
        self.pairs = generation.pairs = context.pairs
        context.partners, generation.partners = generation, context
        sections = ((context, config.context), (generation, config.generation))
        self.fed_by_events = [pool for pool, section in sections if section.router.reads_kv_events]
        self.filtered = [pool for pool in (context, generation) if pool.plugins.filters]
        self.skipped: Counter[str] = Counter()  # prefills, by reason
        conditional = config.conditional_disagg_config
        self._max_local = conditional.max_local_prefill_length if conditional else None
        self._overflow = config.proxy.overflow_prefills
        self.placement: Placement | None = None
        if config.proxy.local_prefill == "auto" and self.queue is not None:
            self.placement = Placement(
                config, context, generation, self.queue, clock, decoders_prefill=decoders_prefill
            )
        self.reserves = self._max_local is not None or self._overflow or bool(self.placement)
        self.legs_overlap = False  # the dialect starts both legs together
        self.clock = clock

    @property
    def queued(self) -> int:
        """How many prompts wait for a context worker."""
        return 0 if self.queue is None else self.queue.queued

    @property
    def inbound_at_peers(self) -> int:
        """How many of other processes' requests have started, and lack a generation worker."""
        if self.reserves or self.legs_overlap:
            return 0
        return self.context.mirrored + (0 if self.queue is None else self.queue.queued_at_peers)

    def pool(self, role: Role) -> Pool:
        return self.context if role == "context" else self.generation

    def lacks_context(self, failed: Set[Address]) -> bool:
        """Whether a request that these workers have failed must be served with no context leg."""
        return self.context.optional and not self.context.has_other_than(failed)

    def check_filters(self, request: RoutingRequest) -> None:
        """Raise a 503 if the filters of either pool refuse the request. Call it before any leg.

        A request must not get past the context filters by skipping its context leg. And a prefill
        that no generation worker may collect would hold its KV until that expires.
        """
        for pool in self.filtered:
            if pool.workers:
                pool.match(request)
                pool.plugins.keep(request, pool.usable or pool.workers)

    def reserve(self, request: RoutingRequest) -> Reservation:
        """Pick the generation worker first, and decide whether it computes the prompt itself."""
        lease = (self.placement or self.generation).lease(request)
        reason = None
        if request.prefills_locally:
            reason = "auto"
        elif self._max_local is not None and 0 < lease.hit >= request.tokens - self._max_local:
            reason = "cached"
        elif self._overflow:
            try:
                reason = "overflow" if self._overflows(lease) else None
            except ApiError:  # a context filter has refused the request
                lease.release()
                raise
        if reason:
            self.skipped[reason] += 1
        return Reservation(lease, reason)

    def _overflows(self, lease: Lease) -> bool:
        queue, request = self.queue, lease.request
        if queue is None or queue.backlog.concurrency is None:
            return False
        now = self.clock.time()
        start = max(lease.worker.prefilling_until, now)
        local = start - now + queue.backlog.speed.work(request.tokens, lease.hit)
        remote = queue.expected_seconds(replace(request, matches={}, affinity=None))
        if remote - local < max(local, _MIN_OVERFLOW_GAIN_SECONDS):
            return False
        lease.worker.prefilling_until = now + local
        return True
