"""Behind a gateway, or called from a web page."""

import pytest

from tests.support.harness import COMPLETIONS, PROMPT, STREAM, Result, every_stack
from tests.support.scripted.server import replies
from tests.support.scripted.vllm import error

PAGE = {"origin": "https://chat.example"}
KEY = {"authorization": "Bearer k"}
ALLOWED = "access-control-allow-origin"


@every_stack
async def test_a_listed_origin_can_read_answers_and_refusals(start):
    settings = {"cors_origins": "HTTPS://chat.example:443/", "api_keys": "k"}
    fleet = await start(proxy=settings | {"return_headers": ["x-cost"]})
    http = fleet.proxy.http
    asks = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization,x-stainless-lang",
    }
    preflight = await http.options(COMPLETIONS, headers=PAGE | asks)
    assert preflight.status_code == 200
    assert preflight.headers["access-control-allow-headers"] == "authorization,x-stainless-lang"

    unknown = await http.post(COMPLETIONS, json=PROMPT, headers=PAGE)
    http.headers.update(KEY)
    bodies = (PROMPT, PROMPT | STREAM, {})
    replies = [await http.post(COMPLETIONS, json=body, headers=PAGE) for body in bodies]
    replies += [await http.get("/version", headers=PAGE), unknown]
    assert [reply.status_code for reply in replies] == [200, 200, 400, 200, 401]
    for reply in replies:
        assert reply.headers.get_list(ALLOWED) == [PAGE["origin"]]
        exposed = reply.headers.get_list("access-control-expose-headers", split_commas=True)
        assert {"retry-after", "x-ratelimit-remaining-tokens", "x-cost"} <= set(exposed)

    other = {"origin": "https://chat.example.evil"}
    assert ALLOWED not in (await http.options(COMPLETIONS, headers=other | asks)).headers
    assert ALLOWED not in (await fleet.post(PROMPT, headers=other)).response.headers


async def test_no_origin_is_allowed_by_default(start):
    fleet = await start()
    assert ALLOWED not in (await fleet.post(PROMPT, headers=PAGE)).response.headers


@pytest.mark.parametrize("root", ["/llm/team", "/m"])  # the second is how /metrics begins
async def test_a_gateway_may_strip_the_root_path_or_not(start, root):
    fleet = await start(proxy={"root_path": root + "/", "tenants": {"a": {"api_keys": "k"}}})
    http = fleet.proxy.http
    for path in (root, root + "/", "/", root + "/health", "/health"):
        assert (await http.get(path)).status_code == 200
    for prefix in (root, ""):
        Result(await http.post(prefix + COMPLETIONS, json=PROMPT)).refused(401)
        Result(await http.post(prefix + COMPLETIONS, json=PROMPT, headers=KEY)).ok()
        assert (await http.get(prefix + "/metrics", headers=KEY)).status_code == 403
        assert (await http.get(prefix + "/v1/models/m", headers=KEY)).status_code == 200
    http.headers.update(KEY)
    assert f"'{root}/openapi.json'" in (await http.get("/docs")).text
    assert (await http.get("/openapi.json")).json()["servers"] == [{"url": root}]


@every_stack
async def test_only_listed_headers_reach_the_workers(start):
    fleet = await start("vllm", proxy={"forward_headers": ["X-Team", "x-session-id"]})
    headers = {"x-team": "red", "x-session-id": "s", "x-other": "no"}
    (await fleet.post(PROMPT, headers=headers)).ok()
    await fleet.proxy.http.post("/tokenize", json=PROMPT, headers=headers)
    calls = fleet.p.calls + fleet.d.calls
    assert [list(map(call.headers.get, headers)) for call in calls] == [["red", "s", None]] * 3


@every_stack
async def test_only_listed_headers_come_back(start):
    fleet = await start("vllm", proxy={"return_headers": ["X-Cost", "x-cache"]})
    own = {"X-Cost": "decode", "x-other": "no"}

    async def prefills(call):
        await call.reply(fleet.p.prefill(call.body), headers={"x-cost": "no", "x-cache": "hit"})

    async def decodes(call):
        answer = await fleet.d.collect(call)
        if not call.body.get("stream"):
            await call.reply(answer.whole(), headers=own)
            return
        await call.write(
            b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nX-Cost: decode\r\n"
            b"x-other: no\r\ntransfer-encoding: chunked\r\n\r\n"
        )
        for chunk in [*answer.chunks(), "[DONE]"]:
            await call.event(chunk)
        await call.end_stream()

    def returned(response):
        return list(map(response.headers.get, ("x-cost", "x-cache", "x-other")))

    for body in (PROMPT, PROMPT | STREAM):
        fleet.p.script.append(prefills)
        fleet.d.script.append(decodes)
        assert returned((await fleet.post(body)).ok().response) == ["decode", "hit", None]
    fleet.p.script.extend([replies({}, 200, own), replies(error("no"), 400, own)])
    assert returned(await fleet.proxy.http.post("/tokenize", json={})) == ["decode", None, None]
    assert returned((await fleet.post(PROMPT)).response) == ["decode", None, None]
