"""Splits long or deep JSON a slice at a time, so that other requests get their turns.

A value's end follows from its quotes and brackets alone, and so do its depth and its number of
parts. Any parser that accepts the value agrees with them. So a value that would take too long to
validate is passed on as it is, and the worker refuses it if it is malformed.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from itertools import accumulate

import msgspec
from msgspec import Raw

from disagg_server.common.core.bounded import (
    COUNTED_BYTES,
    MAX_KEYS,
    key_too_long,
    too_complex,
    too_many_keys,
)
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import Fields

TOO_DEEP = "json_too_deep"
# The most lists, objects and strings in a body. Each takes time to scan. No real prompt has more,
# since each would be at least one token.
MAX_PARTS = 1 << 20
# msgspec validates this much in 2 ms or less, whatever its shape.
VALIDATED_BYTES = 1 << 20

_FIRST_SLICE, _SLICE = 256, 16 << 10
# A turn's work, in bytes scanned. A quote or bracket costs as much as several.
_TURN, _MARK = 96 << 10, 8
_SHORT = 2048
_BATCH_BYTES = 256 << 10
_split_at_quotes = re.compile(rb'"(?<!\\")').split
_space = re.compile(rb"[ \t\r\n]*")
_scalar = re.compile(rb"[\w.+-]*")
_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # signed bytes
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_decode_key = msgspec.json.Decoder(str).decode
_validate = msgspec.json.Decoder(Raw).decode


def needs_scan(text: bytes, max_depth: int) -> bool:
    """Whether `text` is long, or has enough opening brackets to be too deep.

    Long text uses `find`, which is memchr and far faster than `count` over long gaps.
    """
    if len(text) < _SHORT:
        return text.count(b"{") + text.count(b"[") > max_depth
    if len(text) > VALIDATED_BYTES:
        return True
    find = text.find
    for bracket in b"{[":
        at = find(bracket)
        while at >= 0:
            max_depth -= 1
            if max_depth < 0:
                return True
            at = find(bracket, at + 1)
    return False


def too_deep() -> ApiError:
    return ApiError(400, "The request body is nested too deeply.", code=TOO_DEEP)


class Scanner:
    """Reads one text. Raises `ApiError` beyond a limit, and one of `BAD_JSON` as msgspec would."""

    def __init__(
        self, text: bytes | memoryview, max_depth: int, max_parts: int = MAX_PARTS
    ) -> None:
        self._text = text
        self._max_depth = max_depth
        self._max_parts = max_parts
        self._marks = 0  # quotes and brackets, so two for each part
        self._work = 0

    async def fields(self) -> Fields:
        """As `split_keys`. The object itself is the first level of depth."""
        text = self._text
        fields: Fields = {}
        at = await self._skip(_space, 0)
        if text[at : at + 1] != b"{":
            raise msgspec.ValidationError("Expected `object`")
        at = await self._after(b"{", at)
        for _ in range(MAX_KEYS):
            if not fields and text[at : at + 1] == b"}":
                break
            end = await self.end_of(self._check(b'"', at), 1)
            if end - at > COUNTED_BYTES:
                raise key_too_long()
            name = _decode_key(text[at:end])
            at = await self._after(b":", end)
            end = await self.end_of(at, 1)
            value = memoryview(text)[at:end]
            if len(value) > VALIDATED_BYTES:
                # Drop long white space before a list's first item, which later checks look at.
                if (
                    text[at] == ord("[")
                    and (first := await self._skip(_space, at + 1)) > at + _SLICE
                ):
                    value = memoryview(b"[" + text[first:end])
                fields[name] = Raw(value)
            else:
                await self._spend(len(value))
                fields[name] = _validated(value, at)
            at = await self._skip(_space, end)
            if text[at : at + 1] == b"}":
                break
            at = await self._after(b",", at)
        else:
            raise too_many_keys()
        if (at := await self._after(b"}", at)) < len(text):
            raise msgspec.DecodeError(f"JSON is malformed: trailing characters (byte {at})")
        return fields

    async def end_of(self, at: int, outer: int = 0) -> int:
        """Where the value that starts `at` ends. `outer` lists and objects are around it."""
        first = self._text[at : at + 1]
        if first not in (b'"', b"[", b"{"):
            return await self._skip(_scalar, at)
        in_string = int(first == b'"')
        if outer + 1 - in_string > self._max_depth:
            raise too_deep()
        self._marks += 2
        return await self._close(at + 1, 1 - in_string, in_string, outer)

    async def batches(self) -> AsyncIterator[tuple[int, bytes]]:
        """Cuts a list between its items. Gives each piece's place, and the piece as a list."""
        text, start = self._text, 1
        last = len(text) - 1
        while start + _BATCH_BYTES < last:
            at, depth, in_string = start, 0, 0
            while at < start + _BATCH_BYTES:
                steps, quotes, length = _read_slice(text[at : min(at + _SLICE, last)], in_string)
                await self._spend(length + _MARK * (len(steps) + quotes))
                at, in_string = at + length, (in_string + quotes) % 2
                depth += sum(memoryview(steps).cast("b"))
            if depth or in_string:
                at = await self._close(at, depth, in_string, 0)
            else:
                at = await self.end_of(await self._skip(_space, at))
            comma = await self._skip(_space, at)
            if text[comma : comma + 1] != b",":
                break
            following = await self._skip(_space, comma + 1)
            if following == last or await self._skip(_space, start) == comma:
                break  # an item is missing, which neither piece alone would show
            yield start, b"[" + text[start:at] + b"]"
            start = following
        yield start, b"[" + text[start:]

    async def _close(self, at: int, depth: int, in_string: int, outer: int) -> int:
        """Where the `depth` lists and objects around `at` end, or else the string around it."""
        text, size, is_near = self._text, _FIRST_SLICE, False
        while at < len(text):
            steps, quotes, length = _read_slice(text[at : at + size], in_string)
            depths = list(accumulate(memoryview(steps).cast("b"), initial=depth))
            await self._spend(_FIRST_SLICE + length + _MARK * (len(steps) + quotes))
            if min(depths) <= 0 if depth else quotes:
                if size == 1:
                    return at + 1
                size, is_near = size // 2, True  # it ends in this slice, so bisect
                continue
            if outer + max(depths) > self._max_depth:
                raise too_deep()
            self._marks += len(steps) + quotes
            if self._marks > 2 * self._max_parts:
                problem = f"The request has more than {self._max_parts} lists, objects and strings."
                raise too_complex(problem)
            at, depth, in_string = at + length, depths[-1], (in_string + quotes) % 2
            size = max(size // 2, 1) if is_near else min(2 * size, _SLICE)
        raise msgspec.DecodeError("Input data was truncated")

    def _check(self, mark: bytes, at: int) -> int:
        if self._text[at : at + 1] != mark:
            raise msgspec.DecodeError(f"JSON is malformed: expected '{mark.decode()}' (byte {at})")
        return at

    async def _after(self, mark: bytes, at: int) -> int:
        """Skip `mark`, and the white space around it."""
        return await self._skip(_space, self._check(mark, await self._skip(_space, at)) + 1)

    async def _skip(self, run: re.Pattern[bytes], at: int) -> int:
        while True:
            found = run.match(self._text, at, at + _SLICE)
            assert found is not None
            if found.end() < at + _SLICE:
                return found.end()
            at += _SLICE
            await self._spend(_MARK * _SLICE)

    async def _spend(self, work: int) -> None:
        """A turn ends before the work that would overfill it."""
        self._work += work
        if self._work > _TURN:
            self._work = work
            await asyncio.sleep(0)


def _read_slice(piece: bytes | memoryview, in_string: int) -> tuple[bytes, int, int]:
    """Its brackets outside strings as steps of depth, its number of quotes, and its length.

    If it ends in an escape, the length includes the byte that is escaped.
    """
    text, length = bytes(piece), len(piece)
    if b"\\" in text:
        text = text.replace(b"\\\\", b"")  # every backslash left escapes what follows it
        length += text.endswith(b"\\")
    pieces = _split_at_quotes(text) if b'"' in text else [text]
    steps = b"".join(pieces[in_string::2]).translate(_AS_STEPS, _NOT_BRACKETS)
    return steps, len(pieces) - 1, length


def _validated(value: memoryview, at: int) -> Raw:
    try:
        return _validate(value)
    except msgspec.DecodeError as error:
        raise msgspec.DecodeError(f"{error}, in the value that starts at byte {at}") from None
