"""vLLM's hand-off, whose misuse answers 200 with another request's text."""

import asyncio

import pytest

from tests.support.harness import MESSAGES, PROMPT, STREAM
from tests.support.scripted.model import Answer, expected_text, limit
from tests.support.scripted.server import replies
from tests.support.scripted.vllm import error
from tests.support.waiting import until

PARAMS = "kv_transfer_params"
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}


@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"max_tokens": 5},
        {"max_completion_tokens": 6},
        {"max_tokens": 5, "max_completion_tokens": 6},
        {"max_tokens": 50, "min_tokens": 20},
        {"max_tokens": 1},
        STREAM,
    ],
)
async def test_prefill_makes_one_token_and_decode_gets_what_the_client_sent(start, limits):
    fleet = await start("vllm")
    bare = {"model": "m", "messages": MESSAGES["messages"]}
    assert (await fleet.post(bare | limits)).ok().text == expected_text(bare | limits)
    assert fleet.p.bodies[0][PARAMS].pop("transfer_id")
    assert fleet.p.bodies == [bare | {"stream": False, "max_tokens": 1, PARAMS: PREFILL}]
    assert fleet.d.bodies[0].pop(PARAMS)["remote_blocks_expiry_time"] is None
    assert fleet.d.bodies[0].pop("return_token_ids", None) == limits.get("stream")  # for resuming
    assert fleet.d.bodies == [bare | limits]


async def test_stream_options_without_a_stream_fails_before_any_kv_is_held(start):
    fleet = await start("vllm")
    result = await fleet.post(PROMPT | {"stream_options": {"include_usage": True}})
    assert "Stream options" in result.refused(400)
    assert fleet.d.calls == []


@pytest.mark.parametrize(
    "damage",
    [
        {"remote_block_ids": None},
        {"remote_block_ids": []},
        {"remote_block_ids": [[]]},
        {"remote_request_id": None},
        {"remote_host": None},
        {"remote_port": None},
        {"remote_engine_id": None},
        {"do_remote_prefill": False},
        {"tp_size": None, "transfer_mode": "push"},
        None,
        "text",
    ],
)
async def test_incomplete_parameters_never_reach_decode(start, damage):
    async def damaged(call):
        reply = fleet.p.prefill(call.body)
        params = reply[PARAMS] | damage if isinstance(damage, dict) else damage
        await call.reply(reply | {PARAMS: params})

    fleet = await start("vllm")
    fleet.may_strand = True
    fleet.p.script.append(damaged)
    named = next(iter(damage)) if isinstance(damage, dict) else PARAMS
    assert f"`{named}`" in (await fleet.post(PROMPT)).refused(502)
    assert fleet.d.calls == []


async def test_a_prefill_server_without_a_connector_is_told_what_it_lacks(start):
    fleet = await start("vllm")
    fleet.p.script.append(replies(Answer(PROMPT, ["a"]).whole()))
    assert (await fleet.post(PROMPT)).refused(502) == (
        "The context worker's reply has no `kv_transfer_params`. "
        "Start it with NixlConnector in --kv-transfer-config, or set proxy.kv_connector to the one "
        "that it runs."
    )


@pytest.mark.parametrize("n", [1, 2])
async def test_best_of_is_split_since_vllm_ignores_it(start, n):
    fleet = await start("vllm")
    result = (await fleet.post(PROMPT | {"best_of": 3, "n": n})).ok()
    assert len(result.parts[0]["choices"]) == len(fleet.kv.claimed) == n
    assert (await fleet.proxy.info())["unsplit_requests"] == {}


async def test_a_refusal_from_decode_spends_the_parameters(start):
    fleet = await start("vllm", generation=2)
    assert "max_model_len" in (await fleet.post(PROMPT | {"max_tokens": 5000})).refused(400)
    await fleet.settled()
    assert len(fleet.kv.released) == sum(len(worker.calls) for worker in fleet.generation) == 1


@pytest.mark.parametrize("status", [429, 500])
async def test_a_retry_starts_again_at_prefill(start, body, status):
    fleet = await start("vllm", generation=2)
    fleet.may_strand = True
    fleet.d.script.append(replies(error("no", status), status))
    assert (await fleet.post(body)).ok().text == expected_text(body)
    used = [worker.bodies[0][PARAMS]["remote_request_id"] for worker in fleet.generation]
    assert len(set(used)) == len(fleet.p.calls) == 2


def delay_connecting(monkeypatch, worker, seconds):
    """Then it is refused. On loopback, nothing else makes connecting slow."""
    loop = asyncio.get_running_loop()
    connect = loop.create_connection

    async def slowly(factory, host=None, port=None, **options):
        if port == worker.port:
            await asyncio.sleep(seconds)
            raise ConnectionRefusedError
        return await connect(factory, host, port, **options)

    monkeypatch.setattr(loop, "create_connection", slowly)


@pytest.mark.slow
async def test_a_handoff_that_runs_out_while_connecting_is_made_again(start, monkeypatch):
    fleet = await start("vllm", generation=2, proxy={"kv_lease_duration": 2})
    fleet.may_strand = True
    with monkeypatch.context() as patch:
        delay_connecting(patch, fleet.d, 60)
        assert (await fleet.post(PROMPT)).ok().text == expected_text(PROMPT)
    assert len(fleet.p.calls) == 2
    assert len(fleet.kv.claimed) == 1


async def test_a_handoff_with_little_time_left_is_released_and_made_again(start, monkeypatch):
    fleet = await start("vllm", generation=2, proxy={"kv_lease_duration": 5})
    with monkeypatch.context() as patch:
        delay_connecting(patch, fleet.d, 2.1)
        assert (await fleet.post(PROMPT)).ok().text == expected_text(PROMPT)
    await fleet.settled()
    assert len(fleet.kv.released) == len(fleet.kv.claimed) == 1
    assert len({call.headers["x-request-id"] for call in fleet.p.calls}) == 2


async def test_a_release_goes_to_a_worker_that_can_be_reached(start):
    async def answers_too_late(call):
        await call.left.wait()
        await fleet.p.serve(call)

    fleet = await start("vllm", generation=2)
    await fleet.d.stop()
    fleet.p.script.append(answers_too_late)
    async with fleet.proxy.leaving(MESSAGES | {"max_completion_tokens": 3}):
        await until(lambda: fleet.p.open)
    await until(lambda: fleet.kv.released)
    assert fleet.kv.claimed == []


@pytest.fixture(params=["x-request-id", "transfer_id"], ids=["vLLM 0.32", "vLLM 0.36"])
def start_pushing(request, start):
    async def start_pushing(**settings):
        fleet = await start("vllm", **settings)
        for worker in fleet.workers:
            worker.pushes_by = request.param
        return fleet

    return start_pushing


async def test_push_mode_pairs_the_legs_of_each_sample(start_pushing, body):
    fleet = await start_pushing()
    (await fleet.post(body | {"n": 3}, headers={"x-request-id": "mine"})).ok()
    prefill, decode = (
        {sent[PARAMS]["transfer_id"] for sent in worker.bodies} for worker in fleet.workers
    )
    assert prefill == decode
    assert len(decode) == len(fleet.kv.claimed) == 3


async def test_a_retry_in_push_mode_has_a_new_transfer_id(start_pushing):
    fleet = await start_pushing(generation=2)
    fleet.may_strand = True
    fleet.d.script.append(replies(error("no", 500), 500))
    assert (await fleet.post(PROMPT)).ok().text == expected_text(PROMPT)
    assert len({sent[PARAMS]["transfer_id"] for sent in fleet.p.bodies}) == 2


async def test_a_stream_is_resumed_in_push_mode(start_pushing):
    async def breaks_off(call):
        await call.start_stream()
        for chunk in (await fleet.d.collect(call)).chunks()[:3]:
            await call.event(chunk)
        call.close()

    fleet, body = await start_pushing(generation=2), MESSAGES | STREAM | {"max_tokens": 8}
    fleet.d.script.append(breaks_off)
    assert (await fleet.post(body)).ok().text == expected_text(body)
    assert (await fleet.proxy.info())["resumed_streams"] == 1


async def test_an_unused_push_handoff_is_collected_for_one_token(start_pushing):
    async def answers_too_late(call):
        await call.left.wait()
        await fleet.p.serve(call)

    fleet = await start_pushing()
    fleet.p.script.append(answers_too_late)
    async with fleet.proxy.leaving(MESSAGES | STREAM | {"max_completion_tokens": 3}):
        await until(lambda: fleet.p.open)
    await until(lambda: fleet.kv.claimed)
    assert [(limit(sent), sent["stream"]) for sent in fleet.d.bodies] == [(1, False)]


@pytest.mark.parametrize("limits", [{"max_tokens": 5000}, {"max_tokens": 5, "min_tokens": 9}])
async def test_a_push_handoff_is_collected_after_decode_refuses_the_limits(start_pushing, limits):
    fleet = await start_pushing()
    assert "max_tokens" in (await fleet.post(PROMPT | limits)).refused(400)
    await fleet.settled()
    assert len(fleet.kv.claimed) == 1


async def test_a_push_handoff_is_spent_by_any_other_refusal(start_pushing):
    async def refuses_after_generating(call):
        await fleet.d.collect(call)
        await call.reply(error("The tool call is malformed."), 400)

    fleet = await start_pushing()
    fleet.d.script.append(refuses_after_generating)
    (await fleet.post(PROMPT)).refused(400)
    await fleet.settled()
    assert len(fleet.d.calls) == 1


@pytest.mark.slow
async def test_a_release_does_not_collect_the_next_push_handoff(start_pushing, monkeypatch):
    fleet = await start_pushing(generation=2, proxy={"kv_lease_duration": 5})
    with monkeypatch.context() as patch:
        delay_connecting(patch, fleet.d, 2.1)
        assert (await fleet.post(PROMPT)).ok().text == expected_text(PROMPT)
    await fleet.settled()
    assert len(fleet.kv.claimed) == 2
