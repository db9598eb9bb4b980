"""A chat's answer in each format: the same however its stream is split, and never falsely whole."""

import asyncio
import json
import random
import re

import pytest
from anthropic.types import RawMessageStreamEvent
from msgspec import Raw
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import split_object
from disagg_server.common.core.request import CHAT
from disagg_server.proxy.endpoints.answer import AnswerReader
from disagg_server.proxy.endpoints.messages.answer import MessageWriter
from disagg_server.proxy.endpoints.responses.answer import ResponseWriter
from disagg_server.proxy.endpoints.responses.items import decode_items
from disagg_server.proxy.endpoints.responses.request import to_chat
from disagg_server.proxy.http.translated_client import TranslatedClient
from disagg_server.proxy.pipeline.downstream import Downstream
from disagg_server.proxy.pipeline.relay import Relay
from disagg_server.proxy.telemetry.record import RequestRecord
from tests.proxy.endpoints.agents import events_of
from tests.support.harness import MESSAGES, STREAM
from tests.support.parsing import parse_request

REQUEST = parse_request(CHAT, json.dumps(MESSAGES | STREAM).encode())
USAGE = {
    "prompt_tokens": 10,
    "completion_tokens": 7,
    "prompt_tokens_details": {"cached_tokens": 6},
    "completion_tokens_details": {"reasoning_tokens": 2},
}
TOKENS = ["a", " b", '"', "\\", "\n\n", "%d", "塔", "🙂", "data: [DONE]", '"error"', "\u2028"]
TOOLS = [
    {"type": "custom", "name": "patch"},
    {"type": "namespace", "name": "mcp", "tools": [{"type": "function", "name": "f"}]},
]


def message_writer():
    return MessageWriter(Raw(b'"m"'), stream=True)


def response_writer(**fields):
    body = json.dumps({"model": "m", "metadata": {"a": "b"}, **fields}, indent=1)
    items = decode_items(b'[{"role": "user", "content": "Hi"}]')
    _, options = asyncio.run(to_chat(split_object(body.replace("\n", "\r\n")), items))
    return ResponseWriter(options)


class Kept(Downstream):
    def __init__(self):
        super().__init__()
        self.record, self.sent = RequestRecord(b"id", "chat", 0, [], [], True), b""

    def write(self, events):
        self.sent += events

    respond = finish = None


def chat_stream(deltas, finish="stop", **ending):
    choices = [{"delta": delta} for delta in ({"role": "assistant"}, *deltas)]
    choices.append({"delta": {}, "finish_reason": finish, **ending})
    chunks = [{"choices": [choice]} for choice in choices] + [{"choices": [], "usage": USAGE}]
    events = [json.dumps(chunk, ensure_ascii=False) for chunk in chunks] + ["[DONE]"]
    return "".join(f"data: {event}\n\n" for event in events).encode()


def translate(writer, *pieces, limit=None, parallel=True, interval=60):
    """The events that a client gets, when the worker's stream arrives in these pieces."""
    client, reader = Kept(), AnswerReader(writer, 1 << 20)
    translated = TranslatedClient(client, reader, writer, interval)
    relay = Relay(REQUEST, translated, None, 1 << 20)
    for piece in pieces:
        if relay.feed(piece):
            break
    relay.end()
    return events_of(client.sent + translated.unsent + writer.end(reader.ending(limit, parallel)))


def fragment(index, arguments, name=None):
    call = {"index": index, "function": {"arguments": arguments, "name": name}}
    return {"tool_calls": [call | {"id": name and f"call_{name}"}]}


def without_ids(events):
    return re.sub(r'_[0-9a-f]{24,}|_at": \d+', "", json.dumps(events))


def said(events):
    """The text of each kind of delta."""
    kinds = {}
    for event in events:
        delta = event.get("delta")
        if event["type"] == "content_block_delta":
            (_, kind), (_, text) = delta.items()
            kinds[kind] = kinds.get(kind, "") + text
        elif isinstance(delta, str):
            kinds[event["type"]] = kinds.get(event["type"], "") + delta
    kinds.pop("signature_delta", None)
    summary = kinds.pop("response.reasoning_summary_text.delta", None)
    assert summary == kinds.get("response.reasoning_text.delta")
    return list(kinds.values())


@pytest.mark.parametrize(
    ("writer", "schema"),
    [(message_writer, RawMessageStreamEvent), (response_writer, ResponseStreamEvent)],
    ids=["messages", "responses"],
)
def test_any_split_gives_the_same_valid_events(writer, schema):
    rng, validate = random.Random(0), TypeAdapter(schema).validate_python
    for _ in range(40):
        thought, words = rng.choices(TOKENS, k=3), rng.choices(TOKENS, k=rng.randint(1, 9))
        first, second = (json.dumps({"q": rng.choice(TOKENS)}) for _ in range(2))
        at, key = rng.randrange(len(first)), rng.choice(["reasoning", "reasoning_content"])
        stream = chat_stream(
            [{key: token} for token in thought]
            + [{"content": token} for token in words]
            + [fragment(0, first[:at], "f"), fragment(1, second, "g"), fragment(0, first[at:])],
            "tool_calls",
        )
        wanted = translate(writer(), *re.findall(rb".*\n\n", stream))
        assert said(wanted) == ["".join(thought), "".join(words), first + second]
        for number, event in enumerate(wanted):
            assert validate(event).type == event["type"]
            assert event.get("sequence_number", number) == number

        stream = stream.replace(b"\n", rng.choice([b"\n", b"\r\n"]))
        for count in (0, 3, 30, len(stream) - 1):
            cuts = [0, *sorted(rng.sample(range(1, len(stream)), count)), len(stream)]
            pieces = [stream[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
            assert without_ids(translate(writer(), *pieces)) == without_ids(wanted)


def test_usage_and_stop_sequences():
    for name in ("stop_reason", "matched_stop"):
        *_, delta, _ = translate(message_writer(), chat_stream([{"content": "a"}], **{name: "END"}))
        assert delta["delta"] == {"stop_reason": "stop_sequence", "stop_sequence": "END"}
    assert (delta["usage"]["input_tokens"], delta["usage"]["cache_read_input_tokens"]) == (4, 6)
    *_, delta, _ = translate(message_writer(), chat_stream([{"content": "a"}], matched_stop=2))
    assert delta["delta"]["stop_reason"] == "end_turn"
    assert translate(response_writer(), chat_stream([]))[-1]["response"]["usage"] == {
        "input_tokens": 10,
        "input_tokens_details": {"cached_tokens": 6, "cache_write_tokens": 0},
        "output_tokens": 7,
        "output_tokens_details": {"reasoning_tokens": 2},
        "total_tokens": 17,
    }


def test_a_message_has_the_keys_that_anthropics_schema_requires():
    stream = chat_stream([{"content": "a"}, fragment(0, "{}", "f")], "tool_calls")
    start, text, _, _, call, *_ = translate(message_writer(), stream)
    assert start["message"].keys() >= {"container", "stop_details", "stop_sequence"}
    assert start["message"]["usage"].keys() >= {"cache_creation", "inference_geo", "service_tier"}
    assert text["content_block"]["citations"] is None
    assert call["content_block"]["caller"] == {"type": "direct"}


def test_calls_go_back_under_the_clients_names():
    stream = chat_stream([fragment(0, '{"input": "+x"}', "patch"), fragment(0, "", "mcp__f")])
    custom, member = translate(response_writer(tools=TOOLS), stream)[-1]["response"]["output"]
    assert (custom["type"], custom["input"]) == ("custom_tool_call", "+x")
    assert (member["namespace"], member["name"], member["arguments"]) == ("mcp", "f", "{}")
    only = translate(response_writer(tools=TOOLS), stream, parallel=False)[-1]["response"]
    assert [item["name"] for item in only["output"]] == ["patch"]


@pytest.mark.parametrize(("arguments", "limit"), [('{"q": "a', None), ('{"q": tr', 7), ("", 7)])
def test_a_cut_call_that_the_engine_reports_as_whole(arguments, limit):
    stream = chat_stream([fragment(0, "{}", "f"), fragment(1, arguments, "g")], "tool_calls")
    events = translate(message_writer(), stream, limit=limit)
    assert [each["content_block"]["name"] for each in events if "content_block" in each] == ["f"]
    assert events[-2]["delta"]["stop_reason"] == "max_tokens"
    response = translate(response_writer(), stream, limit=limit)[-1]["response"]
    assert (response["status"], len(response["output"])) == ("incomplete", 1)


@pytest.mark.parametrize("delta", [fragment(0, "[1]", "f"), fragment(0, "{}"), {"content": 5}])
def test_a_malformed_answer_is_an_error(delta):
    with pytest.raises(ApiError) as failure:
        translate(message_writer(), chat_stream([delta]))
    assert (failure.value.status, failure.value.code) == (502, "untranslatable_reply")


@pytest.mark.parametrize("finish", ["timeout", "cancelled", "repetition"])
def test_an_answer_that_the_engine_gave_up_is_an_error(finish):
    for writer in (message_writer, response_writer):
        with pytest.raises(ApiError, match=f"early, with `{finish}`") as failure:
            translate(writer(), chat_stream([{"content": "Half"}], finish))
        assert failure.value.status == 502


def test_a_long_call_has_heartbeats():
    stream = chat_stream([fragment(0, "{", "f"), fragment(0, "}")])
    for writer, beat in ((message_writer, "ping"), (response_writer, "keepalive")):
        for interval in (0, 60):
            events = translate(writer(), *re.findall(rb".*\n\n", stream), interval=interval)
            assert (beat in [event["type"] for event in events]) == (interval == 0)


def test_encoded_reasoning_comes_back():
    writer = response_writer(include=["reasoning.encrypted_content"])
    [item] = translate(writer, chat_stream([{"reasoning": "塔"}]))[-1]["response"]["output"]
    replayed = [{"type": "reasoning", "encrypted_content": item["encrypted_content"]}]
    items = decode_items(json.dumps(replayed))
    translation, _ = asyncio.run(to_chat({"model": Raw(b'"m"')}, items))
    assert json.loads(bytes(translation.chat["messages"]))[0]["reasoning_content"] == "塔"
