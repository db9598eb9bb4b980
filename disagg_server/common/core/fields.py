"""JSON objects split into their top-level keys, with the values left as they came.

Prompts, messages and token ids are never parsed or re-encoded. That is what makes the proxy
cheap, and it keeps key order, 64-bit integers and unknown fields intact.
"""

import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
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
_BACKSLASH = ord("\\")
_SOME_NUMBER = b"%d" % secrets.randbits(128)  # that no client can guess
_SOME_TEXT = b"x" + _SOME_NUMBER
_opens_list = re.compile(rb"\s*:\s*\[").match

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


def split_long(text: bytes, split: Callable[[bytes], Fields]) -> Fields:
    """`split` an object, but pass on unread a long run in its middle that has no quote.

    That is an inline image, a list of token ids or plain text, and validating it would take longer
    than all the rest of the request. It cannot hide a field, and a worker refuses a malformed one.
    """
    start, end, stand_in = _run_in_middle(text)
    if end - start > LONG_BYTES and text[end - 1] != _BACKSLASH:
        with suppress(*BAD_JSON):  # an error's position should be that in the whole text
            fields = split(text[:start] + stand_in + text[end:])
            for name, raw in fields.items():
                if len(raw) > len(stand_in) and (before := bytes(raw).find(stand_in)) >= 0:
                    after = len(raw) - before - len(stand_in)
                    fields[name] = Raw(memoryview(text)[start - before : end + after])
                    return fields
    return split(text)


def _run_in_middle(text: bytes) -> tuple[int, int, bytes]:
    """Its start and end, and a stand-in for it. That of a string is valid only in a string."""
    middle = len(text) // 2
    start, end = text.rfind(b'"', 0, middle) + 1, text.find(b'"', middle)
    if not (opening := _opens_list(text, start, start + 16)):
        return start, end, _SOME_TEXT
    start = opening.end()
    end = text.find(b"]", start, end if end > 0 else None)
    is_flat = text.find(b"[", start, end) < 0 and text.find(b"{", start, end) < 0
    return start, end if is_flat else start, _SOME_NUMBER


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
