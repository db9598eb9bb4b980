"""Which workers hold each block, as a bit for each worker, so that one walk matches them all."""

from collections.abc import Iterable, Iterator, Sequence

# A dict of a million keys takes tens of milliseconds to grow. Many small ones never pause.
_SHARD_MASK = 255


class Holders:
    """A map from a block's key to a bit mask of the workers that hold it."""

    def __init__(self) -> None:
        self._shards: list[dict[int, int]] = [{} for _ in range(_SHARD_MASK + 1)]

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    def add(self, keys: Iterable[int], bit: int) -> list[int]:
        """Returns the keys that the worker did not hold already."""
        shards, added = self._shards, []
        for key in keys:
            shard = shards[key & _SHARD_MASK]
            held = shard.get(key)
            if held is None:
                shard[key] = bit  # shares one int object; `0 | bit` would allocate one per key
            elif held & bit:
                continue
            else:
                shard[key] = held | bit
            added.append(key)
        return added

    def remove(self, keys: Iterable[int], bit: int) -> None:
        shards = self._shards
        for key in keys:
            shard = shards[key & _SHARD_MASK]
            held = shard.pop(key, bit)
            if held != bit:
                shard[key] = held & ~bit

    def depth(self, keys: Sequence[int], bit: int) -> int:
        """How many leading keys one worker holds."""
        shards = self._shards
        for depth, key in enumerate(keys):
            if not shards[key & _SHARD_MASK].get(key, 0) & bit:
                return depth
        return len(keys)

    def depths(self, keys: Sequence[int], bits: int) -> Iterator[tuple[int, int]]:
        """Splits the workers in `bits` by how many leading keys they hold: (mask, count) pairs."""
        shards, last = self._shards, None
        for depth, key in enumerate(keys):
            held = shards[key & _SHARD_MASK].get(key, 0)
            if held is not last:
                last = held
                if depth and (stopped := bits & ~held):
                    yield stopped, depth
                bits &= held
                if not bits:
                    return
        if keys:
            yield bits, len(keys)
