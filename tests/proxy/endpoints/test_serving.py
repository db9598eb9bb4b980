"""Both APIs over a socket: errors, overflow, heartbeats, routing, token counts and models."""

import asyncio

import anthropic
import openai
import pytest

from disagg_server.common.core.errors import ApiError
from disagg_server.proxy.endpoints.overflow import read_overflow
from tests.proxy.endpoints.agents import MessagesAgent, ResponsesAgent, both_apis, events_of
from tests.support.harness import MESSAGES, every_stack
from tests.support.scripted.model import expected_text, prompt_ids
from tests.support.scripted.server import hangs, replies
from tests.support.scripted.vllm import error
from tests.support.waiting import until

TOO_LONG = (
    "This model's maximum context length is 2048 tokens. However, your prompt contains at least "
    "2049 input tokens, which exceeds this limit even without any output tokens."
)
COUNT = {"model": "m", "messages": MESSAGES["messages"]}


@both_apis
@every_stack
async def test_an_answer_is_the_chats(start, connect, api):
    fleet = await start("vllm")
    fleet.p.cached = 3
    for stream in (False, True):
        agent = connect(api, fleet)
        agent.say("Hi")
        turn = await agent.turn(stream=stream, limit=4)
        assert (turn.text, turn.ending) == (expected_text(MESSAGES), "length")
        assert turn.usage == (len(prompt_ids(MESSAGES)), 3, 4)
    metrics = (await fleet.proxy.http.get("/prometheus/metrics")).text
    assert f'outcome="ok",route="{api.path[4:]}",status="200"}} 1.0' in metrics


async def test_message_start_counts_the_prompt(start):
    fleet = await start("vllm")
    fleet.p.cached = 3
    reply = await fleet.proxy.http.post("/v1/messages?beta=true", json=MESSAGES | {"stream": True})
    usage = events_of(reply.content)[0]["message"]["usage"]
    assert usage["input_tokens"] == len(prompt_ids(MESSAGES)) - usage["cache_read_input_tokens"]
    assert usage["cache_read_input_tokens"] == 3


async def test_anthropics_clients_get_anthropics_errors(start, connect):
    fleet = await start("vllm", proxy={"api_keys": ["k"], "max_body_bytes": 1000})
    fleet.proxy.http.headers["x-api-key"] = "k"
    sdk, stranger = connect(MessagesAgent, fleet, "k").sdk, connect(MessagesAgent, fleet).sdk
    fleet.p.script.append(replies(error("Busy", 429), 429, {"Retry-After": "7"}))
    for request, status, kind in (
        (stranger.messages.create(**MESSAGES), 401, "authentication_error"),
        (stranger.models.list(), 401, "authentication_error"),
        (sdk.messages.create(**MESSAGES | {"messages": []}), 400, "invalid_request_error"),
        (sdk.messages.create(**MESSAGES, system="x" * 1000), 413, "request_too_large"),
        (sdk.messages.batches.list(), 404, "not_found_error"),
        (sdk.messages.create(**MESSAGES, stream=True), 429, "rate_limit_error"),
    ):
        with pytest.raises(anthropic.APIStatusError) as failure:
            await request
        body = failure.value.body
        assert (failure.value.status_code, body["type"], body["error"]["type"]) == (
            status,
            "error",
            kind,
        )
    assert failure.value.response.headers["retry-after"] == "7"
    assert failure.value.request_id == fleet.p.calls[0].headers["x-request-id"]


@both_apis
async def test_a_limit_beyond_the_window_is_dropped(start, connect, api):
    fleet = await start("vllm")
    for stream in (False, True):
        agent = connect(api, fleet)
        agent.say("Hi")
        assert (await agent.turn(stream=stream, limit=5000)).text == expected_text(MESSAGES)
    assert [body.get("max_completion_tokens") for body in fleet.d.bodies] == [5000, None] * 2


async def test_a_refused_last_assistant_message_is_named(start, connect):
    fleet = await start("trtllm")
    fleet.p.script.append(replies({"error": "Unknown field `continue_final_message`"}, 400))
    begun = [*MESSAGES["messages"], {"role": "assistant", "content": "{"}]
    with pytest.raises(anthropic.BadRequestError, match="continue a last assistant message"):
        await connect(MessagesAgent, fleet).sdk.messages.create(**MESSAGES | {"messages": begun})


async def test_an_overflow_is_worded_so_that_agents_compact(start, connect):
    fleet = await start("vllm")
    fleet.p.script += [replies(error(TOO_LONG), 400)] * 3
    with pytest.raises(anthropic.BadRequestError, match="too long: 2049 tokens > 2048 maximum"):
        await connect(MessagesAgent, fleet).sdk.messages.create(**MESSAGES, stream=True)
    with pytest.raises(openai.BadRequestError) as refusal:
        await connect(ResponsesAgent, fleet).sdk.responses.create(**ResponsesAgent.hello)
    reply = await fleet.proxy.http.post(
        "/v1/responses", json=ResponsesAgent.hello | {"stream": True}
    )
    first, *_, last = events_of(reply.content)
    assert (first["type"], last["type"]) == ("response.created", "response.failed")
    assert refusal.value.code == last["response"]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("message", "prompt"),
    [
        (TOO_LONG, 2049),
        ("maximum context length is 2048 tokens. However, you requested 90 output tokens and your "
         "prompt contains at least 1959 input tokens, for a total of at least 2049 tokens.", 1959),
        ("maximum context length is 2048 tokens. However, you requested 2090 tokens (2000 in the "
         "messages, 90 in the completion).", 2000),
        ("maximum context length is 2048 tokens. However, your prompt contains 99999 characters "
         "(more than 9000 characters, which is the upper bound for 2047 input tokens).", None),
        ("The decoder prompt (length 2048) plus the number of requested output tokens (at least 1) "
         "is longer than the maximum model length of 2048.", 2048),
        ("max_tokens=5000 cannot be greater than max_model_len=2048.", None),
        ("Input length (3000 tokens) exceeds the maximum allowed length (2048 tokens).", 3000),
        ("This model's maximum context length is 2048 tokens on this server. You requested a total "
         "of 2090 tokens: 2000 tokens from the input messages and 90 tokens for the", 2000),
        ("max_completion_tokens is too large: 5000.This model supports at most 2048 completion "
         "tokens.", None),
        ("The sum of prompt length (3000.0), query length (0) should not exceed max_num_tokens "
         "(2048)", 3000),
        ("the prompt has 3000 tokens, which is more than max_input_len (2048)", 3000),
    ],
)  # fmt: skip
def test_each_engines_overflow_is_recognised(message, prompt):
    assert read_overflow(ApiError(400, message)) == (prompt, 2048)
    assert read_overflow(ApiError(500, message)) is None


@both_apis
async def test_heartbeats_are_events_and_a_timeout_is_a_failure(start, connect, clock, api):
    fleet = await start("vllm")
    fleet.p.script += [hangs] * 2
    agent = connect(api, fleet)
    agent.say("Hi")
    raw = asyncio.create_task(fleet.proxy.http.post(api.path, json=api.hello | {"stream": True}))
    turn = asyncio.create_task(agent.turn(stream=True))
    await until(lambda: fleet.p.open == 2)
    await clock.advance(200)
    kinds = [event["type"] for event in events_of((await raw).content)]
    assert kinds.count("keepalive" if api is ResponsesAgent else "ping") >= 10
    with pytest.raises(api.errors, match="No worker answered"):
        await turn


@pytest.mark.parametrize("parallel", [True, False])
async def test_a_client_can_ask_for_one_call_at_a_time(start, connect, parallel):
    fleet = await start("vllm")
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    choice = {"index": 0, "message": {"tool_calls": calls}, "finish_reason": "tool_calls"}
    fleet.check_after = False
    fleet.d.script += [replies({"choices": [choice]})] * 2
    response = await connect(ResponsesAgent, fleet).sdk.responses.create(
        **ResponsesAgent.hello, parallel_tool_calls=parallel
    )
    message = await connect(MessagesAgent, fleet).sdk.messages.create(
        **MESSAGES, tool_choice={"type": "auto", "disable_parallel_tool_use": not parallel}
    )
    for items in (response.output, message.content):
        assert [item.name for item in items] == (["f", "g"] if parallel else ["f"])


async def test_agents_name_their_conversations(start):
    fleet = await start("vllm", context=2, router={"type": "conversation"})
    pool, seen = fleet.proxy.pool.router.context, []
    lease = pool.lease
    pool.lease = lambda request: seen.append(request.conversation) or lease(request)
    session = {"x-claude-code-session-id": "s"}
    for api, headers, fields in (
        (MessagesAgent, session, {}),
        (MessagesAgent, session | {"x-claude-code-agent-id": "a"}, {}),
        (ResponsesAgent, {"session_id": "t"}, {"prompt_cache_key": "u"}),
        (ResponsesAgent, {}, {"prompt_cache_key": "u"}),
        (ResponsesAgent, {"session-id": "v"}, {}),
        (MessagesAgent, {"x-session-affinity": "w"}, {}),
    ):
        await fleet.proxy.http.post(api.path, json=api.hello | fields, headers=headers)
    assert seen == ["s", "s/a", "t", "u", "v", "w"]


async def test_tokens_are_counted_by_a_tokenizer_or_else_by_a_prefill(start, connect):
    fleet = await start("vllm")
    count = connect(MessagesAgent, fleet).sdk.messages.count_tokens
    fleet.p.script.append(replies({"count": 34}))
    assert (await count(**COUNT)).input_tokens == 34
    assert [(call.path, call.body) for call in fleet.p.calls] == [("/tokenize", COUNT)]
    fleet.p.script += [replies(error("Only `prompt`"), 400), replies(error(TOO_LONG), 400)]
    assert (await count(**COUNT)).input_tokens == 2049

    count = connect(MessagesAgent, await start("trtllm")).sdk.messages.count_tokens
    assert (await count(**COUNT)).input_tokens == len(prompt_ids(MESSAGES))


async def test_models_in_both_shapes(start, connect):
    fleet = await start("vllm", run=False)
    card = {"id": "org/m", "object": "model", "created": 86400, "owned_by": "vllm"}
    for worker in fleet.workers:
        worker.pages["/v1/models"] = (200, {"data": [card]})
        await worker.start()
    await fleet.launch().ready()
    ours, theirs = connect(ResponsesAgent, fleet).sdk, connect(MessagesAgent, fleet).sdk
    assert (await ours.models.retrieve("org/m")).to_dict() == card
    [listed] = [model async for model in theirs.models.list(limit=1000)]
    assert (listed.display_name, listed.created_at.day) == ("org/m", 2)
    assert await theirs.models.retrieve("org/m") == listed
    with pytest.raises(openai.NotFoundError, match="other"):
        await ours.models.retrieve("other")
