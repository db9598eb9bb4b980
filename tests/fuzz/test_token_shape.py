"""The shortcut for events that differ only in their token must change nothing but the cost."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from disagg_server.proxy.pipeline.relay import Relay
from disagg_server.proxy.pipeline.token_shape import TokenShape
from tests.fuzz import targets

# Where an event has its token. The last two have some of the answer beside the reasoning.
KINDS = {
    "text": lambda token: {"text": token},
    "content": lambda token: {"delta": {"content": token}},
    "reasoning": lambda token: {"delta": {"reasoning": token, "content": None}},
    "reasoning_content": lambda token: {"delta": {"content": "", "reasoning_content": token}},
    "arguments": lambda token: {"delta": {"tool_calls": [{"function": {"arguments": token}}]}},
    "logprobs": lambda token: {"delta": {"content": token}, "logprobs": chat_logprobs(token)},
    "text_logprobs": lambda token: {"text": token, "logprobs": {"token_logprobs": [-len(token)]}},
    "logprobs_first": lambda token: {"logprobs": chat_logprobs(token), "text": token},
    "answer_after": lambda token: {"delta": {"reasoning": token, "content": '"x'}},
    "answer_before": lambda token: {"delta": {"content": '"x', "reasoning": token}},
}


def chat_logprobs(text):
    return {"content": [{"token": each, "logprob": -0.5, "top_logprobs": []} for each in text]}


def event(kind, token, ids, created=0):
    chunk = {"created": created, "choices": [KINDS[kind](token) | {"token_ids": ids or None}]}
    return b"data: %b\n\n" % json.dumps(chunk, separators=(",", ":")).encode()


def relayed(reads, hide_ids, hold_calls=0):
    written = []
    sink = SimpleNamespace(write=written.append)
    relay = Relay(targets._REQUEST, sink, None, 10**6, hide_ids=hide_ids, hold_calls=hold_calls)
    for read in reads:
        relay.feed(read)
    relay._release_calls()
    relay._flush()
    said = relay.transcript()
    ids = said.ids and said.ids[: said.ids_with_output].tolist()
    counts = relay.outputs, said.events, said.events_with_output, said.logprobs
    counts += said.several_ids, said.called_tool, said.unsound
    return written, counts, said.text, ids, said.reasoning, said.in_reasoning


@pytest.fixture
def taken(monkeypatch):
    """The events that took the shortcut."""
    events, take = [], TokenShape.take

    def spy(shape, data):
        if shown := take(shape, data):
            events.append(data)
        return shown

    monkeypatch.setattr(TokenShape, "take", spy)
    return events


tokens = st.lists(st.text('ab "\\\n]é', max_size=3), min_size=1, max_size=12)
runs = st.lists(st.tuples(st.sampled_from(list(KINDS)), tokens), min_size=1, max_size=3)


@pytest.mark.slow
@settings(max_examples=500)
@given(runs, st.sampled_from([[0], [1], [2], [1, 1, 3]]), st.booleans(), st.sampled_from([0, 60]))
def test_events_read_the_same_whole_as_in_halves(runs, counts, hide_ids, hold):
    said = [(kind, token) for kind, tokens in runs for token in ["a", "b", *tokens]]
    events = [
        event(*each, [at] * counts[at % len(counts)], at // 8) for at, each in enumerate(said)
    ]
    halves = [half for one in events for half in (one[:9], one[9:])]
    assert relayed(events, hide_ids, hold) == relayed(halves, hide_ids, hold)
    fixed = {"reasoning": "", "reasoning_content": "", "answer_after": '"x', "answer_before": '"x'}
    fixed["arguments"] = ""
    assert relayed(events, hide_ids)[2] == "".join(fixed.get(kind, token) for kind, token in said)


@pytest.mark.parametrize("hide_ids", [True, False])
@pytest.mark.parametrize("ids", [[1234], []])
def test_a_part_of_an_event_does_not_pass_for_a_whole_one(ids, hide_ids, taken):
    one = event("content", "word", ids)
    whole = relayed([one] * 5, hide_ids)
    assert (len(taken), *whole[2:4]) == (3, "word" * 5, ids * 5 or None)
    for at in range(1, len(one)):
        assert relayed([one, one, one, one[:at], one[at:], one], hide_ids) == whole, at


@pytest.mark.parametrize("kind", ["reasoning", "reasoning_content"])
def test_reasoning_takes_the_shortcut_and_so_does_the_answer_after_it(kind, taken):
    thoughts = [event(kind, f"t{at}", [at]) for at in range(10)]
    answer = [event("content", f"w{at}", [at]) for at in range(10, 13)]
    thought = "".join(f"t{at}" for at in range(10))
    assert relayed(thoughts, True)[2:] == ("", list(range(10)), thought, True)
    taken.clear()
    assert relayed(thoughts + answer, True)[2:] == ("w10w11w12", list(range(13)), thought, False)
    assert taken == thoughts[2:] + answer[1:]


@pytest.mark.parametrize("hold", [0, 60])
@pytest.mark.parametrize("kind", ["content", "arguments", "logprobs", "text_logprobs"])
def test_several_tokens_logprobs_arguments_and_quotes_take_it_too(kind, hold, taken):
    words = ["a", "b", 'say "hi"', "c\\", "\n", "d"]
    events = [event(kind, word, list(range(1 + at % 3))) for at, word in enumerate(words)]
    written = relayed(events, True, hold)[0]
    assert taken == events[2:]
    assert b"".join(written) == b"".join(event(kind, word, None) for word in words)


def test_a_stream_that_starts_in_bunches_takes_it_later(taken):
    events = [event("content", f"w{at}", [at]) for at in range(100)]
    bunches = [b"".join(events[at : at + 2]) for at in range(0, 20, 2)]
    assert relayed(bunches + events[20:], True)[3] == list(range(100))
    assert taken[-40:] == events[-40:]
