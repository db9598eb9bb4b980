"""The scanner agrees with a parser, wherever its slices happen to end."""

import asyncio
import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from disagg_server.common.core import fields, scanner
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import BAD_JSON, split_long, split_object
from disagg_server.common.core.scanner import Scanner

texts = st.text('[]{}"\\a', max_size=6)
values = st.recursive(
    texts | st.none() | st.floats(-1e30, 1e30),
    lambda inner: st.lists(inner) | st.dictionaries(texts, inner),
    max_leaves=12,
)
documents = st.dictionaries(texts, values, max_size=3)
slices = st.sampled_from([1, 2, 4, 8, 32])


def depth_of(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


def scan(body, max_depth=1000, size=4):
    with patch.multiple(scanner, _FIRST_SLICE=min(size, 2), _SLICE=size):
        return asyncio.run(Scanner(body, max_depth).fields())


@settings(max_examples=150)
@given(documents, slices, st.sampled_from([None, 0, 3]))
def test_the_fields_and_the_depth_are_exact(document, size, indent):
    body, depth = json.dumps(document, indent=indent).encode(), depth_of(document)
    assert scan(body, depth, size) == split_object(body)
    if depth > 1:
        with pytest.raises(ApiError, match="too deeply"):
            scan(body, depth - 1, size)


@settings(max_examples=200)
@given(
    documents, slices, st.integers(0, 1000), st.integers(0, 1), st.text('[]{}"\\,: 1', max_size=1)
)
def test_a_damaged_body_is_refused_just_if_a_parser_refuses_it(document, size, at, cut, added):
    body = json.dumps(document).encode()
    at %= len(body) + 1
    body = body[:at] + added.encode() + body[at + cut :]
    try:
        expected = split_object(body)
    except BAD_JSON:
        with pytest.raises(BAD_JSON):
            scan(body, size=size)
    else:
        assert scan(body, size=size) == expected


@pytest.mark.parametrize(
    ("before", "unit", "after"),
    [
        (b'"', b"text", b'"'),
        (b'"', b'\\"', b'"'),
        (b"[", b"1234,", b"0]"),
        (b"[", b'{"role":"user"},', b"0]"),
        (b"", b" ", b"0"),
        (b"", b"9", b""),
    ],
)
async def test_other_requests_get_turns_during_a_long_value(before, unit, after):
    long = before + unit * (2_000_000 // len(unit)) + after
    reading, turns = asyncio.create_task(Scanner(b'{"a":%b,"b":1}' % long, 9).fields()), 0
    while not reading.done():
        turns += 1
        await asyncio.sleep(0)
    assert {name: bytes(raw) for name, raw in reading.result().items()} == {
        "a": long.strip(),
        "b": b"1",
    }
    assert turns > 12


@settings(max_examples=200)
@given(documents, st.lists(st.integers()), st.text('[]{}: ,1\\a"', max_size=12), st.integers(0, 9))
def test_a_run_that_is_not_read_splits_as_if_it_were(document, ids, text, padding):
    for run in (ids, text, [{"": text}], [ids]):
        body = json.dumps(document | {"run": run}).encode() + b" " * padding**2
        with patch.object(fields, "LONG_BYTES", 2):
            assert split_long(body, split_object) == split_object(body)


@pytest.mark.parametrize(
    ("shape", "unread", "refused"),
    [
        (b'{"prompt":[1,%b,%b1]}', b"x", (b'"', b"{", b"[", b"]")),
        (b'{"messages":[{"content":"%b %b"}]}', b"\\x", (b'"', b'\\\\"')),
    ],
)
def test_what_goes_unread_cannot_change_the_structure(shape, unread, refused):
    def split(odd):
        return split_long(shape % (odd, b"12345," * 5000), split_object)

    [raw] = split(unread).values()
    assert unread in bytes(raw)
    for odd in refused:
        with pytest.raises(BAD_JSON):
            split(odd)


async def test_white_space_before_a_long_lists_first_item_is_dropped():
    found = await Scanner(b'{"a":[%b"x", 1]}' % (b" " * 2_000_000), 9).fields()
    assert bytes(found["a"]) == b'["x", 1]'
