"""The ids of a prompt's blocks."""

from collections.abc import Hashable, Iterable


class BlockIds:
    """Renumbers blocks by their whole prefix: the same block after another is no cache hit."""

    def __init__(self) -> None:
        self._ids: dict[tuple[int, Hashable], int] = {}

    def __len__(self) -> int:
        return len(self._ids)

    def of(self, names: Iterable[Hashable], parent: int = -1) -> tuple[int, ...]:
        """`parent` is the id of the block before them, if they do not start the prompt."""
        ids = self._ids
        return tuple([parent := ids.setdefault((parent, name), len(ids)) for name in names])


def fits(blocks: int, tokens: int, size: int) -> bool:
    """A last block that is not full may have an id or not."""
    return not blocks or tokens // size <= blocks <= -(-tokens // size)
