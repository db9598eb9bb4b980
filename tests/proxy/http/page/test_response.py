"""The page and its data, without a browser."""

import httpx
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.support.harness import MESSAGES, STREAM
from tests.support.streams import dies


async def test_the_policy_allows_only_the_pages_own_code(start):
    response = await (await start()).proxy.http.get("/")
    rules = response.headers["content-security-policy"].split("; ")
    policy = {name: sources for name, *sources in map(str.split, rules)}
    assert policy["default-src"] == policy["frame-ancestors"] == ["'none'"]
    assert policy["connect-src"] == ["'self'"]
    for kind in ("script-src", "style-src"):
        [source] = policy[kind]
        assert source.startswith("'sha256-")


async def test_mounted_under_a_prefix_only_its_data_needs_the_key(start):
    fleet = await start(proxy={"api_keys": ["hush"]})
    fleet.proxy.http.headers["authorization"] = "Bearer hush"
    app = Starlette(routes=[Mount("/llm", fleet.proxy.app.asgi)])
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://x") as http:
        assert "<title>disagg-server" in (await http.get("/llm/")).text
        assert (await http.get("/llm/status")).status_code == 401
        assert (await http.get("/llm/llm/")).status_code == 401


async def test_a_resumptions_auxiliary_request_is_told_from_an_attempt(start):
    fleet = await start(generation=2)
    dies(fleet.d, 2)
    (await fleet.post(MESSAGES | STREAM)).ok()
    [request] = (await fleet.proxy.http.get("/status")).json()["recent"]
    auxiliary = {leg["attempt"]: leg["errand"] for leg in request["legs"]}
    assert auxiliary == {1: False, 2: True, 3: False}
