"""Workers whose /health is 200, but which hang, fail at once, or cannot reach some partners.

The proxy's clock is manual, and moves a step with each request. So a busy machine makes no healthy
worker look silent, and no test races a limit.
"""

import asyncio
import random
import re

import pytest

from disagg_server.proxy.routing.request import RoutingRequest
from tests.support.harness import MESSAGES, PROMPT, STREAM, every_engine
from tests.support.scripted.model import expected_text
from tests.support.scripted.server import either, hangs, replies, resets, streams
from tests.support.scripted.trtllm import engine_error
from tests.support.waiting import TIMEOUT_SECONDS, until

pytestmark = pytest.mark.usefixtures("clock")
ROLES = pytest.mark.parametrize("role", ["context", "generation"])
# Hangs are noticed after `health_interval`, and judged within `stall_timeout`.
QUICK = {"health_interval": 0.2, "stall_timeout": 1}
STEP_SECONDS = 0.05


async def served(fleet, count, body=PROMPT):
    for _ in range(count):
        assert (await fleet.post(body)).ok().text == expected_text(body)


async def step(clock, posts):
    """Move the clock on, once these requests have ended or had a step's time to."""
    await asyncio.wait(posts, timeout=STEP_SECONDS)
    await clock.advance(STEP_SECONDS)


async def send_until(fleet, clock, condition, body=PROMPT):
    """New requests keep coming while earlier ones are stuck. Returns the tasks of all."""
    posts = []
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while not posts or not condition():
            posts.append(asyncio.ensure_future(fleet.post(body)))
            await step(clock, posts[-1:])
    return posts


async def serve_until(fleet, clock, condition, body=PROMPT):
    """As `send_until`, and all must be answered in the end."""
    posts = await send_until(fleet, clock, condition, body)
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while not all(post.done() for post in posts):
            await step(clock, posts)
    assert {post.result().ok().text for post in posts} == {expected_text(body)}


def ever_ejected(caplog):
    return set(re.findall(r"The worker (\S+) is ejected", caplog.text))


def legs(worker):
    return [body for body in worker.bodies if body.get("prompt") != "Hello"]  # not the canaries


@pytest.mark.slow
@every_engine
@ROLES
@pytest.mark.parametrize("body", [PROMPT, PROMPT | STREAM], ids=["whole", "streamed"])
async def test_a_hung_worker_is_ejected_and_its_requests_move(
    start, clock, engine, role, body, caplog
):
    fleet = await start(engine, 3, 3, proxy=QUICK)
    fleet.may_strand, worker = True, getattr(fleet, role)[0]
    worker.serve = hangs
    await serve_until(fleet, clock, lambda: worker.url in ever_ejected(caplog), body)
    del worker.serve
    await serve_until(fleet, clock, lambda: not fleet.proxy.ejected(), body)


@pytest.mark.slow
async def test_it_is_avoided_long_before_that(start, clock):
    fleet = await start(context=3, proxy={"health_interval": 0.2, "stall_timeout": 80})
    fleet.p.serve = hangs
    pool = fleet.proxy.pool.router.context
    posts = await send_until(fleet, clock, lambda: len(pool.sound()) < 3)
    await until(lambda: sum(map(len, map(legs, fleet.context))) == len(posts))
    before = len(legs(fleet.p))
    posts += [asyncio.ensure_future(fleet.post(PROMPT)) for _ in range(60)]
    await until(lambda: sum(map(len, map(legs, fleet.context))) == len(posts))
    assert len(legs(fleet.p)) - before <= 1  # its trial, and not a third
    await fleet.p.stop()
    assert all(result.ok() for result in await asyncio.gather(*posts))


@pytest.mark.parametrize("engine", ["trtllm", "sglang"])
async def test_one_long_unstreamed_answer_is_no_hang(start, clock, engine, caplog):
    async def slow(call):
        answer = await fleet.d.collect(call)
        await go.wait()
        await answer.send(call)

    fleet, go = await start(engine, generation=2, proxy=QUICK), asyncio.Event()
    fleet.d.script.append(slow)
    long = asyncio.ensure_future(fleet.post(MESSAGES))
    await until(lambda: fleet.d.open)
    end = clock.time() + 2 * QUICK["stall_timeout"]
    await serve_until(fleet, clock, lambda: clock.time() > end)
    go.set()
    assert (await long).ok().text == expected_text(MESSAGES)
    assert "ejected" not in caplog.text
    assert sum("messages" in body for body in fleet.p.bodies) == 1


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["trtllm", "vllm", "sglang"])
@ROLES
@pytest.mark.parametrize("status", [400, 429, 500])
async def test_a_worker_that_fails_at_once_costs_no_request_and_is_ejected(
    start, clock, engine, role, status, caplog
):
    fleet = await start(engine, 3, 3, router="load_balancing", proxy={"health_interval": 0.2})
    fleet.may_strand, worker = True, getattr(fleet, role)[0]
    worker.serve = replies(engine_error("CUDA error"), status)
    results = await asyncio.gather(*(fleet.post(PROMPT) for _ in range(60)))
    assert all(result.ok() for result in results)
    await serve_until(fleet, clock, lambda: ever_ejected(caplog))
    assert ever_ejected(caplog) == {worker.url}
    del worker.serve


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("role", "fails", "body"),
    [
        ("context", replies({}), PROMPT),
        ("generation", replies({}), PROMPT),
        ("generation", streams(), PROMPT | STREAM),
    ],
    ids=["context", "generation", "stream"],
)
async def test_and_so_is_one_whose_200_holds_no_answer(
    start, clock, engine, role, fails, body, caplog
):
    fleet = await start(engine, 1 + (role == "context"), 2, proxy={"health_interval": 0.2})
    fleet.may_strand, worker = True, getattr(fleet, role)[0]
    worker.serve = fails
    await serve_until(fleet, clock, lambda: ever_ejected(caplog), body)
    assert ever_ejected(caplog) == {worker.url}
    del worker.serve


async def test_a_request_that_blocks_any_worker_is_moved_once(start, clock, caplog):
    fleet, go = await start(context=3, proxy=QUICK), asyncio.Event()
    fleet.may_strand = True
    for worker in fleet.context:

        async def one_at_a_time(call, well=worker.serve, engine=asyncio.Lock()):  # noqa: B008
            async with engine:
                if "messages" not in call.body or await either(go, call.left):
                    await well(call)

        worker.serve = one_at_a_time
    long = asyncio.ensure_future(fleet.post(MESSAGES))

    def runs():
        return sum("messages" in body for worker in fleet.context for body in worker.bodies)

    traffic = asyncio.ensure_future(serve_until(fleet, clock, go.is_set))
    await until(lambda: runs() == 2)
    end = clock.time() + 2 * QUICK["stall_timeout"]
    await until(lambda: clock.time() > end)
    go.set()
    await traffic
    assert (await long).ok()
    assert runs() == 2
    for worker in fleet.context:
        del worker.serve


async def test_with_no_retries_it_is_backed_off_from(start):
    fleet = await start(
        "sglang", 3, router="load_balancing", max_retries=0, proxy={"health_interval": 600}
    )
    fleet.p.serve = replies({"error": "busy"}, 429)
    assert [(await fleet.post(PROMPT)).status for _ in range(30)].count(429) == 3


async def test_a_refusal_that_names_the_request_is_believed_once(start, clock):
    fleet = await start(context=2)
    fleet.p.serve = replies(engine_error("The model does not exist"), 404)
    statuses = []
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while not fleet.proxy.ejected():
            statuses.append((await fleet.post(PROMPT)).status)
            await clock.advance(STEP_SECONDS)
    assert statuses.count(404) == 1


@every_engine
@pytest.mark.parametrize("status", [400, 429, 500])
@pytest.mark.usefixtures("prompt_probes")
async def test_a_client_whose_requests_fail_everywhere_ejects_nobody(start, engine, status, caplog):
    fleet = await start(engine, 3, 3)
    for worker in fleet.context:

        async def serve(call, well=worker.serve):
            await (replies(engine_error("no"), status) if "messages" in call.body else well)(call)

        worker.serve = serve
    for _ in range(10):
        (await fleet.post(MESSAGES)).refused(status)
    await served(fleet, 3)
    assert "ejected" not in caplog.text


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_nor_does_one_whose_adapter_a_worker_lacks(start, clock, engine, caplog):
    async def serve(call):
        lacks = replies(engine_error("The model `mine` does not exist"), 404)
        await (lacks if call.body["model"] == "mine" else well)(call)

    fleet = await start(engine, 2, proxy={"health_interval": 0.05})
    well, fleet.p.serve = fleet.p.serve, serve
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while len(legs(fleet.p)) < 6:
            await fleet.post(PROMPT | {"model": "mine"})
            await clock.advance(STEP_SECONDS)
    assert "ejected" not in caplog.text


def in_racks(fleet, fails):
    """A generation worker gets KV only from the context workers whose number is 1 from its own."""
    for number, worker in enumerate(fleet.generation):

        async def serve(call, number=number, well=worker.serve):
            source = _source(fleet, call)
            if source is not None and source % 2 == number % 2 and fleet.split:
                fleet.crossings += 1
                return await fails(call)
            return await well(call)

        worker.serve = serve
    fleet.may_strand, fleet.split, fleet.crossings = True, True, 0


def shift_round_robin(fleet, rng=random.Random(0)):  # noqa: B008
    """In step, the two pools' round robins would only ever form some of the pairs."""
    pool = fleet.proxy.pool.router.generation
    for _ in range(rng.randrange(len(fleet.generation))):
        pool.lease(RoutingRequest(0)).release()


def _source(fleet, call):
    """The number of the context worker that a generation request names, if it names one."""
    id = (call.body.get("disaggregated_params") or {}).get("disagg_request_id")
    for number, worker in enumerate(fleet.context):
        if (
            f'"engine-{worker.port}"'.encode() in call.raw
            or call.body.get("bootstrap_port") == worker.port + 1
            or (id and any(str(id).encode() in earlier.raw for earlier in worker.calls))
        ):
            return number
    return None


@pytest.mark.parametrize(
    ("engine", "fails"),
    [
        ("trtllm", replies(engine_error("KV cache transfer failed"), 400)),
        ("trtllm", replies(engine_error("unknown opaque state"), 400)),
        ("vllm", replies({"error": "handshake"}, 500)),
        ("sglang", replies({"error": "handshake"}, 500)),
        ("vllm", resets),
    ],
    ids=["transfer", "version", "vllm", "sglang", "reset"],
)
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.usefixtures("prompt_probes")
async def test_pairs_that_cannot_hand_off_are_learnt(start, clock, engine, fails, size, caplog):
    fleet = await start(engine, size, size, proxy={"health_interval": 600, "stall_timeout": 1})
    in_racks(fleet, fails)
    for _ in range(100):
        await served(fleet, 1)
        shift_round_robin(fleet)
    assert 0 < fleet.crossings <= 3 * size * size // 2  # `unhealthy_threshold` for each bad pair
    assert "ejected" not in caplog.text

    def named():
        return re.findall(r"Hand-offs from (\S+) to (\S+) fail", caplog.text)

    await serve_until(fleet, clock, named)
    bad = {
        (context.url, generation.url)
        for i, context in enumerate(fleet.context)
        for generation in fleet.generation[i % 2 :: 2]
    }
    assert set(named()) <= bad


@pytest.mark.slow
@pytest.mark.parametrize("body", [PROMPT, PROMPT | STREAM], ids=["whole", "streamed"])
async def test_and_so_are_pairs_whose_handoffs_hang(start, clock, body, caplog):
    fleet = await start("vllm", 2, 2, proxy=QUICK)
    in_racks(fleet, hangs)
    await serve_until(fleet, clock, lambda: "Hand-offs from" in caplog.text, body)
    fleet.split = False


async def test_and_are_tried_again(start, clock):
    fleet = await start("trtllm", 2, 2, proxy=QUICK)
    in_racks(fleet, replies(engine_error("KV cache transfer failed"), 400))
    await serve_until(fleet, clock, lambda: shift_round_robin(fleet) or fleet.crossings > 3)
    fleet.split, pairs = False, fleet.proxy.pool.router.pairs
    await serve_until(fleet, clock, lambda: shift_round_robin(fleet) or not pairs.breakers)


async def test_a_burst_that_meets_bad_pairs_is_no_retry_storm(start):
    fleet = await start("trtllm", 2, 2, router="load_balancing")
    in_racks(fleet, replies(engine_error("KV cache transfer failed"), 400))
    assert all(r.ok() for r in await asyncio.gather(*(fleet.post(PROMPT) for _ in range(90))))
    assert fleet.crossings > 0
