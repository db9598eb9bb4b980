"""Chooses the revision of a model that serves a request."""

import math
import random
import re
from collections.abc import Iterable, Mapping, Sequence

from xxhash import xxh3_64, xxh3_64_intdigest

from disagg_server.common.core.bounded import split_items
from disagg_server.common.core.fields import BAD_JSON
from disagg_server.common.core.request import Request, conversation_id
from disagg_server.common.core.roles import ROLES
from disagg_server.proxy.models.pool import ModelPool

_MAX_MESSAGES = 1 << 16
# Quotes inside a message's text are escaped, so only its role can match.
_is_user = re.compile(rb'"role"\s*:\s*"user"').search


def choose_revision(
    pools: Sequence[ModelPool], weights: Mapping[str, float], key: int | None
) -> ModelPool:
    """Weighted rendezvous hashing: a change of weights moves as few conversations as it can.

    `key` stands for the conversation. With none, the request is drawn at random.
    """
    shares = [weights.get(pool.id.revision, 0.0) for pool in pools]
    if not any(shares):
        shares = _capacities(pools)
    seed = random.getrandbits(64) if key is None else key

    def score(pool: ModelPool, share: float) -> float:
        uniform = (xxh3_64_intdigest(pool.id.revision.encode(), seed) // 2**12 + 0.5) / 2**52
        return share / -math.log(uniform)

    scores = list(map(score, pools, shares))
    return pools[scores.index(max(scores))]


def conversation_key(request: Request, headers: Iterable[tuple[bytes, bytes]]) -> int | None:
    """A number that all turns of a conversation share: from its id, or else from its opening."""
    if name := request.conversation or conversation_id(request.fields, dict(headers)):
        return xxh3_64_intdigest(name.encode(errors="replace"))
    if not request.chat:
        return None
    try:
        messages = split_items(request.fields["messages"], _MAX_MESSAGES)
    except BAD_JSON:
        return None
    # Many conversations share a system prompt, so the first user message is included.
    opening = xxh3_64()
    for message in messages or ():
        opening.update(message)
        if _is_user(message):
            break
    return opening.intdigest()


def _capacities(pools: Sequence[ModelPool]) -> list[float]:
    """Each revision's share of the workers, in the role in which that share is smaller."""
    shares = [math.inf] * len(pools)
    for role in ROLES:
        counts = [len(pool.router.pool(role).usable) for pool in pools]
        if all(counts):
            shares = [min(s, n / sum(counts)) for s, n in zip(shares, counts, strict=True)]
    return [1.0 if math.isinf(share) else share for share in shares]
