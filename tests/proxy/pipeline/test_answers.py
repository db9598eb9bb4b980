"""What holds of an answer in every dialect."""

import json

import openai
import pytest

from tests.support.harness import MESSAGES, PROMPT, Result, every_engine, every_stack
from tests.support.scripted.model import expected_text, prompt_ids, usage

MARKER = "marker-of-the-client"


@every_stack
@every_engine
async def test_the_answer_is_the_generation_workers(start, engine, body):
    fleet = await start(engine)
    result = (await fleet.post(body)).ok()
    assert (result.text, result.finish) == (expected_text(body), "length")
    assert result.streamed == bool(body.get("stream"))
    assert len(fleet.kv.claimed) == len(fleet.p.calls) == len(fleet.d.calls) == 1


@every_engine
async def test_the_openai_sdk(start, engine):
    fleet = await start(engine)
    async with openai.AsyncOpenAI(base_url=fleet.proxy.url + "/v1", api_key="none") as client:
        assert [model.id async for model in client.models.list()] == ["m"]
        completion = await client.completions.create(**PROMPT)
        assert completion.choices[0].text == expected_text(PROMPT)
        async with client.chat.completions.stream(**MESSAGES, n=2) as stream:
            texts = ["", ""]
            async for event in stream:
                if event.type == "chunk":
                    for choice in event.chunk.choices:
                        texts[choice.index] += choice.delta.content or ""
        assert texts == [expected_text(MESSAGES)] * 2
        with pytest.raises(openai.BadRequestError) as caught:
            await client.completions.create(**PROMPT, n=0)
        assert caught.value.param == "n"


@every_engine
@pytest.mark.parametrize("cached", [0, 3])
async def test_cached_tokens_is_the_context_workers_figure(start, engine, body, cached):
    fleet = await start(engine)
    fleet.p.cached = cached
    assert (await fleet.post(body)).ok().usage == usage(len(prompt_ids(body)), 4, cached)


async def test_usage_in_every_chunk_is_corrected_too(start):
    async def continuous_usage(call):
        answer = await fleet.d.collect(call)
        await call.stream([chunk | {"usage": answer.usage} for chunk in answer.chunks()], gap=0.01)

    fleet = await start()
    fleet.p.cached = 3
    fleet.d.script.append(continuous_usage)
    result = (await fleet.post(PROMPT | {"stream": True})).ok()
    assert [part["usage"] for part in result.parts] == [usage(8, 4, 3)] * 4


@every_engine
async def test_unknown_fields_pass_both_ways_and_no_default_is_added(start, engine, body):
    extra = {"return_token_ids": True, "chat_template_kwargs": {"a": None}, "x_new": {"a": 2**70}}

    async def with_news(call):
        answer = await fleet.d.collect(call)
        if body.get("stream"):
            await call.stream([chunk | {"x_reply": [1]} for chunk in answer.chunks()])
        else:
            await call.reply(answer.whole() | {"x_reply": [1]})

    options = {"extra_fields": list(extra)}
    fleet = await start(engine, workers={"prefill": options, "decode": options})
    fleet.d.script.append(with_news)
    result = (await fleet.post(body | extra)).ok()
    assert all(part["x_reply"] == [1] for part in result.parts)
    ours = {"stream", "disaggregated_params", "prompt_token_ids", "kv_transfer_params"}
    ours |= {"bootstrap_host", "bootstrap_port", "bootstrap_room"}
    for sent in fleet.p.bodies + fleet.d.bodies:
        assert sent.items() >= extra.items()
        assert sent.keys() - ours <= body.keys() | extra.keys()


@every_engine
async def test_a_clients_handoff_reaches_no_worker(start, engine):
    names = ["disaggregated_params", "kv_transfer_params", "bootstrap_host", "bootstrap_room"]
    names += ["prompt_token_ids_b64", "KV_Transfer_Params", "kv_transfer_param\\u0073"]
    smuggled = ", ".join(f'"{name}": "{MARKER}"' for name in names * 2)
    nested = json.dumps({"kv_transfer_params": MARKER, "kept": 1})
    text = f'{json.dumps(PROMPT)[:-1]}, {smuggled}, "vllm_xargs": {nested}}}'

    options = {"extra_fields": ["vllm_xargs"]}
    fleet = await start(engine, workers={"prefill": options, "decode": options})
    Result(await fleet.proxy.http.post("/v1/completions", content=text)).ok()
    for call in fleet.p.calls + fleet.d.calls:
        assert MARKER.encode() not in call.raw
        assert call.body["vllm_xargs"] == {"kept": 1}


@every_engine
async def test_a_workers_handoff_reaches_no_client(start, engine, body):
    def leak(reply):
        for choice in reply["choices"]:
            choice["disaggregated_params"] = {"encoded_opaque_state": MARKER}
        return reply | {"kv_transfer_params": {"remote_host": MARKER}}

    async def leaks(call):
        answer = await fleet.d.collect(call)
        if body.get("stream"):
            await call.stream(map(leak, answer.chunks()), gap=0.01)
        else:
            await call.reply(leak(answer.whole()))

    fleet = await start(engine)
    fleet.d.script.append(leaks)
    result = (await fleet.post(body)).ok()
    assert result.text == expected_text(body)
    assert MARKER not in result.response.text
    assert "_params" not in result.response.text


@every_stack
async def test_a_large_prompt_and_its_token_ids(start):
    fleet = await start()
    body = PROMPT | {"prompt": "long " * 60_000}
    assert (await fleet.post(body)).ok().text == expected_text(body)
