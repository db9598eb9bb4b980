"""Tool calls are found in generated text, however it is split into tokens."""

import json
import random
from itertools import pairwise

import pytest

from disagg_server.worker.frontends.http.tool_calls import ToolCallParser, whole_calls

AWKWARD = {"text": 'a "quoted" } and {\\ </tool_call> é\\', "nested": {"list": [{}, {"a": 1}]}}


def call(**body):
    return f"<tool_call>\n{json.dumps(body)}\n</tool_call>"


def parse(pieces, forced, reason):
    parser = ToolCallParser(forced=forced)
    found = [parser.add(piece, last=False) for piece in pieces] + [parser.add("", last=True)]
    calls = whole_calls([fragment for each in found for fragment in each.calls])
    assert len({each["id"] for each in calls}) == len(calls)
    functions = [(each["function"]["name"], each["function"]["arguments"]) for each in calls]
    return "".join(each.content for each in found), functions, parser.finish_reason(reason)


CASES = {
    "no call": ("a < b <tool ", "a < b <tool ", [], "stop"),
    "text and a call": (
        "Let me see.\n" + call(name="f", arguments=AWKWARD),
        "Let me see.",
        [("f", json.dumps(AWKWARD))],
        "tool_calls",
    ),
    "two calls": (
        call(name="f", arguments={}) + "\n" + call(name="g", arguments={"a": 1}) + "\n",
        "",
        [("f", "{}"), ("g", '{"a": 1}')],
        "tool_calls",
    ),
    "no arguments": (call(name="f"), "", [("f", "{}")], "tool_calls"),
    "the name last": (call(arguments={"a": 1}, name="f"), "", [("f", '{"a":1}')], "tool_calls"),
    "a list": ('<tool_call>[{"name": "f"}]</tool_call>', "", [("f", "{}")], "tool_calls"),
    "not JSON": ("x <tool_call>oops</tool_call> y", "x <tool_call>oops</tool_call> y", [], "stop"),
    "ends in the name": ('<tool_call>{"name": "f', '<tool_call>{"name": "f', [], "stop"),
    "ends in the arguments": (
        '<tool_call>{"name": "f", "arguments": {"a": "}',
        "",
        [("f", '{"a": "}')],
        "length",
    ),
    "forced": ('{"name": "f", "arguments": {"a": 1}}', "", [("f", '{"a": 1}')], "tool_calls"),
}


@pytest.mark.parametrize("name", CASES)
def test_every_split_gives_the_same_message(name):
    text, *wanted = CASES[name]
    rng = random.Random(1)
    splits = [[], range(len(text)), *(rng.sample(range(len(text)), 4) for _ in range(100))]
    for cuts in splits:
        edges = [0, *sorted(cuts), len(text)]
        pieces = [text[start:end] for start, end in pairwise(edges)]
        assert list(parse(pieces, name == "forced", "stop")) == wanted, pieces


def test_reaching_the_limit_is_reported_even_after_a_whole_call():
    assert parse([call(name="f")], False, "length") == ("", [("f", "{}")], "length")
