"""What a reader tells its owner."""

from typing import Literal, Protocol

from disagg_server.common.core.kv_events import KvEvent

# A later event's number shows it, or a replay finds the last events before a silence.
GapReason = Literal["out_of_sequence", "found_by_replay"]


class Listener(Protocol):
    def apply(self, event: KvEvent) -> None:
        """Take one event.

        A block may be stored twice, or removed without having been stored. A run whose parent
        is unknown must be ignored: it follows lost events, or an image. `adapter` and `salt` are
        reliable only where `parent` is None; other runs have their parent's.
        """

    def gap(self, reason: GapReason) -> None:
        """Events were missed. `Cleared` follows, unless a replay makes up for them."""

    def connected(self, live: bool) -> None:
        """Whether the worker's events are being read. Called on each change; at first, no."""
