"""What the health checks see of real requests. The pipeline fills it in."""

from math import inf
from typing import Protocol

from disagg_server.proxy.routing.pairs import Pair
from disagg_server.proxy.routing.worker import Worker

# A request that was moved for getting no answer gets this many times as long on its next worker.
# So one that is slow everywhere finishes in the end, and one that met two hung workers moves on.
_PATIENCE_GROWTH = 4


class PendingCall(Protocol):
    """A leg that is waiting for its worker."""

    worker: Worker
    size: int  # of its body, in bytes

    @property
    def streams(self) -> bool: ...

    @property
    def started_at(self) -> float | None:
        """None for an auxiliary call, which no client waits for."""

    @property
    def pair(self) -> Pair | None:
        """Both workers of its hand-off, if it is the generation leg of one."""

    @property
    def has_output(self) -> bool: ...

    @property
    def moves(self) -> int:
        """How often its request has been moved by `presume_hung`."""

    def silence(self, now: float) -> float | None:
        """Seconds since the health sweep last saw new output on this stream. None before any."""

    def give_up(self, why: str) -> None:
        """Fail as stalled, if the request can carry on elsewhere. Otherwise waiting is better."""

    def presume_hung(self, why: str, *, transfer: bool = False) -> None:
        """As `give_up`, for a worker, or a KV `transfer`, that may only be slow."""


class Traffic:
    """The real requests of one worker."""

    __slots__ = ("answers", "broken_at", "calls")

    def __init__(self) -> None:
        self.calls: set[PendingCall] = set()
        self.answers = 0  # replies, and sweeps that saw a stream grow
        self.broken_at = inf  # when a call first broke, unless a good probe has followed


def patience(call: PendingCall) -> float:
    """The factor by which this call's wait may exceed the limit for a hang."""
    return float(_PATIENCE_GROWTH**call.moves)
