"""What the scheduler knows of the workers' room, once there are tenants or latency targets."""

from math import inf

from disagg_server.common.config.models import Config
from disagg_server.common.core.tenant import Tenant
from disagg_server.proxy.routing.lease import Lease
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.scheduling.decode_room import DecodeRoom
from disagg_server.proxy.scheduling.headroom import Headroom
from disagg_server.proxy.scheduling.prefill_room import PrefillRoom
from disagg_server.proxy.scheduling.ticket import Ticket

_ACTIVE_SECONDS = 30.0  # for which a tenant counts as present after its last request
# How full the generation workers' batches may be for a tenant that is alone, and one with rivals.
_FILL_ALONE, _FILL_SHARED = 1.25, 1.05
RECHECK_SECONDS = 0.05


class Capacity:
    """Holds a request back while it would only queue at a worker, where none could pass it."""

    def __init__(self, config: Config, router: Router) -> None:
        self._clock = router.clock
        self._holds_prefills = config.proxy.hold_prefills
        self.prefill = PrefillRoom(router)
        self.decode = DecodeRoom(
            router, declared_batch_size(config, router), config.proxy.itl_target
        )
        self._unrouted = 0
        self._last_tenant: Tenant | None = None
        # A wait at a worker cannot be taken back, so a TTFT target counts as a rival too.
        self._contended_until = inf if config.proxy.ttft_target else -inf
        self._headroom = Headroom()

    def arrived(self, ticket: Ticket) -> None:
        assert ticket.request is not None
        ticket.work = self.prefill.work(ticket.request)
        tenant, until = ticket.tenant, ticket.arrived_at + _ACTIVE_SECONDS
        if self._last_tenant is not None and tenant != self._last_tenant:
            self._contended_until = max(self._contended_until, until)
        self._last_tenant = tenant

    def delay(self, ticket: Ticket, *, contended: bool) -> float:
        """0 if the request may start, and otherwise the seconds after which to ask again."""
        now, priority = self._clock.time(), ticket.tenant.priority
        contended = contended or now < self._contended_until
        headroom = self._headroom.places(priority, now, self.decode.places())
        fill = 1 if headroom else _FILL_SHARED if contended else _FILL_ALONE
        if self.decode.excess(fill) + headroom > 0 and not self._headroom.is_idle:
            return RECHECK_SECONDS
        if not self._holds_prefills:
            return 0.0
        return self.prefill.delay(ticket.work, self._unrouted, contended=contended)

    def expected_wait(self, ticket: Ticket, ahead: float, work_ahead: float) -> float:
        """The seconds that the request would spend in queues, ours and the workers'."""
        assert ticket.request is not None
        prefill = self.prefill.expected_wait(ticket.request, work_ahead)
        return max(prefill, self.decode.expected_wait(ahead))

    def unloaded_ttft(self, ticket: Ticket) -> float:
        return self.prefill.backlog.speed.overhead + ticket.work + self.decode.batch.start_delay

    def started(self, ticket: Ticket) -> None:
        self._headroom.started(ticket.tenant.priority, self._clock.time())
        self._unrouted += 1
        self.decode.started()

    def sent(self, ticket: Ticket, lease: Lease, *, shows_start: bool) -> None:
        self._unrouted -= not ticket.routed
        ticket.routed = True
        if lease.worker.role == "generation":
            self.decode.sent(ticket, lease.worker, shows_start=shows_start)

    def closed(self, ticket: Ticket, output_tokens: int) -> None:
        self._unrouted -= not ticket.routed
        self._headroom.ended(ticket.tenant.priority, self._clock.time())
        self.decode.closed(ticket, output_tokens)


def declared_batch_size(config: Config, router: Router) -> float | None:
    """From SGLang's server info, or from the TensorRT-LLM settings in the config."""
    sizes = [worker.server_info.get("max_running_requests") for worker in router.generation.usable]
    sizes.append(config.generation.worker_args.get("max_batch_size"))
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)
