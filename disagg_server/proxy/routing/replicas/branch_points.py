"""Finds the first block that sets a prompt apart from other conversations' prompts.

A *branch point* is a prefix that many different blocks have followed, such as a system prompt. The
block after a prompt's deepest branch point is the same in all turns of a conversation. Replicas see
samples of the same traffic, so they learn the same branch points.
"""

from collections import OrderedDict
from collections.abc import Sequence

# What makes a branch point: more branches than edits and regenerated answers give a conversation.
MIN_BRANCHES = 16
_MAX_POINTS, _MAX_PREFIXES = 4096, 16_384


class BranchPoints:
    """The branch points that this replica has learnt from its own traffic, in a bounded LRU."""

    def __init__(self) -> None:
        # Both by the key of a prefix, least recently used first. They are apart so that the many
        # prefixes that are extended only once cannot push out a branch point.
        self._points: OrderedDict[int, None] = OrderedDict()
        self._branches: OrderedDict[int, tuple[int, ...]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._points) + len(self._branches)

    def first_distinctive(self, keys: Sequence[int]) -> int:
        """That block's position, which is `len(keys)` if nothing sets the prompt apart."""
        points = self._points
        deepest = next(filter(points.__contains__, reversed(keys)), None)
        if deepest is None:
            return 0
        points.move_to_end(deepest)
        return keys.index(deepest) + 1

    def learn(self, keys: Sequence[int], known: int) -> None:
        """Record a prompt that shares only its first `known` blocks with earlier ones."""
        if not 0 < known < len(keys) or (prefix := keys[known - 1]) in self._points:
            return
        branches = self._branches.pop(prefix, ())
        if keys[known] not in branches:
            branches += (keys[known],)
        if len(branches) < MIN_BRANCHES:
            self._branches[prefix] = branches
            if len(self._branches) > _MAX_PREFIXES:
                self._branches.popitem(last=False)
        else:
            self._points[prefix] = None
            if len(self._points) > _MAX_POINTS:
                self._points.popitem(last=False)
