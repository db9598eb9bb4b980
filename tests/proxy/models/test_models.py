"""Several models behind one proxy, and one model as ever."""

import logging

import pytest

from tests.proxy.models.fleets import QUICK, Group
from tests.support.harness import MESSAGES, PROMPT, STREAM
from tests.support.scrape import scrape
from tests.support.waiting import until


def names_seen(group):
    return {body.get("model") for body in group.bodies}


async def test_each_model_has_its_own_workers_and_engine(cluster):
    groups = [Group(name, engine) for name, engine in ENGINE_OF.items()]
    fleet = await cluster(*groups)
    for body in (PROMPT, MESSAGES | STREAM):
        for name in ENGINE_OF:
            await fleet.answers(body, model=name)
    assert [names_seen(group) for group in groups] == [{name} for name in ENGINE_OF]
    info = await fleet.proxy.info()
    assert info["dialect"] == "sglang,trtllm,vllm"
    assert info["models"]["b"]["revisions"] == {
        "default": {
            "is_serving": True,
            "dialect": "sglang",
            "context": [groups[1].p.url],
            "generation": [groups[1].d.url],
        }
    }


ENGINE_OF = {"a": "vllm", "b": "sglang", "c": "trtllm"}


async def test_with_one_model_any_name_is_passed_on(cluster):
    fleet = await cluster(group := Group("a"))
    await fleet.answers(model="anything")
    assert (await fleet.proxy.post({"prompt": "Hi"})).ok()
    assert names_seen(group) == {"anything", None}


async def test_with_two_a_name_must_be_known(cluster):
    fleet = await cluster(Group("a"), Group("b"))
    unknown = await fleet.post(model="c" * 5000)
    assert len(unknown.refused(404)) < 300
    assert (unknown.error["code"], unknown.error["param"]) == ("model_not_found", "model")
    assert "`model` is required" in (await fleet.proxy.post({"prompt": "Hi"})).refused(400)
    assert [group.bodies for group in fleet.groups] == [[], []]


async def test_a_model_that_is_down_or_gone_never_falls_through(cluster):
    a, b = Group("a"), Group("b")
    fleet = await cluster(a, b, proxy=QUICK)
    await b.d.stop()
    await fleet.ready("b", False)
    assert "'b' is not ready: 0 generation workers" in (await fleet.post(model="b")).refused(503)
    assert (await fleet.http.get("/health")).status_code == 200
    await fleet.answers(model="a")

    fleet.reload(a)
    await until(lambda: len(fleet.proxy.app.models.pools) == 1)
    assert "it has no workers" in (await fleet.post(model="b")).refused(503)
    (await fleet.post(model="c")).refused(404)
    assert names_seen(a) == {"a"}

    await a.p.stop()
    await fleet.ready("a", False)
    assert (await fleet.http.get("/health")).status_code == 503


async def test_a_listed_model_is_awaited(cluster):
    a, b = Group("a"), Group("b")
    fleet = await cluster(a, later=[b], proxy={"models": ["a", "b"]})
    (await fleet.post(model="b")).refused(503)
    (await fleet.post(model="c")).refused(404)
    fleet.reload(a, b)
    await fleet.ready("b")
    await fleet.answers(model="b")
    assert a.bodies == []


async def test_roles_that_name_their_model_differently_are_one_model(cluster, caplog):
    group = Group("decode-name", "trtllm", generation=2)
    group.lists(group.p, names=["prefill-name"])
    fleet = await cluster(group)
    for name in ("prefill-name", "decode-name", "other"):
        await fleet.answers(model=name)
    [warning] = (await fleet.proxy.info())["warnings"]
    assert "'prefill-name'" in warning
    assert (logging.WARNING, warning) in [(each.levelno, each.message) for each in caplog.records]


async def test_a_worker_that_returns_with_another_model_leaves_its_pool(cluster):
    group = Group("a", "trtllm")
    fleet = await cluster(group, proxy=QUICK)
    group.lists(group.d, names=["b"])
    await fleet.ready("a", False)
    for name in "ab":
        (await fleet.post(model=name)).refused(503)
    assert group.bodies == []


async def test_a_name_that_only_some_workers_list_goes_to_those(cluster):
    group = Group("a", context=2, generation=2)
    for worker in (group.p, group.d):
        group.lists(worker, names=["a", "also-a"])
    fleet = await cluster(group)
    for _ in range(4):
        await fleet.answers(model="also-a")
    assert [len(worker.calls) for worker in group.workers] == [4, 0, 4, 0]


async def test_aliases_and_the_list_of_models(cluster):
    a, b = Group("a"), Group("b", "sglang")
    a.lists(a.p, "sql")
    fleet = await cluster(a, b, proxy={"model_aliases": {"gpt-4o": "b", "lost": "nothing"}})
    await fleet.answers(model="gpt-4o")
    assert names_seen(b) == {"b"}
    (await fleet.post(model="lost")).refused(404)
    listed = (await fleet.http.get("/v1/models")).json()
    assert [card["id"] for card in listed["data"]] == ["a", "sql", "b", "gpt-4o"]
    assert (await fleet.http.get("/v1/models/gpt-4o")).json()["owned_by"] == "sglang"

    fleet.reload(model_aliases={"gpt-4o": "a"})
    await fleet.answers(model="gpt-4o")
    assert names_seen(a) == {"a"}


async def test_a_relayed_route_goes_by_its_model(cluster):
    a, b = Group("a"), Group("b")
    fleet = await cluster(a, b, proxy={"model_aliases": {"alias": "b"}})
    for name, status in {"b": 200, "alias": 200, "c": 404}.items():
        reply = await fleet.http.post("/tokenize", json={"model": name, "prompt": "Hi"})
        assert reply.status_code == status
    assert (a.bodies, [body["model"] for body in b.bodies]) == ([], ["b", "b"])
    b.p.pages["/tokenizer_info"] = (200, {"of": "b"})
    assert (await fleet.http.get("/tokenizer_info?model=b")).json() == {"of": "b"}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 4}),
        ("/v1/messages", {"messages": MESSAGES["messages"], "max_tokens": 4}),
    ],
)
async def test_the_agent_apis_go_by_their_model(cluster, path, body):
    a, b = Group("a"), Group("b")
    fleet = await cluster(a, b)
    assert (await fleet.http.post(path, json=body | {"model": "b"})).status_code == 200
    assert (await fleet.http.post(path, json=body | {"model": "c"})).status_code == 404
    assert (names_seen(a), names_seen(b)) == (set(), {"b"})


async def test_metrics_and_logs_have_the_model_and_never_a_clients_name(cluster, caplog):
    caplog.set_level(logging.INFO, "disagg_server")
    group = Group("a", revision="v1")
    fleet = await cluster(group, proxy={"access_log": True})
    await fleet.answers(PROMPT | STREAM, model="made-up")
    metrics = await scrape(fleet)
    assert metrics.by("disagg_model_requests_total", "model", "revision", "outcome") == {
        "a/v1/ok": 1
    }
    assert metrics("disagg_model_first_token_seconds_count", model="a", revision="v1") == 1
    assert metrics("disagg_model_ready", model="a") == 1
    assert metrics("disagg_worker_info", worker=group.d.url, model="a") == 1
    assert "made-up" not in (await fleet.http.get("/metrics")).text
    [ended] = [each.fields for each in caplog.records if each.message == "Request ended"]
    assert (ended["model"], ended["revision"]) == ("a", "v1")


async def test_the_pools_share_the_limit_on_the_prefix_index(cluster):
    groups = Group("a", context=3), Group("b")
    fleet = await cluster(*groups, router="kv_cache_aware", proxy={"max_index_blocks": 4000})
    pools = fleet.proxy.app.models.pools.values()
    assert [pool.router.context.index.max_blocks for pool in pools] == [3000, 1000]


def warnings(fleet):
    return " ".join(fleet.proxy.app.view.membership.warnings)


async def test_an_alias_that_leads_nowhere_gets_a_warning(cluster):
    a, b = Group("a"), Group("b")
    a.lists(a.p, "sql")
    aliases = {"x": "a", "y": "sql", "z": "a:sql"}
    fleet = await cluster(a, b, proxy={"model_aliases": aliases})
    assert warnings(fleet) == ""
    fleet.reload(model_aliases=aliases | {"gpt-4o": "B"})
    assert "leads 'gpt-4o' to 'B', which no worker lists" in warnings(fleet)


@pytest.mark.parametrize(("listed", "warned"), [(["lama"], True), (["llama", "qwen"], False)])
async def test_a_misspelt_name_in_the_list_of_models_gets_a_warning(cluster, listed, warned):
    fleet = await cluster(Group("llama"), proxy={"models": listed})
    assert ("No worker lists the model" in warnings(fleet)) == warned


async def test_a_renamed_model_gets_a_warning_and_an_alias_restores_its_name(cluster):
    fleet = await cluster(group := Group("ckpt-1"), proxy=QUICK)
    for worker in group.workers:
        group.lists(worker, names=["ckpt-2"])
    await until(lambda: "'ckpt-1', so its requests get 503" in warnings(fleet))
    await fleet.ready("ckpt-2")
    (await fleet.post(model="ckpt-1")).refused(503)
    fleet.reload(model_aliases={"ckpt-1": "ckpt-2"})
    await fleet.answers(model="ckpt-1")
    assert warnings(fleet) == ""
