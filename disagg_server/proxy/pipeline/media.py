"""A chat's bytes with each inline image, sound or file cut down to a digest."""

import asyncio
import re
from typing import NamedTuple

from xxhash import xxh3_64

from disagg_server.proxy.routing.prompt import MAX_BYTES

# Inline media takes the place of this many bytes of text, which is about what it costs to prefill.
_MEDIA_BYTES = 2048
# Past this much of the shrunk chat, the rest is taken to be like it.
_MAX_SCANNED_BYTES = 4 * MAX_BYTES
# Of long media, only this many pieces are hashed.
_SAMPLES, _SAMPLE_BYTES = 8, 2048
# Other requests get a turn after this much searching. A closing quote is far quicker to find.
_TEXT_SLICE, _DATA_SLICE = 64 * 1024, 1024 * 1024
_LONGEST_MATCH = 256

# A quote inside a JSON string is escaped, so text that only quotes these does not match.
_find_media = re.compile(
    rb'"(?<!\\")(?:'
    rb'data:[^",]{0,128};base64,'
    rb'|(?:data|file_data|(?:image|video|audio)_embeds)"\s{0,32}:\s{0,32}"(?=[\w+/\\]{16})'
    rb'|(?P<part>(?:image|video|audio)_(?:url|embeds)|input_audio|file_id)"'
    rb")"
).search
_find_quote = re.compile(rb'"').search


class Shrunk(NamedTuple):
    """The start of a chat whose inline media have been replaced by digests."""

    head: memoryview
    size: int  # of the whole chat, shrunk
    only_text: bool  # known to have no media, inline or linked


async def shrink_media(chat: memoryview) -> Shrunk:
    pieces: list[bytes | memoryview] = []
    at = copied = saved = 0  # all before `copied` is in `pieces`, and `saved` bytes shorter there
    only_text, turn_ends = True, _TEXT_SLICE
    while at < len(chat) and at - saved < _MAX_SCANNED_BYTES:
        if at >= turn_ends:
            await asyncio.sleep(0)
            turn_ends = at + _TEXT_SLICE
        found = _find_media(chat, at, turn_ends + _LONGEST_MATCH)
        if found is None or found.start() >= turn_ends:
            at = min(turn_ends, len(chat))
            continue
        only_text, at = False, found.end()
        turn_ends -= _LONGEST_MATCH  # a match costs more than its bytes
        if found["part"]:
            continue
        end = await _closing_quote(chat, at)
        if copied - saved < MAX_BYTES:
            pieces += chat[copied:at][:MAX_BYTES], _stand_in(chat[at:end])
        saved += end - at - _MEDIA_BYTES
        at = copied = end
    size = len(chat) * (at - saved) // max(at, 1)
    head = memoryview(b"".join((*pieces, chat[copied:][:MAX_BYTES]))) if pieces else chat
    return Shrunk(head, size, only_text and at == len(chat))


async def _closing_quote(chat: memoryview, start: int) -> int:
    for at in range(start, len(chat), _DATA_SLICE):
        if found := _find_quote(chat, at, at + _DATA_SLICE):
            return found.start()
        await asyncio.sleep(0)
    return len(chat)


def _stand_in(data: memoryview) -> bytes:
    """Media that differs only between the samples is taken for the same, which costs a miss."""
    state = xxh3_64(seed=len(data))
    if len(data) <= _SAMPLES * _SAMPLE_BYTES:
        state.update(data)
    else:
        for sample in range(_SAMPLES):
            start = (len(data) - _SAMPLE_BYTES) * sample // (_SAMPLES - 1)
            state.update(data[start : start + _SAMPLE_BYTES])
    digest = state.digest()
    return digest * (_MEDIA_BYTES // len(digest))
