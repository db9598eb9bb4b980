"""Guided decoding over HTTP. The weights are random, so only the grammar shapes the text."""

import json
import re

import pytest

from tests.support.tiny_models import write_model
from tests.support.worker_process import cpu, running

CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 80, "seed": 1}
CITY = {
    "$defs": {"city": {"enum": ["Köln", "Rome"]}},
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "type": "object",
}
CITIES = [{"city": "Köln"}, {"city": "Rome"}]
TOOLS = [
    {"type": "function", "function": {"name": "now"}},
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
]


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guided")
    model = write_model(folder / "model", "f32-untied", max_position_embeddings=2048)
    with running(folder, cpu(model)) as (worker,):
        yield worker
        worker.wait_for(requests_active=0, handoffs_held=0)


def regex(pattern):
    return {"response_format": {"type": "regex", "regex": pattern}}


def texts(worker, **fields):
    choices = worker.ask(CHAT | {"n": 8} | fields)["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return [choice["message"]["content"] for choice in choices]


def calls(worker, tool_choice):
    choices = worker.ask(CHAT | {"n": 8, "tools": TOOLS, "tool_choice": tool_choice})["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"tool_calls"}
    functions = [call["function"] for each in choices for call in each["message"]["tool_calls"]]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def test_each_sample_follows_the_schema_by_itself(worker):
    format = {"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}}
    found = texts(worker, response_format=format, temperature=100)
    assert set(found) == {'{"city": "Köln"}', '{"city": "Rome"}'}


@pytest.mark.parametrize("fields", [{}, {"ignore_eos": True}, {"top_k": 1}, {"top_p": 0.1}])
def test_an_answer_ends_with_its_grammar(worker, fields):
    for text in texts(worker, **regex("[0-9]{3}"), **fields):
        assert re.fullmatch("[0-9]{3}", text)


def test_a_grammar_in_ebnf(worker):
    format = {"type": "ebnf", "ebnf": 'root ::= "yes" | "no"'}
    assert {*texts(worker, response_format=format)} <= {"yes", "no"}


def test_a_forced_call(worker):
    weather = [("weather", city) for city in CITIES]
    named = calls(worker, {"type": "function", "function": {"name": "weather"}})
    assert len(named) == 8
    assert all(call in weather for call in named)
    required = calls(worker, "required")
    assert {name for name, _ in required} == {"now", "weather"}
    assert all(call in [("now", {}), *weather] for call in required)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (regex("("), "guided decoding failed"),
        ({"response_format": {"type": "json", "schema": {"type": "pear"}}}, "pear"),
        ({"response_format": {"type": "json_schema"}}, "needs the field json_schema.schema"),
        ({"tool_choice": "required"}, "tools has no such function"),
        (regex("a") | {"min_tokens": 5}, "rules out every token"),
    ],
)
def test_a_refusal_names_its_cause(worker, fields, cause):
    reply = worker.post(CHAT | fields)
    assert reply.status_code == 400
    assert cause in reply.json()["message"]
