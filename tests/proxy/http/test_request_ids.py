"""A request's id: on the response, on both legs, and in the log."""

import json
import logging
import re

import pytest

from tests.support.harness import PROMPT, STREAM, every_engine, every_stack
from tests.support.scripted.server import replies
from tests.support.traffic import PARENT, sent


@every_stack
@every_engine
async def test_one_is_made(start, engine, body):
    fleet = await start(engine)
    ids = [(await fleet.post(body)).ok().response.headers["x-request-id"] for _ in range(2)]
    assert len(set(ids)) == 2
    assert sent(fleet) == ids * 2


async def test_a_clients_own_is_kept(start):
    fleet = await start()
    result = await fleet.post(PROMPT, headers={"x-request-id": "job-7"})
    assert [result.response.headers["x-request-id"], *sent(fleet)] == ["job-7"] * 3


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_an_engine_that_may_adopt_it_gets_another_for_each_handoff(start, engine):
    fleet = await start(engine)
    for _ in range(2):
        (await fleet.post(PROMPT | {"n": 2}, headers={"x-request-id": "job-7"})).ok()
    ids = sent(fleet)
    assert all(id.startswith("job-7-") for id in ids)
    assert set(ids[:4]) == set(ids[4:])
    assert len(set(ids)) == 4


@pytest.mark.parametrize("id", ["", "two words", "<b>", "x" * 129, "caf\xe9", "a\tb"])
async def test_an_odd_one_is_replaced(start, id):
    fleet = await start()
    result = (await fleet.post(PROMPT, headers={b"x-request-id": id.encode("latin-1")})).ok()
    assert re.fullmatch("[0-9a-f]{24}", result.response.headers["x-request-id"])


@every_stack
@pytest.mark.parametrize(("prompt", "status"), [(None, 400), ("x" * 200, 413), ("Hi", 503)])
async def test_an_error_has_it_too(start, prompt, status):
    fleet = await start(proxy={"max_body_bytes": 100})
    fleet.p.script.extend([replies({"error": "no"}, 503)] * (status == 503))
    result = await fleet.post({"prompt": prompt}, headers={"x-request-id": "job-7"})
    assert (result.status, result.response.headers["x-request-id"]) == (status, "job-7")


async def test_so_has_a_wrong_key_and_a_relayed_request(start):
    fleet = await start(proxy={"api_keys": "k"})
    fleet.proxy.http.headers["x-request-id"] = "job-7"
    refused = await fleet.post(PROMPT)
    assert (refused.status, refused.response.headers["x-request-id"]) == (401, "job-7")
    fleet.proxy.http.headers["authorization"] = "Bearer k"
    fleet.p.script.append(replies({"tokens": []}))
    relayed = await fleet.proxy.http.post("/tokenize", json={})
    assert (relayed.headers["x-request-id"], *sent(fleet)) == ("job-7", "job-7")


async def test_a_workers_code_that_is_free_text_stays_out_of_the_record(start):
    fleet = await start()
    for code in ("context_length_exceeded", "bad prompt: Hi there"):
        fleet.p.script.append(replies({"error": {"message": "no", "code": code}}, 400))
        await fleet.post(PROMPT)
    recent = (await fleet.proxy.http.get("/status")).json()["recent"]
    assert [each["code"] for each in recent] == [None, "context_length_exceeded"]


@pytest.mark.parametrize(("parent", "passed"), [(PARENT, PARENT), ("nonsense", None)])
async def test_without_traces_a_traceparent_is_passed_on_as_it_came(start, parent, passed):
    fleet = await start()
    (await fleet.post(PROMPT, headers={"traceparent": parent, "tracestate": "a=b"})).ok()
    assert sent(fleet, "traceparent") == [passed] * 2
    assert sent(fleet, "tracestate") == [passed and "a=b"] * 2


@every_engine
@pytest.mark.parametrize("stack", ["fast", "httpx"])
async def test_conversation_headers_reach_both_workers(start, engine):
    names = ["x-session-id", "x-correlation-id", "x-session-affinity", "x-multi-turn-session-id"]
    headers = {name: f"café {name}".encode() for name in [*names, "x-sgl-routing-key"]}
    fleet = await start(engine)
    (await fleet.post(PROMPT, headers=headers | {"x-vllm-priority": "-9"})).ok()
    for name, text in headers.items():
        assert sent(fleet, name) == [text.decode()] * 2
    assert sent(fleet, "x-vllm-priority") == [None] * 2


@pytest.mark.parametrize("text", ["", "a\tb", "a" * 1025])
async def test_an_unfit_conversation_id_is_left_out(start, text):
    fleet = await start()
    (await fleet.post(PROMPT, headers={"x-session-id": text})).ok()
    assert sent(fleet, "x-session-id") == [None] * 2


async def test_no_line_is_logged_for_a_request_by_default(start, caplog):
    fleet = await start()
    caplog.set_level(logging.INFO, "disagg_server")
    (await fleet.post(PROMPT)).ok()
    assert [record for record in caplog.records if hasattr(record, "request_id")] == []


@pytest.mark.parametrize("format", ["text", "json"])
async def test_the_log_of_a_real_process(run, monkeypatch, format):
    monkeypatch.setenv("DISAGG_LOG_FORMAT", format)
    fleet = await run(2, processes=1, proxy={"access_log": True})
    fleet.p.script.append(replies({"error": "no"}, 500))
    await fleet.proxy.http.post(
        "/v1/completions", json=PROMPT | STREAM, headers={"x-request-id": "job-7"}
    )
    await fleet.proxy.info()
    lines = fleet.proxy.log().splitlines()
    if format == "text":
        failure, ending = [line for line in lines if " [job-7] " in line]
        assert f"WARNING [job-7] The context worker {fleet.p.url} failed" in failure
        assert "Request ended route=completions status=200" in ending
        return
    failure, ending = [one for one in map(json.loads, lines) if one.get("request_id") == "job-7"]
    assert (failure["level"], ending["status"], ending["attempts"]) == ("warning", 200, 2)
    assert (ending["output_tokens"], ending["context_worker"]) == (4, fleet.context[1].url)
