"""A chat's bytes with each inline image, sound or file cut down to a digest."""

import asyncio
import re
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest

from disagg_server.common.core.recently_used import RecentlyUsed
from disagg_server.proxy.routing.text_blocks import MAX_BYTES

# Inline media takes the place of this many bytes of text, which is about what it costs to prefill.
_MEDIA_BYTES = 2048
# Past this much of the shrunk chat, the rest is taken to be like it.
_MAX_SCANNED_BYTES = 2 * MAX_BYTES
# Of long media, only this many pieces are hashed.
_SAMPLES, _SAMPLE_BYTES = 8, 2048
# Other requests get a turn after this much searching. A closing quote is far quicker to find.
_TURN_BYTES, _DATA_SLICE = 64 * 1024, 1024 * 1024
_TEXT_SLICE, _KEPT_SLICES = 32 * 1024, 16_384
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


class MediaShrinker:
    """Remembers the slices that had no media, since hashing one is far quicker than a search."""

    def __init__(self) -> None:
        self._plain = RecentlyUsed[bool](_KEPT_SLICES)

    async def shrink(self, chat: memoryview) -> Shrunk:
        pieces: list[bytes | memoryview] = []
        # All before `copied` is in `pieces`, and is `saved` bytes shorter there.
        at = copied = saved = searched = 0
        only_text = True
        while at < len(chat) and at - saved < _MAX_SCANNED_BYTES:
            if searched >= _TURN_BYTES:
                await asyncio.sleep(0)
                searched = 0
            stop = min(at - at % _TEXT_SLICE + _TEXT_SLICE, len(chat))
            is_whole = stop - at == _TEXT_SLICE
            # A match looks one byte back, and may run over the slice's end.
            digest = is_whole and xxh3_64_intdigest(chat[max(at - 1, 0) : stop + _LONGEST_MATCH])
            if is_whole and self._plain.get(digest):
                at = stop
                continue
            found = _find_media(chat, at, stop + _LONGEST_MATCH)
            if found is None or found.start() >= stop:
                if is_whole:
                    self._plain.put(digest, True)
                at, searched = stop, searched + stop - at
                continue
            searched += found.end() - at + _LONGEST_MATCH  # a match costs more than its bytes
            only_text, at = False, found.end()
            if found["part"]:
                continue
            end = await _closing_quote(chat, at)
            if copied - saved < MAX_BYTES:
                pieces += chat[copied:at][:MAX_BYTES], _stand_in(chat[at:end])
            saved += end - at - _MEDIA_BYTES
            searched += _MEDIA_BYTES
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
