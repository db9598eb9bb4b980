import json

import pytest

from disagg_server.planner.trace.model import TraceError
from disagg_server.planner.trace.read import read_trace


@pytest.fixture
def read(tmp_path):
    def read(*lines):
        text = "\n".join(each if isinstance(each, str) else json.dumps(each) for each in lines)
        (tmp_path / "trace").write_text(text)
        return read_trace(tmp_path / "trace")

    return read


def row(tokens, output=25, **more):
    """A usual server takes 1 s for 25 tokens."""
    return {"input_length": tokens, "output_length": output} | more


def turns(trace):
    return [(r.arrival, r.prompt_tokens, r.follows, r.think_time) for r in trace.requests]


def test_aiperfs_turns_add_to_their_session_and_wait_for_their_delay(read):
    trace = read(
        row(1100, session_id="a", timestamp=0, hash_ids=[0, 1, 2]),
        row(512, session_id="a", delay=2000, hash_ids=[3]),
        row(10, session_id="a"),
        row(600, session_id="b", timestamp=1500, hash_ids=[0, 4]),
    )
    assert turns(trace) == [
        (0, 1100, None, 0),
        (1.5, 600, None, 0),
        (3, 1637, 0, 2),
        (4, 1672, 2, 0),
    ]
    assert trace.reusable_tokens() == [0, 512, 1024, 1536]
    assert trace.conversations() == [[0, 2, 3], [1]]


def test_sessions_need_no_times_and_no_hashes(read):
    trace = read(*(row(1024, session_id=name) for name in "aabb"))
    assert [each.arrival for each in trace.requests] == [0, 1, 300, 301]
    assert trace.reusable_tokens() == [0, 1024, 0, 1024]


@pytest.mark.parametrize("later", [{"timestamp": 3000}, {"delay": 2000, "hash_ids": [0, 1]}])
def test_turns_that_hold_their_history_keep_their_length(read, later):
    trace = read(
        row(512, session_id=7, timestamp=0, hash_ids=[0]), row(1024, session_id=7, **later)
    )
    assert turns(trace) == [(0, 512, None, 0), (3, 1024, 0, 2)]


def test_bailians_turns_follow_their_parents(read):
    rows = [(0, -1, 0), (1, -1, 1), (2, 0, 10), (3, 2, 10.5), (4, 99, 11)]
    trace = read(*(row(9, chat_id=id, parent_chat_id=up, timestamp=at) for id, up, at in rows))
    assert [each[2:] for each in turns(trace)] == [(None, 0), (None, 0), (0, 9), (2, 0), (None, 0)]


def test_burstgpt_with_its_failures_sessions_and_elapsed_times(read):
    trace = read(
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens",
        "2,,1,m,0,0,0",
        "5,s,4,m,400,20,420",
        "6,,1,m,30,2,32",
        "45,s,9,m,900,200,1100",
    )
    assert turns(trace) == [(0, 400, None, 0), (1, 30, None, 0), (40, 900, 0, 36)]
    assert "left out as failed: 1." in trace.notes[1]


def test_vidur_counts_in_seconds(read):
    trace = read("arrived_at,num_prefill_tokens,num_decode_tokens", "0.0,300,40", "4.25,90,16")
    assert [each[:3] for each in trace.requests] == [(0, 300, 40), (4.25, 90, 16)]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([row(9, session_id="a", delay=-1)], "line 1: delay is -1, but must be a length of time"),
        ([row(9, timestamp=0), row(9, delay=1)], "line 2: has no timestamp"),
        (["arrived_at,num_prefill_tokens,num_decode_tokens", "#REF!,1,1"], "line 2: timestamp is"),
        (["arrived_at,num_prefill_tokens", "0,1"], "the header has no num_decode_tokens"),
    ],
)
def test_bad_rows_are_named(read, lines, message):
    with pytest.raises(TraceError, match=message):
        read(*lines)


def recorded(at, ids, tokens=None, **more):
    line = {"format": "disagg-server-trace", "version": 1, "timestamp": at, "seconds": 1}
    hashes = {"hash_ids": ids, "hashed_tokens": 256 * len(ids)}
    return line | row(tokens or 256 * len(ids) + 9) | hashes | more


def test_a_recorded_turn_follows_the_prompt_that_it_extends_but_not_a_system_prompt(read):
    trace = read(
        recorded(0, [1, 2]),
        recorded(2, [1], 300),
        recorded(4, [1], 310),
        recorded(6, [1, 2], 600),
        recorded(9, [1, 2, 3]),
        recorded(9.5, [1, 2, 3, 4]),  # the last has not ended
    )
    assert [each[2:] for each in turns(trace)] == [*[(None, 0)] * 3, (0, 5), (3, 2), (None, 0)]


def test_a_conversation_id_links_turns_unless_each_has_its_own(read):
    ids = [(0, [1], 7), (2, [2], 7), (4, [3], 8), (6, [3, 4], 9)]
    trace = read(*(recorded(at, hashes, conversation=id) for at, hashes, id in ids))
    assert [each.follows for each in trace.requests] == [None, 0, None, 2]


def test_hashes_of_text_keep_their_place_when_later_text_is_denser(read):
    first = recorded(0, [1, 2, 3, 4], 800, hashed_tokens=800)
    trace = read(
        first, recorded(5, [1, 2, 3, 4, 5], 2000, hashed_tokens=1600), first | {"timestamp": 9}
    )
    assert [len(each.blocks) for each in trace.requests] == [3, 7, 3]
    assert trace.reusable_tokens() == [0, 768, 768]


def test_a_cut_line_is_left_out_and_a_newer_version_is_refused(read):
    trace = read(recorded(0, [1]), json.dumps(recorded(1, [1]))[:-3])
    assert (len(trace.requests), trace.notes[1]) == (
        1,
        "Warning: line 2 is cut short, and left out.",
    )
    with pytest.raises(TraceError, match="line 1: has version 2"):
        read(recorded(0, [1], version=2))
