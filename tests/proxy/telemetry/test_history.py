"""Finding a request: the slowest, the failed, those still running, and one by its id."""

import asyncio
import gc

import pytest

from disagg_server.proxy.telemetry.history import KEPT_SECONDS, LISTED, MAX_LEGS, History
from disagg_server.proxy.telemetry.record import OK, LegRecord, RequestRecord
from disagg_server.proxy.telemetry.waterfall import waterfall
from tests.proxy.tenants.callers import A, B, key
from tests.support.harness import PROMPT
from tests.support.program import MANY
from tests.support.scripted.server import replies
from tests.support.scripted.trtllm import engine_error
from tests.support.streams import TEN, pauses
from tests.support.waiting import until

ROUTERS = {"context": "round_robin", "generation": "round_robin"}


def leg(role, started_at, **fields):
    return LegRecord(role, "w", 1, started_at, started_at, 0, 1, None, 0, False, **fields)


def ended(name, at, seconds=0.01, status=200, first_token=None):
    record = RequestRecord(name.encode(), "chat", at - seconds, [], [], True)
    record.status, record.ended_at, record.stream = status, at, first_token is not None
    if first_token is not None:
        record.legs.append(leg("generation", 0, first_output_at=at - seconds + first_token))
    return record


def names(history, listing, now, only=None):
    return [record.id.decode() for _, record in history.top(listing, [], now, only)]


def test_the_slow_and_the_failed_outlast_a_flood_for_some_minutes():
    history = History()
    history.add(ended("long", 100, 3, first_token=0.001))
    history.add(ended("late", 100, 2, first_token=1.9))
    history.add(ended("broken", 100, status=502))
    history.add(ended("left", 100, 0.001, status=499))
    for n in range(20_000):
        history.add(ended(f"r{n}", 100 + n / 80, status=429 if n % 2 else 200))
    now = 100 + KEPT_SECONDS
    assert names(history, "slowest", now)[:2] == ["long", "late"]
    assert names(history, "slowest_first_token", now) == ["late", "long"]
    assert names(history, "failed", now)[:3] == ["r19999", "broken", "r19997"]
    assert names(history, "recent", now) == [f"r{19_999 - n}" for n in range(LISTED)]
    for name, found in {"long": 1, "broken": 1, "r4000": 1, "r19999": 1, "left": 0}.items():
        assert names(history, "recent", now, name) == [name] * found
    assert "long" not in names(history, "slowest", now + 60)
    assert names(history, "failed", now + 600) == []


def test_it_keeps_a_bounded_number_of_bounded_records():
    history = History()
    for n in range(30_000):
        history.add(ended("r", n / 10, seconds=n / 1000, status=500, first_token=n / 2000))
    kept, packed, todo = set(), 0, [history]
    while todo:
        for each in gc.get_referents(todo.pop()):
            if isinstance(each, RequestRecord):
                kept.add(id(each))
            elif isinstance(each, bytes):
                packed += len(each)
            elif not callable(each):
                todo.append(each)
    assert len(kept) < 1000
    assert 1_000_000 < packed < 3_000_000

    large = ended("large", 4000)
    large.legs = [leg("context", 1, timing={"a": "b"}) for _ in range(100)]
    history.add(large)
    [(_, found)] = history.top("recent", [], 4000, "large")
    assert [each.timing for each in found.legs] == [None] * MAX_LEGS
    assert waterfall(found, ROUTERS)["more_legs"] == 100 - MAX_LEGS


async def test_a_request_reads_the_same_once_it_is_packed(start):
    fleet = await start(perf_metrics_max_requests=10)
    (await fleet.post(PROMPT | TEN, headers={"x-request-id": "old"})).ok()
    [before] = await listed(fleet, "recent", request="old")
    history = fleet.proxy.app.handler._recorder.history
    for _ in range(100):
        history.add(ended("newer", 0, seconds=1000, first_token=1000))  # and slower
    [after] = await listed(fleet, "recent", request="old")
    by_the_clock = {"rank": 0, "arrived_at": 0}
    assert after | by_the_clock == before | by_the_clock


@pytest.mark.parametrize(
    ("stream", "times", "outputs", "expected"),
    [
        (True, (2, 2.01), 101, {"handoff": 1, "decode": 4}),
        (True, (2, 5), 102, {"handoff": 1, "worker_queue": 2.99, "decode": 1.01}),
        (True, (2, 3), 5, {"handoff": 1, "decode": 4}),  # slow, but steady
        (True, (2, 0), 1, {"handoff": 1, "worker_queue": 4}),
        (True, (0, 0), 0, {"handoff": 5}),
        (False, (0, 0), 0, {"generation": 5}),
    ],
)
def test_only_decoding_is_called_decode(stream, times, outputs, expected):
    generation = leg("generation", 1, outcome=OK, outputs=outputs, ended_at=6)
    generation.first_output_at, generation.decoding_at = times
    record = ended("r", 6, 6)
    record.stream, record.legs = stream, [leg("context", 0, ended_at=1), generation]
    phases = waterfall(record, ROUTERS)["legs"][1]["phases"]
    assert {each["name"]: each["end"] - each["start"] for each in phases} == pytest.approx(expected)


async def listed(fleet, name, **params):
    reply = await fleet.proxy.http.get("/status", params=params or {"show": name})
    return reply.json()[name]


async def test_every_process_is_asked(run):
    fleet = await run()
    go = pauses(fleet.d, 3)
    post = asyncio.create_task(fleet.post(PROMPT | TEN, headers={"x-request-id": "slow"}))

    async def has_tokens():
        return [each for each in await listed(fleet, "running") if each["output_tokens"] == 3]

    [running] = await until(has_tokens)
    assert (running["id"], running["status"], running["outcome"]) == ("slow", None, "running")
    assert [each["outcome"] for each in running["legs"]] == ["ok", "running"]
    fleet.p.script.append(replies(engine_error("No."), 400))
    (await fleet.post(PROMPT, headers={"x-request-id": "refused"})).refused(400)
    for _ in range(MANY):
        (await fleet.post(PROMPT)).ok()
        assert len(await listed(fleet, "running", request="slow")) == 1
    assert await listed(fleet, "recent", request="slow") == []
    go.set()
    (await post).ok()

    assert (await listed(fleet, "slowest"))[0]["id"] == "slow"
    assert [each["id"] for each in await listed(fleet, "slowest_first_token")] == ["slow"]
    [failed] = await listed(fleet, "failed")
    assert (failed["id"], failed["outcome"]) == ("refused", "refused_by_worker")
    assert await listed(fleet, "running") == []
    assert len(await listed(fleet, "recent", request="slow")) == 1


async def test_only_an_operator_finds_requests(shared):
    fleet = await shared(proxy={"monitor_key": "monitor"})
    (await fleet.post(PROMPT, headers=A | {"x-request-id": "ours"})).ok()
    for query in ("request=ours", "show=slowest", "show=running"):
        assert (await fleet.proxy.http.get(f"/status?{query}", headers=B)).status_code == 403
    reply = await fleet.proxy.http.get("/status?request=ours", headers=key("monitor"))
    assert [(each["tenant"], each["model"]) for each in reply.json()["recent"]] == [("a", "m")]


async def test_an_unknown_list_is_refused_with_the_known_ones(start):
    reply = await (await start()).proxy.http.get("/status?show=timings")
    assert reply.status_code == 400
    assert "'slowest'" in reply.json()["error"]["message"]
