"""What a recording keeps of a prompt: a few of routing's hashes."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cache

from disagg_server.common.core.recording import HASHED_TOKENS
from disagg_server.proxy.routing.prompt import Prompt
from disagg_server.proxy.routing.text_blocks import EDGES
from disagg_server.proxy.telemetry.record import PromptOutline

_HASHED_BYTES = 4 * HASHED_TOKENS


def outline(prompt: Prompt, conversation: str | None) -> PromptOutline:
    if prompt.block_tokens:
        stride = max(HASHED_TOKENS // prompt.block_tokens, 1)
        keys = prompt.keys[stride - 1 :: stride]
        share = len(keys) * stride * prompt.block_tokens / max(prompt.tokens, 1)
    else:
        places = _text_places()
        keys = [prompt.keys[n] for n in places[: bisect_right(places, len(prompt.keys) - 1)]]
        share = len(keys) * _HASHED_BYTES / max(prompt.text_bytes, 1)
    return PromptOutline(prompt.tokens, keys, share, conversation)


@cache
def _text_places() -> Sequence[int]:
    """Of the keys that end at a multiple of `_HASHED_BYTES`. Blocks of text differ in length."""
    return [n for n, end in enumerate(EDGES[1:]) if not end % _HASHED_BYTES]
