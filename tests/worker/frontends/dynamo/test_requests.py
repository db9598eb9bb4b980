"""Requests to a worker that does both phases, and to a decode worker with its prefill workers."""

import asyncio
import base64

import pytest

from disagg_server.worker.engines import remote_prefill
from disagg_server.worker.engines.sim.model import ANSWER_WORDS, EOS, FIRST_WORD, SimTokenizer
from tests.worker.frontends.dynamo.standin import Context, HttpError, InvalidArgument
from tests.worker.frontends.dynamo.workers import PROMPT, endings, request, tokens

FINISHED = [FIRST_WORD] * ANSWER_WORDS  # the sim's next token is EOS


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(remote_prefill, "PAUSES", (0, 0, 0))
    monkeypatch.setattr(remote_prefill, "GRACE_SECONDS", 0)


@pytest.fixture(params=["prefill_and_decode", "decode"])
def start_either(request, start):
    async def start_either(**settings):
        if request.param == "decode":
            await start("prefill")
        return await start(request.param, **settings)

    return start_either


@pytest.fixture
async def worker(start_either):
    return await start_either()


async def test_decode_gives_the_whole_answer_and_computes_no_prompt(start):
    whole, prefill, decode = await start(), await start("prefill"), await start("decode")
    for options in ({}, {"logprobs": 2}, {"max_tokens": 1, "logprobs": 2}):
        assert await decode.ask(**options) == await whole.ask(**options)
    await prefill.until(handoffs_claimed=3)
    stats = await decode.stats()
    assert (stats["prompt_tokens_computed"], stats["tokens_generated"]) == (0, 14)


@pytest.mark.parametrize("length", [1, 2, 8])
async def test_only_the_last_chunk_says_length_and_it_has_its_token(worker, length):
    await worker.ask()
    *earlier, last = chunks = await worker.ask(max_tokens=length)
    assert (len(tokens(chunks)), endings(earlier), endings([last])) == (length, [], ["length"])
    assert last["completion_usage"] == {
        "prompt_tokens": len(PROMPT),
        "completion_tokens": length,
        "total_tokens": len(PROMPT) + length,
        "prompt_tokens_details": {"cached_tokens": 32},
    }
    assert not any("disaggregated_params" in chunk for chunk in chunks)


async def test_eos_ends_it_unless_it_is_ignored_or_too_early(worker):
    chunks = await worker.ask(FINISHED)
    assert (tokens(chunks), endings(chunks)) == ([EOS], ["stop"])
    assert EOS not in tokens(await worker.ask(FINISHED, ignore_eos=True))
    assert tokens(await worker.ask(FINISHED, min_tokens=3))[3:] == [EOS]


@pytest.mark.parametrize("at", [0, 3])
async def test_a_stop_token_or_string_ends_it(worker, at):
    full = tokens(await worker.ask())
    word = SimTokenizer().decode([full[at]], skip_special_tokens=True)
    for option, stop in (("stop_token_ids", full[at]), ("stop", word)):
        chunks = await worker.ask(**{option: [stop]})
        assert (tokens(chunks), endings(chunks)) == (full[: at + 1], ["stop"])
        assert chunks[-1]["stop_reason"] == stop


async def test_every_choice_is_sent_and_no_setting_outlives_its_request(worker):
    plain = await worker.ask()
    chunks = await worker.ask(n=3, seed=0, temperature=1)
    alone = [tokens(await worker.ask(seed=seed)) for seed in range(3)]
    assert [tokens(chunks, index) for index in range(3)] == alone
    assert len({tuple(each) for each in [*alone, tokens(plain)]}) == 4
    assert endings(chunks) == ["length"] * 3
    assert chunks[-1]["completion_usage"]["completion_tokens"] == 24
    assert tokens(await worker.ask()) == tokens(plain)


async def test_logprobs_name_each_alternative(worker):
    chunk = (await worker.ask(logprobs=2))[0]
    [id], [logprob], [[best, second]] = (
        chunk[k] for k in ("token_ids", "log_probs", "top_logprobs")
    )
    text = SimTokenizer().decode([id], skip_special_tokens=False)
    assert best == {"rank": 1, "token_id": id, "token": text, "logprob": logprob}
    assert (second["rank"], second["logprob"] < logprob) == (2, True)


async def test_a_refusal_is_the_error_whose_text_the_frontend_shows(worker):
    with pytest.raises(InvalidArgument, match="does not support guided_decoding"):
        await worker.ask(guided_decoding={"regex": "a+"})
    with pytest.raises(InvalidArgument, match="the prompt is empty"):
        await worker.ask([])


async def test_a_stopped_request_is_aborted_though_nobody_reads_on(start_either):
    worker, context = await start_either(decode=0.001), Context()
    chunks = worker.endpoint.call(request(n=2), context)
    await anext(chunks)
    await worker.until(requests_active=2)
    context.stop_generating()
    await worker.until(requests_active=0)
    assert [chunk async for chunk in chunks] == []


async def test_a_stop_reaches_the_prefill_worker(start):
    prefill, decode = await start("prefill", prefill=0.001), await start("decode")
    asking = asyncio.create_task(decode.ask(context=(context := Context())))
    await prefill.until(requests_running=1)
    context.stop_generating()
    assert await asking == []
    await prefill.until(requests_active=0, handoffs_held=0)


async def test_a_handoff_crosses_in_base64_and_needs_a_signature_where_there_is_a_key(start):
    prefill, whole = await start("prefill"), await start()
    [reply] = await prefill.ask()
    params = reply["disaggregated_params"] | {"request_type": "generation_only"}
    assert base64.b64decode(params["encoded_opaque_state"], validate=True)
    keyed = await start(internal_request_auth_key="key")
    with pytest.raises(InvalidArgument, match="internal_request_auth_key"):
        await keyed.ask(disaggregated_params=params)
    assert tokens(await whole.ask(disaggregated_params=params)) == tokens(await whole.ask())


def replying(*chunks):
    async def handler(request, context):
        for chunk in chunks:
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk

    return handler


@pytest.mark.parametrize(
    "chunks",
    [
        [Exception("Unavailable: the worker is gone")],
        [],
        [{"token_ids": [1]}, {"token_ids": [2]}],
        [{"token_ids": [1]}],
        [{"token_ids": [], "finish_reason": "error"}],
        [{"token_ids": [], "finish_reason": {"error": "out of memory"}}],
        [{"token_ids": [1], "disaggregated_params": {"request_type": "?"}}],
        ["text"],
    ],
)
async def test_a_prefill_worker_that_fails_is_passed_over(start, chunks):
    broken, sound, decode = await start("prefill"), await start("prefill"), await start("decode")
    broken.endpoint.handler = replying(*chunks)
    assert len(tokens(await decode.ask())) == 8
    await sound.stop()
    with pytest.raises(HttpError, match="503: remote prefill failed 3 times"):
        await decode.ask()


async def test_a_prefill_worker_that_never_answers_is_given_up(start, monkeypatch):
    monkeypatch.setattr("disagg_server.worker.frontends.dynamo.prefill.PREFILL_SECONDS", 0.01)
    prefill, decode = await start("prefill", prefill=0.001), await start("decode")
    with pytest.raises(HttpError, match=r"503.*took over 0\.01 s"):
        await asyncio.wait_for(decode.ask(), 60)
    await prefill.until(requests_active=0)


@pytest.mark.parametrize("steps", range(1, 8))
async def test_a_prefill_that_is_cancelled_at_any_step_leaves_no_handoff(start, steps):
    prefill = await start("prefill")
    chunks = prefill.endpoint.handler(request(), Context())
    reading = asyncio.ensure_future(anext(chunks))
    for _ in range(steps):
        await asyncio.sleep(0)
    reading.cancel()
    await asyncio.wait([reading])
    await chunks.aclose()
    await prefill.until(requests_active=0)
    assert (await prefill.stats())["handoffs_held"] == (not reading.cancelled())
    if not reading.cancelled():
        params = reading.result()["disaggregated_params"] | {"request_type": "generation_only"}
        await (await start()).ask(disaggregated_params=params)


async def test_decode_waits_for_no_prefill_worker_and_uses_one_that_comes(start):
    decode = await start("decode")
    with pytest.raises(HttpError, match=r"503.*no prefill worker serves dyn://dynamo\.prefill"):
        await decode.ask()
    await start("prefill")
    assert endings(await decode.ask()) == ["length"]


async def test_what_prefill_refuses_is_the_clients_fault(start):
    await start("prefill", max_seq_len=10)
    with pytest.raises(InvalidArgument, match=r"max_seq_len \(10\)"):
        await (await start("decode")).ask()
