"""The interface through which a reader delivers KV events."""

from typing import Literal, Protocol

from disagg_server.common.core.kv_events import KvEvent

# How a loss was noticed: by a later event's number, or by a replay while the publisher was idle.
GapReason = Literal["out_of_sequence", "found_by_replay"]


class Listener(Protocol):
    """Receives one worker's KV events, and changes in the state of their reader."""

    def apply(self, event: KvEvent) -> None:
        """Take one event.

        A block may be stored twice, or removed without having been stored. Ignore stored blocks
        whose parent is unknown: they follow lost events, or an image. `adapter` and `salt` are
        reliable only where `parent` is None; other blocks inherit their parent's.
        """

    def of_rank(self, rank: int) -> "Listener":
        """A listener for one rank's cache. This one's `Cleared` is for every rank."""

    def gap(self, reason: GapReason) -> None:
        """Events were missed. `Cleared` follows, unless a replay makes up for them."""

    def connected(self, live: bool) -> None:
        """Called when reading starts or stops. Until the first call, events are not being read."""
