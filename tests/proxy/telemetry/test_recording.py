"""`proxy.record_dir`, as the planner reads it."""

import json
import threading

import pytest

from disagg_server.common.core.errors import StartupError
from disagg_server.planner.trace.read import read_trace
from disagg_server.proxy.telemetry import traffic_files
from tests.support.harness import PROMPT
from tests.support.program import MANY
from tests.support.waiting import until

SECRET = "confidential words " * 200


def lines(folder):
    return [
        json.loads(x) for file in sorted(folder.iterdir()) for x in file.read_text().splitlines()
    ]


async def recording(start, folder, engine="trtllm", proxy=(), **settings):
    fleet = await start(engine, proxy={"record_dir": str(folder), **dict(proxy)}, **settings)
    fleet.check_after = False
    return fleet


@pytest.mark.parametrize("router", ["round_robin", "kv_cache_aware"])
@pytest.mark.parametrize("engine", ["trtllm", "vllm", "sglang"])
async def test_a_conversation_is_recorded_with_no_text(start, tmp_path, engine, router):
    fleet = await recording(start, tmp_path, engine, router=router)
    prompts, usages = [SECRET, "other " * 900, SECRET + "and more " * 400], []
    for prompt in prompts:
        usages.append((await fleet.post(PROMPT | {"prompt": prompt})).ok().usage)
    await fleet.proxy.close()
    assert "confidential" not in json.dumps(lines(tmp_path))
    trace = read_trace(tmp_path)
    assert [each[1:3] for each in trace.requests] == [
        (each["prompt_tokens"], each["completion_tokens"]) for each in usages
    ]
    assert [each.follows for each in trace.requests] == [None, None, 0]
    first, other, later = (each["hash_ids"] for each in lines(tmp_path))
    assert (len(first), later[:3]) == (3, first)
    assert not set(other) & set(later)


async def test_token_ids_streams_samples_tenants_and_conversation_ids(start, tmp_path):
    fleet = await recording(start, tmp_path, proxy={"tenants": {"a": {"api_keys": ["key-a"]}}})
    headers = {"authorization": "Bearer key-a", "x-session-id": "private-name"}
    body = PROMPT | {"prompt": list(range(1, 601)), "max_tokens": 3}
    (await fleet.post(body | {"stream": True}, headers=headers)).ok()
    (await fleet.post(body | {"n": 2, "temperature": 1}, headers=headers)).ok()
    assert (await fleet.post(body | {"model": 5}, headers=headers)).status == 400
    await fleet.proxy.close()
    assert "private-name" not in json.dumps(lines(tmp_path))
    trace = read_trace(tmp_path)
    assert {(r.prompt_tokens, r.output_tokens, r.tenant) for r in trace.requests} == {(600, 3, "a")}
    assert [each.follows for each in trace.requests] == [None, 0, 0]
    assert trace.reusable_tokens() == [0, 512, 512]


@pytest.mark.parametrize(("salts", "alike"), [((None, None), False), ("ab", False), ("aa", True)])
async def test_two_proxies_hash_alike_only_with_one_salt(start, tmp_path, salts, alike):
    for salt in salts:
        fleet = await recording(start, tmp_path, proxy={"record_salt": salt})
        (await fleet.post(PROMPT | {"prompt": SECRET})).ok()
        await fleet.proxy.close()
    first, second = lines(tmp_path)
    assert (first["hash_ids"] == second["hash_ids"]) is alike


async def test_the_oldest_files_go_and_no_others(start, tmp_path):
    (tmp_path / "notes.jsonl").write_text("{}")
    fleet = await recording(start, tmp_path, proxy={"record_max_bytes": 2000})
    for tokens in range(1, 41):
        (await fleet.post(PROMPT | {"prompt": [1] * tokens})).ok()
    await fleet.proxy.close()
    assert 1500 < sum(file.stat().st_size for file in tmp_path.glob("disagg-*")) <= 2000
    kept = [each.prompt_tokens for each in read_trace(tmp_path).requests]
    assert kept == list(range(kept[0], 41))
    assert (tmp_path / "notes.jsonl").exists()


async def test_a_disk_that_hangs_and_fails_costs_no_request(start, tmp_path, monkeypatch, caplog):
    writing, go = threading.Event(), threading.Event()

    def append(self, lines):
        writing.set()
        go.wait(60)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(traffic_files._Folder, "append", append)
    fleet = await recording(start, tmp_path)
    (await fleet.post(PROMPT)).ok()
    await until(writing.is_set)
    (await fleet.post(PROMPT)).ok()
    assert "being lost" not in caplog.text
    go.set()
    await until(lambda: "Recorded requests are being lost" in caplog.text)


async def test_a_folder_that_cannot_be_made_is_an_error_at_start(start, tmp_path):
    (tmp_path / "file").touch()
    fleet = await start(run=False, proxy={"record_dir": str(tmp_path / "file")})
    with pytest.raises(StartupError, match=r"proxy\.record_dir: cannot write in"):
        fleet.launch()


async def test_the_files_of_several_processes_are_one_trace(run, tmp_path):
    folder = tmp_path / "recording"
    fleet = await run(proxy={"record_dir": str(folder)})
    for turn in range(1, MANY + 1):
        (await fleet.post(PROMPT | {"prompt": list(range(1, 300 * turn))})).ok()
    await until(lambda: sum(f.read_text().count("\n") for f in folder.iterdir()) == MANY)
    assert len(list(folder.iterdir())) == 2
    assert len({each["hash_ids"][0] for each in lines(folder)}) == 1
    assert read_trace(folder).reusable_share() > 0.8
