"""The spec says what the routes do. `scripts/interop schemathesis` looks for more such cases."""

from tests.support.harness import COMPLETIONS, PROMPT, Result


async def spec_of(fleet):
    return (await fleet.proxy.http.get("/openapi.json")).json()


async def test_an_empty_answer_is_not_described_as_json(start):
    fleet = await start()
    paths = (await spec_of(fleet))["paths"]
    for path in ("/health", "/live"):
        assert (await fleet.proxy.http.get(path)).content == b""
        assert "content" not in paths[path]["get"]["responses"]["200"]


async def test_a_405_names_every_method_of_its_path(start):
    fleet = await start()
    for path, allow in {
        "/tokenize": "GET, POST",
        "/live": "GET, HEAD",
        COMPLETIONS: "POST",
    }.items():
        response = await fleet.proxy.http.options(path)
        Result(response).refused(405)
        assert response.headers["allow"] == allow


async def test_every_optional_field_may_be_null(start):
    fleet = await start("vllm")
    body = (await spec_of(fleet))["paths"][COMPLETIONS]["post"]["requestBody"]
    fields = body["content"]["application/json"]["schema"]["properties"]
    del fields["prompt"]
    assert [name for name, field in fields.items() if "null" not in field["type"]] == []
    (await fleet.post(PROMPT | {"model": None})).ok()


async def test_the_spec_asks_for_a_key_only_where_one_is_needed(start):
    assert "security" not in await spec_of(await start())
    fleet = await start(proxy={"api_keys": ["k"]})
    fleet.proxy.http.headers["authorization"] = "Bearer k"
    spec = await spec_of(fleet)
    assert spec["security"] == [{"api_key": []}]
    operations = {path: item.get("get", {}) for path, item in spec["paths"].items()}
    assert [path for path, get in operations.items() if get.get("security") == []] == [
        "/health",
        "/live",
    ]


async def test_each_route_refuses_in_the_shape_that_the_spec_gives(start):
    fleet = await start(proxy={"api_keys": ["k"]})
    http, wrong_key = fleet.proxy.http, {"authorization": "Bearer wrong"}
    http.headers["authorization"] = "Bearer k"
    spec, checked = await spec_of(fleet), set()
    for path, item in spec["paths"].items():
        for method, operation in item.items():
            if path.startswith("/v1/") and (refusal := operation["responses"].get("default")):
                schema = refusal["content"]["application/json"]["schema"]
                error = (await http.request(method, path, headers=wrong_key)).json()["error"]
                assert set(schema["properties"]["error"]["required"]) == error.keys(), path
                checked.add((method, path))
    assert {("get", "/v1/messages/count_tokens"), ("post", COMPLETIONS)} <= checked
