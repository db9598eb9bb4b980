"""Routing by cache and by conversation, through the proxy."""

import asyncio

import pytest

from tests.support.harness import MESSAGES, PROMPT, STREAM, every_engine
from tests.support.scripted.server import hangs, replies
from tests.support.scripted.trtllm import engine_error
from tests.support.traffic import KV, conditional, stored
from tests.support.waiting import until

TOOLS = [{"type": "function", "function": {"name": "f", "description": "tool " * 100}}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 4000}}


def text(name, words=200):
    return f"{name} " * words


def chat(*turns, **extra):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    return MESSAGES | {"messages": messages} | extra


async def served_by(fleet, body, **options):
    """The indexes of the context worker, or None, and of the generation worker."""
    before = [len(worker.calls) for worker in fleet.workers]
    (await fleet.post(body, **options)).ok()
    await fleet.settled()
    used = {w for w, calls in zip(fleet.workers, before, strict=True) if len(w.calls) > calls}
    return tuple(
        next((i for i, worker in enumerate(pool) if worker in used), None)
        for pool in (fleet.context, fleet.generation)
    )


@every_engine
@pytest.mark.parametrize("router", ["kv_cache_aware", "conversation"])
@pytest.mark.parametrize("form", ["text", "ids", "chat", "parts"])
async def test_a_follow_up_goes_where_its_prefix_is(start, engine, router, form):
    def turns(i):
        if form == "text":
            return [PROMPT | {"prompt": text(i) + more} for more in ("", "and?")]
        if form == "ids":
            return [PROMPT | {"prompt": [i] * 320 + more} for more in ([], [1, 2])]
        first = text(i) if form == "chat" else [IMAGE, {"type": "text", "text": text(i, 2000)}]
        return [chat(first), chat(first, "Yes.", "And?") | STREAM]

    fleet = await start(engine, 3, 3, router=router)
    conversations = [turns(i) for i in range(3)]
    owners = [await served_by(fleet, first) for first, _ in conversations]
    for i in (2, 2, 0, 1):
        assert await served_by(fleet, conversations[i][1]) == owners[i]


@pytest.mark.slow
async def test_two_hundred_requests_with_one_system_prompt_use_every_worker(start):
    everyone = asyncio.Event()
    fleet = await start(context=4, generation=4, router=KV)
    (await fleet.post(chat(text("system", 500)))).ok()
    for worker in fleet.context:

        async def waits(call, worker=worker):
            await everyone.wait()
            await type(worker).serve(worker, call)

        worker.serve = waits
    clients = [await fleet.proxy.send(chat(text("system", 500) + str(i))) for i in range(200)]
    await until(lambda: sum(worker.open for worker in fleet.context) == 200)
    assert min(worker.open for worker in fleet.context) > 20
    everyone.set()
    for reader, writer in clients:
        assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
        writer.close()


async def test_workers_get_the_clients_own_messages_and_tools(start):
    fleet = await start(router=KV | {"tokenizer_dir": "HuggingFaceTB/SmolLM2-135M-Instruct"})
    await until(lambda: fleet.proxy.pool.prompts.tokenizer, within=100)
    body = chat("Hello", tools=TOOLS)
    (await fleet.post(body)).ok()
    assert fleet.p.bodies[0].pop("disaggregated_params")
    assert fleet.p.bodies == [body | {"stream": False}]
    # The template fails on this, and the request does not.
    (await fleet.post(chat(None))).ok()


async def test_a_tokenizer_that_does_not_load_fails_no_request(start, caplog, tmp_path):
    fleet = await start(context=2, router=KV | {"tokenizer_dir": str(tmp_path)})
    assert "routed by its bytes" in caplog.text
    body = PROMPT | {"prompt": text("a"), "model": "someone/elses-model"}
    assert await served_by(fleet, body) == await served_by(fleet, body)


@pytest.mark.parametrize("engine", ["trtllm", "generation_first", "vllm"])
@pytest.mark.parametrize(("rest", "skipped"), [(1, True), (100, True), (101, False)])
async def test_prefill_is_skipped_for_a_short_enough_rest(start, engine, rest, skipped):
    fleet = await start(engine, generation=3, **conditional())
    context, owner = await served_by(fleet, PROMPT | {"prompt": [5] * 64})
    assert context == 0  # short, but with no match

    body = PROMPT | STREAM | {"prompt": [5] * 64 + [6] * rest}
    assert await served_by(fleet, body) == (None if skipped else 0, owner)
    sent = fleet.generation[owner].bodies[-1]
    sent.pop("return_token_ids", None)
    assert (sent == body) == skipped
    assert (await fleet.proxy.info())["skipped_prefills"] == ({"cached": 1} if skipped else {})


async def test_the_rest_of_a_text_is_estimated_from_the_usage(start):
    """These workers make a token of every byte, four times what is assumed at first."""
    fleet = await start(**conditional())
    await served_by(fleet, PROMPT | {"prompt": "a" * 1023})
    assert await served_by(fleet, PROMPT | {"prompt": "a" * 1023 + "b" * 80}) == (None, 0)
    assert await served_by(fleet, PROMPT | {"prompt": "a" * 1023 + "c" * 130}) == (0, 0)


@pytest.mark.parametrize(
    "other",
    [
        {"cache_salt": "b"},
        {"cache_salt": None},
        {"model": "sql"},
        {"lora_request": {"id": 1}},
        {"tools": TOOLS},
    ],
)
async def test_no_hit_across_salts_models_adapters_or_tools(start, other):
    fleet = await start(**conditional())
    body = chat(text("a"), cache_salt="a")
    await served_by(fleet, body)
    assert await served_by(fleet, body | other) == (0, 0)
    assert await served_by(fleet, body) == (None, 0)


@pytest.mark.parametrize("end", ["refusal", "answer", "leaving", "timeout"])
async def test_the_reservation_is_held_during_prefill_and_always_released(start, clock, end):
    async def prefill(call):
        reserved.append(generation.in_flight)
        if end == "answer":
            return await call.reply(fleet.p.prefill(call.body, "stop"))
        if end == "timeout":
            await clock.advance(200)
        return await (replies(engine_error("no"), 400) if end == "refusal" else hangs)(call)

    fleet, reserved = await start(**conditional()), []
    generation = fleet.proxy.pool.router.generation.workers[0]
    fleet.p.script.append(prefill)
    body = PROMPT | {"prompt": [5] * 64}
    if end == "leaving":
        async with fleet.proxy.leaving(body):
            await until(lambda: reserved)
    else:
        await fleet.post(body)
    await fleet.settled()
    assert reserved == [1]
    assert await served_by(fleet, body) == (0, 0)  # the generation worker never got that prompt


async def test_a_worker_that_went_away_is_not_trusted_with_its_cache(start):
    fleet = await start(generation=2, **conditional())
    body = PROMPT | {"prompt": [5] * 64}
    _, owner = await served_by(fleet, body)
    await fleet.generation[owner].stop()
    assert await served_by(fleet, body) == (0, 1 - owner)
    await fleet.generation[owner].start()
    assert await served_by(fleet, body) == (None, 1 - owner)


@pytest.mark.parametrize("worker_block", [16, 32, 128])
@pytest.mark.parametrize("then", ["removed", "gap", "restart"])
async def test_events_steer_and_are_never_outlived(start, worker_block, then):
    fleet = await start(generation=3, **conditional())
    index, tokens, owner = fleet.proxy.pool.router.generation.index, list(range(256)), 2
    body = PROMPT | {"prompt": [*tokens, 1]}
    fleet.generation[owner].events += [stored(900, tokens, worker_block)] * 2
    await until(lambda: len(index))
    assert await served_by(fleet, body) == (None, owner)

    removed = {"type": "removed", "block_hashes": [2**63 + i for i in range(256)]}
    other = {"type": "removed", "block_hashes": [1]}
    event_id, data = {"removed": (901, removed), "gap": (904, other), "restart": (0, other)}[then]
    fleet.generation[owner].events.append({"event_id": event_id, "data": data})
    await until(lambda: not len(index))
    assert (await served_by(fleet, body))[0] == 0
    status = (await fleet.proxy.info())["kv_events"][fleet.generation[owner].url]
    assert status == {"live": True, "gaps": int(then == "gap")}


@pytest.mark.parametrize("how", ["body", "x-session-id", "x-multi-turn-session-id"])
async def test_a_conversations_id_keeps_it_on_its_workers(start, how):
    def turn(name, words):
        body = PROMPT | {"prompt": words}
        if how == "body":
            return served_by(fleet, body | {"conversation_params": {"conversation_id": name}})
        return served_by(fleet, body, headers={how: name})

    fleet = await start(context=3, generation=3, router={"type": "conversation", "max_sessions": 3})
    owners = {name: await turn(name, "Hi") for name in "abc"}
    assert len(set(owners.values())) == 3
    for name in "ccba":
        assert await turn(name, "Something else") == owners[name]
    await turn("d", "Hi")
    assert await turn("c", "Hi") != owners["c"]  # the least recently used was forgotten


async def test_a_shared_opening_is_not_a_conversation(start):
    router = {"type": "conversation", "hash_skip_count": 900}
    fleet = await start(context=2, router=router)
    bodies = [PROMPT | {"prompt": [7] * 900 + [i] * 64} for i in range(2)]
    assert [(await served_by(fleet, body))[0] for body in bodies] == [0, 1]


async def test_a_client_that_leaves_the_prefill_queue(start):
    fleet = await start(router=KV)
    queue = fleet.proxy.pool.router.queue
    queue.backlog.concurrency = 1
    fleet.p.script.append(hangs)
    async with fleet.proxy.leaving(PROMPT | {"prompt": [1] * 100_000}):
        await until(lambda: fleet.p.open)
        held = PROMPT | {"prompt": [2] * 2000}  # a short prompt would not wait
        async with fleet.proxy.leaving(held):
            await until(lambda: queue.queued == 1)
        await until(lambda: queue.queued == 0)
        waiting = asyncio.ensure_future(fleet.post(held))
        await until(lambda: queue.queued == 1)
    (await waiting).ok()
    assert len(fleet.p.calls) == 2
