"""Detects gaps, duplicates and restarts from the sequence numbers of a publisher's messages."""

from enum import Enum, auto

REMEMBERED = 128  # messages whose digests are kept


class Order(Enum):
    """How a message relates to those that came before it."""

    FIRST = auto()  # any number will do, since no block has been reported yet
    NEXT = auto()
    DUPLICATE = auto()
    GAP = auto()
    RESTART = auto()


class Cursor:
    """Our position in one publisher's sequence.

    A number that was seen before is a duplicate if its content is the same, and else a restart.
    """

    def __init__(self) -> None:
        self.last: int | None = None
        self._digests: dict[int, int] = {}

    def classify(self, number: int, digest: int, *, overlapping: bool = False) -> Order:
        """With `overlapping`, as after a replay, a message too old to compare is a duplicate."""
        if self.last is None:
            return Order.FIRST
        if number > self.last:
            return Order.NEXT if number == self.last + 1 else Order.GAP
        same = self._digests.get(number, digest if overlapping else None) == digest
        return Order.DUPLICATE if same else Order.RESTART

    def advance(self, number: int, digest: int) -> None:
        self.last = number
        self._digests[number] = digest
        if len(self._digests) > REMEMBERED:
            del self._digests[next(iter(self._digests))]
