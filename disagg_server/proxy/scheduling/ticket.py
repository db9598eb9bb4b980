"""One client request, as the scheduler sees it."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.tenant import Tenant
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.worker import Worker


class GenerationLeg(NamedTuple):
    """A request's latest generation leg, and its worker's state when that was sent."""

    worker: Worker
    sent_at: float
    load: int  # the worker's requests, this one included
    ended: int  # how many legs had ever ended on the worker
    shows_start: bool  # its first output comes as soon as it has a place in the batch


class Ticket(Struct, eq=False):
    """A request's place in the queue, and then its progress. Times are None until they happen."""

    tenant: Tenant
    arrived_at: float
    # Ends the request with this error. It may be called until the request has output.
    refuse: Callable[[ApiError], object]
    wake: Callable[[], object] | None = None  # set it while the ticket is queued

    started_at: float | None = None
    output_at: float | None = None  # when a stream's output showed that it is being decoded
    refused: bool = False
    whole: "Ticket | None" = None  # set if this is one of its samples or prompts

    # The rest is kept only while the scheduler models the workers.
    request: RoutingRequest | None = None
    work: float = 0.0  # the predicted seconds of prefill
    charged: float = 0.0  # in tokens, at its start
    accrued: float = 0.0  # the running total of `Shares` then
    routed: bool = False  # a leg has been sent
    generation: GenerationLeg | None = None


class Usage(NamedTuple):
    """What a request turned out to cost. The prompt's counts are None if no worker gave them."""

    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int
