"""What each key may read and run."""

import pytest

from tests.proxy.models.fleets import Group
from tests.proxy.tenants.callers import OPERATOR, A, B, key, tenants
from tests.support.harness import MESSAGES, PROMPT, Result
from tests.support.scrape import scrape
from tests.support.scripted.server import replies
from tests.support.wire import ask, request

PAGES = [
    "/metrics",
    "/metrics/",
    "/prometheus/metrics",
    "/status",
    "/cluster_info",
    "/perf_metrics",
]
GATEWAY = {"gateway_key": "gateway"}


async def statuses(http, paths, headers):
    return {(await http.get(path, headers=headers)).status_code for path in paths}


async def test_each_key_has_its_own_routes(shared):
    fleet = await shared(proxy={"monitor_key": "monitor", "admin_key": "root"})
    http = fleet.proxy.http
    for name, pages, inference in [
        (OPERATOR, 200, 200),
        ("a", 403, 200),
        ("monitor", 200, 403),
        ("root", 401, 401),
        ("nobody", 401, 401),
    ]:
        assert await statuses(http, PAGES, key(name)) == {pages}
        assert await statuses(http, ["/v1/models", "/v1/models/m"], key(name)) == {inference}
        for path in ("/v1/completions", "/tokenize"):
            assert (await http.post(path, json=PROMPT, headers=key(name))).status_code == inference
        admin = await statuses(http, ["/admin/workers"], key(name))
        assert admin == {200 if name == "root" else 401}
    assert await statuses(http, ["/version", "/openapi.json"], A) == {200}
    assert await statuses(http, ["/chat/completions"], A) == {404}


async def test_one_tenant_is_enough_to_need_a_key(start):
    fleet = await start(proxy=tenants(a={}))
    (await fleet.post(PROMPT)).refused(401)
    assert await statuses(fleet.proxy.http, PAGES, {}) == {401}
    fleet.proxy.http.headers["x-api-key"] = "a"


async def test_a_monitor_key_alone_closes_only_the_pages(start):
    fleet = await start(proxy={"monitor_key": "monitor"})
    assert await statuses(fleet.proxy.http, PAGES, key("any")) == {401}
    assert await statuses(fleet.proxy.http, PAGES, key("monitor")) == {200}
    (await fleet.post(PROMPT, headers=key("any"))).ok()


async def test_a_stored_response_is_its_tenants_whichever_key_asks(shared):
    fleet = await shared(a={"api_keys": ["a", "a2"]}, proxy=GATEWAY)
    http, body = fleet.proxy.http, {"model": "m", "input": "Hi"}
    id = (await http.post("/v1/responses", json=body, headers=A)).json()["id"]
    path, via = f"/v1/responses/{id}", key("gateway")
    for other in (B, key(OPERATOR), via | {"x-tenant": "b"}):
        assert await statuses(http, [path], other) == {404}
        assert (await http.delete(path, headers=other)).status_code == 404
        next_turn = body | {"previous_response_id": id}
        assert (await http.post("/v1/responses", json=next_turn, headers=other)).is_client_error
    for own in (key("a2"), via | {"x-tenant": "a"}):
        assert await statuses(http, [path], own) == {200}


async def test_only_the_gateway_names_a_tenant(shared):
    fleet = await shared(proxy=GATEWAY | {"tenant_header": "X-Team"})
    (await fleet.post(PROMPT, headers=key("gateway") | {"x-team": "b"})).ok()
    (await fleet.post(PROMPT, headers=A | {"x-team": "b"})).ok()
    (await fleet.post(PROMPT, headers={"x-team": "b"})).ok()  # the operator's
    (await fleet.post(PROMPT, headers=key("b2") | {"x-team": "b"})).refused(401)
    for lines in ([], ["x-team: stranger"], ["x-team: a", "x-team: b"]):
        result = await ask(fleet.proxy, request(PROMPT, "x-api-key: gateway", *lines))
        assert "x-team" in result.refused(403)
    assert await statuses(fleet.proxy.http, PAGES, key("gateway") | {"x-team": "a"}) == {403}
    assert (await scrape(fleet)).by("disagg_tenant_requests_total", "tenant") == {"a": 1, "b": 1}


class OnlyA:
    """A routing filter."""

    headers = ("x-tenant",)

    def keep(self, request, workers):
        return workers if request.headers.get("x-tenant") == "a" else []


async def test_a_routing_plugin_sees_the_tenant_of_the_key(shared):
    fleet = await shared(router={"filters": [f"{__name__}:OnlyA"]})
    http = fleet.proxy.http
    for path in ("/v1/completions", "/tokenize"):
        for headers, status in ((A, 200), (B | {"x-tenant": "a"}, 503)):
            assert (await http.post(path, json=PROMPT, headers=headers)).status_code == status
    http.headers.update(A)


@pytest.fixture
async def two_models(cluster):
    own, other = Group("own", "sglang"), Group("other")
    for worker in own.workers:
        own.lists(worker, "sql", "private")
    aliases = {"mine": "own", "short": "sql", "theirs": "other"}
    settings = tenants(a={"models": ["own", "sql"]}, b={})
    return await cluster(own, other, proxy=settings | {"model_aliases": aliases})


async def test_a_tenant_sees_only_its_own_models(two_models):
    http = two_models.http
    for headers in (A, A | {"anthropic-version": "2023-06-01"}):
        listed = (await http.get("/v1/models", headers=headers)).json()["data"]
        assert {card["id"] for card in listed} == {"own", "sql", "mine", "short"}
    assert len((await http.get("/v1/models", headers=B)).json()["data"]) == 7
    assert await statuses(http, ["/v1/models/other", "/v1/models/private"], A) == {404}


async def test_a_tenant_runs_only_its_own_models(two_models):
    http, (own, other) = two_models.http, two_models.groups
    bodies = {
        "/v1/completions": PROMPT,
        "/v1/chat/completions": MESSAGES,
        "/v1/responses": {"input": "Hi"},
        "/v1/messages": MESSAGES,
        "/v1/messages/count_tokens": MESSAGES,
        "/tokenize": PROMPT,
    }
    for path, body in bodies.items():
        answers = set()
        for name in ("other", "theirs", "private", "own:private", "missing"):
            reply = await http.post(path, json=body | {"model": name}, headers=A)
            answers.add((reply.status_code, reply.json()["error"]["message"].replace(name, "")))
        assert answers == {(404, "The model '' does not exist. See /v1/models.")}
    for path in ("/v1/completions", "/tokenize"):
        for fields, status in [
            ({"lora_path": "private"}, 404),
            ({"lora_path": ["private"]}, 404),
            ({"lora_request": {"lora_name": "private"}}, 403),
            ({"model": None}, 400),
        ]:
            body = PROMPT | {"model": "own"} | fields
            Result(await http.post(path, json=body, headers=A)).refused(status)
    assert await statuses(http, ["/tokenizer_info?model=other"], A) == {404}
    assert own.bodies == other.bodies == []

    http.headers.update(A)
    for name in ("own", "mine", "sql", "short", "own:sql"):
        await two_models.answers(model=name)
    await two_models.answers(model="own", lora_path="sql")
    assert (await http.post("/tokenize", json=PROMPT | {"model": "mine"})).status_code == 200


async def test_the_only_model_is_not_served_under_another_name(shared):
    """TensorRT-LLM answers whatever the request calls its model."""
    fleet = await shared("trtllm", a={"models": "absent"}, b={"models": "m"})
    for name, status in [("absent", 404), ("m", 404), (None, 400)]:
        (await fleet.post(PROMPT | {"model": name}, headers=A)).refused(status)
    (await fleet.post(PROMPT | {"model": None}, headers=B)).ok()
    http = fleet.proxy.http
    Result(await http.post("/tokenize", json={"model": ["x"]}, headers=B)).refused(400)
    fleet.p.script.append(replies({}))
    assert (await http.post("/tokenize", json={}, headers=B)).status_code == 200
