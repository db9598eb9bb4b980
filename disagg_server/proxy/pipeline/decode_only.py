"""One leg: a generation worker does all the work."""

from collections.abc import Callable

from disagg_server.common.core.request import Request
from disagg_server.proxy.dialects.base import Leg
from disagg_server.proxy.pipeline.answers import deliver, generated
from disagg_server.proxy.pipeline.dispatcher import LegDispatcher
from disagg_server.proxy.pipeline.leg_router import LegRouter
from disagg_server.proxy.pipeline.relay import Relay
from disagg_server.proxy.pipeline.state import Attempt


class DecodeOnlyFlow:
    """Serves a request that is not split, or one whose dialect has no context leg."""

    def __init__(
        self, router: LegRouter, dispatcher: LegDispatcher, make_leg: Callable[[Request], Leg]
    ) -> None:
        self._router = router
        self._dispatcher = dispatcher
        self._make_leg = make_leg

    async def run(self, attempt: Attempt) -> None:
        lease = self._router.generation_lease(attempt)
        with lease:
            leg = self._make_leg(attempt.state.request)
            call = self._dispatcher.call_generation(attempt, lease, leg, None)
            answer = await generated(attempt, call)
            usage = answer.usage_chunk if isinstance(answer, Relay) else answer
            self._router.computed(lease, call, usage)
        deliver(attempt, answer, None)
