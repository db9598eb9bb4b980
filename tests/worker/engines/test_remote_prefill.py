"""Remote prefill over HTTP: from our own context worker, and from a scripted TensorRT-LLM."""

import asyncio
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

import httpx
import pytest

from disagg_server.common.core.address import Address
from disagg_server.worker.engine import (
    KV_TRANSFER_FAILED,
    BadWord,
    Delta,
    Guide,
    Load,
    Request,
    RequestError,
    Sampling,
    Token,
    Unavailable,
)
from disagg_server.worker.engines import remote_prefill
from disagg_server.worker.engines.embedded.engine import EmbeddedEngine
from disagg_server.worker.engines.remote_prefill import RemotePrefill
from disagg_server.worker.engines.settings import Settings, SimSpeeds
from disagg_server.worker.engines.sim.model import SimModel
from disagg_server.worker.frontends.http.prefill import HttpPrefill
from disagg_server.worker.kv.handoff import decode_handoff, encode_handoff
from tests.support.scripted.kv import Kv
from tests.support.scripted.trtllm import Worker, engine_error
from tests.support.waiting import until
from tests.support.worker_process import INSTANT

PROMPT = [1, 2, 3]
NEWEST = {
    "request_type": "context_only",
    "first_gen_tokens": [7],
    "first_gen_log_probs": [[{"token_id": 7, "logprob": -0.5, "rank": 1}]],
    "first_gen_logits": [{"data": "AAAAAA==", "shape": [1, 1], "dtype": "float32"}],
    "ctx_request_id": 2**63 - 1,
    "encoded_opaque_state": "AP8=",
    "draft_tokens": [8, 9],
    "disagg_request_id": 2**63 - 2,
    "ctx_dp_rank": 0,
    "ctx_info_endpoint": "tcp://127.0.0.1:1",
    "schedule_style": 1,
    "multimodal_lengths": [4],
}


def embedded():
    speeds = SimSpeeds(prefill_tokens_per_second=INSTANT, decode_tokens_per_second=INSTANT)
    return EmbeddedEngine(SimModel(speeds, None), Settings(), "tcp://127.0.0.1:1", None)


class Decoder:
    """The local engine beside a scripted context worker. It claims from that worker's table."""

    def __init__(self, kv):
        self.info, self.kv = embedded().info, kv
        self.requests, self.failures = [], []
        self.may_claim = asyncio.Event()
        self.may_claim.set()

    async def generate(self, request):
        self.requests.append(request)
        if request.type == "generation_only":
            await self.may_claim.wait()
            self.kv.held.pop(request.handoff.shared_id, None)
            if self.failures:
                raise self.failures.pop()
        yield Delta(Token(7), None, 99)
        yield Delta(Token(8), "length", 99)


@asynccontextmanager
async def remote(local, url):
    async with (
        aclosing(HttpPrefill(Address.parse(url), "m")) as transport,
        aclosing(RemotePrefill(local, transport)) as engine,
    ):
        yield engine


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(remote_prefill, "PAUSES", (0, 0, 0))
    monkeypatch.setattr(remote_prefill, "GRACE_SECONDS", 0)


@pytest.fixture
async def stock():
    worker = await Worker(Kv()).start()
    yield worker
    await worker.close()
    assert not worker.crashes


@pytest.fixture
def local(stock):
    return Decoder(stock.kv)


@pytest.fixture
async def engine(stock, local):
    async with remote(local, stock.url) as engine:
        yield engine
        await until(lambda: not stock.kv.held)


async def ask(engine, prompt=PROMPT, **sampling):
    return [delta async for delta in engine.generate(Request(prompt, Sampling(**sampling)))]


def replying(body, status=200):
    return lambda call: call.reply(body, status)


def ids_sent(worker):
    return [body["disaggregated_params"].get("disagg_request_id") for body in worker.bodies]


def test_no_field_of_a_handoff_is_lost_on_the_wire():
    handoff, type = decode_handoff(NEWEST | {"ctx_usage": None, "remote_tail_start": None})
    assert (handoff.opaque_state, handoff.context_dp_rank) == (b"\x00\xff", 0)
    assert encode_handoff(handoff, type) == NEWEST


@pytest.mark.parametrize(
    "values", [None, {}, NEWEST | {"encoded_opaque_state": "!"}, NEWEST | {"draft_tokens": "a"}]
)
def test_a_broken_handoff_is_refused(values):
    with pytest.raises(RequestError):
        decode_handoff(values)


async def test_the_whole_handoff_reaches_the_local_engine(stock, local, engine):
    choice = {"finish_reason": "not_finished", "disaggregated_params": NEWEST}
    usage = {"prompt_tokens_details": {"cached_tokens": 2}}
    stock.script.append(replying({"choices": [choice], "usage": usage}))
    deltas = await ask(engine, temperature=0, seed=0, logprobs=0)
    assert [(d.token.id, d.finish_reason, d.cached_tokens) for d in deltas] == [
        (7, None, 2),
        (8, "length", 2),
    ]
    (leg,) = local.requests
    assert encode_handoff(leg.handoff, leg.type) == NEWEST | {"request_type": "generation_only"}
    (body,) = stock.bodies
    assert (body["prompt"], body["temperature"], body["seed"], body["logprobs"]) == (
        PROMPT,
        0,
        0,
        1,
    )


async def test_one_token_is_answered_at_once_and_its_handoff_released(stock, local, engine):
    local.may_claim.clear()
    (delta,) = await ask(engine, max_tokens=1)
    assert (delta.token.id, delta.finish_reason, delta.handoff) == (7, "length", None)
    assert stock.kv.held
    local.may_claim.set()


async def test_a_first_token_that_stops_needs_no_local_engine(stock, local, engine):
    stock.script.append(replying({"choices": [{"finish_reason": "stop", "stop_reason": 5}]}))
    assert await ask(engine) == [Delta(None, "stop", 0, stop_token_id=5)]
    assert not local.requests


async def reset(call):
    call.reset()


@pytest.mark.parametrize("fault", [reset, replying({}, 503), replying(b"<html>"), replying({})])
async def test_a_failed_prefill_is_tried_again_with_a_new_id(stock, engine, fault):
    stock.script.extend([fault] * 2)
    assert len(await ask(engine)) == 2
    assert len(set(ids_sent(stock))) == 3
    stock.script.extend([fault] * 3)
    with pytest.raises(Unavailable, match="3 times"):
        await ask(engine)


async def test_a_refusal_is_not_tried_again(stock, engine):
    stock.script.append(replying(engine_error("too long"), 400))
    with pytest.raises(RequestError, match="too long"):
        await ask(engine)
    assert len(stock.calls) == 1


async def test_a_worker_with_no_transceiver_is_named(stock, engine):
    stock.script.extend([replying({"choices": [{"finish_reason": "length"}]})] * 3)
    with pytest.raises(Unavailable, match="transceiver"):
        await ask(engine)


async def test_a_failed_transfer_gets_a_new_handoff(stock, local, engine):
    local.failures.append(RequestError("lost", code=KV_TRANSFER_FAILED))
    assert len(await ask(engine)) == 2
    assert [leg.handoff.shared_id for leg in local.requests] == ids_sent(stock)
    assert len(set(ids_sent(stock))) == 2


async def test_an_old_worker_gets_only_the_fields_that_it_knows(stock, local, engine):
    stock.known.remove("disagg_request_id")
    await ask(engine)
    await ask(engine)
    assert [id is None for id in ids_sent(stock)] == [False, True, True]
    assert {leg.type for leg in local.requests} == {"generation_only"}


@pytest.mark.parametrize(
    ("sampling", "calls"),
    [
        ({"bad_words": (BadWord("a", (1,)),)}, 0),
        ({"beam_width": 2}, 0),
        ({"prompt_logprobs": 0}, 0),
        ({"guided_decoding": Guide("structural_tag", "{}")}, 0),
        ({"bad_token_ids": frozenset([1])}, 1),  # which this worker refuses, once
        ({"logprobs": 1}, 2),  # which it does not hand over
    ],
)
async def test_what_the_context_worker_cannot_honour_stays_here(
    stock, local, engine, sampling, calls
):
    await ask(engine, **sampling)
    await ask(engine, **sampling)
    assert local.requests.count(Request(PROMPT, Sampling(**sampling))) == 2
    assert len(stock.calls) == calls


@pytest.mark.parametrize(
    ("guide", "sent"),
    [
        (Guide("json_object"), {"type": "json_object"}),
        (Guide("json_schema", '{"type": "null"}'), {"type": "json", "schema": {"type": "null"}}),
        (Guide("regex", "a+"), {"type": "regex", "regex": "a+"}),
        (Guide("grammar", 'root ::= "a"'), {"type": "ebnf", "ebnf": 'root ::= "a"'}),
    ],
)
async def test_the_first_token_is_guided_too(stock, engine, guide, sent):
    await ask(engine, guided_decoding=guide)
    assert stock.bodies[0]["response_format"] == sent


async def cancel_when(condition, asking):
    task = asyncio.create_task(asking)
    await until(condition)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_a_reply_that_crosses_the_cancel_is_released(stock, local, engine):
    async def late(call):
        await call.left.wait()
        await call.reply(stock.prefill(call.body))

    stock.script.append(late)
    await cancel_when(lambda: stock.calls, ask(engine))
    await until(lambda: local.requests)
    assert local.requests[0].sampling.max_tokens == 1


async def test_a_cancel_lets_a_prefill_of_tensorrt_llm_finish(stock, local):
    local.info = replace(local.info, name="trtllm")
    stock.running.clear()
    async with remote(local, stock.url) as engine:
        await cancel_when(lambda: stock.calls, ask(engine))
        async with httpx.AsyncClient(trust_env=False, verify=False) as http:
            await http.get(stock.url + "/health")  # a hang-up would have arrived before this
        stock.running.set()
        await until(lambda: local.requests and not stock.kv.held)


async def test_a_cancel_before_the_claim_lets_it_finish(stock, local, engine):
    local.may_claim.clear()
    await cancel_when(lambda: local.requests, ask(engine))
    assert stock.kv.held
    local.may_claim.set()
    await until(lambda: not stock.kv.held)
    assert len(local.requests) == 1


async def test_a_cancel_stops_a_real_prefill(slow):
    async with remote(embedded(), slow.url) as engine:
        asking = asyncio.create_task(ask(engine, [5] * 500_000))  # minutes of work
        await until(lambda: slow.stats()["requests_active"])
        assert engine.load().requests_waiting == 1
        asking.cancel()
        await until(lambda: not slow.stats()["requests_active"])


async def test_a_cancel_at_any_step_leaves_nothing_behind(context, monkeypatch):
    monkeypatch.setattr(remote_prefill, "GRACE_SECONDS", 60)
    monkeypatch.setattr(remote_prefill, "SHUTDOWN_SECONDS", 60)
    local = embedded()
    with context.counting() as change:
        async with remote(local, context.url) as engine:
            for turns in [*range(12), *(round(1.3**n) for n in range(10, 60))]:
                asking = asyncio.create_task(ask(engine, max_tokens=3))
                for _ in range(turns):
                    await asyncio.sleep(0)
                    if asking.done():
                        break
                asking.cancel()
                await asyncio.wait([asking])
    assert change["handoffs_claimed"] == change["tokens_generated"] > 50
    assert local.stats()["requests_active"] == 0


async def test_load_counts_what_runs_and_what_waits():
    engine = embedded()
    idle = engine.load()
    assert idle == Load(0, 2**15, 0, 0)
    request = Request([1] * 40, Sampling())
    async with aclosing(engine.generate(request)) as deltas:
        await anext(deltas)
        assert engine.load() == replace(idle, kv_blocks_used=2, requests_running=1)
    (delta,) = [d async for d in engine.generate(replace(request, type="context_only"))]
    assert engine.load() == replace(idle, kv_blocks_used=2)
    engine.release(delta.handoff)
    assert engine.load() == idle


async def test_a_top_p_of_zero_is_sent_in_a_form_that_every_version_takes(stock, engine):
    stock.script.append(replying({"choices": [{"finish_reason": "stop"}]}))
    await ask(engine, top_p=0.0)
    assert (stock.bodies[0]["top_p"], stock.bodies[0]["top_k"]) == (1, 1)
