"""Guessing which known name a misspelt one was meant to be."""

from collections.abc import Iterable
from difflib import SequenceMatcher


def near_miss(word: str, known: Iterable[str]) -> str | None:
    """The known name that is a slip or two of the finger from `word`, if there is one.

    This counts edits. A similarity ratio would take `moe_tensor_parallel_size`, a real worker
    argument, for a misspelling of `tensor_parallel_size`.
    """
    plain = word.strip().lower().replace("-", "_")
    best = min(known, key=lambda name: _edits(plain, name), default=None)
    if best is not None and _edits(plain, best) <= (1 if len(best) <= 6 else 2):
        return best
    return None


def _edits(a: str, b: str) -> int:
    shared = sum(block.size for block in SequenceMatcher(None, a, b).get_matching_blocks())
    return max(len(a), len(b)) - shared
