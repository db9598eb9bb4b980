"""LoRA adapters go only to the workers that have them."""

import pytest

from tests.proxy.models.fleets import QUICK, Group
from tests.support.scripted.server import replies
from tests.support.scripted.vllm import error
from tests.support.streams import TEN, dies
from tests.support.waiting import until

ADMIN = {"authorization": "Bearer root"}


def calls(group):
    return [len(worker.calls) for worker in group.workers]


def half_have_it(engine="vllm", count=2):
    group = Group("base", engine, count, count)
    for worker in (*group.context[::2], *group.generation[::2]):
        group.lists(worker, "sql")
    return group


@pytest.mark.parametrize("router", ["round_robin", "kv_cache_aware", "conversation"])
async def test_only_workers_that_have_it(cluster, router):
    fleet = await cluster(group := half_have_it(), router=router)
    for number in range(6):
        await fleet.answers(model="sql", prompt=f"Query {number}")
    assert calls(group) == [6, 0, 6, 0]


@pytest.mark.parametrize(
    ("engine", "asked", "sent"),
    [
        ("vllm", {"model": "base:sql"}, "sql"),
        ("sglang", {"model": "sql"}, "base:sql"),
        ("sglang", {"model": "base:sql"}, "base:sql"),
        ("sglang", {"model": "base", "lora_path": "sql"}, "base"),
        ("sglang", {"model": "short"}, "base:sql"),
    ],
)
async def test_each_engine_gets_its_own_spelling(cluster, engine, asked, sent):
    fleet = await cluster(group := half_have_it(engine), proxy={"model_aliases": {"short": "sql"}})
    for _ in range(2):
        await fleet.answers(**asked)
    assert calls(group) == [2, 0, 2, 0]
    assert {body["model"] for body in group.bodies} == {sent}


async def test_a_resumed_stream_keeps_to_them(cluster):
    fleet = await cluster(group := half_have_it(count=3))
    dies(group.d, 3)
    await fleet.answers(model="sql", **TEN)
    assert [count > 0 for count in calls(group)[3:]] == [True, False, True]
    assert group.context[1].calls == []


async def test_it_follows_loading_and_unloading(cluster):
    fleet = await cluster(group := Group("base", "sglang", 2, 2), proxy=QUICK)
    group.lists(group.p, "sql")
    await until(lambda: fleet.model("base")["adapters"])
    assert "a healthy worker in each role" in (await fleet.post(model="sql")).refused(503)
    group.lists(group.d, "sql")
    await until(lambda: fleet.proxy.pool.serves("sql"))
    await fleet.answers(model="sql")

    group.lists(group.p)
    group.lists(group.d)
    await until(lambda: not fleet.model("base")["adapters"])
    for name in ("sql", "base:sql"):
        (await fleet.post(model=name)).refused(404)
    assert calls(group) == [1, 0, 1, 0]


async def test_a_worker_that_has_just_unloaded_it_is_passed_over(cluster):
    fleet = await cluster(group := half_have_it(count=3))
    group.p.script.append(replies(error("The model `sql` does not exist.", 404), 404))
    await fleet.answers(model="sql")
    assert calls(group)[:3] == [1, 0, 1]


async def test_one_name_on_two_models_must_be_qualified(cluster):
    a, b = Group("a"), Group("b")
    for group in (a, b):
        for worker in group.workers:
            group.lists(worker, "sql")
    fleet = await cluster(a, b)
    assert "MODEL:ADAPTER" in (await fleet.post(model="sql")).refused(400)
    await fleet.answers(model="b:sql")
    assert (calls(a), calls(b)) == ([0, 0], [1, 1])
    cards = (await fleet.http.get("/v1/models")).json()["data"]
    parents = {card["id"]: card.get("parent") for card in cards}
    assert parents == {"a": None, "b": None, "a:sql": "a", "b:sql": "b"}


@pytest.mark.parametrize(("engine", "prefix"), [("vllm", "/v1"), ("sglang", "")])
async def test_the_admin_api_loads_and_unloads_it_everywhere(cluster, engine, prefix):
    group, other = Group("base", engine, 2), Group("other")
    fleet = await cluster(group, other, proxy={"admin_key": "root"})

    def obeys(worker, *adapters):
        async def handler(call):
            group.lists(worker, *adapters)
            await call.reply({})

        worker.script.append(handler)

    async def admin(action, **body):
        body = {"model": "base", "name": "sql", **body}
        return await fleet.http.post(f"/admin/adapters/{action}", json=body, headers=ADMIN)

    obeys(group.p, "sql")
    obeys(group.d, "sql")
    group.context[1].script.append(replies(error("No such folder"), 400))
    partly = await admin("load", path="/adapters/sql")
    assert partly.status_code == 502
    assert "1 of 3 workers failed" in partly.json()["error"]["message"]
    assert "No such folder" in partly.json()["workers"][1]["problem"]
    await fleet.answers(model="sql")

    obeys(group.context[1], "sql")
    assert (await admin("load", path="/adapters/sql")).status_code == 200
    loads = [c for w in group.workers for c in w.calls if c.path == f"{prefix}/load_lora_adapter"]
    assert [c.body for c in loads] == [{"lora_name": "sql", "lora_path": "/adapters/sql"}] * 4

    for worker in group.workers:
        obeys(worker)
    assert (await admin("unload")).status_code == 200
    (await fleet.post(model="sql")).refused(404)
    assert other.bodies == []
    assert (await admin("unload", model="c")).status_code == 404
    assert (await admin("load")).status_code == 400
    assert (await fleet.http.post("/admin/adapters/load", json={})).status_code == 401


async def test_a_worker_that_listed_nothing_when_it_joined_is_asked_again(cluster):
    group = Group("base")
    group.p.pages["/v1/models"] = (503, {})
    fleet = await cluster(group, proxy=QUICK)
    for worker in group.workers:
        group.lists(worker, "sql")
    await until(lambda: fleet.proxy.pool.serves("sql"))
    await fleet.answers(model="sql")
