"""Stored responses: found by their own key from any process, and by nobody after their time."""

import openai
import pytest

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.errors import ApiError
from disagg_server.planner.simulator.clock import SimClock
from disagg_server.proxy.endpoints.responses.store import MAX_CALL_BYTES, MemoryStore
from tests.proxy.endpoints.agents import ResponsesAgent
from tests.support.program import MANY

HELLO, PATH = ResponsesAgent.hello, ResponsesAgent.path


def contents(fleet):
    return [message["content"] for message in fleet.p.bodies[-1]["messages"]]


async def test_a_chain_keeps_the_turns_and_not_the_instructions(start, connect):
    fleet = await start()
    responses = connect(ResponsesAgent, fleet).sdk.responses
    first = await responses.create(**HELLO, instructions="Old")
    stream = await responses.create(
        model="m", input="2", previous_response_id=first.id, stream=True
    )
    second = [event async for event in stream][-1].response
    assert await responses.retrieve(second.id) == second
    await responses.delete(first.id)

    await responses.create(model="m", input="3", previous_response_id=second.id, instructions="New")
    assert contents(fleet) == ["New", "Hi", first.output_text, "2", second.output_text, "3"]
    assert (await fleet.proxy.info())["buffered_bytes"] == 0


async def test_items_are_found_by_reference_until_their_response_is_deleted(start, connect):
    fleet = await start()
    responses = connect(ResponsesAgent, fleet).sdk.responses
    first = await responses.create(**HELLO)
    id, question = first.output[0].id, {"role": "user", "content": "Why?"}
    for reference in ({"type": "item_reference", "id": id}, {"id": id}):
        await responses.create(model="m", input=[question, reference, question])
        assert contents(fleet) == ["Why?", first.output_text, "Why?"]

    await responses.delete(first.id)
    with pytest.raises(openai.BadRequestError, match="store: false") as refusal:
        await responses.create(model="m", input=[question, reference])
    assert refusal.value.param == "input[1]"
    await assert_missing(responses, first.id)


async def assert_missing(responses, id, why="expired"):
    for method in (responses.retrieve, responses.delete):
        with pytest.raises(openai.NotFoundError, match=why):
            await method(id)
    with pytest.raises(openai.BadRequestError, match=id) as refusal:
        await responses.create(**HELLO, previous_response_id=id)
    assert refusal.value.code == "previous_response_not_found"


async def test_nothing_is_stored_against_the_clients_or_the_operators_wish(start, connect):
    for settings, fields, why in (
        ({}, {"store": False}, "never stored"),
        ({"response_store_bytes": 0}, {}, "stores none"),
    ):
        responses = connect(ResponsesAgent, await start(proxy=settings)).sdk.responses
        response = await responses.create(**HELLO, **fields)
        assert response.store is False
        await assert_missing(responses, response.id, why)


@pytest.mark.parametrize("keys", [["ours", "theirs"], []], ids=["required", "not required"])
async def test_an_entry_is_private_to_its_key(start, connect, keys):
    fleet = await start(proxy={"api_keys": keys} if keys else {})
    fleet.proxy.http.headers["x-api-key"] = "ours"
    ours, theirs = (connect(ResponsesAgent, fleet, key).sdk.responses for key in ("ours", "theirs"))
    response = await ours.create(**HELLO)
    await assert_missing(theirs, response.id)
    with pytest.raises(openai.BadRequestError, match="not found"):
        await theirs.create(model="m", input=[{"id": response.output[0].id}])
    assert (await fleet.proxy.http.get(f"{PATH}/{response.id}")).json()["id"] == response.id


async def test_references_cannot_make_a_request_larger_than_a_body(start):
    fleet = await start(proxy={"max_body_bytes": 4096})
    [item] = (await fleet.proxy.http.post(PATH, json=HELLO)).json()["output"]
    reply = await fleet.proxy.http.post(PATH, json=HELLO | {"input": [{"id": item["id"]}] * 50})
    assert (reply.status_code, len(fleet.p.calls)) == (413, 1)
    assert (await fleet.proxy.info())["buffered_bytes"] == 0


async def test_all_processes_share_the_store(run):
    fleet, id = await run(), None
    for _ in range(MANY // 2):
        reply = await fleet.proxy.http.post(PATH, json=HELLO | {"previous_response_id": id})
        id = reply.raise_for_status().json()["id"]
    assert len(contents(fleet)) == MANY - 1
    assert (await fleet.proxy.http.delete(f"{PATH}/{id}")).json()["deleted"] is True
    assert (await fleet.proxy.http.get(f"{PATH}/{id}")).status_code == 404


async def test_the_store_is_bounded_in_bytes_and_time():
    clock, value = SimClock(), b"x" * 10_000
    store = MemoryStore(ProxySettings(response_store_bytes=25_000, response_store_ttl=60), clock)
    await store.put("me", {"a": value, "b": value})
    await store.get("me", ["a"])
    await store.put("me", {"c": value})
    await store.put("me", {"too large": 3 * value})
    assert await store.get("me", ["a", "b", "c", "too large"]) == [value, None, value, None]
    with pytest.raises(ApiError, match="larger than"):
        await store.get("me", ["a"] * (MAX_CALL_BYTES // len(value) + 1))

    clock.run(50)
    await store.get("me", ["a"])
    clock.run(100)
    assert await store.get("me", ["a", "c"]) == [value, None]
    clock.run(161)
    assert store.size == 0  # with no call to prompt it
