"""Moves on real sockets. In most, slow prefills make the context role short."""

import asyncio
import logging
from contextlib import asynccontextmanager

import pytest

from tests.support.harness import PROMPT, every_engine
from tests.support.membership import ADMIN, admin, states
from tests.support.scrape import scrape
from tests.support.scripted.model import expected_text
from tests.support.scripted.server import replies, resets
from tests.support.streams import held_stream
from tests.support.waiting import until

ON = {"rebalance": True, "rebalance_dwell": 1, **ADMIN}
CONTEXT, GENERATION = [("context", "serving")], [("generation", "serving")]


@pytest.fixture(autouse=True)
def _info_logs(caplog):
    caplog.set_level(logging.INFO, "disagg_server")


def slow(worker, method="serve"):
    """A context leg is slowed before its hand-off is made, and the others after their KV step."""
    quick = getattr(worker, method)

    async def serve(call):
        result = None if method == "serve" else await quick(call)
        await asyncio.sleep(0.15)
        return result or await quick(call)

    setattr(worker, method, serve)


@asynccontextmanager
async def load(fleet):
    """Every request must get the right answer."""
    running = True

    async def client():
        while running:
            assert (await fleet.post(PROMPT)).ok().text == expected_text(PROMPT)

    async with asyncio.TaskGroup() as group:
        for _ in range(6):
            group.create_task(client())
        try:
            yield
        finally:
            running = False


async def logged(caplog, text):
    await until(lambda: text in caplog.text, lambda: caplog.text)


async def launch(start, engine, context=1, generation=2, prepare=None, **proxy):
    fleet = await start(engine, context, generation, run=False, proxy=ON | proxy)
    for worker in fleet.workers:
        if engine == "sglang":
            worker.enable_role_switch()
        if prepare:
            prepare(worker)
        await worker.start()
    await fleet.launch().ready()
    if context == 1:
        slow(fleet.p, "transfer" if engine == "sglang" else "serve")
    return fleet


@every_engine
async def test_a_worker_changes_role_and_no_request_is_lost(start, caplog, engine):
    fleet = await launch(start, engine, kv_role="kv_both")
    async with load(fleet):
        await logged(caplog, f"The worker {fleet.d.url} now serves as context")
    assert await states(fleet, fleet.d) == CONTEXT
    assert await states(fleet, fleet.generation[1]) == GENERATION
    assert f"Moving the generation worker {fleet.d.url} to context: the load is" in caplog.text
    assert (await fleet.proxy.info())["retries"] == {}
    await fleet.settled()


async def test_an_sglang_worker_is_told_what_decode_graphs_take(start, caplog):
    fleet = await launch(start, "sglang", 3, 1, lambda w: w.enable_role_switch(batch_size=4))
    slow(fleet.d, "collect")
    async with load(fleet):
        await logged(caplog, "now serves as generation")
    switches = [c.body for w in fleet.context for c in w.calls if c.path == "/pd_role_switch"]
    assert switches[0] == {"new_role": "decode", "decode_cuda_graph_memory_gb": 1.5}


async def test_a_worker_is_not_switched_until_its_streams_have_ended(start, caplog):
    fleet = await launch(start, "trtllm")
    post, go = await held_stream(fleet, fleet.d)
    async with load(fleet):
        await logged(caplog, "Moving the generation worker")
        served = len(fleet.p.calls)
        await until(lambda: len(fleet.p.calls) > served + 20)
        assert await states(fleet, fleet.d) == [("generation", "draining")]
        go.set()
        await logged(caplog, "now serves as context")
    (await post).ok()


async def test_a_drain_is_called_off_if_the_role_loses_its_other_worker(start, caplog):
    fleet = await launch(start, "trtllm")
    post, go = await held_stream(fleet, fleet.d)
    async with load(fleet):
        await logged(caplog, "Moving the generation worker")
    await admin(fleet, "remove", fleet.generation[1])
    await logged(caplog, "goes back to generation: too few other generation workers are left")
    await until(fleet.proxy.is_ready)
    (await fleet.post(PROMPT)).ok()
    go.set()
    (await post).ok()


def in_dev_mode(kv_role):
    def prepare(worker):
        config = {"kv_transfer_config": {"kv_role": kv_role}}
        worker.pages["/server_info"] = (200, {"vllm_config": "model='m'"})
        worker.pages["/server_info?config_format=json"] = (200, {"vllm_config": config})

    return prepare


@pytest.mark.parametrize(
    ("engine", "prepare", "settings", "why"),
    [
        ("vllm", None, {}, "set proxy.kv_role"),
        ("vllm", in_dev_mode("kv_consumer"), {"kv_role": "kv_both"}, "kv_role is 'kv_consumer'"),
        ("sglang", lambda w: w.info.pop("enable_pd_role_switch"), {}, "--enable-pd-role-switch"),
        ("sglang", lambda w: w.enable_role_switch("nixl"), {}, "mooncake and mori"),
    ],
)
async def test_workers_that_cannot_switch_stay(start, caplog, engine, prepare, settings, why):
    fleet = await launch(start, engine, prepare=prepare, **settings)
    async with load(fleet):
        await until(lambda: len(fleet.p.calls) > 50)
    assert caplog.text.count(why) == 3
    assert "Moving" not in caplog.text


async def test_vllm_may_report_kv_both_itself(start, caplog):
    fleet = await launch(start, "vllm", prepare=in_dev_mode("kv_both"))
    async with load(fleet):
        await logged(caplog, "now serves as context")


def refusal(safe):
    return replies({"success": False, "message": "no\nway", "safe_to_restore": safe}, 400)


@pytest.mark.parametrize(
    ("switch", "why"),
    [
        (refusal(safe=True), r"it refused to switch: 'no\nway'"),
        (replies({"detail": "Not Found"}, 404), "it refused to switch: status 404"),
        (replies({"success": True}), "it accepted the switch, but does not report the new role"),
    ],
)
async def test_a_switch_that_has_no_effect_is_undone(start, caplog, switch, why):
    fleet = await launch(start, "sglang")
    for worker in fleet.generation:
        worker.switch_role = switch
    async with load(fleet):
        await logged(caplog, f"The worker {fleet.d.url} goes back to generation: {why}")
        served = len(fleet.d.calls)
        await until(lambda: len(fleet.d.calls) > served)
    assert await states(fleet, fleet.d) == GENERATION


@pytest.mark.parametrize("switch", [refusal(safe=False), resets])
async def test_a_worker_that_a_switch_may_have_broken_is_set_aside(start, caplog, switch):
    fleet = await launch(start, "sglang", generation=3)
    fleet.d.switch_role = switch
    async with load(fleet):
        await logged(caplog, f"The worker {fleet.d.url} stays drained")
        served = len(fleet.p.calls)
        await until(lambda: len(fleet.p.calls) > served + 60)  # longer than a dwell time
        assert caplog.text.count("Moving") == 1
        assert await states(fleet, fleet.d) == [("generation", "drained")]
        await admin(fleet, "add", fleet.d, role="generation")
        await logged(caplog, f"The worker {fleet.generation[1].url} now serves as context")
    caplog.clear()  # the error was expected


async def test_a_worker_that_fails_in_its_new_role_goes_back(start, caplog, prompt_probes):
    fleet = await launch(start, "trtllm")
    decode = fleet.d.serve

    async def only_decodes(call):
        if call.body.get("disaggregated_params", {}).get("request_type") == "context_only":
            await call.reply({"message": "not a context server"}, 500)
        else:
            await decode(call)

    fleet.d.serve = only_decodes
    async with load(fleet):
        await logged(caplog, "goes back to generation: it failed all its requests as context")

        async def is_back():
            return await states(fleet, fleet.d) == GENERATION

        await until(is_back)


async def test_a_restarted_proxy_finds_a_switched_worker(start):
    fleet = await start("sglang", 1, 2, run=False, proxy=ON)
    for worker in fleet.workers:
        worker.enable_role_switch()
        await worker.start()
    fleet.d.mode = "prefill"
    await fleet.launch().ready()

    async def is_context():
        return await states(fleet, fleet.d) == CONTEXT

    await until(is_context)
    for _ in range(4):
        (await fleet.post(PROMPT)).ok()
    assert fleet.d.calls


async def wanted(fleet):
    return (await scrape(fleet)).by("disagg_wanted_workers", "model", "role")


async def test_wanted_workers_are_exported_without_rebalancing(start, caplog):
    fleet = await start("trtllm", 1, 3, proxy={"rebalance_dwell": 1})
    slow(fleet.p)

    async def wants(context):
        found = await wanted(fleet)
        return found["m/generation"] == 1 and context(found["m/context"])

    async with load(fleet):
        await until(lambda: wants(lambda count: count > 1))
    await until(lambda: wants(lambda count: count == 1))
    assert "Moving" not in caplog.text


async def test_one_coordinator_decides_for_all_processes(run):
    fleet = await run(1, 2, proxy=ON)
    slow(fleet.p)
    async with load(fleet):
        await until(lambda: "now serves as context" in fleet.proxy.log(), fleet.proxy.log)
        assert (await wanted(fleet))["m/context"] > 1
    assert fleet.proxy.log().count("Moving") == 1
    await fleet.proxy.agree(lambda info: len(info["server_lists"]["context"]) == 2)
