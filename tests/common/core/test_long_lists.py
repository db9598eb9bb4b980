"""A list that is handled in batches gives what it would give whole."""

import asyncio
import json
from unittest.mock import patch

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from disagg_server.common.core import long_lists, scanner
from disagg_server.common.core.fields import BAD_JSON, encode, split_array
from disagg_server.common.core.long_lists import decode_list, encode_list, enumerate_list

texts = st.text('[]{},"\\a', max_size=6)
values = st.recursive(
    texts | st.none() | st.integers(),
    lambda inner: st.lists(inner) | st.dictionaries(texts, inner),
    max_leaves=6,
)
lists = st.lists(values, max_size=8)
sizes = st.sampled_from([1, 2, 3, 8, 32])


def in_batches(text, size, decode=split_array):
    with (
        patch.multiple(scanner, _FIRST_SLICE=2, _SLICE=4, _BATCH_BYTES=size),
        patch.object(long_lists, "VALIDATED_BYTES", 0),
    ):
        return asyncio.run(decode_list(text, decode))


@settings(max_examples=200)
@given(lists, sizes, st.sampled_from([None, 0, 3]))
def test_decoding_is_exact(items, size, indent):
    text = json.dumps(items, indent=indent).encode()
    assert in_batches(text, size) == split_array(text)


@settings(max_examples=300)
@given(lists, sizes, st.integers(0, 1000), st.integers(0, 1), st.text('"\\,: 1', max_size=1))
def test_a_damaged_list_is_refused_just_if_a_parser_refuses_it(items, size, at, cut, added):
    inner = json.dumps(items).encode()[1:-1]
    at %= len(inner) + 1
    text = b"[%b]" % (inner[:at] + added.encode() + inner[at + cut :])
    try:
        expected = split_array(text)
    except BAD_JSON:
        with pytest.raises(BAD_JSON):
            in_batches(text, size)
    else:
        assert in_batches(text, size) == expected


@pytest.mark.parametrize("text", [b"[1,2, ]", b"[1, ,2]", b"[ ,1]", b"[1 2,3]"])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_cut_hides_no_stray_or_missing_comma(text, size):
    with pytest.raises(BAD_JSON):
        in_batches(text, size)


def test_an_error_names_the_items_place_in_the_whole_list():
    text = json.dumps([[1]] * 40 + [[1, "x"]]).encode()
    with pytest.raises(msgspec.ValidationError, match=r"at `\$\[40\]\[1\]`"):
        in_batches(text, 8, msgspec.json.Decoder(list[list[int]]).decode)


def test_a_syntax_error_names_its_byte_in_the_whole_list():
    text = b"[" + b"[1]," * 40 + b"[1] [2]]"
    with pytest.raises(msgspec.DecodeError) as whole:
        split_array(text)
    with pytest.raises(msgspec.DecodeError) as batched:
        in_batches(text, 8)
    assert str(batched.value) == str(whole.value).replace(")", " of the list)")


async def test_other_requests_get_turns():
    items = [{"role": "user", "content": "word " * 100}] * 5000

    async def walk():
        return [pair async for pair in enumerate_list(items, -2)]

    for work, expected in (
        (decode_list(encode(items), json.loads), items),
        (walk(), list(enumerate(items, -2))),
        (encode_list(items), encode(items)),
    ):
        task, turns = asyncio.create_task(work), 0
        while not task.done():
            turns += 1
            await asyncio.sleep(0)
        assert task.result() == expected
        assert turns > 8
