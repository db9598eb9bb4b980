"""Decodes, walks and encodes a long list in batches, so that other requests get their turns."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from io import BytesIO
from typing import Any, TypeVar

from msgspec import DecodeError, Raw

from disagg_server.common.core.fields import encode
from disagg_server.common.core.scanner import VALIDATED_BYTES, Scanner

T = TypeVar("T")

_BATCH_ITEMS = 512  # translating as many messages takes about 1 ms
_replace_index = re.compile(r"(?<=`\$\[)\d+").sub
_replace_byte = re.compile(r"(?<=\(byte )\d+").sub


async def decode_list(text: Raw | bytes, decode: Callable[[Any], list[T]]) -> list[T]:
    """As `decode(text)`, for a value whose brackets are known to be balanced."""
    if len(text) <= VALIDATED_BYTES or memoryview(text)[0] != ord("["):
        return decode(text)
    items: list[T] = []
    async for at, batch in Scanner(memoryview(text), max_depth=len(text)).batches():
        try:
            items += decode(batch)
        except DecodeError as error:
            raise _moved(error, len(items), at - 1) from None
        await asyncio.sleep(0)
    return items


async def enumerate_list(items: Iterable[T], start: int = 0) -> AsyncIterator[tuple[int, T]]:
    """As `enumerate`."""
    for count, item in enumerate(items):
        if count and not count % _BATCH_ITEMS:
            await asyncio.sleep(0)
        yield start + count, item


async def encode_list(items: Sequence[Any]) -> bytes:
    """As `encode`."""
    if len(items) <= _BATCH_ITEMS:
        return encode(items)
    text = BytesIO()
    for start in range(0, len(items), _BATCH_ITEMS):
        await asyncio.sleep(0)
        text.write(b"," if start else b"[")
        text.write(memoryview(encode(items[start : start + _BATCH_ITEMS]))[1:-1])
    text.write(b"]")
    return text.getvalue()


def _moved(error: DecodeError, items: int, size: int) -> DecodeError:
    """The error of a batch, with its place in the whole list. `items` and `size` come before it."""
    problem = _replace_index(lambda index: str(int(index[0]) + items), str(error))
    return type(error)(_replace_byte(lambda at: f"{int(at[0]) + size} of the list", problem))
