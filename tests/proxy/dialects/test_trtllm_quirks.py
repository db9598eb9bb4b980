"""Where a real TensorRT-LLM worker strands KV, blames the client, or cannot hand a request over."""

import pytest

from disagg_server.proxy.pipeline import sequential
from tests.support.harness import MESSAGES, PROMPT, STREAM, every_stack
from tests.support.scripted.model import Answer, expected_text
from tests.support.scripted.server import hangs, replies
from tests.support.scripted.trtllm import CUDA_ERROR, SHUTTING_DOWN, engine_error
from tests.support.waiting import until

PARAMS = "disaggregated_params"
WHOLE_OR_STREAMED = pytest.mark.parametrize("body", [PROMPT, PROMPT | STREAM], ids=["whole", "sse"])


@pytest.fixture
def long_waits(monkeypatch):
    monkeypatch.setattr(sequential, "_GRACE_SECONDS", 0)
    monkeypatch.setattr(sequential, "_TRANSFER_SECONDS", 600)
    monkeypatch.setattr(sequential, "_UNSTREAMED_SECONDS", 600)


async def leave_while_at(fleet, worker, body):
    """Returns once the worker would have seen its connection close, had the proxy closed it."""
    async with fleet.proxy.leaving(body):
        await until(lambda: worker.open)
    await until(lambda: not fleet.proxy.server.tasks)
    await fleet.proxy.http.get("/v1/models")


@every_stack
@WHOLE_OR_STREAMED
@pytest.mark.parametrize("role", ["context", "generation"])
@pytest.mark.usefixtures("long_waits")
async def test_a_client_that_leaves_a_queued_leg_strands_nothing(start, role, body):
    fleet = await start()
    [worker] = getattr(fleet, role)
    worker.running.clear()
    await leave_while_at(fleet, worker, body)
    assert fleet.proxy.in_flight() == 1  # the worker still has that load
    worker.running.set()
    await fleet.settled()
    assert len(fleet.kv.claimed) == len(fleet.d.calls) == 1


@every_stack
@pytest.mark.usefixtures("long_waits")
async def test_an_abandoned_stream_is_closed_at_its_first_event(start):
    async def endless(call):
        await call.start_stream()
        await fleet.d.running.wait()
        await call.event((await fleet.d.collect(call)).role())
        await call.left.wait()

    fleet = await start()
    fleet.d.running.clear()
    fleet.d.script.append(endless)
    await leave_while_at(fleet, fleet.d, MESSAGES | STREAM)
    assert not fleet.d.calls[0].left.is_set()
    fleet.d.running.set()
    await until(fleet.d.calls[0].left.is_set)


@pytest.mark.usefixtures("long_waits")
async def test_a_stream_that_has_begun_is_closed_at_once(start):
    async def endless(call):
        await call.start_stream()
        await call.event((await fleet.d.collect(call)).chunks()[0])
        await call.left.wait()

    fleet = await start()
    fleet.d.script.append(endless)
    async with fleet.proxy.leaving(PROMPT | STREAM) as answer:
        await answer.readuntil(b"data:")
    await until(fleet.d.calls[0].left.is_set)


@WHOLE_OR_STREAMED
@pytest.mark.usefixtures("long_waits")
async def test_a_handoff_that_is_refused_after_the_client_left_is_released(start, body):
    async def refuses(call):
        await fleet.d.running.wait()
        await call.reply(engine_error("busy"), 429)

    fleet = await start()
    fleet.d.running.clear()
    fleet.d.script.append(refuses)
    await leave_while_at(fleet, fleet.d, body)
    fleet.d.running.set()
    await until(lambda: fleet.kv.claimed)


@pytest.mark.parametrize("role", ["context", "generation"])
@pytest.mark.usefixtures("long_waits")
async def test_our_own_worker_is_not_waited_for(start, role):
    fleet = await start(run=False)
    for worker in fleet.workers:
        worker.pages["/server_info"][1]["simulated"] = True
        await worker.start()
    await fleet.launch().ready()
    [worker] = getattr(fleet, role)
    worker.script.append(hangs)
    await leave_while_at(fleet, worker, PROMPT)
    await until(worker.calls[0].left.is_set)


async def test_a_stop_string_inside_the_first_token_is_released(start, body):
    fleet = await start()
    result = (await fleet.post(body | {"stop": "w"})).ok()
    assert (result.text, result.finish) == (" ", "stop")
    await until(lambda: fleet.kv.claimed)


async def test_with_generation_first_the_generation_leg_collects_it(start):
    async def late(call):
        fleet.kv.asked_for(call.body[PARAMS]["disagg_request_id"]).set()
        await until(lambda: fleet.kv.held and fleet.proxy.in_flight() == 1)
        if not call.left.is_set():
            await fleet.d.collect(call)
            await Answer(call.body, [" "], finish="stop").send(call)

    fleet = await start("generation_first")
    fleet.d.script.append(late)
    result = (await fleet.post(PROMPT | {"stop": "w"})).ok()
    assert (result.text, result.finish, len(fleet.kv.claimed)) == (" ", "stop", 1)


@pytest.mark.parametrize("prefix", ["", "Generation failed: "])
async def test_a_transfer_that_timed_out_is_retried_on_the_only_worker(start, prefix):
    fleet = await start()
    fleet.may_strand = True
    fleet.d.script.append(replies(engine_error(prefix + "Request 4611686 timed out"), 400))
    assert (await fleet.post(PROMPT)).ok().text == expected_text(PROMPT)
    assert len(fleet.p.calls) == 2


@pytest.mark.parametrize("role", ["context", "generation"])
@pytest.mark.parametrize("failure", [CUDA_ERROR, SHUTTING_DOWN])
async def test_a_failing_engine_costs_no_request_and_is_ejected(start, role, failure):
    fleet = await start(context=2, generation=2, proxy={"health_interval": 0.05})
    worker = getattr(fleet, role)[0]
    worker.failure = failure
    # A failed forward pass may come after the transfer, so that hand-off is never sent again.
    fleet.may_strand = (role, failure) == ("generation", CUDA_ERROR)
    while worker.url not in fleet.proxy.ejected():
        assert (await fleet.post(PROMPT)).ok().text == expected_text(PROMPT)
    worker.failure = None


@pytest.mark.parametrize("role", ["context", "generation"])
async def test_the_failure_of_the_only_engine_is_a_502(start, role, body):
    fleet = await start()
    fleet.may_strand = True
    getattr(fleet, role)[0].script.append(replies(engine_error(CUDA_ERROR), 400))
    assert "engine failed: CUDA error" in (await fleet.post(body)).refused(502)


async def test_and_the_proxy_is_not_ready_until_that_engine_works_again(start):
    fleet = await start(proxy={"health_interval": 0.2})
    fleet.p.failure = CUDA_ERROR
    while fleet.proxy.is_ready():
        assert (await fleet.post(PROMPT)).status in (502, 503)
    fleet.p.failure = None
    await until(fleet.proxy.is_ready)
    (await fleet.post(PROMPT)).ok()


@pytest.mark.parametrize(
    "refusal",
    [
        {"error": f"bad input: '{CUDA_ERROR}'"},
        engine_error("require 0 <= top_p <= 1, got top_p=2.0"),
        engine_error("best_of (1) cannot be less than n (2)"),
    ],
)
async def test_a_mistake_of_the_client_stays_a_400_and_is_not_retried(start, refusal):
    fleet = await start(context=2)
    fleet.p.script.append(replies(refusal, 400))
    (await fleet.post(PROMPT)).refused(400)
    assert fleet.context[1].calls == []


async def test_a_prompt_too_long_for_generation_is_released(start):
    problem = (
        "The sum of prompt length (9.0), query length (0) should not exceed max_num_tokens (8)"
    )
    fleet = await start()
    fleet.d.script.append(replies(engine_error(problem), 400))
    assert (await fleet.post(PROMPT)).refused(400) == problem
    await until(lambda: fleet.kv.claimed)


async def test_a_missing_key_is_named_to_the_client_and_in_the_log(start, caplog):
    fleet = await start(workers={"decode": {"key": "secret"}})
    fleet.may_strand = True
    assert "internal_request_auth_key" in (await fleet.post(PROMPT)).refused(502)
    assert "internal_request_auth_key" in caplog.text
    await until(lambda: "its KV is held" in caplog.text)
    fleet.d.key = None


async def test_a_handoff_goes_on_from_a_worker_with_another_key(start):
    fleet = await start(generation=2, internal_request_auth_key="new")
    fleet.d.key, fleet.generation[1].key = "old", "new"
    (await fleet.post(PROMPT)).ok()
    assert [len(worker.calls) for worker in fleet.workers] == [1, 1, 1]


@pytest.mark.parametrize(
    ("asked", "reason"),
    [({"logprobs": 1}, "logprobs"), ({"use_beam_search": True, "best_of": 2}, "beam_search")],
)
async def test_what_an_old_worker_cannot_hand_over_goes_whole(start, body, asked, reason):
    fleet = await start(workers={"prefill": {"old": True}, "decode": {"old": True}})
    assert (await fleet.post(body | asked)).ok().text == expected_text(body)
    await until(lambda: fleet.kv.claimed)
    assert [sent for sent in fleet.d.bodies if PARAMS not in sent] == [body | asked]
    assert (await fleet.proxy.info())["unsplit_requests"] == {reason: 1}


async def test_with_generation_first_a_beam_search_goes_whole(start):
    fleet = await start("generation_first")
    body = PROMPT | {"use_beam_search": True, "best_of": 2}
    (await fleet.post(body)).ok()
    assert (fleet.p.bodies, fleet.d.bodies) == ([], [body])


@pytest.mark.parametrize("body", [MESSAGES, MESSAGES | STREAM])
async def test_a_gpt_oss_chat_that_an_old_context_worker_ran_whole_is_the_answer(start, body):
    reply = Answer(MESSAGES, ["a", "b", "c", "d"]).whole()
    reply["choices"][0][PARAMS] = None
    fleet = await start()
    fleet.p.script.append(replies(reply))
    result = (await fleet.post(body)).ok()
    assert (result.text, result.finish, fleet.d.calls) == ("abcd", "length", [])
