"""Splitting a client's JSON within limits.

Skipping JSON is cheap, but each key or item that becomes a Python object costs as much as a hundred
bytes of text. These functions stop at their limit, before the rest is built.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import astuple

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import Fields, split_array, split_object, value

TOO_COMPLEX = "json_too_complex"

MAX_KEYS = 1024
# JSON up to this size is quick to parse, whatever its shape.
SMALL_BYTES = 16 << 10
# Keys are counted during parsing only above this size, since counting costs a few microseconds.
COUNTED_BYTES = 256 << 10


def too_complex(problem: str, param: str | None = None) -> ApiError:
    return ApiError(400, problem, param=param, code=TOO_COMPLEX)


def small_value(fields: Mapping[str, Any], name: str) -> Any:
    """As `value`, but a field larger than `SMALL_BYTES` stays `Raw`."""
    found = fields.get(name)
    return found if type(found) is Raw and len(found) > SMALL_BYTES else value(fields, name)


def may_have_more_values(text: Raw, limit: int) -> bool:
    """Whether `text` may hold more than `limit` values, judged by its commas and brackets.

    Those inside strings are counted too, so this can overestimate.
    """
    return len(text) > limit and sum(map(bytes(text).count, b",[{")) > limit


class _Key(str):
    """A key type that msgspec does not know, so that it calls our hook for each key."""


def split_keys(text: bytes | Raw, limit: int = MAX_KEYS) -> Fields:
    """As `split_object`, but raises `ApiError` for more than `limit` keys, or a very long one."""
    if len(text) <= COUNTED_BYTES:
        fields = split_object(text)
        if len(fields) > limit:
            raise too_many_keys()
        return fields

    def count(_: type, key: str) -> _Key:
        nonlocal limit
        limit -= 1
        if limit < 0:
            raise too_many_keys()
        if len(key) > COUNTED_BYTES:
            raise key_too_long()
        return _Key(key)

    found = msgspec.json.decode(text, type=dict[_Key, Raw], dec_hook=count)
    return {str(key): raw for key, raw in found.items()}


def too_many_keys() -> ApiError:
    return too_complex(f"The request has more than {MAX_KEYS} fields.")


def key_too_long() -> ApiError:
    return too_complex(f"The request has a key of more than {COUNTED_BYTES} characters.")


def split_items(text: Raw, limit: int) -> list[Raw] | None:
    """As `split_array`, but None for a list of more than `limit` items."""
    if len(text) <= max(SMALL_BYTES, 2 * limit):
        items = split_array(text)
    else:
        items = list(filter(None, astuple(_first_items(limit + 1)(text))))
    return items if len(items) <= limit else None


@cache
def _first_items(count: int) -> Callable[[Raw], Any]:
    """A decoder of a list's first `count` items. msgspec skips those that have no field."""
    fields = [(f"item{index}", Raw, None) for index in range(count)]
    return msgspec.json.Decoder(msgspec.defstruct("Items", fields, array_like=True)).decode
