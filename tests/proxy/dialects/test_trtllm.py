"""TensorRT-LLM's context-first hand-off."""

import logging

import pytest

from tests.support.harness import MESSAGES, PROMPT, STREAM
from tests.support.scripted.model import Answer, expected_text, prompt_ids
from tests.support.scripted.server import replies
from tests.support.scripted.trtllm import engine_error
from tests.support.waiting import until

pytestmark = pytest.mark.parametrize("stack", ["fast", "httpx"])

PARAMS = "disaggregated_params"
HISTORY = [
    {"role": "system", "content": "Be brief"},
    {"role": "system", "content": "", "tools": [{"type": "function"}]},
    {"role": "user", "content": "One"},
    {"role": "assistant", "content": "Two"},
    {"role": "user", "content": "Three"},
]


def edits_prefill(worker, edit, finish="length"):
    async def handler(call):
        reply = worker.prefill(call.body, finish)
        edit(reply, reply["choices"][0][PARAMS])
        await call.reply(reply)

    worker.script.append(handler)


async def test_what_each_worker_gets(start, body):
    fleet = await start()
    (await fleet.post(body, headers={"authorization": "Bearer mine"})).ok()

    [context], [generation] = fleet.p.bodies, fleet.d.bodies
    request_id = context[PARAMS]["disagg_request_id"]
    assert 2**42 <= request_id < 2**63 - 1
    unstreamed = {name: item for name, item in body.items() if name != "stream_options"}
    params = {"request_type": "context_only", "disagg_request_id": request_id}
    assert context == unstreamed | {"stream": False, PARAMS: params}

    ids = prompt_ids(body)
    assert generation.pop(PARAMS) == {
        "request_type": "generation_only",
        "first_gen_tokens": [7],
        "ctx_request_id": request_id,
        "disagg_request_id": request_id,
        "encoded_opaque_state": "b3BhcXVl",
        "return_prompt_token_ids_b64": False,
        "ctx_usage": Answer(body, ["one"]).usage,
    }
    assert generation == body | {"prompt_token_ids" if "messages" in body else "prompt": ids}
    assert all("authorization" not in call.headers for call in fleet.p.calls + fleet.d.calls)


async def test_node_id_sets_its_bits_of_the_request_id(start):
    fleet = await start(node_id=255)
    for _ in range(3):
        (await fleet.post(PROMPT)).ok()
    ids = {sent[PARAMS]["disagg_request_id"] for sent in fleet.p.bodies}
    assert len(ids) == 3
    assert {found >> 54 for found in ids} == {0x1FF}


@pytest.mark.parametrize("finish", ["stop", "tool_calls"])
async def test_an_answer_that_ends_at_prefill_needs_no_generation(start, body, finish):
    fleet = await start()
    edits_prefill(fleet.p, lambda *_: None, finish)
    result = (await fleet.post(body)).ok()
    assert (result.text, result.finish) == (expected_text(body | {"max_tokens": 1}), finish)
    assert result.usage["completion_tokens"] == 1
    assert len(result.parts) == (3 if body.get("stream") else 1)
    assert PARAMS not in result.response.text
    assert "prompt_token_ids" not in result.response.text
    assert fleet.d.calls == []


async def test_a_stream_that_ends_at_prefill_has_usage_only_if_asked(start):
    fleet = await start()
    edits_prefill(fleet.p, lambda *_: None, "stop")
    assert "usage" not in (await fleet.post(MESSAGES | {"stream": True})).ok().response.text


async def test_a_remote_tail_needs_generation_whatever_the_finish_reason(start):
    def edit(reply, params):
        reply["choices"][0]["finish_reason"] = "stop"
        params["remote_tail_start"] = 0

    fleet = await start()
    edits_prefill(fleet.p, edit)
    assert (await fleet.post(PROMPT)).ok().text == expected_text(PROMPT)
    assert fleet.d.bodies[0][PARAMS]["remote_tail_start"] == 0


@pytest.mark.parametrize("finish", ["length", "not_finished"])
async def test_one_token_means_one_and_the_kv_is_still_collected(start, body, finish):
    async def one_too_many(call):
        answer = await fleet.d.collect(call)
        await Answer(call.body, [*answer.tokens, " extra"]).send(call)

    fleet = await start()
    edits_prefill(fleet.p, lambda *_: None, finish)
    fleet.d.script.append(one_too_many)
    body = body | {"max_tokens": 1}
    result = (await fleet.post(body)).ok()
    assert (result.text, result.finish) == (expected_text(body), "length")
    assert result.usage["completion_tokens"] == 1
    await until(lambda: len(fleet.kv.claimed) == 1)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda reply, _: reply.update(choices=[]), "exactly one choice, but has 0"),
        (lambda reply, _: reply.pop("choices"), "exactly one choice, but has 0"),
        (lambda reply, _: reply.update(choices=reply["choices"] * 2), "but has 2"),
        (lambda reply, _: reply["choices"][0].pop(PARAMS), f"no `{PARAMS}`"),
        (lambda reply, _: reply["choices"][0].pop(PARAMS), "Give it a cache_transceiver_config."),
        (lambda reply, _: reply["choices"][0].update({PARAMS: "x"}), "not an object"),
        (lambda _, params: params.update(ctx_request_id=None), "no `ctx_request_id`"),
        (lambda reply, _: reply.update(choices="x"), "not a completion in JSON"),
    ],
)
async def test_a_bad_context_reply_names_the_failed_check(start, edit, named):
    fleet = await start()
    fleet.may_strand = True
    edits_prefill(fleet.p, edit)
    assert named in (await fleet.post(PROMPT | STREAM)).refused(502)
    assert fleet.d.calls == []


async def test_a_beam_search_may_return_several_choices(start):
    fleet = await start()
    edits_prefill(fleet.p, lambda reply, _: reply["choices"].append({"index": 1, "text": "x"}))
    (await fleet.post(PROMPT | {"n": 2, "use_beam_search": True})).ok()
    assert [sent["n"] for sent in fleet.p.bodies + fleet.d.bodies] == [2, 2]


async def test_the_handoff_is_opaque_and_logprobs_survive(start, body):
    extra = {"first_gen_log_probs": [-0.25], "invented": {"big": 2**64 + 1}}

    def edit(reply, params):
        params.update(extra)
        (reply if "messages" in body else reply["choices"][0])["prompt_logprobs"] = [None, -1.5]

    fleet = await start(workers={"decode": {"extra_fields": ["invented"]}})
    edits_prefill(fleet.p, edit)
    result = (await fleet.post(body | {"logprobs": True})).ok()
    assert fleet.d.bodies[0][PARAMS].items() >= extra.items()
    logprobs = [choice["logprobs"] for choice in result.choices if choice.get("logprobs")]
    assert sum(len(found.get("content") or found["tokens"]) for found in logprobs) == 4
    holder = result.parts[0] if "messages" in body else result.choices[0]
    assert holder["prompt_logprobs"] == [None, -1.5]


@pytest.mark.parametrize("old", [["prefill"], ["decode"], ["prefill", "decode"]])
async def test_old_workers_are_sent_only_what_they_know(start, old):
    fleet = await start(workers={mode: {"old": True} for mode in old}, max_retries=0)
    for _ in range(3):
        assert (await fleet.post(PROMPT)).ok().text == expected_text(PROMPT)
    # One refusal teaches us. An old context worker's hand-off holds nothing new to refuse.
    assert len(fleet.p.calls) == 3 + ("prefill" in old)
    assert len(fleet.d.calls) == 3 + (old == ["decode"])


async def test_a_client_cannot_make_us_forget_the_request_id(start):
    fleet = await start()
    assert "disagg_request_id" in (await fleet.post(PROMPT | {"disagg_request_id": 1})).refused(400)
    (await fleet.post(PROMPT)).ok()
    assert "disagg_request_id" in fleet.p.bodies[-1][PARAMS]


async def test_an_engine_error_that_names_the_id_is_not_a_reason_to_resend(start):
    fleet = await start()
    fleet.may_strand = True
    fleet.d.script.append(replies(engine_error("unexpected state for disagg_request_id=5"), 400))
    (await fleet.post(PROMPT)).refused(400)
    await fleet.settled()
    assert len(fleet.d.calls) == 1


async def test_a_handoff_that_failed_validation_is_released_and_not_quoted(start):
    async def quotes_the_request(call):
        await call.reply({"error": f"bad input: {call.body}"}, 400)

    fleet = await start()
    # Twice: the first quotes `disagg_request_id`, and so earns a resend without it.
    fleet.d.script.extend([quotes_the_request] * 2)
    message = (await fleet.post(PROMPT)).refused(400)
    assert message.startswith("bad input")
    assert "b3BhcXVl" not in message
    await until(lambda: len(fleet.kv.claimed) == 1)


async def test_handoffs_are_signed(start):
    fleet = await start(workers={"decode": {"key": "secret"}}, internal_request_auth_key="secret")
    (await fleet.post(PROMPT)).ok()
    assert fleet.d.calls[0].headers["x-trtllm-disagg-auth"] == (
        "sha256=dd0226a7360fb1d422781ed05d4db132774395583e9f79091e0113371cae3257"
    )


async def test_token_ids_can_travel_as_base64(start):
    fleet = await start(gen_tokids_ctxbytes=True)
    assert (await fleet.post(MESSAGES)).ok().text == expected_text(MESSAGES)
    assert "prompt_token_ids_b64" in fleet.d.bodies[0]
    assert "prompt_token_ids" not in fleet.d.bodies[0]
    (await fleet.post(PROMPT)).ok()
    assert "return_prompt_token_ids_b64" not in fleet.p.bodies[1][PARAMS]


async def test_history_is_stripped_but_for_the_last_message_and_declared_tools(start):
    fleet = await start(gen_strip_message_history=True)
    body = MESSAGES | {"messages": HISTORY}
    assert (await fleet.post(body)).ok().text == expected_text(body)
    assert fleet.d.bodies[0]["messages"] == [HISTORY[1], HISTORY[4]]


@pytest.mark.parametrize("case", ["no ids", "named tool", "image"])
async def test_history_stays_where_generation_needs_it(start, case):
    fleet = await start(gen_strip_message_history=True)
    body = MESSAGES | {"messages": HISTORY}
    if case == "no ids":
        edits_prefill(fleet.p, lambda reply, _: reply.update(prompt_token_ids=None))
    elif case == "named tool":
        body["tool_choice"] = {"type": "function", "function": {"name": "f"}}
    else:
        image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
        body["messages"] = [image, *HISTORY]
    assert (await fleet.post(body)).ok().text == expected_text(body)
    assert fleet.d.bodies[0]["messages"] == body["messages"]


async def test_echo_keeps_the_text_of_the_prompt(start):
    fleet = await start()
    (await fleet.post(PROMPT | {"echo": True})).ok()
    assert fleet.d.bodies[0]["prompt"] == "Hi there"


@pytest.mark.parametrize(("prompt", "sent"), [([42], [42]), ([[1, 2]], [1, 2]), (["Hi"], "Hi")])
async def test_one_prompt_in_any_spelling(start, prompt, sent):
    fleet = await start()
    result = (await fleet.post(PROMPT | {"prompt": prompt})).ok()
    assert fleet.p.bodies[0]["prompt"] == sent
    assert result.text == expected_text(PROMPT | {"prompt": sent})


async def test_generation_only_benchmarks_need_no_context_worker(start, caplog):
    fleet = await start(environ={"TRTLLM_DISAGG_BENCHMARK_GEN_ONLY": "1"}, run=False)
    await fleet.d.start()
    await fleet.launch().ready()
    fleet.d.script.append(replies(Answer(PROMPT, ["x"]).whole()))
    (await fleet.post(PROMPT)).ok()
    params = {"request_type": "generation_only", "first_gen_tokens": [7], "ctx_request_id": 1}
    assert fleet.d.bodies == [PROMPT | {"ignore_eos": True, PARAMS: params}]
    warnings = [found.message for found in caplog.records if found.levelno == logging.WARNING]
    assert any("TRTLLM_DISAGG_BENCHMARK_GEN_ONLY" in message for message in warnings)


async def test_an_answer_from_prefill_has_usage_in_every_chunk_if_asked(start):
    fleet = await start()
    options = {"include_usage": True, "continuous_usage_stats": True}
    result = await fleet.post(PROMPT | {"max_tokens": 1, "stream": True, "stream_options": options})
    assert [part["usage"]["completion_tokens"] for part in result.ok().parts] == [1, 1, 1]
