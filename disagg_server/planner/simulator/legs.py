"""One request's legs on the simulated workers, as the proxy would send them."""

from collections.abc import Callable, Mapping
from functools import partial

from disagg_server.common.core.errors import ApiError, StartupError
from disagg_server.planner.simulator.baselines import Baseline, SimRoutingRequest
from disagg_server.planner.simulator.workers import SimWorker
from disagg_server.planner.trace.model import TraceRequest
from disagg_server.proxy.routing.lease import Lease, Timing
from disagg_server.proxy.routing.prompt import Prompt
from disagg_server.proxy.routing.request import BYTES_PER_TOKEN
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.routing.worker import Worker


class Legs:
    """Routes a request and runs it. A subclass observes it through the `on_` methods."""

    priority = 0
    decodes = True  # if not, it ends with its prefill, unless that is on a generation worker
    on_joined: Callable[[], None] | None = None  # it has a place in a generation worker's batch

    def __init__(
        self,
        number: int,
        request: TraceRequest,
        prompt: Prompt,
        router: Router,
        workers: Mapping[Worker, SimWorker],
    ) -> None:
        """`number` is the request's in the trace."""
        self.number = number
        self.request = request
        self.aborted = False
        self._prompt = prompt
        self._router = router
        self._workers = workers
        self._baseline: Baseline | None = None
        self._lease: Lease | None = None
        self._reserved: Lease | None = None
        self._abort: Callable[[], None] | None = None  # of what it is waiting for

    def on_sent(self, lease: Lease) -> None:
        """A leg has gone to this worker."""

    def on_prefilled(self, cached: int) -> None:
        """Its first token is computed."""

    def on_done(self) -> None:
        """Its last token is."""

    def routing_request(self) -> SimRoutingRequest:
        request = self.request
        return SimRoutingRequest(
            BYTES_PER_TOKEN * request.prompt_tokens,
            self._prompt,
            model=request.model,
            headers=request.headers,
            priority=self.priority,
            traced=request,
        )

    def start(self, *, aggregated: bool) -> None:
        policy = self._router.pool("generation" if aggregated else "context").policy
        if isinstance(policy, Baseline):
            self._baseline = policy
            policy.admit(self.request, partial(self._begin, aggregated))
        else:
            self._begin(aggregated)

    def _begin(self, aggregated: bool) -> None:
        try:
            self._route(aggregated)
        except ApiError as error:
            raise self._refused(error) from None

    def abort(self) -> None:
        """The client has left, or the proxy has taken the request back."""
        self.aborted = True
        if self._abort is not None:
            self._abort()
        for lease in filter(None, (self._lease, self._reserved)):
            lease.release()

    def _route(self, aggregated: bool) -> None:
        router, whole = self._router, aggregated
        if router.filtered:
            router.check_filters(self.routing_request())
        if aggregated and router.placement is not None:
            self._reserved = router.placement.lease(self.routing_request(), whole=True)
        elif aggregated:
            self._reserved = router.generation.lease(self.routing_request())
        elif router.reserves:
            self._reserved, skip_prefill = router.reserve(self.routing_request())
            whole = skip_prefill is not None
        if whole and self._reserved is not None:
            self._prefill(self._reserved)
        elif router.queue is None:
            self._prefill(router.context.lease(self.routing_request()))
        elif withdraw := router.queue.submit(self.routing_request(), self._prefill):
            self._abort = withdraw

    def _prefill(self, lease: Lease | ApiError) -> None:
        if isinstance(lease, ApiError):
            raise self._refused(lease)
        self._lease = lease
        self.on_sent(lease)
        done = partial(self._prefilled, lease, self._router.clock.time())
        self._abort = self._workers[lease.worker].prefill(self.request, done)

    def _prefilled(self, lease: Lease, sent_at: float, cached: int) -> None:
        if self.aborted:
            return
        self.on_prefilled(cached)
        now = self._router.clock.time()
        counts: tuple[int, ...] = (self.request.prompt_tokens, cached)
        if lease is not self._reserved:
            lease.finish(*counts)
            if not self.decodes:
                self._end()
                return
            try:
                lease = self._reserved or self._router.generation.lease(self.routing_request())
            except ApiError as error:
                raise self._refused(error) from None
            self._lease, counts, sent_at = lease, (), now
            self.on_sent(lease)
        done = partial(self._decoded, lease, counts, sent_at, now)
        self._abort = self._workers[lease.worker].batch.add(self.request, done, self.on_joined)

    def _decoded(self, lease: Lease, counts: tuple[int, ...], sent_at: float, since: float) -> None:
        """`counts` are those that the reply reports, if this worker computed the prompt."""
        self._abort = None
        seconds = self._router.clock.time() - since
        lease.timing = Timing(since - sent_at, seconds, self.request.output_tokens)
        lease.finish(*counts)
        self._end()
        self.on_done()

    def _end(self) -> None:
        if self._baseline is not None:
            self._baseline.ended(self.request)

    def _refused(self, error: ApiError) -> StartupError:
        """Latencies that left out the refused requests would flatter the policy, so we stop."""
        return StartupError(
            f"request {self.number} of the trace would get a 503: {error.message} A filter reads "
            "the model and each header from the trace's column of that name."
        )
