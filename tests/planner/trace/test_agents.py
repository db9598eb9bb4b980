import json
import tarfile

import pytest

from disagg_server.planner.trace.model import TraceError
from disagg_server.planner.trace.read import read_trace


def turn(t, ids, **more):
    return {"t": t, "in": 4 * len(ids) + 1, "out": 5, "hash_ids": ids} | more


def agent(*requests, **more):
    return {"block_size": 4, "tool_tokens": 5, "system_tokens": 4, "requests": requests} | more


CHAT = agent(turn(0, [1, 2, 3], api_time=2), turn(9, [1, 2, 3, 4], think_time=6.5))


def save(folder, *agents):
    folder.mkdir(exist_ok=True)
    for number, each in enumerate(agents):
        (folder / f"{number}.json").write_text(json.dumps(each))
    return folder


def links(trace):
    return [(each.arrival, each.follows, each.think_time) for each in trace.requests]


def test_files_share_their_tools_and_system_prompt_and_nothing_else(tmp_path):
    trace = read_trace(save(tmp_path, CHAT, CHAT))
    assert links(trace) == [(0, None, 0), (9, 0, 6.5), (300, None, 0), (309, 2, 6.5)]
    assert trace.reusable_tokens() == [0, 12, 8, 12]
    assert trace.common_blocks == set(trace.requests[2].blocks[:2])
    assert trace.conversations() == [[0, 1], [2, 3]]


def test_global_ids_are_shared_as_they_stand(tmp_path):
    shared = CHAT | {"hash_id_scope": "global"}
    assert read_trace(save(tmp_path, shared, shared)).reusable_tokens() == [0, 12, 12, 16]


def test_an_archive_and_a_file_from_windows_read_as_the_folder_does(tmp_path):
    folder = save(tmp_path / "chats", CHAT)
    (folder / "._0.json").write_bytes(b"\0\5")
    with tarfile.open(tmp_path / "chats.tar.xz", "w:xz") as archive:
        archive.add(folder, "chats")
    (tmp_path / "one.json").write_text(json.dumps(CHAT, indent=1), "utf-16", newline="\r\n")
    assert read_trace(tmp_path / "chats.tar.xz") == read_trace(folder)
    assert read_trace(tmp_path / "one.json") == read_trace(folder)


@pytest.mark.parametrize("stamps", [(23, 33), (3, 3)], ids=["ends", "starts"])
def test_subagents_run_side_by_side_and_their_parent_waits_for_the_last(tmp_path, stamps):
    short = agent(turn(0, [7], api_time=20), t=stamps[0], duration_ms=20_000)
    long = agent(turn(0, [8]), turn(10, [8, 9], api_time=20), t=stamps[1], duration_ms=30_000)
    parent = agent(turn(0, [1], api_time=2), short, long, turn(34, [1, 2], think_time=32))
    trace = read_trace(save(tmp_path, parent))
    assert links(trace) == [(0, None, 0), (3, 0, 1), (3, 0, 1), (13, 2, 10), (34, 3, 1)]


def test_slices_caps_and_coarser_blocks_keep_the_links(tmp_path):
    slow = agent(turn(0, [1, 2, 3]), turn(400, [1, 2, 3, 4], think_time=390))
    trace = read_trace(save(tmp_path, slow, CHAT))
    assert links(trace.part(1, 4)) == [(0, None, 0), (9, 0, 6.5), (100, None, 390)]
    assert links(trace.whole_conversations(0, 1)) == [(0, None, 0), (400, 0, 390)]
    capped = trace.with_max_think_time(8)
    assert links(capped) == [(0, None, 0), (8, 0, 8), (300, None, 0), (308, 2, 6.5)]
    assert capped.coarsened(8).reusable_tokens() == [0, 8, 8, 8]
    with pytest.raises(TraceError, match="6 is not a multiple"):
        trace.coarsened(6)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (agent({"t": 0, "in": 4}), r"1.json: requests\[0\] has no out"),
        (agent(turn(0, [1], out=-1)), r"1.json: .*requests\[0\].out"),
        (agent(turn(0, [1]) | {"in": 99}), "1 hash_ids for 99 tokens"),
        (agent(block_size=8), "has blocks of 8 tokens, but the files before have 4"),
        ({"name": "x"}, "1.json: is not an agent conversation"),
    ],
)
def test_a_bad_file_is_named(tmp_path, bad, message):
    with pytest.raises(TraceError, match=message):
        read_trace(save(tmp_path, CHAT, bad))
