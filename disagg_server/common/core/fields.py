"""JSON objects split into their top-level keys, with the values left as they came.

Prompts, messages and token ids are never parsed or re-encoded. That is what makes the proxy
cheap, and it keeps key order, 64-bit integers and unknown fields intact.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

# A value is a `Raw` as it arrived, or a plain value that the proxy put there.
Fields = dict[str, Any]

# What msgspec raises for text that is not the JSON we asked for.
BAD_JSON = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

NULL = Raw(b"null")
# A value of this size is cheaper to send from where it is than to copy.
LONG_BYTES = 16 << 10
_GAP = b"\0"  # no JSON has this byte

encode = msgspec.json.Encoder().encode
split_object = msgspec.json.Decoder(dict[str, Raw]).decode
split_objects = msgspec.json.Decoder(list[dict[str, Raw]]).decode
split_array = msgspec.json.Decoder(list[Raw]).decode
_decode = msgspec.json.Decoder().decode


def encode_in_pieces(fields: Mapping[str, Any]) -> list[bytes | memoryview]:
    """As `encode`, but each long `Raw` value is a piece of its own, and is not copied."""
    long = {name: raw for name, raw in fields.items() if type(raw) is Raw and len(raw) > LONG_BYTES}
    first, *others = encode({**fields, **dict.fromkeys(long, Raw(_GAP))}).split(_GAP)
    pieces: list[bytes | memoryview] = [first]
    for raw, following in zip(long.values(), others, strict=True):
        pieces += memoryview(raw), following
    return pieces


def is_set(fields: Mapping[str, Any], name: str) -> bool:
    found = fields.get(name)
    return found is not None and found != NULL


def value(fields: Mapping[str, Any], name: str) -> Any:
    """Parse one field. A missing one is None, and one that Python cannot hold stays `Raw`."""
    found = fields.get(name)
    if type(found) is not Raw:
        return found
    try:
        return _decode(found)
    except BAD_JSON:  # such as 1e999
        return found


def without(fields: Mapping[str, Any], *names: str) -> Fields:
    kept = dict(fields)
    for name in names:
        kept.pop(name, None)
    return kept
