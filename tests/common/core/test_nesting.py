"""The scan for depth agrees with a parser, wherever its windows happen to end."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from disagg_server.common.core import nesting
from disagg_server.common.core.fields import split_object

texts = st.text('[]{}"\\a', max_size=6)
values = st.recursive(
    texts | st.none(), lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=12
)


def depth_of(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@pytest.mark.slow
@settings(max_examples=300)
@given(st.dictionaries(texts, values, max_size=3), st.integers(1, 40))
def test_the_depth_is_exact(document, window):
    body, depth = json.dumps(document, separators=(",", ":")).encode(), depth_of(document)
    with patch.object(nesting, "_WINDOW", window):
        for limit in range(1, depth + 2):
            assert nesting.nests_deeper(body, split_object(body).values(), limit) == (depth > limit)


@given(st.lists(st.tuples(st.integers(0, 150), st.integers(0, 150)), max_size=8))
def test_the_depth_of_long_runs_of_brackets_is_exact(runs):
    text, depth, deepest = b"[", 1, 1
    for opened, closed in runs:
        deepest = max(deepest, depth + opened)
        closed = min(closed, depth + opened - 1)
        depth += opened - closed
        text += b"[" * opened + b"0" + b"]" * closed + b","
    text += b"0" + b"]" * depth
    assert nesting.nests_deeper(b'{"":%b}' % text, [text], deepest)
    assert not nesting.nests_deeper(b'{"":%b}' % text, [text], deepest + 1)
