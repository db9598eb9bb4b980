"""Several samples or prompts: one hand-off each, and one answer."""

import pytest

from tests.support.harness import PROMPT, STREAM, every_engine
from tests.support.scripted.model import Answer, expected_text, prompt_ids, usage
from tests.support.scripted.server import hangs, replies
from tests.support.scripted.trtllm import engine_error
from tests.support.waiting import until

either_form = pytest.mark.parametrize("form", [{}, STREAM], ids=["whole", "stream"])


def seeds_of(engine, seed, count):
    steps = [0, -7046029254386353131, 4354685564936845354] if engine == "sglang" else [0, 1, 2]
    return [seed + step for step in steps[:count]]


@every_engine
async def test_seeded_samples_differ_and_repeat(start, engine, body):
    fleet = await start(engine, context=2, generation=2)
    for _ in range(2):
        result = (await fleet.post(body | {"n": 3, "seed": 10})).ok()
        assert result.texts == {
            i: expected_text(body | {"seed": seed})
            for i, seed in enumerate(seeds_of(engine, 10, 3))
        }
        assert len(set(result.texts.values())) == 3
        assert result.finishes == dict.fromkeys(range(3), "length")
        assert result.usage == usage(len(prompt_ids(body)), 12)
        assert sum("usage" in part for part in result.parts) == 1
    assert len(set(fleet.kv.claimed)) == 6


@every_engine
@either_form
@pytest.mark.parametrize("prompts", [["a", "bcd"], [[1], [2, 3, 4]]])
async def test_prompts_and_samples_come_in_openais_order(start, engine, form, prompts):
    async def last_to_finish(call):
        await until(lambda: len(fleet.d.calls) == 4 and fleet.d.open == 1)
        await fleet.d.serve(call)

    fleet = await start(engine)
    fleet.p.cached = 1
    fleet.d.script.append(last_to_finish)
    result = (await fleet.post(PROMPT | form | {"prompt": prompts, "n": 2, "seed": 0})).ok()
    parts = [
        PROMPT | {"prompt": prompt, "seed": seed}
        for prompt in prompts
        for seed in seeds_of(engine, 0, 2)
    ]
    assert result.texts == dict(enumerate(map(expected_text, parts)))
    assert result.usage == usage(4, 16, cached=2)
    assert form or [choice["index"] for choice in result.choices] == [0, 1, 2, 3]


async def test_a_hit_on_a_siblings_kv_is_not_the_clients(start):
    async def warm(call):
        reply = fleet.p.prefill(call.body)
        await call.reply(reply | {"usage": usage(8, 1, cached=7)})

    fleet = await start()
    fleet.p.script.append(warm)
    assert (await fleet.post(PROMPT | {"n": 2})).ok().usage == usage(8, 8, cached=0)


@pytest.mark.parametrize(
    ("seed", "sent"), [(None, {None}), (-1, {None}), (2**63 - 1, {2**63 - 1, -(2**63)})]
)
async def test_seeds_at_the_edges(start, seed, sent):
    fleet = await start()
    (await fleet.post(PROMPT | {"n": 2, "best_of": 2, "seed": seed})).ok()
    assert {part.get("seed") for part in fleet.p.bodies} == sent
    assert not any({"n", "best_of"} & part.keys() for part in fleet.p.bodies)


@either_form
async def test_a_sample_that_ends_at_prefill_joins_the_rest(start, form):
    async def ends(call):
        await call.reply(fleet.p.prefill(call.body, "stop"))

    fleet = await start()
    fleet.p.script.append(ends)
    result = (await fleet.post(PROMPT | form | {"n": 2})).ok()
    assert sorted(result.finishes.values()) == ["length", "stop"]
    assert result.usage == usage(8, 5)


async def test_each_prompts_beams_keep_their_order(start):
    async def two_beams(call):
        await fleet.d.collect(call)
        reply = Answer(call.body, ["x"]).whole()
        first = call.body["prompt"][0]
        reply["choices"] = [{"index": i, "text": f"{chr(first)}{i}"} for i in range(2)]
        await call.reply(reply)

    fleet = await start()
    fleet.d.script.extend([two_beams] * 2)
    result = await fleet.post(PROMPT | {"prompt": ["a", "b"], "n": 2, "use_beam_search": True})
    assert result.ok().texts == {0: "a0", 1: "a1", 2: "b0", 3: "b1"}


@every_engine
@either_form
async def test_one_failure_cancels_the_siblings(start, engine, form):
    async def works(call):
        await fleet.d.collect(call)
        await hangs(call)

    async def fails(call):
        await fleet.d.collect(call)
        await until(lambda: len(fleet.kv.claimed) == 3)
        await call.reply(engine_error("no"), 400)

    fleet = await start(engine)
    fleet.d.script.extend([works, fails, works])
    assert (await fleet.post(PROMPT | form | {"n": 3})).refused(400) == "no"
    await until(lambda: sum(call.left.is_set() for call in fleet.d.calls) == 2)


async def test_the_last_prompts_refusal_keeps_its_status_on_a_stream(start):
    async def by_prompt(call):
        if call.body["prompt"] == "good":
            return await fleet.p.serve(call)
        await until(lambda: fleet.kv.claimed and not fleet.d.open)
        return await replies(engine_error("too long"), 400)(call)

    fleet = await start()
    fleet.p.script.extend([by_prompt] * 2)
    result = await fleet.post(PROMPT | STREAM | {"prompt": ["good", "bad"]})
    assert result.refused(400) == "too long"


async def test_a_client_that_leaves_ends_every_part(start):
    fleet = await start()
    fleet.p.script.extend([hangs] * 4)
    async with fleet.proxy.leaving(PROMPT | {"n": 4}):
        await until(lambda: fleet.p.open == 4)
    await until(lambda: fleet.p.open == 0)


async def test_the_limit_on_handoffs(start):
    default, small = await start(), await start(proxy={"max_handoffs": 4})
    assert "1025" in (await default.post(PROMPT | {"n": 1025})).refused(400)
    assert "1024" in (await default.post(PROMPT | {"n": 10**18})).refused(400)
    (await small.post(PROMPT | {"prompt": ["a", "b"], "n": 2})).ok()
    assert "limit is 4" in (await small.post(PROMPT | {"prompt": ["a"] * 5})).refused(400)
    assert (len(default.p.calls), len(small.p.calls)) == (0, 4)


@pytest.mark.parametrize(
    ("engine", "extra", "reason"),
    [
        ("trtllm", {"best_of": 3}, "best_of"),
        ("generation_first", {"best_of": 3, "n": 2}, "best_of"),
        ("vllm", {"use_beam_search": True, "n": 2}, "beam_search"),
        ("vllm", {"echo": True, "logprobs": 0}, "prompt_logprobs"),
        ("vllm", {"prompt_logprobs": 1}, "prompt_logprobs"),
        ("vllm", {"prompt_embeds": ["AAAA", "BBBB"]}, "prompt_embeds"),
    ],
)
async def test_what_cannot_be_split_goes_whole_and_is_counted(start, caplog, engine, extra, reason):
    caplog.set_level("INFO", "disagg_server")
    fleet = await start(engine)
    (await fleet.post(PROMPT | extra)).ok()
    assert (fleet.p.bodies, fleet.d.bodies) == ([], [PROMPT | extra])
    assert (await fleet.proxy.info())["unsplit_requests"] == {reason: 1}
    assert f"Requests with {reason} go whole" in caplog.text


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("extra", [{"best_of": 3}, {"use_beam_search": True}])
async def test_sglang_ignores_a_search_and_so_do_we(start, extra, n):
    fleet = await start("sglang")
    result = (await fleet.post(PROMPT | extra | {"n": n})).ok()
    assert result.texts == dict.fromkeys(range(n), expected_text(PROMPT))
    assert len(fleet.kv.claimed) == n


@pytest.mark.parametrize(
    ("seed", "sent"),
    [
        (10, {10, -7046029254386353121, 4354685564936845364}),
        (-1, {-1, -7046029254386353132, 4354685564936845353}),
    ],
)
async def test_sglangs_seeds(start, seed, sent):
    fleet = await start("sglang")
    (await fleet.post(PROMPT | {"n": 3, "seed": seed})).ok()
    assert {part["seed"] for part in fleet.d.bodies} == sent


@either_form
async def test_sglangs_extension_comes_once_with_an_entry_for_each_sample(start, form):
    async def extended(call):
        answer, seed = await fleet.d.collect(call), call.body["seed"]
        own = {"input_ids": [7], "output_ids": [[seed]], "spec_tokens_details": {"of": seed}}
        if not form:
            return await call.reply(answer.whole() | {"sglext": own})
        *chunks, last = answer.chunks()
        return await call.stream([*chunks, last | {"usage": None, "sglext": own}, last])

    fleet = await start("sglang")
    fleet.d.script.extend([extended] * 2)
    result = (await fleet.post(PROMPT | form | {"n": 2, "seed": 0})).ok()
    seeds = seeds_of("sglang", 0, 2)
    assert [part["sglext"] for part in result.parts if "sglext" in part] == [
        {
            "input_ids": [7],
            "output_ids": [[seed] for seed in seeds],
            "spec_tokens_details": [{"of": seed} for seed in seeds],
        }
    ]
    assert result.usage == usage(8, 8)


async def test_a_field_with_an_item_for_each_prompt_is_shared_out(start):
    fleet = await start("sglang")
    (await fleet.post(PROMPT | {"prompt": ["a", "b"], "cache_salt": ["x", "y"], "rid": "r"})).ok()
    assert {sent["prompt"]: sent["cache_salt"] for sent in fleet.d.bodies} == {"a": "x", "b": "y"}
    assert not any("rid" in sent for sent in fleet.d.bodies)


@pytest.mark.parametrize("odd", [{"completion_tokens": "4"}, {"prompt_tokens_details": [1]}])
async def test_a_usage_of_the_wrong_type_costs_no_answer(start, odd):
    async def answers_oddly(call):
        reply = (await fleet.d.collect(call)).whole()
        await call.reply(reply | {"usage": reply["usage"] | odd})

    async def counts_nothing(call):
        await call.reply(fleet.p.prefill(call.body) | {"usage": None})

    fleet = await start()
    fleet.p.script.extend([counts_nothing] * 2)
    fleet.d.script.extend([answers_oddly] * 2)
    assert len((await fleet.post(PROMPT | {"n": 2})).ok().texts) == 2
