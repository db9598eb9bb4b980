"""Where a numbered message stands in its publisher's sequence."""

from enum import Enum, auto

REMEMBERED = 128


class Order(Enum):
    FIRST = auto()  # whatever its number: nothing was claimed, so nothing can be wrong
    NEXT = auto()
    DUPLICATE = auto()
    GAP = auto()
    RESTART = auto()


class Cursor:
    """A number that goes back is a duplicate only if its content is the same as before."""

    def __init__(self) -> None:
        self.last: int | None = None
        self._digests: dict[int, int] = {}

    def place(self, number: int, digest: int, *, overlapping: bool = False) -> Order:
        """`overlapping`: old messages are expected, so trust those too old to compare."""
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
