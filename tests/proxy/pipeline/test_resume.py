"""A stream survives its generation worker."""

import pytest

from tests.support.harness import MESSAGES, PROMPT, STREAM, every_engine, every_stack
from tests.support.scripted.model import Answer, expected_text, prompt_ids, tokenize, words
from tests.support.scripted.server import replies, resets
from tests.support.streams import TEN, assert_undisturbed, dies
from tests.support.waiting import until

streams = pytest.mark.parametrize("body", [PROMPT | TEN, MESSAGES | TEN], ids=["text", "chat"])


@every_engine
@streams
@pytest.mark.parametrize("after", [1, 3, 9])
async def test_the_client_notices_nothing(start, engine, body, after):
    fleet = await start(engine, generation=2)
    dies(fleet.d, after)
    assert_undisturbed(await fleet.post(body), body)
    assert (await fleet.proxy.info())["resumed_streams"] == 1


@every_stack
@pytest.mark.parametrize("how", ["mid-event", "clean end", "early done", "error", "abort", "stall"])
async def test_however_the_worker_fails(start, clock, how):
    fleet, body = await start(generation=2), MESSAGES | TEN
    dies(fleet.d, 3, clock.hangs_for(40) if how == "stall" else how)
    assert_undisturbed(await fleet.post(body), body)


@every_engine
@streams
async def test_twice_and_with_one_worker(start, engine, body):
    fleet = await start(engine)
    dies(fleet.d, 3)
    dies(fleet.d, 2)
    assert_undisturbed(await fleet.post(body), body)
    assert (await fleet.proxy.info())["resumed_streams"] == 2


@every_engine
async def test_a_prompt_of_token_ids(start, engine):
    fleet, body = await start(engine, generation=2), PROMPT | TEN | {"prompt": [5, 6, 7]}
    dies(fleet.d, 4)
    assert_undisturbed(await fleet.post(body), body)


@every_engine
async def test_a_chat_that_has_only_had_its_role(start, engine):
    fleet, body = await start(engine, generation=2), MESSAGES | TEN
    dies(fleet.d, 0)
    assert_undisturbed(await fleet.post(body), body)


@every_engine
@streams
async def test_only_the_usage_was_missing(start, engine, body):
    fleet = await start(engine, generation=2)
    dies(fleet.d, 10)
    assert_undisturbed(await fleet.post(body), body)


@streams
async def test_only_the_finish_was_missing(start, body):
    def unfinished(chunks):
        chunks[-1]["choices"][0]["finish_reason"] = None
        return chunks

    fleet = await start(generation=2)
    dies(fleet.d, 10, edit=unfinished)
    assert_undisturbed(await fleet.post(body), body)


async def test_only_done_was_missing(start):
    fleet, body = await start(generation=2), PROMPT | TEN
    dies(fleet.d, 11)
    assert_undisturbed(await fleet.post(body), body)
    assert len(fleet.p.calls) == 1


@pytest.mark.parametrize("engine", ["trtllm", "sglang"])
async def test_a_chunk_of_several_tokens_counts_as_several(start, engine):
    def merged(chunks):
        chunks[0]["choices"][0]["text"] = "".join(chunk["choices"][0]["text"] for chunk in chunks)
        return chunks[:1]

    fleet, body = await start(engine, generation=2), PROMPT | TEN
    dies(fleet.d, 4, edit=merged)
    assert_undisturbed(await fleet.post(body), body)


async def test_vllm_continues_from_its_own_token_ids(start):
    fleet, body = await start("vllm", generation=2), PROMPT | TEN
    dies(fleet.d, 3)
    await fleet.post(body)
    said = tokenize("".join(words(prompt_ids(body), 3)))
    assert fleet.p.bodies[-1]["prompt"] == prompt_ids(body) + said


async def test_a_client_that_asks_for_token_ids_gets_each_once(start):
    fleet, body = await start("vllm", generation=2), PROMPT | TEN | {"return_token_ids": True}
    dies(fleet.d, 3)
    choices = (await fleet.post(body)).ok().choices
    assert [id for each in choices for id in each["token_ids"]] == tokenize(expected_text(body))
    assert [each["prompt_token_ids"] for each in choices if "prompt_token_ids" in each] == [
        prompt_ids(body)
    ]


@every_engine
async def test_each_sample_of_several_moves_alone(start, engine):
    fleet, body = await start(engine, generation=2), PROMPT | TEN | {"n": 3, "seed": 1}
    dies(fleet.d, 3)
    result = (await fleet.post(body)).ok()
    undisturbed = (await fleet.post(body)).ok()
    assert (result.texts, result.usage) == (undisturbed.texts, undisturbed.usage)
    assert (await fleet.proxy.info())["resumed_streams"] == 1


async def test_the_other_limits_shrink_too(start):
    fleet = await start(generation=2)
    body = {"messages": MESSAGES["messages"], "max_completion_tokens": 10, "min_tokens": 5}
    dies(fleet.d, 3)
    assert (await fleet.post(body | STREAM)).ok().text == expected_text(body)
    sent = fleet.generation[1].bodies[-1]
    assert (sent["max_completion_tokens"], sent["min_tokens"]) == (7, 2)
    assert "max_tokens" not in sent


@pytest.mark.parametrize(("engine", "left"), [("trtllm", None), ("vllm", 13), ("sglang", 13)])
async def test_an_engines_default_limit_shrinks_if_it_has_one(start, engine, left):
    fleet = await start(engine, generation=2)
    dies(fleet.d, 3)
    (await fleet.post({"prompt": "Hi"} | STREAM)).ok()
    assert fleet.generation[1].bodies[-1].get("max_tokens") == left


def says(worker, *answers):
    """The worker's next streams have these tokens, as if it sampled."""

    async def handler(call):
        await worker.collect(call)
        await Answer(call.body, left.pop(0)).send(call)

    left = list(answers)
    worker.script.extend([handler] * len(answers))


async def test_a_sampled_stream_goes_on_past_the_start_of_a_stop_string(start):
    fleet, body = await start(generation=2), PROMPT | TEN
    said = words(prompt_ids(body), 3)
    dies(fleet.d, 3)
    says(fleet.generation[1], [" replayed"], [" other", " words"])
    result = (await fleet.post(body | {"stop": said[2] + "!"})).ok()
    assert result.text == "".join(said) + " other words"


@pytest.mark.parametrize("again", [True, False])
async def test_a_stop_string_across_the_cut_has_its_start_generated_again(start, again):
    """In the prompt, the new worker does not see it."""
    fleet, body = await start(generation=2), PROMPT | TEN
    said = words(prompt_ids(body), 3)
    dies(fleet.d, 3)
    says(fleet.generation[1], [" replayed"], ["!"], [said[2] if again else " other", "?"])
    result = await fleet.post(body | {"stop": said[2] + "!"})
    assert fleet.p.bodies[-1]["prompt"] == body["prompt"] + said[0] + said[1]
    if again:
        assert result.ok().text == "".join(said) + "?"
    else:
        assert "did not go on" in result.cut()
        assert (result.text, result.error["code"]) == ("".join(said), "resume_failed")


@streams
@pytest.mark.parametrize("after", [3, 10])
@pytest.mark.parametrize("stop", ["never", "near"])
@pytest.mark.parametrize("again", [None, 0, 2])
async def test_vllm_holds_back_text_for_a_stop_string_but_not_its_ids(
    start, body, after, stop, again
):
    def lagging(chunks):
        choice = chunks[-1]["choices"][0]
        holder, name = (choice["delta"], "content") if "delta" in choice else (choice, "text")
        if name in holder:
            holder[name], choice["finish_reason"] = holder[name][:2], None
        return chunks

    fleet = await start("vllm", max_retries=2)
    if stop == "near":
        stop = words(prompt_ids(body), after)[-1][1:] + "!"
    dies(fleet.d, after, edit=lagging)
    if again is not None and after < 10:
        dies(fleet.d, again, edit=again and lagging)
    assert_undisturbed(await fleet.post(body | {"stop": stop}), body)


@pytest.mark.parametrize(
    "extra", [{"input_ids": [1]}, {"stop_regex": "w1.*w2"}, {"thinking_token_budget": 5}], ids=str
)
async def test_a_field_that_is_not_known_to_be_safe_rules_resuming_out(start, extra):
    fleet = await start("sglang", generation=2)
    dies(fleet.d, 3)
    result = await fleet.post(MESSAGES | TEN | extra)
    assert f"`{next(iter(extra))}`" in result.cut()
    assert result.error["code"] == "resume_failed"


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_the_fields_of_sdks_and_those_that_the_operator_lists_are_safe(start, engine):
    fleet = await start(engine, generation=2, proxy={"resume_safe_fields": ["team"]})
    body = MESSAGES | TEN | {"team": "a", "unknown": None, "user": "u", "metadata": {"a": "b"}}
    body |= {"store": False, "tool_choice": "auto", "parallel_tool_calls": True, "top_p": 1}
    body |= {"reasoning_effort": "low", "prompt_cache_key": "k", "presence_penalty": 0}
    dies(fleet.d, 3)
    assert_undisturbed(await fleet.post(body), body)
    assert fleet.generation[1].bodies[-1]["max_tokens"] == 7


async def test_generation_first_never_gets_both_limits(start):
    fleet = await start("generation_first", generation=2)
    body = {"messages": MESSAGES["messages"], "max_completion_tokens": 6, **STREAM}
    dies(fleet.d, 6)
    result = (await fleet.post(body)).ok()
    assert (result.text, result.finish) == (expected_text(body), "length")
    assert result.usage["completion_tokens"] == 6


@pytest.mark.parametrize(
    ("extra", "why"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "guided decoding"),
        ({"tool_choice": "required"}, "guided decoding"),
        ({"use_beam_search": True}, "several answers"),
    ],
)
async def test_where_resuming_is_unsound_the_stream_ends_in_an_error(start, extra, why):
    fleet, body = await start(generation=2), MESSAGES | TEN | extra
    dies(fleet.d, 3, "clean end")
    result = await fleet.post(body)
    assert why in result.cut()
    assert (result.text, result.finish) == ("".join(words(prompt_ids(body), 3)), None)
    assert len(fleet.p.calls) == 1


TOOLS = {"tools": [{"type": "function", "function": {"name": "f"}}]}


def calling(chunks, first=-1):
    for chunk in chunks[first:]:
        chunk["choices"][0]["delta"] = {"tool_calls": [{"index": 0, "id": "call-1"}]}
    return chunks


@pytest.mark.parametrize(
    ("extra", "call_from"), [({}, 2), ({}, 1), ({"tool_choice": "required"}, 1)]
)
async def test_a_tool_call_that_is_cut_never_reaches_the_client(start, extra, call_from):
    fleet, body = await start(generation=2), MESSAGES | TEN | TOOLS | extra
    dies(fleet.d, 4, edit=lambda chunks: calling(chunks, call_from))
    result = await fleet.post(body)
    assert_undisturbed(result, body)
    assert "call-1" not in result.response.text


@pytest.mark.parametrize("hold", [0, 1e-9], ids=["off", "outlasted"])
async def test_one_that_was_not_held_back_is_not_resumed(start, hold):
    fleet = await start(generation=2, proxy={"tool_call_hold": hold})
    dies(fleet.d, 3, edit=calling)
    assert "tool call" in (await fleet.post(MESSAGES | TEN | TOOLS)).cut()


@pytest.mark.parametrize("settings", [{"proxy": {"max_resumes": 0}}, {"max_retries": 0}])
async def test_resuming_can_be_turned_off(start, settings):
    fleet = await start("vllm", generation=2, **settings)
    dies(fleet.d, 3)
    assert "max_resumes" in (await fleet.post(PROMPT | TEN)).cut()
    assert "return_token_ids" not in fleet.d.bodies[0]


async def test_a_continuation_that_is_refused_ends_in_an_error(start):
    fleet = await start(generation=2)
    dies(fleet.d, 3)
    fleet.p.script.extend([fleet.p.serve, replies({"error": "prompt too long"}, 400)])
    result = await fleet.post(PROMPT | TEN)
    assert "prompt too long" in result.cut()
    assert result.error["code"] == "resume_failed"


async def test_a_stall_with_nowhere_to_go_ends_at_the_deadline(start, clock):
    fleet = await start()
    dies(fleet.d, 3, clock.hangs_for(200))
    assert "180 s" in (await fleet.post(PROMPT | TEN)).cut()


async def test_a_client_that_reads_slowly_is_no_stall(start, clock):
    async def floods(call):
        answer = await fleet.d.collect(call)
        await call.stream(
            [*[answer.token("x") | {"padding": "x" * 100_000}] * 500, answer.token("", "length")]
        )

    fleet = await start(generation=2)
    fleet.d.script.append(floods)
    async with fleet.proxy.leaving(PROMPT | TEN) as reader:
        await until(lambda: fleet.d.calls and fleet.d.calls[0].transport.get_write_buffer_size())
        for _ in range(4):
            await clock.advance(40)
        assert fleet.d.open
        tail = b""
        while b"[DONE]" not in tail:
            tail = tail[-10:] + await reader.read(1 << 20)
    assert len(fleet.p.calls) == 1


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("how", [resets, replies({"error": "dying"}, 500)], ids=["reset", "500"])
async def test_a_worker_that_fails_to_tokenize_is_passed_over(start, engine, how):
    def without_ids(chunks):
        for chunk in chunks:
            chunk["choices"][0].pop("token_ids", None)
        return chunks

    async def fails_once(call):
        failed.append(call.path)
        for worker in fleet.generation:
            worker.script.clear()
        await how(call)

    fleet, body = await start(engine, generation=3), PROMPT | TEN | {"prompt": [5, 6, 7]}
    failed = []
    dies(fleet.d, 4, edit=without_ids)
    for worker in fleet.generation[1:]:
        worker.script.append(fails_once)
    assert_undisturbed(await fleet.post(body), body)
    assert failed == ["/tokenize"]


async def test_where_no_worker_can_tokenize_the_stream_ends_in_an_error(start):
    fleet = await start("sglang", generation=2)
    dies(fleet.d, 4)
    for worker in fleet.generation:
        worker.script.append(replies({"error": "dying"}, 500))
    assert "/tokenize failed" in (await fleet.post(PROMPT | TEN | {"prompt": [5]})).cut()
    assert [call.path for call in fleet.generation[1].calls] == ["/tokenize"]
    fleet.d.script.clear()


async def test_min_tokens_in_any_spelling_that_the_proxy_accepts(start):
    fleet, body = await start("sglang"), PROMPT | TEN | {"min_tokens": "5.0"}
    dies(fleet.d, 3)
    assert_undisturbed(await fleet.post(body), body)
    assert fleet.d.bodies[-1]["min_tokens"] == 2


async def test_a_request_that_went_whole_is_not_split_to_start_it_again(start):
    async def says_its_role(call):
        await call.start_stream()
        await call.event(Answer(call.body, []).role())
        await call.end_stream()

    fleet = await start("vllm", generation=2)
    fleet.d.script.append(says_its_role)
    result = await fleet.post(MESSAGES | TEN | {"use_beam_search": True, "n": 2})
    assert "cannot be split" in result.cut()
    assert fleet.p.calls == []
