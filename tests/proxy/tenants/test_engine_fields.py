"""The priority and the cache salt that workers get for a tenant."""

import pytest

from tests.proxy.tenants.callers import A, B
from tests.support.harness import MESSAGES, PROMPT, STREAM, every_engine
from tests.support.scripted.server import replies
from tests.support.streams import TEN, assert_undisturbed, dies

PROMOTED = PROMPT | {"priority": -999}
STEERING = {
    "x-vllm-priority": "-999",
    "x-override-priority": "999",
    "x-data-parallel-rank": "1",
    "x-override-bootstrap-room": "1",
}
HIGH, LOW = {"priority": 20}, {"priority": -100}


def sent(fleet, name):
    """By each leg since the last call."""
    found = [body.get(name) for worker in fleet.workers for body in worker.bodies]
    for worker in fleet.workers:
        worker.calls.clear()
    return found


def page(path, **fields):
    def prepare(worker):
        worker.pages[path] = (200, worker.pages.get(path, (0, {}))[1] | fields)

    return prepare


def knows_priority(worker):
    worker.extra_fields.add("priority")


ENABLED = {"enable_priority_scheduling": True}


@pytest.mark.parametrize(
    ("engine", "prepare", "high", "low", "plain"),
    [
        ("vllm", page("/version", version="0.32.0"), -20, 100, None),
        ("vllm", page("/version", version="0.9.1"), None, None, None),
        ("sglang", None, None, None, None),
        ("sglang", page("/server_info", **ENABLED), 20, -100, 0),
        (
            "sglang",
            page("/server_info", **ENABLED, schedule_low_priority_values_first=True),
            *(-20, 100, 0),
        ),
        ("trtllm", knows_priority, 0.6, 0.0, None),
        ("generation_first", knows_priority, 0.6, 0.0, None),
    ],
)
async def test_each_engine_gets_its_own_sign_and_range(shared, engine, prepare, high, low, plain):
    fleet = await shared(engine, a=HIGH, b=LOW, prepare=prepare)
    for headers, expected in ((A, high), (B, low)):
        (await fleet.post(PROMOTED, headers=headers | STEERING)).ok()
        assert not any(STEERING.keys() & call.headers for call in fleet.p.calls + fleet.d.calls)
        assert sent(fleet, "priority") == [expected] * 2
    (await fleet.post(PROMPT)).ok()
    assert sent(fleet, "priority") == [plain] * 2
    (await fleet.post(PROMOTED)).ok()  # a plain key keeps its say
    assert sent(fleet, "priority") == [-999] * 2


@pytest.mark.parametrize("engine", ["trtllm", "generation_first"])
async def test_a_worker_that_refuses_the_field_is_sent_it_once(shared, engine):
    fleet = await shared(engine, a=HIGH)
    for _ in range(2):
        (await fleet.post(PROMPT | STREAM, headers=A)).ok()
    assert sent(fleet, "priority") == [0.6, None, None] * 2


async def test_no_route_lets_a_tenant_raise_its_priority(shared):
    fleet = await shared(a=LOW, proxy={"relay_paths": ["/generate"]})
    http, promoted = fleet.proxy.http, {"model": "m", "priority": -999}
    for path, body in (("/v1/responses", {"input": "Hi"}), ("/v1/messages", MESSAGES)):
        assert (await http.post(path, json=body | promoted, headers=A)).status_code == 200
        assert sent(fleet, "priority") == [100, 100]
    fleet.p.script.append(replies({}))
    await http.post("/generate", json=promoted, headers=A)
    assert sent(fleet, "priority") == [None]


@every_engine
async def test_a_salt_cannot_be_dropped_or_borrowed(shared, engine):
    fleet = await shared(engine, a={"cache_salt": "hush/a"}, b={"cache_salt": "hush/b"})

    async def salt(headers, **fields):
        (await fleet.post(PROMPT | fields, headers=headers)).ok()
        [found] = set(sent(fleet, "cache_salt"))
        return found

    own = await salt(A)
    assert own.isalnum()
    assert own == await salt(A, cache_salt=None) == await salt(A, n=2)
    divided = await salt(A, cache_salt="user-1")
    assert divided == await salt(A, cache_salt="user-1")
    others = [await salt(B), await salt(B, cache_salt=own), await salt(B, cache_salt="user-1")]
    assert len({own, divided, *others}) == 5


async def test_every_leg_that_computes_has_the_salt(shared):
    relayed = {"relay_paths": ["/generate", "/tokenize"]}
    fleet = await shared("vllm", 1, 2, a={"cache_salt": "hush"} | HIGH, proxy=relayed)
    http = fleet.proxy.http
    dies(fleet.d, after=3)
    assert_undisturbed(await fleet.post(PROMPT | TEN, headers=A), PROMPT | TEN)
    await http.post("/v1/messages", json=MESSAGES, headers=A)
    fleet.p.script.append(replies({}))
    await http.post("/generate", json=PROMPT, headers=A)
    await http.post("/tokenize", json=PROMPT, headers=A)
    calls = [call for worker in fleet.workers for call in worker.calls]
    salts = {(call.path.endswith("tokenize"), call.body.get("cache_salt")) for call in calls}
    assert salts == {(True, None), (False, calls[0].body["cache_salt"])}


async def test_routing_expects_no_hit_across_salts(shared):
    fleet = await shared(a={"cache_salt": "1"}, b={"cache_salt": "2"}, router="kv_cache_aware")
    hits = []
    for headers in (A, B, A):
        (await fleet.post(PROMPT | {"prompt": list(range(1000))}, headers=headers)).ok()
        hits.append(
            fleet.proxy.app.handler._recorder.history._latest.last[-1].legs[0].predicted > 0
        )
    assert hits == [False, False, True]
