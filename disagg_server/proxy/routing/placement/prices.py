"""What waits, slow streams and evictions cost, all in seconds of time to first token.

The weights were tuned on the first half of the conversations of `scripts/bench routing agents`.
"""

from collections.abc import Callable, Sequence
from math import log

from disagg_server.proxy.routing.placement.working_set import Live

_WORK_WEIGHT = 9.0  # a prefill also delays the prompts behind it
_LONG_DELAY = 10.0  # a delay of so many seconds counts twice, which protects the tail
# A stream whose mean gap is at the target costs `_GAP_SECONDS`. The cost grows as the gap's cube
# up to `_GAP_KNEE` times the target, and slowly from there, since such a stream is late anyway.
_GAP_SECONDS, _GAP_KNEE = 5.0, 1.5
_EVICTION_WEIGHT = 10.0
_TRANSIT_WEIGHT = 0.5  # of a conversation that a context worker holds too
_USABLE_CACHE = 0.85  # the rest holds conversations that have ended
# Short conversations will grow, so a worker's are counted this share of the way to the mean size.
_GROWTH = 0.3
_CROWDING_WEIGHT, _MAX_FILL = 4.0, 1.3


def prefill_price(wait: float, work: float) -> float:
    delay = wait + work
    return delay * (1 + delay / _LONG_DELAY) + _WORK_WEIGHT * work


def gap_price(ratio: float) -> float:
    """Of one stream whose mean gap is `ratio` times the target."""
    if ratio < _GAP_KNEE:
        return _GAP_SECONDS * ratio * ratio * ratio
    return _GAP_SECONDS * _GAP_KNEE**3 * (1 + 3 * log(ratio / _GAP_KNEE))


def eviction_prices(
    lives: Sequence[Live],
    hits: Sequence[int],
    tokens: int,
    capacity: float,
    work: Callable[[int, int], float],
) -> list[float]:
    """For each worker, the prefills that others must repeat if it keeps a prompt of `tokens`.

    The tokens that it adds evict now, and count twice if there is no room for them. The whole
    conversation also crowds the cache for as long as it lives. `work` is `PrefillSpeed.work`.
    """
    counts, sizes, _ = zip(*lives, strict=True)
    # Until a cache has been seen to fill, we take the fullest to be half full.
    room = min(_USABLE_CACHE * capacity, 2 * max(sizes) + tokens + 1)
    mean = sum(sizes) // max(sum(counts), 1)
    evicting = _EVICTION_WEIGHT * work(tokens, 0) / max(tokens, 1)
    crowding = _CROWDING_WEIGHT * tokens * work(mean, 0) / max(mean, 1)
    prices = []
    for (count, live, homed), hit in zip(lives, hits, strict=True):
        added = tokens - hit
        beyond = min(max(live + tokens - room, 0), added)
        share = min(max(homed, _TRANSIT_WEIGHT * live) / room, 1)
        grown = live + _GROWTH * (count * mean - live)
        fill = min((grown + tokens / 2) / room, _MAX_FILL)
        prices.append(evicting * (added + beyond) * share**2 + crowding * fill**4)
    return prices
