"""One leg: a generation worker does all the work."""

from collections.abc import Callable

from disagg_server.common.core.request import Request
from disagg_server.proxy.dialects.base import Dialect, Leg
from disagg_server.proxy.pipeline.answers import deliver, generated
from disagg_server.proxy.pipeline.dispatcher import LegDispatcher
from disagg_server.proxy.pipeline.leg_router import LegRouter
from disagg_server.proxy.pipeline.relay import Relay
from disagg_server.proxy.pipeline.state import Attempt, RequestState
from disagg_server.proxy.routing.worker import Worker


def _as_it_is(request: Request) -> Leg:
    return Leg(request.path, request.fields)


class DecodeOnlyFlow:
    """Serves a request that is not split, or one whose dialect has no context leg."""

    def __init__(
        self,
        router: LegRouter,
        dispatcher: LegDispatcher,
        make_leg: Callable[[Request], Leg] = _as_it_is,
    ) -> None:
        self._router = router
        self._dispatcher = dispatcher
        self._make_leg = make_leg

    async def run(self, attempt: Attempt) -> None:
        lease = self._router.generation_lease(attempt)
        with lease:
            leg = self._leg(attempt.state, lease.worker)
            call = self._dispatcher.call_generation(attempt, lease, leg, None)
            answer = await generated(attempt, call)
            usage = answer.usage_chunk if isinstance(answer, Relay) else answer
            self._router.decoded(lease, call)
            self._router.computed(lease, call, usage)
        deliver(attempt, answer, None)

    def _leg(self, state: RequestState, worker: Worker) -> Leg:
        return self._make_leg(state.request)


class AggregatedFlow(DecodeOnlyFlow):
    """Serves every request whole, where there is no context worker. Its streams can be resumed."""

    def __init__(self, router: LegRouter, dispatcher: LegDispatcher, dialect: Dialect) -> None:
        super().__init__(router, dispatcher)
        self._dialect = dialect

    async def run(self, attempt: Attempt) -> None:
        state = attempt.state
        state.note("skipped_prefill", "aggregated", "context")
        if state.resumption is not None:
            state.request = await state.resumption.limited_without_context_leg(state.request)
        await super().run(attempt)

    def _leg(self, state: RequestState, worker: Worker) -> Leg:
        leg = super()._leg(state, worker)
        return self._dialect.asking_for_prompt_ids(leg, worker) if state.is_auxiliary else leg
