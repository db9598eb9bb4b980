"""Where prompts part ways, so that each can be named by the first block that sets it apart.

A *fork* is a prefix that many different blocks have followed, such as a system prompt. A prompt's
*anchor* is its first block after its deepest fork. All turns of a conversation share one anchor.
Replicas see samples of the same traffic, so they come to know the same forks.
"""

from collections import OrderedDict
from collections.abc import Sequence

# More than a conversation gets from edits and regenerated answers.
FORK_BRANCHES = 16
_MAX_FORKS, _MAX_PREFIXES = 4096, 16_384


class BranchPoints:
    def __init__(self) -> None:
        # Both by the key of a prefix, least recently used first. They are apart so that the many
        # prefixes that are extended only once cannot push out a fork.
        self._forks: OrderedDict[int, None] = OrderedDict()
        self._branches: OrderedDict[int, tuple[int, ...]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._forks) + len(self._branches)

    def anchor(self, keys: Sequence[int]) -> int:
        """Its position, which is `len(keys)` if nothing sets the prompt apart."""
        forks = self._forks
        deepest = next(filter(forks.__contains__, reversed(keys)), None)
        if deepest is None:
            return 0
        forks.move_to_end(deepest)
        return keys.index(deepest) + 1

    def learn(self, keys: Sequence[int], known: int) -> None:
        """The prompt leaves all earlier ones after `known` blocks."""
        if not 0 < known < len(keys) or (prefix := keys[known - 1]) in self._forks:
            return
        branches = self._branches.pop(prefix, ())
        if keys[known] not in branches:
            branches += (keys[known],)
        if len(branches) < FORK_BRANCHES:
            self._branches[prefix] = branches
            if len(self._branches) > _MAX_PREFIXES:
                self._branches.popitem(last=False)
        else:
            self._forks[prefix] = None
            if len(self._forks) > _MAX_FORKS:
                self._forks.popitem(last=False)
