"""Cuts a text into blocks, and gives each a key that stands for all the text up to its end.

A block is about a sixteenth of the text before it. So even a short chat has blocks, a long one has
few, and a cache hit is never underestimated by much.
"""

from array import array
from itertools import pairwise

from xxhash import xxh3_64_intdigest

from disagg_server.common.core.recently_used import RecentlyUsed

# Python keeps an integer of up to 60 bits in 32 bytes, and a longer one in 48.
KEY_MASK = (1 << 60) - 1
# Only this much of a text is indexed, which bounds what one prompt can cost the event loop.
MAX_BYTES = 2 << 20

_SMALLEST, _LARGEST = 64, 2048
_SEGMENT_BYTES = 16 * _LARGEST
_KEPT_SEGMENTS = 16_384  # 512 MB of text, in about 7 MB


def _edges() -> list[int]:
    edges, size = [0], _SMALLEST
    while edges[-1] < MAX_BYTES:
        if size < _LARGEST and edges[-1] == 32 * size:
            size *= 2
        edges.append(edges[-1] + size)
    return edges


# The bytes in the first n blocks.
EDGES = _edges()
_BLOCKS = [slice(*each) for each in pairwise(EDGES)]
_SEGMENTS = list(pairwise(n for n, edge in enumerate(EDGES) if not edge % _SEGMENT_BYTES))


class TextHasher:
    """Each turn of a conversation repeats the last, so the keys of long segments are remembered."""

    def __init__(self) -> None:
        self._segments = RecentlyUsed["array[int]"](_KEPT_SEGMENTS)

    def keys(self, text: memoryview, root: int) -> list[int]:
        """One for each whole block. `root` stands for what comes before the text."""
        keys: list[int] = []
        key, size = root, len(text)
        for first, last in _SEGMENTS:
            if EDGES[last] > size:
                for block in _BLOCKS[first:last]:
                    if block.stop > size:
                        break
                    keys.append(key := xxh3_64_intdigest(text[block], key) & KEY_MASK)
                break
            digest = xxh3_64_intdigest(text[EDGES[first] : EDGES[last]], key)
            if (known := self._segments.get(digest)) is None:
                blocks = _BLOCKS[first:last]
                new = [key := xxh3_64_intdigest(text[block], key) & KEY_MASK for block in blocks]
                self._segments.put(digest, known := array("q", new))
            keys += known
            key = known[-1]
        return keys
